"""Create the rows of a run from its compiled workflow."""

import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from django_ray import db, exceptions, payloads
from django_ray.db import notifications
from django_ray.db.dialects import TASK_TABLE, unindex_text
from django_ray.queue import fence, hooks, limits, row_locks
from django_ray.queue.enqueue import EnqueuedTask, enqueue_rows
from django_ray.queue.insert import insert_rows
from django_ray.queue.records import Claim, TaskRow
from django_ray.states import Kind, Phase, State
from django_ray.utils import clock
from django_ray.workflows import graph, run_rows
from django_ray.workflows.engine import start_nodes
from django_ray.workflows.engine.plan_encryption import encrypt_spec
from django_ray.workflows.graph import NodeSpec
from django_ray.workflows.run_rows import NodeRow

QUEUED_COLUMNS = {"state": State.QUEUED, "phase": Phase.RUNNING}


class CompiledWorkflow(NamedTuple):
    """The row and spec of each node. Inputs and `result` are JSON not yet saved as payloads."""

    # Indexed by position.
    nodes: list[tuple[TaskRow, NodeSpec]]
    # The run's result with its slots. It is stored in the run's `checkpoint` column.
    result: str
    deadline: float | None


def enqueue_with_nodes(
    compiled_by_index: Mapping[int, CompiledWorkflow], rows: Sequence[TaskRow]
) -> list[EnqueuedTask]:
    """Enqueue `rows`, and create the nodes of those whose index is in `compiled_by_index`.

    Call this in a transaction. A run that has a hold gets its nodes later, when a worker claims it.
    """
    now = clock.now()
    ready_by_index = {
        index: workflow for index, workflow in compiled_by_index.items() if not rows[index]["hold"]
    }
    for index, compiled in ready_by_index.items():
        rows[index].update(
            _build_run_columns(compiled, NodeSpec()),
            execution_generation=1,
            unpublished=1,
            started_at=now,
            expires_at=compiled.deadline and now + compiled.deadline,
        )
    enqueued = enqueue_rows(rows, is_new_work=True)
    runs = [
        (NodeRow.from_inserted(enqueued[index].pk, rows[index]), compiled)
        for index, compiled in ready_by_index.items()
        if enqueued[index].created
    ]
    _insert_nodes(runs, depth=1)
    return enqueued


def create_claimed_nodes(claim: Claim, compiled: CompiledWorkflow) -> None:
    """Create the nodes of a claimed run, which ends the claim.

    Do nothing if the claim is superseded, or if the run or its parent is stopping.
    """

    def create_nodes() -> None:
        row_locks.lock_roots([claim.root_id or claim.id])
        run, parent = (
            run_rows.get_node(claim.id),
            claim.parent_id and run_rows.get_node(claim.parent_id),
        )
        if run and not (parent and parent.is_stopping):
            spec = run.get_spec()
            if started_run := _start_claimed_run(claim, compiled, spec):
                _insert_nodes([(started_run, compiled)], spec.depth + 1)
        if limits.is_limited(claim):
            limits.spend_permits({claim.id: clock.now()})

    db.run_in_transaction(create_nodes)


def _build_run_columns(compiled: CompiledWorkflow, spec: NodeSpec) -> TaskRow:
    """Return the columns that turn a task row into a run that waits for its nodes."""
    if spec.depth > graph.MAX_NESTING:
        raise exceptions.InvalidWorkflow(
            f"Child runs nest at most {graph.MAX_NESTING} deep. To repeat indefinitely, let a "
            "step start the next run."
        )
    spec.seconds = compiled.deadline
    inline, payload = payloads.save_json(compiled.result)
    return {
        "state": State.WAITING,
        "kind": Kind.RUN,
        "phase": Phase.RUNNING,
        "plan": spec.dumps(),
        "members": len(compiled.nodes),
        "remaining": len(compiled.nodes),
        "failures": 0,
        "checkpoint": inline,
        "checkpoint_payload_id": payload,
        "run_uuid": str(uuid.uuid4()),
    }


def _start_claimed_run(claim: Claim, compiled: CompiledWorkflow, spec: NodeSpec) -> NodeRow | None:
    sql, columns = db.get_dialect(), _build_run_columns(compiled, spec)
    rows = db.execute_prepared(
        f"""UPDATE {TASK_TABLE} SET {", ".join(f"{column} = %({column})s" for column in columns)},
            summary = NULL, error = NULL, error_class = NULL, unknown_since = NULL,
            {run_rows.MARK_UNPUBLISHED}, started_at = coalesce(started_at,
                {sql.to_timestamp("%(now)s")}),
            expires_at = {sql.to_timestamp("%(now)s + %(deadline)s")}
        WHERE {fence.CONDITION} AND {unindex_text("state")} = 'RUNNING'
        RETURNING {run_rows.get_columns_sql(sql)}""",
        **columns,
        **fence.get_params(claim),
        now=clock.now(),
        deadline=compiled.deadline,
    )
    return NodeRow(*rows[0]) if rows else None


def _insert_nodes(runs: Sequence[tuple[NodeRow, CompiledWorkflow]], depth: int) -> None:
    now = clock.now()
    rows = [row for run, compiled in runs for row in _build_node_rows(run, compiled, depth, now)]
    ids = insert_rows(rows)
    run_rows.log_events([{"run_id": run.id, "event": "started"} for run, _ in runs])
    notifications.notify_tasks_queued(
        (row["queue_name"], row["pool"], "") for row in rows if row["state"] == "QUEUED"
    )
    ready_ids = [ids[d["token"]] for d in rows if d["state"] == State.WAITING and not d["blockers"]]
    empty_run_changes = [run.make_recheck_change() for run, _ in runs if not run.members]
    hooks.run_transition_hooks(
        start_nodes.start_ready_nodes(run_rows.load_nodes(ready_ids)) + empty_run_changes
    )


def _build_node_rows(
    run: NodeRow, compiled: CompiledWorkflow, depth: int, now: float
) -> list[TaskRow]:
    needs = {position: spec.needs for position, (_, spec) in enumerate(compiled.nodes)}
    pending_counts, dependents = graph.link_dependencies(needs)
    run.set_run_id_in_context()
    rows = []
    for position, (columns, spec) in enumerate(compiled.nodes):
        row = run.build_member_row(columns, now)
        if row["kind"] in run_rows.CONTAINER_KINDS:
            spec.depth = depth
        row["input"], row["input_payload_id"] = payloads.save_json(row["input"])
        row["plan"] = encrypt_spec(spec).dumps()
        row |= {"position": position, "blockers": pending_counts[position]}
        if position in dependents:
            row["unlocks"] = db.to_json(dependents[position])
        must_wait = spec.needs or spec.never or spec.expires or run.paused
        starts_now = not must_wait and can_insert_queued(row)
        row |= QUEUED_COLUMNS if starts_now else {"state": State.WAITING}
        rows.append(row)
    return rows


def can_insert_queued(row: TaskRow) -> bool:
    """Return whether starting this step would change only its state, so it can skip WAITING."""
    return "pool" in row and not row.keys() & {"unique_key", "limit_key", "run_after"}
