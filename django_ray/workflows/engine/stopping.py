"""Begin to fail or cancel a container. `continue_stopping` completes the stop."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from django_ray import db, payloads, states
from django_ray.db.dialects import TASK_TABLE, format_sql_list, unindex_text
from django_ray.exceptions import TaskCancelled, TaskTimeout, get_class_path
from django_ray.queue import cancel_requests
from django_ray.queue.changes import (
    CANCELLED_MESSAGE,
    StateChange,
    finish_unclaimed,
    mark_cancelling,
)
from django_ray.states import FailureReason, Kind, Phase, State
from django_ray.workflows import run_rows
from django_ray.workflows.engine import node_transitions, stop_requests
from django_ray.workflows.engine.node_transitions import NodeTransition
from django_ray.workflows.engine.stop_requests import StopRequest
from django_ray.workflows.run_rows import NodeRow

DEADLINE_MESSAGE = "The run passed its deadline."
STOPPED_MESSAGE = "Its run stopped before it could finish."
MAX_ERROR_LENGTH = 1000


class StopCause(NamedTuple):
    """Why a container stops, and how its running steps are treated."""

    phase: str
    reason: str | None
    error_class: str | None
    # Not encrypted.
    error: str
    cause_id: int | None = None
    # Whether running steps are asked to stop, and whether that may use force.
    interrupt: bool = False
    terminate: bool = True


DEADLINE_CAUSE = StopCause(
    Phase.FAILING,
    FailureReason.DEADLINE,
    get_class_path(TaskTimeout),
    DEADLINE_MESSAGE,
    interrupt=True,
)
_CANCEL_CAUSE = StopCause(Phase.CANCELLING, None, get_class_path(TaskCancelled), STOPPED_MESSAGE)


def cancel_nodes(ids: Collection[int], *, terminate: bool) -> list[StateChange]:
    """Cancel these WAITING rows for a user. This overrides a failure that is still stopping."""
    nodes = run_rows.load_nodes(ids)
    leaf_ids = [node.id for node in nodes if node.members is None]
    run_rows.delete_system_tasks(leaf_ids)
    changes = finish_unclaimed(leaf_ids, State.CANCELLED, TaskCancelled(CANCELLED_MESSAGE))
    containers = [node for node in nodes if node.members is not None]
    run_rows.update_nodes(
        [node.id for node in containers], f"stop_reason = 'user', phase = '{Phase.RUNNING}'"
    )
    cause = _CANCEL_CAUSE._replace(error=CANCELLED_MESSAGE, interrupt=True, terminate=terminate)
    return changes + interrupt_containers(containers, cause)


def fail_container(container: NodeRow) -> list[StateChange]:
    """Stop `container` with the error of its first failed member."""
    failed_members = run_rows.select_nodes(
        f"""id = (SELECT id FROM (SELECT id, state, finished_at FROM {TASK_TABLE}
        WHERE parent_id = %(id)s
            AND position >= 0
                AND {unindex_text("state")} IN ('FAILED', 'CANCELLED', 'EXPIRED')) AS failed
            ORDER BY state = 'CANCELLED', finished_at, id LIMIT 1)""",
        id=container.id,
    )
    if not failed_members:
        return stop_containers(
            [container],
            StopCause(Phase.FAILING, FailureReason.INTEGRITY, None, "A step is missing."),
        )
    member = failed_members[0]
    error = f"{member.node} {member.state.lower()}: {member.decrypt_error()}"
    if member.kind == Kind.FAN_OUT and member.cause_id:
        error = member.decrypt_error() or error
    reason, cause_id = member.reason or FailureReason.PERMANENT, member.cause_id or member.id
    # With the reason "deadline", `mark_deadline_failures` would fail this run's own steps too.
    reason = FailureReason.TIMEOUT if reason == FailureReason.DEADLINE else reason
    cause = StopCause(Phase.FAILING, reason, member.error_class, error[:MAX_ERROR_LENGTH], cause_id)
    return stop_containers([container], cause)


def propagate_system_task_failures(system_task_ids: Collection[int]) -> list[StateChange]:
    """Delete these failed system tasks, and fail the node of each with its error."""
    changes = []
    for system_task in run_rows.load_nodes(system_task_ids):
        run_rows.delete_rows("id = %(id)s", id=system_task.id)
        if node := run_rows.get_node(system_task.parent_id):
            reason = system_task.reason or FailureReason.PERMANENT
            if node.members is None:
                transition = NodeTransition.for_error(
                    node, State.FAILED, reason, system_task.error_class, system_task.error
                )
                changes += node_transitions.store_transitions([transition])
            else:
                cause = StopCause(
                    Phase.FAILING,
                    reason,
                    system_task.error_class,
                    system_task.decrypt_error() or "",
                )
                changes += stop_containers([node], cause)
    return changes


def stop_containers(containers: Sequence[NodeRow], cause: StopCause) -> list[StateChange]:
    """Mark the containers as stopping. Later rounds stop their members, a bounded number each.

    Running steps may finish, and their results are kept, unless `cause.interrupt` is set.
    """
    if not (ids := [container.id for container in containers]):
        return []
    rows = db.execute_with_index_scans(
        f"""UPDATE {TASK_TABLE} SET phase = %(phase)s, reason = %(reason)s, error = %(error)s,
            error_class = %(error_class)s, cause_id = %(cause_id)s, paused = NULL
        WHERE {run_rows.match_ids("id")} AND {unindex_text("state")} = 'WAITING'
            AND coalesce(phase, '') NOT IN {format_sql_list(states.STOPPING_PHASES)}
                RETURNING id, kind""",
        ids=db.to_json(ids),
        **cause._replace(error=payloads.encrypt_text(cause.error))._asdict(),
    )
    event = {"event": cause.phase, "note": cause.error}
    run_rows.log_events([{"run_id": pk, **event} for pk, kind in rows if kind == Kind.RUN])
    run_rows.delete_system_tasks(ids)
    stop_requests.add_requests(
        ids,
        interrupt=cause.interrupt,
        terminate=cause.terminate,
        overdue=cause.reason == FailureReason.DEADLINE,
    )
    return [container.make_recheck_change() for container in containers]


def interrupt_containers(containers: Sequence[NodeRow], cause: StopCause) -> list[StateChange]:
    """Stop the containers, and ask all running steps below them to stop now, at any depth."""
    if not containers:
        return []
    # `coalesce` keeps the planner on the index of running tasks, which is small.
    running = db.execute_with_index_scans(
        f"""SELECT id, parent_id FROM {TASK_TABLE} WHERE state = 'RUNNING'
        AND coalesce(position, -1) >= 0 AND {run_rows.match_ids("coalesce(root_id, 0)")}""",
        ids=db.to_json([container.root for container in containers]),
    )
    stopped_ids = {container.id for container in containers}
    for node in run_rows.load_with_ancestors({parent_id for _, parent_id in running}):
        if node.parent_id in stopped_ids:
            stopped_ids.add(node.id)
    if step_ids := [pk for pk, parent_id in running if parent_id in stopped_ids]:
        mark_cancelling(step_ids, terminate=cause.terminate)
    return stop_containers(containers, cause)


def get_member_cause(request: StopRequest) -> StopCause:
    """Return why the child runs and fan-outs of the request's container stop."""
    cause = DEADLINE_CAUSE if request.is_overdue else _CANCEL_CAUSE
    return cause._replace(interrupt=request.interrupt, terminate=request.terminate)


