"""Read the current state of runs and their steps from the task table."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import OuterRef, Q, QuerySet, Subquery

from django_ray import db, payloads, states
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.models import TaskAttempt, TaskExecution, WorkflowEvent
from django_ray.operations.base import (
    LARGE_COLUMNS,
    NotFound,
    OperationError,
    Page,
    TaskId,
    build_page,
    find_task,
    format_count,
    validate_page_size,
)
from django_ray.operations.workers import list_workers
from django_ray.queue import queries
from django_ray.states import Kind, Phase, State
from django_ray.utils import parsing
from django_ray.workflows.graph import NodeSpec

MAX_RUN_PAGE_SIZE = 100
_UNFINISHED = Q(finished_at=None)
RUN_STATE_FILTERS = {
    "running": _UNFINISHED & Q(paused=None),
    "paused": _UNFINISHED & Q(paused=True),
    "completed": Q(state=State.SUCCEEDED),
    "failed": Q(state=State.FAILED),
    "cancelled": Q(state__in=(State.CANCELLED, State.EXPIRED)),
    "skipped": Q(state=State.SKIPPED),
}
_RUN_STATE_NAMES = {State.SUCCEEDED: "completed", State.EXPIRED: "cancelled"}
# A node's cursor is `node index * _CURSOR_STRIDE`; an item's is
# `node index * _CURSOR_STRIDE + item position + 1`.
_CURSOR_STRIDE = 10**6


@dataclass(frozen=True)
class RunInfo:
    """A run as it appears in listings."""

    id: str
    pk: int
    workflow: str
    state: str
    steps_completed: int
    steps_total: int
    parent_run_id: str | None
    parent_node: str | None
    created_at: datetime
    finished_at: datetime | None
    reason: str | None
    error: str | None


@dataclass(frozen=True)
class EventInfo:
    """An entry of a run's event log."""

    at: datetime
    event: str
    node: str | None
    note: str | None


@dataclass(frozen=True)
class RunDetail(RunInfo):
    """A run with its phase, summary and latest events."""

    phase: str | None
    deadline_at: datetime | None
    attempt_number: int
    execution_generation: int
    run_uuid: str | None
    summary: dict[str, Any] | None
    events: list[EventInfo]


@dataclass(frozen=True)
class StepInfo:
    """The current state of a node or fan-out item."""

    id: str
    node: str
    kind: str
    task: str
    state: str
    items: dict[str, int] | None
    fan_out_node: str | None
    child_run_id: str | None
    attempt: int
    max_attempts: int
    reclaims: int
    lease_expired: bool
    error: str | None
    traceback: str | None
    progress: dict[str, Any] | None
    waiting_for: str | None


def find_run(run_id: TaskId) -> TaskExecution:
    """Return the run's row. Raise NotFound if there is none, or if the id is not a run's."""
    if (row := find_task(run_id)).kind != Kind.RUN:
        raise NotFound(f"{row.pk} is a {'step' if row.root_id else 'task'}, not a run.")
    return row


def list_runs(
    *,
    state: str | None = None,
    workflow: str | None = None,
    limit: int = 50,
    cursor: int | None = None,
) -> Page[RunInfo]:
    """Return a page of runs, newest first. A child run is listed once it has started."""
    has_started = Q(parent_id=None) | Q(phase__isnull=False)
    runs = (
        _get_task_queryset()
        .filter(has_started, kind=Kind.RUN)
        .defer("plan", "summary")
        .order_by("-pk")
    )
    if state:
        runs = runs.filter(_parse_state_filter(state))
    if workflow:
        runs = runs.filter(Q(name=workflow) | Q(name__endswith=f".{workflow}"))
    if cursor is not None:
        runs = runs.filter(pk__lt=cursor)
    page = build_page(runs, validate_page_size(limit, MAX_RUN_PAGE_SIZE))
    parents = _get_parent_run_ids(page.items)
    return Page([RunInfo(**_get_run_fields(run, parents)) for run in page.items], page.cursor)


