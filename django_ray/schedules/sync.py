"""Storing definitions as rows, and synchronizing declared schedules with the code.

During a deploy, workers run different code. A definition that the row has never had replaces the
current one immediately. One that it has had before waits until no worker renews the lease of the
current one.
"""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from django_ray import db, payloads
from django_ray.models import Schedule
from django_ray.payloads import codec, encryption
from django_ray.schedules import queries
from django_ray.schedules.definition import ScheduleDefinition
from django_ray.schedules.timing import Timing
from django_ray.tasks import row_factory
from django_ray.utils import clock

RENEWAL_INTERVAL_SECONDS = 10.0
LEASE_SECONDS = 3 * RENEWAL_INTERVAL_SECONDS
MAX_SUPERSEDED_FINGERPRINTS = 20


def get_timing(row: Schedule) -> Timing:
    """Return the timing that `row` stores."""
    return Timing(row.cron, row.every, row.timezone)


def load_arguments(row: Schedule) -> tuple[list[Any], dict[str, Any]]:
    """Return the args and kwargs that `row` stores."""
    args, kwargs = codec.loads(load_input(row))
    return args, kwargs


def load_input(row: Schedule) -> str:
    """Return the decrypted [args, kwargs] of `row` as JSON."""
    return payloads.load_json(row.input, row.input_payload_id)


def compute_fingerprint(definition: ScheduleDefinition) -> str:
    """Return a digest that changes whenever a stored value of `definition` does."""
    return row_factory.compute_digest(json.dumps(definition.get_columns()))


def advance_schedule(row: Schedule, after: float) -> None:
    """Set `next_run_at` to the first scheduled time later than `after`, or None if paused."""
    next_time = next(get_timing(row).iterate_times(after, clock.to_seconds(row.starts_at)), None)
    row.next_run_at = None if row.paused or next_time is None else clock.to_datetime(next_time)


def apply_definition(row: Schedule, definition: ScheduleDefinition, *, declared: bool) -> Schedule:
    """Copy `definition` to `row` without saving. Only a new timing resets `next_run_at`."""
    now = clock.now()
    timing_changed = get_timing(row) != definition.timing
    for column, value in definition.get_columns().items():
        setattr(row, column, value)
    row.input, row.input_payload_id = encryption.get_write_key().encrypt(definition.input), None
    row.error = row.failed_at = None
    if timing_changed or row.next_run_at is None:
        row.starts_at, row.owed_until = clock.to_datetime(now), None
        advance_schedule(row, now)
    fingerprint = compute_fingerprint(definition) if declared else None
    superseded = [old for old in (row.fingerprint, *row.superseded) if old and old != fingerprint]
    row.superseded = superseded[:MAX_SUPERSEDED_FINGERPRINTS]
    row.fingerprint, row.seen_at = fingerprint, clock.to_datetime(now) if declared else None
    return row


def is_lease_expired(row: Schedule) -> bool:
    """Return whether no worker has declared this schedule within LEASE_SECONDS."""
    return row.seen_at is None or clock.to_seconds(row.seen_at) < clock.now() - LEASE_SECONDS


def sync_schedules(declared: Mapping[str, ScheduleDefinition]) -> None:
    """Insert, replace or renew the row of each declared schedule."""
    if not declared:
        return
    rows = {row.name: row for row in queries.filter_by_names(declared)}
    missing = [entry for name, entry in declared.items() if name not in rows]
    queries.insert_schedules(
        [apply_definition(Schedule(), entry, declared=True) for entry in missing]
    )
    unchanged_fingerprints = []
    for name, row in rows.items():
        if _should_replace(declared[name], row):
            db.run_in_transaction(partial(_replace_definition, declared[name]))
        elif row.fingerprint == (fingerprint := compute_fingerprint(declared[name])):
            unchanged_fingerprints.append(fingerprint)
    if unchanged_fingerprints:
        queries.renew_leases(unchanged_fingerprints)


def _should_replace(definition: ScheduleDefinition, row: Schedule) -> bool:
    fingerprint = compute_fingerprint(definition)
    if fingerprint == row.fingerprint:
        return row.seen_at is None
    return fingerprint not in row.superseded or is_lease_expired(row)


def _replace_definition(definition: ScheduleDefinition) -> None:
    for row in queries.lock_available_schedules([definition.name]):
        if _should_replace(definition, row):
            queries.save_schedule(apply_definition(row, definition, declared=True))
