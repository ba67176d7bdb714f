"""Enqueuing the tasks of due schedules. Every worker tries; the row's lock decides which one."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from django.tasks import task_backends

from django_ray import db, payloads
from django_ray.backends import RayTaskBackend
from django_ray.db import lock_timeout
from django_ray.models import Schedule
from django_ray.payloads import codec
from django_ray.schedules import queries, sync
from django_ray.schedules.definition import ScheduleDefinition, load_task
from django_ray.schedules.queries import UpcomingSchedule
from django_ray.schedules.timing import ROUNDING_SECONDS
from django_ray.tasks import declarations, registry
from django_ray.tasks.enqueuing import Call, enqueue_many
from django_ray.utils import clock
from django_ray.utils.public_ids import parse_public_id
from django_ray.utils.task_types import AnyResult

logger = logging.getLogger("django_ray")

SCHEDULES_PER_PASS = 500
# A schedule that may fire more times than this at once gets its own transaction.
MAX_BULK_FIRINGS = 20
# A scheduled time counts as missed only when it is this late.
MISSED_AFTER_SECONDS = 10.0
# How long a worker skips a schedule that is blocked, or that has failed.
BLOCKED_DELAY_SECONDS, FAILURE_DELAY_SECONDS = 0.5, 10.0
# A user's open transaction may hold the unique key of a schedule's task.
KEY_LOCK_TIMEOUT_MS = 500

# Formats an error as one line that is safe to store.
type ErrorFormatter = Callable[[Exception], str]


class Scheduler:
    """Fires saved schedules, and those that this process's code declares."""

    def __init__(
        self,
        declared: Mapping[str, ScheduleDefinition],
        format_error: ErrorFormatter,
        blocked_delay: float = BLOCKED_DELAY_SECONDS,
    ) -> None:
        self._declared = {
            sync.compute_fingerprint(definition): definition for definition in declared.values()
        }
        self._format_error, self._blocked_delay = format_error, blocked_delay
        self._delayed_until: dict[str, float] = {}
        #: When there may be something to do, as of the last pass.
        self.next_due: float | None = None

    def fire_due(self) -> int:
        """Fire the due schedules, and return how many advanced to their next time."""
        now = clock.now()
        self._delayed_until = {
            name: until for name, until in self._delayed_until.items() if until > now
        }
        upcoming = queries.list_upcoming(self._declared, self._delayed_until, SCHEDULES_PER_PASS)
        due = [entry for entry in upcoming if entry.next_run_at <= now + ROUNDING_SECONDS]
        fired = self._fire_in_bulk([entry.name for entry in due if _can_fire_in_bulk(entry)])
        for name in (entry.name for entry in due if entry.name not in fired):
            db.run_in_transaction(partial(self._fire_one, name))
        advanced_count = sum(entry.name not in self._delayed_until for entry in due)
        next_time = next((entry.next_run_at for entry in upcoming[len(due) :]), None)
        self.next_due = now if advanced_count or len(due) == SCHEDULES_PER_PASS else next_time
        return advanced_count

    def get_wake_time(self) -> float:
        """Return when `fire_due` should next be called, or infinity."""
        return min(self.next_due or math.inf, *self._delayed_until.values(), math.inf)

    def _fire_in_bulk(self, names: Sequence[str]) -> set[str]:
        """Fire all of `names` or none. After a failure, firing each one finds the cause."""
        if len(names) > 1:
            with suppress(Exception):
                db.run_in_transaction(partial(self._fire_schedules, names))
                return set(names)
        return set()

    def _fire_one(self, name: str) -> None:
        try:
            self._fire_schedules([name])
        except Exception as error:
            # Key functions, middleware and receivers are user code, and may raise anything. If the
            # database is unavailable, recording the failure raises too.
            self._record_failure(name, error)
            self._delay_schedules([name], FAILURE_DELAY_SECONDS)

    def _fire_schedules(self, names: Sequence[str]) -> None:
        locked = queries.lock_available_schedules(names)
        due = [row for row in locked if is_due(row) and self._may_fire(row)]
        busy = queries.find_busy_names(due)
        waiting = {row.name for row in due if row.name in busy and _is_catching_up(row)}
        with lock_timeout.limit_lock_wait(KEY_LOCK_TIMEOUT_MS), payloads.force_database_storage():
            self._fire_or_skip([row for row in due if row.name not in waiting], busy)
        locked_elsewhere = set(names) - {row.name for row in locked}
        self._delay_schedules(waiting | locked_elsewhere, self._blocked_delay)

    def _fire_or_skip(self, due: Sequence[Schedule], busy: set[str]) -> None:
        now, firings = clock.now(), []
        for row in due:
            if row.name in busy:
                row.skipped += 1
                sync.advance_schedule(row, now)
            else:
                definition = self._declared.get(row.fingerprint or "")
                firings += [
                    (row, _build_call(row, definition, time)) for time in _take_due_times(row, now)
                ]
        _enqueue_firings(firings)
        queries.save_firings(due)

    def _may_fire(self, row: Schedule) -> bool:
        return row.fingerprint is None or row.fingerprint in self._declared

    def _delay_schedules(self, names: Iterable[str], seconds: float) -> None:
        self._delayed_until |= dict.fromkeys(names, clock.now() + seconds)

    def _record_failure(self, name: str, error: Exception) -> None:
        if (row := queries.lock_schedule(name)) is None:
            return
        message = self._format_error(error)
        if payloads.decrypt_text(row.error or "") != message:
            logger.error("Schedule %s cannot fire: %s", name, message, exc_info=error)
        row.error, row.failed_at = payloads.encrypt_text(message), clock.now_datetime()
        queries.save_schedule(row)