def inspect_run(run_id: TaskId) -> RunDetail:
    """Return the run's details, with its latest 50 events."""
    run = find_run(run_id)
    latest_events = db.get_queryset(WorkflowEvent).filter(run_id=run.pk).order_by("-pk")[:50]
    has_deadline = run.state == State.WAITING and run.phase not in states.STOPPING_PHASES
    return RunDetail(
        **_get_run_fields(run, _get_parent_run_ids([run])),
        phase=None if run.finished_at else run.phase,
        deadline_at=run.expires_at if has_deadline else None,
        attempt_number=queries.get_attempt_number(run),
        execution_generation=run.execution_generation,
        run_uuid=run.run_uuid,
        summary=json.loads(run.summary) if run.summary else None,
        events=[_build_event_info(event) for event in reversed(latest_events)],
    )


def run_events(run_id: TaskId, *, limit: int = 100, cursor: int | None = None) -> Page[EventInfo]:
    """Return a page of the run's events, oldest first."""
    events = db.get_queryset(WorkflowEvent).filter(run_id=find_run(run_id).pk, pk__gt=cursor or 0)
    page = build_page(events.order_by("pk"), validate_page_size(limit))
    return Page([_build_event_info(event) for event in page.items], page.cursor)


def run_steps(
    run_id: TaskId, *, limit: int | None = None, cursor: int | None = None
) -> Page[StepInfo]:
    """Return the run's nodes in creation order, each fan-out followed by its items."""
    if limit is not None:
        limit = validate_page_size(limit, maximum=limit)
    latest_attempts = TaskAttempt.objects.filter(task_id=OuterRef("pk")).order_by(
        "-execution_generation"
    )
    children = _get_task_queryset().filter(position__isnull=False).defer("summary")
    children = children.annotate(trace=Subquery(latest_attempts.values("traceback")[:1]))
    nodes = list(children.filter(parent_id=find_run(run_id).pk).order_by("pk"))
    first_node, first_item = divmod(cursor or 0, _CURSOR_STRIDE)
    entries: list[tuple[int, TaskExecution, str | None]] = []
    for index, node in enumerate(nodes[first_node:], first_node):
        item_offset = first_item if index == first_node else 0
        if not item_offset:
            entries.append((index * _CURSOR_STRIDE, node, None))
        if node.kind == Kind.FAN_OUT:
            items = children.filter(parent_id=node.pk, position__gte=item_offset - 1).order_by(
                "position"
            )
            entries += [
                (index * _CURSOR_STRIDE + (item.position or 0) + 1, item, node.node)
                for item in items[: limit and limit + 1]
            ]
        if limit and len(entries) > limit:
            break
    live_worker_ids = {worker.row.pk for worker in list_workers() if worker.is_live}
    steps = [_build_step_info(row, fan_out, live_worker_ids) for _, row, fan_out in entries[:limit]]
    return Page(steps, entries[limit][0] if limit and len(entries) > limit else None)


def describe_wait_target(row: TaskExecution) -> str | None:
    """Return what a WAITING row waits for as a noun phrase, or None for other states."""
    if row.state != State.WAITING:
        return None
    if row.phase is None:
        return format_count(row.blockers, "earlier step") if row.blockers else "a free slot"
    if row.phase in (Phase.STARTING, Phase.FINISHING):
        if row.unique_key and row.phase == Phase.STARTING:
            return f"its unique key, and a worker on queue {row.queue_name}"
        return f"a worker on queue {row.queue_name}"
    if row.phase != Phase.RUNNING:
        return f"{format_count(row.remaining or 0, 'step')} to stop or to compensate"
    if row.kind == Kind.SLEEP:
        return "the end of its sleep"
    if row.kind == Kind.SIGNAL:
        return f"the signal {NodeSpec.loads(row.plan).signal}"
    return "somebody to resume it" if row.paused else format_count(row.remaining or 0, "step")


