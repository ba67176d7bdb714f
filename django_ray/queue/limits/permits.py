"""Accounting for rate limits, with one permit for each task start.

A permit is unspent from when it is issued until its task's start is known. It is then spent, and
counts until one period after that start.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from django_ray import db
from django_ray.db import bulk
from django_ray.db.dialects import CLAIMED_SQL, READY_SQL, TASK_TABLE, Dialect
from django_ray.models import RateLimitPermit
from django_ray.queue.limits import wakeups
from django_ray.utils import clock

PERMIT_TABLE = "django_ray_permit"
QUEUE_PREFIX = "queue:"
# On a busy machine, a task's code may begin this long after the start time that its runner
# recorded.
START_MARGIN_SECONDS = 0.05


class Permit(NamedTuple):
    """The values of a new RateLimitPermit row."""

    key: str
    task_id: int
    period: float
    cost: float | None = None


class PermitUsage(NamedTuple):
    """The permits that count against the rate limit of one key."""

    unspent_count: int
    total_cost: float
    next_expiry: float | None
    # That of the spent permit that expires last.
    period: float | None


def build_usage_columns(sql: Dialect, key: str) -> str:
    """Return the SQL columns of the PermitUsage of `key`."""
    unspent = f"FROM {PERMIT_TABLE} WHERE key = {key} AND expires_at IS NULL"
    spent = f"FROM {PERMIT_TABLE} WHERE key = {key} AND expires_at > {sql.to_timestamp('%(now)s')}"
    cost = "coalesce(sum(coalesce(cost, 1)), 0)"
    # By id, since SQLite would scan the table if one key had most of the permits.
    by_id = f"FROM {PERMIT_TABLE} WHERE {sql.match_subquery('id', f'SELECT id {unspent}')}"
    return f"""(SELECT count(*) {unspent}), (SELECT {cost} {by_id}) + (SELECT {cost} {spent}),
        (SELECT {sql.to_epoch_seconds("expires_at")} {spent} ORDER BY expires_at LIMIT 1),
        (SELECT period {spent} ORDER BY expires_at DESC LIMIT 1)"""


def issue_permits(permits: Sequence[Permit]) -> None:
    """Insert `permits`, unspent."""
    bulk.insert_rows(RateLimitPermit, [permit._asdict() for permit in permits])


def spend_permits(start_times: Mapping[int, float]) -> None:
    """Start the period of the tasks' permits. `start_times` has their actual starts by task id."""
    if not start_times:
        return
    sql, now = db.get_dialect(), clock.now()
    latest = [
        {"id": pk, "at": max(time, min(time + START_MARGIN_SECONDS, now))}
        for pk, time in start_times.items()
    ]
    rows = db.execute_prepared(
        f"""UPDATE {PERMIT_TABLE} SET expires_at = {sql.to_timestamp("start.at + period")}
        FROM {sql.unpack_json_rows("starts", "start", id="bigint", at="float8")}
        WHERE {sql.match_by_index("task_id", "start.id")}
            AND {sql.to_epoch_seconds("expires_at")} IS NULL RETURNING key""",
        starts=db.to_json(latest),
    )
    # Admission sets each key's timer to its next expiry.
    wakeups.wake_keys(key for (key,) in rows if not key.startswith(QUEUE_PREFIX))


def change_period(key: str, seconds: float) -> None:
    """Make the permits of `key` count for `seconds` from their starts."""
    sql = db.get_dialect()
    expiry = sql.to_timestamp(f"{sql.to_epoch_seconds('expires_at')} - period + %(seconds)s")
    unlocked = f"SELECT id FROM {PERMIT_TABLE} WHERE key = %(key)s {sql.skip_locked}"
    db.execute_with_index_scans(
        f"""UPDATE {PERMIT_TABLE} SET period = %(seconds)s, expires_at = {expiry}
        WHERE {sql.match_subquery("id", unlocked)} AND period <> %(seconds)s""",
        key=key,
        seconds=seconds,
    )


def revoke_unspent(task_ids: Sequence[int]) -> None:
    """Delete the permits of admitted tasks that will no longer start."""
    among = db.get_dialect().match_json_list("task_id", "ids")
    db.execute_with_index_scans(
        f"DELETE FROM {PERMIT_TABLE} WHERE {among} AND expires_at IS NULL", ids=db.to_json(task_ids)
    )


def spend_orphaned_permits() -> None:
    """Spend the unspent permits of tasks that are no longer ready or claimed.

    A task can be postponed, paused, lost or deleted without an update to its permit.
    """
    sql = db.get_dialect()
    may_start = f"""SELECT 1 FROM {TASK_TABLE} WHERE id = permit.task_id AND (state IN {CLAIMED_SQL}
        OR {READY_SQL} AND permit.key NOT LIKE '{QUEUE_PREFIX}%%')"""
    orphans = f"""SELECT id FROM {PERMIT_TABLE} AS permit WHERE expires_at IS NULL
        AND ({may_start}) IS NULL {sql.skip_locked}"""
    db.execute_with_index_scans(
        f"""UPDATE {PERMIT_TABLE} SET expires_at = {sql.to_timestamp("%(now)s + period")}
        WHERE {sql.match_subquery("id", orphans)}""",
        now=clock.now(),
    )


def delete_expired_permits(batch_size: int) -> int:
    """Delete up to `batch_size` expired permits, and return their count."""
    sql = db.get_dialect()
    expired = f"""SELECT id FROM {PERMIT_TABLE} WHERE expires_at <= {sql.to_timestamp("%(now)s")}
        LIMIT %(batch)s {sql.skip_locked}"""
    statement = f"DELETE FROM {PERMIT_TABLE} WHERE {sql.match_subquery('id', expired)} RETURNING id"
    return len(db.run_query(statement, now=clock.now(), batch=batch_size))