def inherit_stops(containers: Sequence[NodeRow]) -> list[StateChange]:
    """Stop those containers that a pending stop or cancel request has not reached yet.

    Otherwise one could succeed after the cancel, and its steps would not be compensated.
    """
    ids = [node.id for node in containers if node.may_have_request and not node.is_stopping]
    if not ids:
        return []
    changes, terminate_by_id = [], cancel_requests.get_requests()
    for node in run_rows.load_with_ancestors(ids):
        if node.state != State.WAITING or node.members is None or node.is_stopping:
            continue
        if node.id in terminate_by_id:
            cancel_requests.delete_requests([node.id])
            changes += cancel_nodes([node.id], terminate=terminate_by_id[node.id])
        elif node.parent_id:
            for request in stop_requests.get_requests([node.parent_id]).values():
                changes += stop_containers([node], get_member_cause(request))
    return changes


def mark_deadline_failures(changes: Sequence[StateChange]) -> Sequence[StateChange]:
    """Change steps that their run's deadline interrupted from CANCELLED to FAILED.

    They thereby become dead letters. Return `changes` with the new states.
    """
    cancelled = [
        change
        for change in changes
        if change.state == State.CANCELLED and change.phase and change.kind != Kind.COMPENSATION
    ]
    if not cancelled:
        return changes
    inherited = inherit_stops(run_rows.load_nodes({c.parent_id for c in cancelled if c.parent_id}))
    rows = db.execute_with_index_scans(
        f"""UPDATE {TASK_TABLE} AS t SET state = 'FAILED', reason = %(reason)s, error = %(error)s,
            error_class = %(error_class)s, stop_reason = NULL
        WHERE {run_rows.match_ids("id")} AND members IS NULL AND %(reason)s =
            (SELECT parent.reason FROM {TASK_TABLE} AS parent WHERE parent.id = t.parent_id)
        RETURNING id""",
        ids=db.to_json([change.id for change in cancelled]),
        **DEADLINE_CAUSE._asdict(),
    )
    failed_ids = {pk for (pk,) in rows}
    updated = [c._replace(state=State.FAILED) if c.id in failed_ids else c for c in changes]
    return updated + inherited