def decrypt_column(stored: str | None) -> str | None:
    """Decrypt a text column. None and the empty string are returned unchanged."""
    return stored and payloads.decrypt_text(stored)


def decode_progress(stored: str | None) -> dict[str, Any] | None:
    """Return a step's progress report, or None if it has none or it cannot be decrypted."""
    with suppress(PayloadCorrupt, PayloadUnavailable):
        return payloads.load_value(stored, None) if stored else None
    return None


def _get_task_queryset() -> QuerySet[TaskExecution]:
    return db.get_queryset(TaskExecution).defer(*LARGE_COLUMNS, "unlocks")


def _parse_state_filter(state: str) -> Q:
    state_name = state.strip().lower()
    state_name = {"succeeded": "completed", "canceled": "cancelled"}.get(state_name, state_name)
    if state_name in RUN_STATE_FILTERS:
        return RUN_STATE_FILTERS[state_name]
    if state_name.upper() in states.get_values(State):
        return Q(state=state_name.upper())
    hint = parsing.format_suggestion(state_name, RUN_STATE_FILTERS)
    raise OperationError(
        f"A run's state is one of {', '.join(RUN_STATE_FILTERS)}, not {state!r}.{hint}"
    )


def _get_parent_run_ids(runs: Sequence[TaskExecution]) -> dict[int | None, str]:
    """Map each `parent_id`, which may be a fan-out's, to the public id of the parent run."""
    queryset = db.get_queryset(TaskExecution).only("token", "kind", "parent")
    parents = queryset.in_bulk({run.parent_id for run in runs if run.parent_id})
    fan_out_parents = queryset.in_bulk(
        {row.parent_id for row in parents.values() if row.kind == Kind.FAN_OUT}
    )
    return {
        pk: (fan_out_parents[row.parent_id] if row.kind == Kind.FAN_OUT else row).public_id
        for pk, row in parents.items()
    }


def _get_run_fields(run: TaskExecution, parents: dict[int | None, str]) -> dict[str, Any]:
    if run.finished_at:
        state = _RUN_STATE_NAMES.get(run.state, run.state.lower())
    else:
        state = "paused" if run.paused else "running"
    return {
        "id": run.public_id,
        "pk": run.pk,
        "workflow": run.name,
        "state": state,
        "steps_completed": _count_completed_children(run),
        "steps_total": run.members or 0,
        "parent_run_id": parents.get(run.parent_id),
        "parent_node": run.node,
        "created_at": run.enqueued_at,
        "finished_at": run.finished_at,
        "reason": run.reason,
        "error": decrypt_column(run.error),
    }


def _count_completed_children(row: TaskExecution) -> int:
    return max(0, (row.members or 0) - (row.remaining or 0) - (row.failures or 0))


def _build_event_info(event: WorkflowEvent) -> EventInfo:
    return EventInfo(event.at, event.event, event.node, decrypt_column(event.note))


def _build_step_info(row: Any, fan_out: str | None, live_workers: set[int]) -> StepInfo:
    is_claimed, has_children = row.state in states.CLAIMED_STATES, row.members is not None
    items = {"completed": _count_completed_children(row), "total": row.members}
    return StepInfo(
        id=row.public_id,
        node=row.node,
        kind=row.kind,
        task=row.name,
        state=row.state,
        items=items if has_children and row.kind == Kind.FAN_OUT else None,
        fan_out_node=fan_out,
        child_run_id=row.public_id if has_children and row.kind == Kind.RUN else None,
        attempt=row.attempts + is_claimed,
        max_attempts=row.max_attempts,
        reclaims=row.reclaims,
        lease_expired=is_claimed and row.worker_id not in live_workers,
        error=decrypt_column(row.error),
        traceback=decrypt_column(row.trace) if row.error else None,
        progress=decode_progress(row.progress),
        waiting_for=describe_wait_target(row),
    )
