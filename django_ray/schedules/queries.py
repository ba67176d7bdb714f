"""Queries on schedules. Every change locks the row, so each scheduled time fires once."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import QuerySet

from django_ray import db
from django_ray.db import bulk
from django_ray.db.dialects import TASK_TABLE
from django_ray.models import Schedule
from django_ray.utils import clock

SCHEDULE_TABLE = "django_ray_schedule"


class UpcomingSchedule(NamedTuple):
    """A schedule's next time. `max_firings` is how many missed times it may fire at once."""

    name: str
    next_run_at: float
    backend: str
    is_failing: bool
    max_firings: int


def list_upcoming(
    fingerprints: Collection[str], excluded_names: Collection[str], limit: int
) -> list[UpcomingSchedule]:
    """Return the earliest schedules that a worker with these `fingerprints` may fire."""
    sql = db.get_dialect()
    rows = db.execute_with_index_scans(
        f"""SELECT name, {sql.to_epoch_seconds("next_run_at")}, backend, error IS NOT NULL,
            CASE WHEN overlap THEN catch_up ELSE 1 END FROM {SCHEDULE_TABLE}
        WHERE next_run_at IS NOT NULL AND NOT {sql.match_json_list("name", "excluded", "text")}
            AND (fingerprint IS NULL
                OR {sql.match_json_list("fingerprint", "fingerprints", "text")})
        ORDER BY next_run_at LIMIT %(limit)s""",
        fingerprints=db.to_json(list(fingerprints)),
        excluded=db.to_json(list(excluded_names)),
        limit=limit,
    )
    return [UpcomingSchedule(*row) for row in rows]


def lock_schedule(name: str) -> Schedule | None:
    """Lock and return the schedule with this name, or None if there is none."""
    return next(iter(db.get_queryset(Schedule).select_for_update().filter(name=name)), None)


def lock_available_schedules(names: Collection[str]) -> list[Schedule]:
    """Lock and return the schedules that no other transaction has locked, earliest first."""
    rows = db.get_queryset(Schedule).filter(name__in=names).order_by("next_run_at", "pk")
    return list(rows.select_for_update(skip_locked=True))


def insert_schedules(rows: list[Schedule]) -> None:
    """Insert `rows`, except those whose name already exists."""
    db.get_queryset(Schedule).bulk_create(sorted(rows, key=str), ignore_conflicts=True)


def save_schedule(row: Schedule) -> None:
    """Save `row` to the queue's database."""
    row.save(using=db.get_alias())


def save_firings(rows: Collection[Schedule]) -> None:
    """Store the columns that change when a scheduled time is fired or skipped."""
    timing_columns = "next_run_at", "owed_until", "skipped"
    columns = "id", *timing_columns, "last_run_at", "last_task_id", "error", "failed_at"
    changes = [{name: _to_json_value(getattr(row, name)) for name in columns} for row in rows]
    bulk.update_rows(Schedule, changes, "id")


def delete_schedule(row: Schedule) -> None:
    """Delete `row` from the queue's database."""
    row.delete(using=db.get_alias())


def filter_by_names(names: Collection[str]) -> QuerySet[Schedule]:
    """Return the schedules with these names, without loading their input."""
    return db.get_queryset(Schedule).filter(name__in=names).defer("input")


def filter_failing() -> QuerySet[Schedule]:
    """Return the schedules that have an error. Paused ones keep theirs, but need no attention."""
    return db.get_queryset(Schedule).filter(error__isnull=False, paused=False).order_by("name")


def renew_leases(fingerprints: Collection[str]) -> None:
    """Record that a running worker still declares the schedules with these fingerprints."""
    sql = db.get_dialect()
    condition = sql.match_json_list("fingerprint", "fingerprints", "text")
    assignment = f"seen_at = {sql.to_timestamp('%(now)s')}"
    _update_unlocked(
        assignment, condition, fingerprints=db.to_json(list(fingerprints)), now=clock.now()
    )


def deactivate_unseen(unseen_since: float) -> None:
    """Stop the declared schedules whose lease was last renewed before `unseen_since`."""
    assignments = "seen_at = NULL, next_run_at = NULL, error = NULL, failed_at = NULL"
    _update_unlocked(
        assignments, f"seen_at < {db.get_dialect().to_timestamp('%(since)s')}", since=unseen_since
    )


def find_busy_names(rows: Collection[Schedule]) -> set[str]:
    """Return the names of the schedules that forbid overlap and whose last task is unfinished."""
    last_tasks = {
        row.name: row.last_task_id for row in rows if row.last_task_id and not row.overlap
    }
    if not last_tasks:
        return set()
    task_rows = db.execute_with_index_scans(
        f"SELECT id FROM {TASK_TABLE} WHERE {db.get_dialect().match_json_list('id', 'ids')} "
        f"AND finished_at IS NULL",
        ids=db.to_json(list(last_tasks.values())),
    )
    unfinished = {pk for (pk,) in task_rows}
    return {name for name, pk in last_tasks.items() if pk in unfinished}


def _to_json_value(value: Any) -> Any:
    return clock.to_seconds(value) if isinstance(value, datetime) else value


def _update_unlocked(assignments: str, condition: str, **params: Any) -> None:
    sql = db.get_dialect()
    unlocked = f"SELECT id FROM {SCHEDULE_TABLE} WHERE {condition} {sql.skip_locked}"
    db.run_query(
        f"UPDATE {SCHEDULE_TABLE} SET {assignments} WHERE {sql.match_subquery('id', unlocked)}",
        **params,
    )
