"""List, save, pause, resume, trigger and delete schedules."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any

from django.db.models import OuterRef, Subquery
from django.tasks import Task
from django.tasks.exceptions import InvalidTask

from django_ray import db, payloads
from django_ray.exceptions import InvalidOption, PayloadCorrupt, PayloadUnavailable, UnknownTask
from django_ray.models import Schedule, TaskExecution
from django_ray.operations.base import NotFound, OperationError, OperationResult, record_action
from django_ray.schedules import get_declared_schedules, queries, scheduler, sync
from django_ray.schedules.definition import ScheduleDefinition, build_definition
from django_ray.tasks import registry, row_factory
from django_ray.utils import clock, parsing
from django_ray.utils.task_types import AnyTask

_DEFINITION_ERRORS = (InvalidOption, InvalidTask, UnknownTask, PayloadCorrupt, PayloadUnavailable)


@dataclass(frozen=True)
class ScheduleInfo:
    """A schedule as it appears in listings."""

    name: str
    task: str
    queue: str
    #: "0 2 * * * (Europe/Berlin)" or "every 90s".
    timing: str
    #: "code" or "saved".
    source: str
    #: active, paused, failing or retired.
    status: str
    next_run_at: datetime | None
    last_run_at: datetime | None
    last_task_id: int | None
    last_state: str | None
    skipped: int
    error: str | None


def list_schedules() -> list[ScheduleInfo]:
    """Return all schedules by name, including declared ones that no worker has stored yet."""
    last_state = db.get_queryset(TaskExecution).filter(pk=OuterRef("last_task_id")).values("state")
    stored = db.get_queryset(Schedule).defer("input").annotate(last_state=Subquery(last_state))
    rows_by_name: dict[str, Schedule] = {row.name: row for row in stored}
    for name in get_declared_schedules().keys() - rows_by_name.keys():
        rows_by_name[name] = sync.apply_definition(
            Schedule(), get_declared_schedules()[name], declared=True
        )
    return [_build_schedule_info(rows_by_name[name]) for name in sorted(rows_by_name)]


def get_schedule_status(row: Schedule) -> str:
    """Return "retired", "paused", "failing" or "active"."""
    if row.is_declared and row.name not in get_declared_schedules() and sync.is_lease_expired(row):
        return "retired"
    return "paused" if row.paused else "failing" if row.error else "active"


def get_schedule_arguments(row: Schedule) -> tuple[list[Any], dict[str, Any]]:
    """Return the schedule's args and kwargs. Raise OperationError if they are unreadable."""
    with _convert_errors():
        return sync.load_arguments(row)


def next_times(name: str, count: int = 5) -> list[datetime]:
    """Return the schedule's next `count` scheduled times, even if it is paused."""
    row = db.get_queryset(Schedule).filter(
        name=_parse_schedule_name(name)
    ).first() or _build_declared_row(name)
    timestamps = sync.get_timing(row).iterate_times(clock.now(), clock.to_seconds(row.starts_at))
    return [clock.to_datetime(timestamp) for timestamp in itertools.islice(timestamps, count)]


def save_schedule(
    name: str,
    task: AnyTask | str,
    *,
    cron: str | None = None,
    every: parsing.Duration | None = None,
    timezone: str | tzinfo | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    overlap: bool = False,
    catch_up: int = 1,
    queue_name: str | None = None,
    priority: int | None = None,
    by: str | None = None,
    note: str = "",
) -> OperationResult:
    """Create a schedule, or replace the one named `name`. A paused schedule stays paused."""
    with _convert_errors():
        task = registry.resolve_task(task.strip()) if isinstance(task, str) else task
        if isinstance(task, Task) and (queue_name or priority is not None):
            task = task.using(queue_name=queue_name or None, priority=priority)
        definition = build_definition(
            name, task, cron, every, timezone, args, kwargs, overlap, catch_up
        )
        _require_storable(definition)
    with db.atomic():
        if is_new := (row := queries.lock_schedule(definition.name)) is None:
            queries.insert_schedules(
                [sync.apply_definition(Schedule(), definition, declared=False)]
            )
        row = _lock_schedule(definition.name)
        _reject_if_declared(row, "change")
        if not is_new and not row.is_declared and _matches_definition(row, definition):
            return OperationResult(0, f"schedule {row.name} is unchanged; nothing to save")
        queries.save_schedule(sync.apply_definition(row, definition, declared=False))
        return _record_change("save", "saved", row, by, note)


