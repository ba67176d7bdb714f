"""Finish stopping a container: stop its members, wait for them, then compensate."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from django_ray import db
from django_ray.db.dialects import TASK_TABLE
from django_ray.exceptions import TaskCancelled, TaskTimeout
from django_ray.queue import row_locks
from django_ray.queue.changes import StateChange, finish_unclaimed, mark_cancelling
from django_ray.states import CLAIMED_STATES, FailureReason, Kind, Phase, State
from django_ray.workflows import run_rows
from django_ray.workflows.engine import compensation, node_transitions, stop_requests, stopping
from django_ray.workflows.engine.node_transitions import NodeTransition
from django_ray.workflows.engine.stop_requests import RowBudget, StopRequest
from django_ray.workflows.engine.stopping import DEADLINE_MESSAGE, STOPPED_MESSAGE
from django_ray.workflows.run_rows import NodeRow

# A container counts as this many rows of the budget, because it needs its own statements.
CONTAINER_COST = 20
LOCK_RETRY_SECONDS = 0.2


class _Member(NamedTuple):
    id: int
    position: int
    state: str
    phase: str | None
    members: int | None


def continue_stopping(
    containers: Sequence[NodeRow],
    changes_by_parent: Mapping[int, Sequence[StateChange]],
    budget: RowBudget,
) -> list[StateChange]:
    """Advance the stop of each container as far as `budget` allows."""
    requeued_ids = [
        change.id
        for container in containers
        for change in changes_by_parent[container.id]
        if change.state == State.QUEUED and change.kind != Kind.COMPENSATION
    ]
    next_changes = finish_unclaimed(requeued_ids, State.CANCELLED, TaskCancelled(STOPPED_MESSAGE))
    requests = stop_requests.get_requests([container.id for container in containers])
    # Descendants have higher ids. Finishing them first keeps the number of requests small.
    for container in sorted(containers, key=attrgetter("id"), reverse=True):
        if container.id not in requests:
            next_changes += [] if container.remaining else _compensate_or_end(container)
        elif budget.remaining > 0:
            next_changes += _stop_next_members(container, requests[container.id], budget)
    return next_changes


def _stop_next_members(
    container: NodeRow, request: StopRequest, budget: RowBudget
) -> list[StateChange]:
    members, next_position = _take_members(request, budget)
    # A worker may be claiming a locked row, or a user's transaction may hold its lock indefinitely.
    states = row_locks.lock_available_tasks([member.id for member in members])
    locked_positions = [
        m.position for m in members if m.id not in states and m.state not in CLAIMED_STATES
    ]
    unclaimed = [m for m in members if states.get(m.id) in (State.QUEUED, State.WAITING)]
    leaves = [member for member in unclaimed if member.members is None]
    run_rows.delete_system_tasks(
        [leaf.id for leaf in leaves if leaf.phase in (Phase.STARTING, Phase.FINISHING)]
    )
    changes = []
    if request.is_overdue:
        started_ids = [leaf.id for leaf in leaves if leaf.phase]
        changes += finish_unclaimed(
            started_ids, State.FAILED, TaskTimeout(DEADLINE_MESSAGE), FailureReason.DEADLINE
        )
    changes += finish_unclaimed(
        [leaf.id for leaf in leaves], State.CANCELLED, TaskCancelled(STOPPED_MESSAGE)
    )
    claimed_ids = [m.id for m in members if states.get(m.id, m.state) in CLAIMED_STATES]
    if request.interrupt and claimed_ids:
        mark_cancelling(claimed_ids, terminate=request.terminate)
    nested_containers = run_rows.load_nodes(
        [member.id for member in unclaimed if member.members is not None]
    )
    changes += stopping.stop_containers(nested_containers, stopping.get_member_cause(request))
    if locked_positions:
        stop_requests.save_position(container.id, locked_positions[0], LOCK_RETRY_SECONDS)
    elif next_position is not None:
        stop_requests.save_position(container.id, next_position)
    else:
        stop_requests.delete_request(container.id)
        changes.append(container.make_recheck_change())
    return changes


def _take_members(request: StopRequest, budget: RowBudget) -> tuple[list[_Member], int | None]:
    """Return the unfinished members that fit the budget, and the position of the next, if any."""
    rows = db.execute_with_index_scans(
        f"""SELECT {", ".join(_Member._fields)} FROM {TASK_TABLE}
        WHERE parent_id = %(id)s AND position >= %(start)s AND finished_at IS NULL
        ORDER BY position LIMIT %(limit)s""",
        id=request.container_id,
        start=request.next_position,
        limit=budget.remaining + 1,
    )
    members: list[_Member] = []
    next_position = None
    for member in map(_Member._make, rows):
        if budget.remaining <= 0:
            next_position = member.position
            break
        budget.remaining -= 1 if member.members is None else CONTAINER_COST
        members.append(member)
    budget.remaining -= CONTAINER_COST
    return members, next_position


def _compensate_or_end(container: NodeRow) -> list[StateChange]:
    is_complete = compensation.is_complete(container)
    parent_compensates = is_complete and compensation.is_compensated_by_parent(container)
    must_compensate = container.kind == Kind.RUN and not parent_compensates
    if must_compensate and (changes := compensation.start_compensations(container)):
        return changes
    state = State.FAILED if container.phase == Phase.FAILING else State.CANCELLED
    transition = NodeTransition.for_error(
        container, state, container.reason, container.error_class, container.error
    )
    # See run_rows.HAS_RETURNED.
    transition.to_phase = Phase.FINISHING if is_complete else None
    return node_transitions.store_transitions([transition])
