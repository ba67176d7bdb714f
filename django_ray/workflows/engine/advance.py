"""One round of the engine: count the members that ended, then start or stop what follows."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence

from django_ray import db
from django_ray.db.dialects import TASK_TABLE
from django_ray.queue.changes import StateChange
from django_ray.states import FINAL_STATES, Kind, Phase, State
from django_ray.utils import clock
from django_ray.workflows import run_rows
from django_ray.workflows.engine import continue_stopping, signal_delivery, start_nodes, stopping
from django_ray.workflows.engine.stop_requests import RowBudget
from django_ray.workflows.run_rows import NodeRow

PASSED_STATES = (State.SUCCEEDED, State.SKIPPED)


def advance_nodes(changes: Sequence[StateChange], budget: RowBudget) -> list[StateChange]:
    """Process members that ended or returned to the queue, and return the changes that follow."""
    if not changes:
        return []
    by_parent: dict[int, list[StateChange]] = defaultdict(list)
    failed_system_task_ids = []
    for change in changes:
        if change.kind != Kind.SYSTEM_TASK:
            by_parent[change.parent_id or 0].append(change)
        elif change.state in FINAL_STATES:
            failed_system_task_ids.append(change.id)
    updated_nodes = _update_counters(by_parent)
    containers = [
        node for node in updated_nodes if node.id in by_parent and node.state == State.WAITING
    ]
    _log_ended_nodes(
        [c for node in containers if node.kind == Kind.RUN for c in by_parent[node.id]]
    )

    # Process stops first. They change the phase, which invalidates transitions from the old one.
    next_changes = stopping.propagate_system_task_failures(failed_system_task_ids)
    if inherited := stopping.inherit_stops(containers):
        next_changes += inherited
        containers = run_rows.load_nodes([node.id for node in containers])
    next_changes += continue_stopping.continue_stopping(
        [c for c in containers if c.is_stopping], by_parent, budget
    )
    active_containers = []
    for container in containers:
        if container.is_stopping:
            continue
        if _has_failed(container, by_parent[container.id]):
            next_changes += stopping.fail_container(container)
        elif container.phase == Phase.RUNNING:
            active_containers.append(container)
    for container in active_containers:
        next_changes += _continue_container(container, by_parent[container.id])
    next_changes += start_nodes.finish_nodes(
        [node for node in active_containers if not node.remaining]
    )
    active_ids = {node.id for node in active_containers}
    ready_nodes = [
        node
        for node in updated_nodes
        if (node.state, node.phase, node.blockers) == (State.WAITING, None, 0)
        and (node.parent_id in active_ids or node.kind == Kind.COMPENSATION)
    ]
    return next_changes + start_nodes.start_ready_nodes(ready_nodes)


def _has_failed(container: NodeRow, changes: Sequence[StateChange]) -> bool:
    """Return whether `container` must fail now.

    Failed members that a retry did not repeat count only once all other members have ended.
    """
    if not container.failures or (container.remaining and not any(map(_is_failure, changes))):
        return False
    is_fan_out = container.kind == Kind.FAN_OUT
    return not (
        is_fan_out
        and container.get_spec().tolerates_failures(container.failures, container.members or 0)
    )


def _is_failure(change: StateChange) -> bool:
    return change.state in FINAL_STATES and change.state not in PASSED_STATES


def _continue_container(container: NodeRow, changes: Sequence[StateChange]) -> list[StateChange]:
    if container.paused:
        requeued_ids = [change.id for change in changes if change.state == State.QUEUED]
        run_rows.update_nodes(requeued_ids, "hold = 'paused'")
    if any(change.kind == Kind.SIGNAL and change.state == State.SKIPPED for change in changes):
        # A signal that was reserved for that wait may now go to a descendant.
        return signal_delivery.deliver_to_tree(container.id)
    if container.kind != Kind.FAN_OUT or container.released is None:
        return []
    # An item that ended without a phase never started, so it frees no slot.
    freed_slot_count = sum(
        change.state in FINAL_STATES and change.phase is not None for change in changes
    )
    return start_nodes.release_items(container, freed_slot_count)


def _update_counters(by_parent: dict[int, list[StateChange]]) -> list[NodeRow]:
    """Update the counters of containers and dependents, and return the updated rows.

    Each row is updated once, however many of its dependencies ended.
    """
    deltas = []
    for parent_id, changes in by_parent.items():
        ended_count = failed_count = 0
        unblocked: Counter[int] = Counter()
        for change in changes:
            if change.state in FINAL_STATES:
                # A compensation that fails does not block the other compensations.
                passed = change.state in PASSED_STATES or change.kind == Kind.COMPENSATION
                ended_count, failed_count = ended_count + 1, failed_count + (not passed)
                if passed and change.unlocks:
                    unblocked.update(json.loads(change.unlocks))
        deltas.append(
            {"owner": parent_id, "ended": ended_count, "failed": failed_count, "freed": 0}
        )
        deltas += [
            {"owner": parent_id, "at": position, "freed": count}
            for position, count in unblocked.items()
        ]
    if not deltas:
        return []
    sql = db.get_dialect()
    delta_rows = sql.unpack_json_rows(
        "deltas", "d", owner="bigint", at="int", ended="int", failed="int", freed="int"
    )
    rows = db.execute_prepared(
        f"""UPDATE {TASK_TABLE} AS t SET remaining = remaining - coalesce(sums.ended, 0),
            failures = failures + coalesce(sums.failed, 0), blockers = blockers - sums.freed,
            unpublished = CASE WHEN sums.ended IS NULL THEN unpublished
                ELSE coalesce(unpublished, 0) + 1 END
        FROM (SELECT CASE WHEN d.at IS NULL THEN d.owner ELSE
                (SELECT id FROM {TASK_TABLE} WHERE parent_id = d.owner
                    AND position = d.at) END AS pk,
                sum(d.ended) AS ended, sum(d.failed) AS failed, sum(d.freed) AS freed
            FROM {delta_rows} GROUP BY 1) AS sums
        WHERE {sql.match_by_index("t.id", "sums.pk")} RETURNING {run_rows.get_columns_sql(sql)}""",
        deltas=db.to_json(deltas),
    )
    return [NodeRow(*row) for row in rows]


def _log_ended_nodes(changes: Sequence[StateChange]) -> None:
    if ended_ids := [change.id for change in changes if change.state in FINAL_STATES]:
        db.execute_prepared(
            f"""INSERT INTO django_ray_workflow_event (run_id, at, event, node, note)
            SELECT parent_id, {db.get_dialect().to_timestamp("%(now)s")}, lower(state), node, error
            FROM {TASK_TABLE} WHERE {run_rows.match_ids("id")}""",
            ids=db.to_json(ended_ids),
            now=clock.now(),
        )