def is_due(row: Schedule) -> bool:
    """Return whether the schedule's next time has come."""
    return bool(
        row.next_run_at and clock.to_seconds(row.next_run_at) <= clock.now() + ROUNDING_SECONDS
    )


def trigger_schedule(row: Schedule, definition: ScheduleDefinition | None) -> AnyResult:
    """Fire a locked schedule now.

    This replaces a scheduled time that is due, and causes no later one to be skipped.
    """
    scheduled_time = now = clock.now()
    if is_due(row) and (due_times := _list_due_times(row, now)):
        scheduled_time = due_times[0]
        sync.advance_schedule(row, scheduled_time)
    (result,) = _enqueue_firings([(row, _build_call(row, definition, scheduled_time))])
    candidates = filter(None, (row.owed_until, row.next_run_at))
    row.owed_until = max(candidates, key=clock.to_seconds, default=None)
    queries.save_schedule(row)
    return result


def _can_fire_in_bulk(due: UpcomingSchedule) -> bool:
    """A failed bulk firing is repeated, and only RayTaskBackend's tasks roll back with it."""
    if due.is_failing or due.max_firings > MAX_BULK_FIRINGS or due.backend not in task_backends:
        return False
    return isinstance(task_backends[due.backend], RayTaskBackend)


def _is_catching_up(row: Schedule) -> bool:
    """Return whether the due time waits for the last task to finish, instead of being skipped."""
    catch_up_until, due = row.owed_until, row.next_run_at
    return bool(
        catch_up_until and due and clock.to_seconds(due) <= clock.to_seconds(catch_up_until)
    )


def _take_due_times(row: Schedule, now: float) -> list[float]:
    """Return the scheduled times that fire now, and advance `row` past them."""
    due_times = _list_due_times(row, now)
    taken = due_times if row.overlap else due_times[:1]
    if len(taken) < len(due_times):
        row.owed_until = clock.to_datetime(due_times[-1])
    sync.advance_schedule(row, taken[-1] if taken else now)
    return taken


def _list_due_times(row: Schedule, now: float) -> list[float]:
    """Return the times that are not missed, or the latest `catch_up` times if those are more."""
    assert row.next_run_at
    first, starts_at = clock.to_seconds(row.next_run_at), clock.to_seconds(row.starts_at)
    times = sync.get_timing(row).list_latest_times(row.catch_up, first, now, starts_at)
    count = max(row.catch_up, sum(time >= now - MISSED_AFTER_SECONDS for time in times))
    return times[-count:] if count else []


def _build_call(
    row: Schedule, definition: ScheduleDefinition | None, scheduled_time: float
) -> Call:
    route = {key: getattr(row, key) for key in registry.ROUTE_FIELDS}
    task = definition.task if definition else load_task(row.task_name, row.options, **route)
    # Key functions take decoded values. One that cannot be decoded fails the task, as usual.
    text = definition.input if definition else sync.load_input(row)
    args, kwargs = codec.restore(text, is_strict=False)
    scheduled_task = declarations.extend_task(
        task, columns={"schedule_name": row.name, "scheduled_for": scheduled_time}
    )
    return scheduled_task, args, kwargs


def _enqueue_firings(firings: Sequence[tuple[Schedule, Call]]) -> list[AnyResult]:
    results, now = enqueue_many(call for _, call in firings), clock.now_datetime()
    for (row, _), result in zip(firings, results, strict=True):
        row.last_task_id = parse_public_id(result.id)[0] or None
        row.last_run_at, row.error, row.failed_at = now, None, None
    return results