def pause_schedule(name: str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Stop the schedule from firing until it is resumed."""
    with db.atomic():
        if (row := _lock_schedule(name)).paused:
            return OperationResult(0, f"schedule {row.name} is already paused; nothing to pause")
        row.paused, row.next_run_at = True, None
        queries.save_schedule(row)
        return _record_change("pause", "paused", row, by, note)


def resume_schedule(name: str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Resume at the next scheduled time. Times that passed during the pause do not fire."""
    with db.atomic():
        if not (row := _lock_schedule(name)).paused:
            return OperationResult(0, f"schedule {row.name} is not paused; nothing to resume")
        row.paused = False
        sync.advance_schedule(row, clock.now())
        queries.save_schedule(row)
        return _record_change("resume", "resumed", row, by, note)


def trigger_schedule(name: str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Fire the schedule now, even if paused. Its pending scheduled time still fires once."""
    with db.atomic(), _convert_errors():
        row = _lock_schedule(name)
        if row.is_declared and row.name not in get_declared_schedules():
            raise OperationError(f"Schedule {row.name!r} is not declared in this code.")
        if queries.find_busy_names([row]):
            message = f"task {row.last_task_id} of schedule {row.name} has not finished"
            return OperationResult(0, f"{message}, and overlap is off; nothing to trigger")
        result = scheduler.trigger_schedule(row, get_declared_schedules().get(row.name))
        record_action("trigger", f"schedule {row.name}", by=by, note=note, task=row.last_task_id)
        return OperationResult(1, f"triggered schedule {row.name} as task {result.id}")


def delete_schedule(name: str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Delete a saved schedule. Tasks that it has enqueued are not affected."""
    with db.atomic():
        _reject_if_declared(row := _lock_schedule(name), "remove")
        queries.delete_schedule(row)
        return _record_change("delete", "deleted", row, by, note)


def _build_schedule_info(row: Schedule) -> ScheduleInfo:
    status = get_schedule_status(row)
    return ScheduleInfo(
        name=row.name,
        task=row.task_name,
        queue=row.queue_name,
        timing=str(sync.get_timing(row)),
        source="code" if row.is_declared else "saved",
        status=status,
        next_run_at=None if status == "retired" else row.next_run_at,
        last_run_at=row.last_run_at,
        last_task_id=row.last_task_id,
        last_state=getattr(row, "last_state", None),
        skipped=row.skipped,
        error=row.error and payloads.decrypt_text(row.error),
    )


def _parse_schedule_name(name: str) -> str:
    try:
        return parsing.parse_text(name)
    except ValueError:
        raise NotFound(f"No schedule is named {name!r}.") from None


def _build_declared_row(name: str) -> Schedule:
    """Build an unsaved row for the schedule declared as `name`, or raise NotFound."""
    if definition := get_declared_schedules().get(_parse_schedule_name(name)):
        return sync.apply_definition(Schedule(), definition, declared=True)
    known = [
        *get_declared_schedules(),
        *db.get_queryset(Schedule).values_list("name", flat=True)[:1000],
    ]
    raise NotFound(f"No schedule is named {name!r}.{parsing.format_suggestion(name, known)}")


def _lock_schedule(name: str) -> Schedule:
    """Lock the schedule's row, inserting it first if it is declared but not stored yet."""
    while (row := queries.lock_schedule(_parse_schedule_name(name))) is None:
        queries.insert_schedules([_build_declared_row(name)])
    return row


def _reject_if_declared(row: Schedule, verb: str) -> None:
    if row.name in get_declared_schedules() or (row.is_declared and not sync.is_lease_expired(row)):
        raise OperationError(f"Schedule {row.name!r} is declared in code; {verb} it there.")


def _require_storable(definition: ScheduleDefinition) -> None:
    row_factory.get_factory(definition.task)
    registry.require_storable(definition.task, f"Schedule {definition.name!r}")


def _matches_definition(row: Schedule, definition: ScheduleDefinition) -> bool:
    expected = definition.get_columns()
    try:
        text = sync.load_input(row)
    except PayloadCorrupt, PayloadUnavailable:
        return False
    return expected == {column: getattr(row, column) for column in expected} | {"input": text}


def _record_change(
    verb: str, past_tense: str, row: Schedule, by: str | None, note: str
) -> OperationResult:
    record_action(verb, f"schedule {row.name}", by=by, note=note)
    return OperationResult(1, f"{past_tense} schedule {row.name}")


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except _DEFINITION_ERRORS as error:
        raise OperationError(str(error)) from error
