"""Aggregate attempt counts into rollups by minute, hour and worker, and query them.

Aggregation moves rows in one transaction, and a reader selects rollups and attempt counts in one
statement, so each attempt is counted exactly once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from django_ray import db
from django_ray.db import commits
from django_ray.db.dialects import format_sql_list
from django_ray.models import AttemptCount, Rollup, Worker, WorkerRollup
from django_ray.states import CRASH_ENDINGS, Ending
from django_ray.utils import clock

ATTEMPT_COUNT_TABLE, ROLLUP_TABLE, WORKER_ROLLUP_TABLE = (
    "django_ray_tally",
    "django_ray_rollup",
    "django_ray_worker_rollup",
)
MINUTE, HOUR, DAY = 60, 3600, 86400
HISTORY_SECONDS = 35 * DAY
FAILURE_ENDINGS = (Ending.FAILED, Ending.TIMED_OUT, *CRASH_ENDINGS)
BATCH_SIZE = 5000


class Tier(NamedTuple):
    """A rollup granularity: the length of its periods, its grouping and its retention."""

    id: int
    seconds: int
    by_task: bool
    retention_seconds: float


# This tier has a single period, which starts at the epoch and never ends.
LIFETIME = Tier(0, 2**40, True, math.inf)
QUEUE_MINUTES = Tier(1, MINUTE, False, 3 * DAY + HOUR)
QUEUE_HOURS = Tier(2, HOUR, False, HISTORY_SECONDS + DAY)
TASK_MINUTES = Tier(3, MINUTE, True, 7 * HOUR)
TASK_HOURS = Tier(4, HOUR, True, HISTORY_SECONDS + DAY)
TIERS = (LIFETIME, QUEUE_MINUTES, QUEUE_HOURS, TASK_MINUTES, TASK_HOURS)

_KEY_COLUMNS = "tier, start, queue_name, name, ending, state, bucket"
_SUM_COLUMNS = ("count", "run_seconds", "wait_seconds")
# An index entry has a maximum size, and one long name must not fail every aggregation.
_TRUNCATED_NAME = "substr(name, 1, 400)"
_WORKER_COLUMNS = f"""worker_id,
    CASE WHEN ending = '{Ending.SUCCEEDED}' THEN count ELSE 0 END AS successes,
    CASE WHEN ending IN {format_sql_list(FAILURE_ENDINGS)} THEN count ELSE 0 END AS failures"""


class AttemptTotals(NamedTuple):
    """Totals of the attempts in the group `key` with the same ending, state and run time bucket."""

    key: tuple[str | int, ...]
    ending: str
    state: str
    bucket: int
    attempts: int
    run_seconds: float
    wait_seconds: float


def group_totals[Key](
    totals: Iterable[AttemptTotals], get_key: Callable[[AttemptTotals], Key]
) -> dict[Key, list[AttemptTotals]]:
    """Group `totals` by `get_key`. A key that does not occur maps to an empty list."""
    groups = defaultdict(list)
    for entry in totals:
        groups[get_key(entry)].append(entry)
    return groups


def aggregate_attempt_counts(batch: int = BATCH_SIZE) -> int:
    """Move the oldest `batch` attempt count rows into the rollups; return how many moved."""
    if not db.execute_with_index_scans(f"SELECT id FROM {ATTEMPT_COUNT_TABLE} ORDER BY id LIMIT 1"):
        return 0
    return db.run_in_transaction(lambda: _aggregate_batch(batch))


def _aggregate_batch(batch: int) -> int:
    dialect = db.get_dialect()
    oldest_query = (
        f"SELECT id FROM {ATTEMPT_COUNT_TABLE} ORDER BY id LIMIT %(batch)s {dialect.skip_locked}"
    )
    ids = [pk for (pk,) in db.execute_with_index_scans(oldest_query, batch=batch)]
    in_batch, params = dialect.match_json_list("id", "ids"), {"ids": db.to_json(ids)}
    by_minute = f"""SELECT start, queue_name, name, ending, state, bucket,
        {", ".join(f"sum({column}) AS {column}" for column in _SUM_COLUMNS)}
        FROM ({_build_attempt_counts_query(in_batch)}) AS counts GROUP BY 1, 2, 3, 4, 5, 6"""
    tiers = " UNION ALL ".join(
        f"SELECT {tier.id} AS id, {tier.seconds} AS seconds, {tier.by_task} AS by_task"
        for tier in TIERS
    )
    # Concurrent aggregations write rows in the same order, so they cannot deadlock.
    db.execute_with_index_scans(
        f"""INSERT INTO {ROLLUP_TABLE} ({_KEY_COLUMNS}, {", ".join(_SUM_COLUMNS)})
        SELECT tier.id, start / seconds * seconds, queue_name,
            CASE WHEN by_task THEN name ELSE '' END, ending, state, bucket, {_build_sum_list()}
        FROM ({by_minute}) AS counts CROSS JOIN ({tiers}) AS tier WHERE true
        GROUP BY 1, 2, 3, 4, 5, 6, 7 ORDER BY 1, 2, 3, 4, 5, 6, 7
        ON CONFLICT ({_KEY_COLUMNS}) DO UPDATE
            SET {_build_increments(ROLLUP_TABLE, _SUM_COLUMNS)}""",
        **params,
    )
    db.execute_with_index_scans(
        f"""INSERT INTO {WORKER_ROLLUP_TABLE} (worker_id, succeeded, failed)
        SELECT worker_id, sum(successes), sum(failures)
        FROM (SELECT {_WORKER_COLUMNS} FROM {ATTEMPT_COUNT_TABLE} WHERE {in_batch}) AS counts
        WHERE worker_id IS NOT NULL GROUP BY 1 ORDER BY 1
        ON CONFLICT (worker_id) DO UPDATE
            SET {_build_increments(WORKER_ROLLUP_TABLE, ("succeeded", "failed"))}""",
        **params,
    )
    db.execute_with_index_scans(f"DELETE FROM {ATTEMPT_COUNT_TABLE} WHERE {in_batch}", **params)
    return len(ids)


def delete_expired_rollups(batch: int = BATCH_SIZE) -> int:
    """Delete up to `batch` expired rollups, returning the count, and deleted workers' rows."""
    dialect = db.get_dialect()
    is_expired = " OR ".join(
        f"tier = {tier.id} AND start < {int(clock.now() - tier.retention_seconds)}"
        for tier in TIERS
        if tier is not LIFETIME
    )
    expired_query = (
        f"SELECT id FROM {ROLLUP_TABLE} WHERE {is_expired} LIMIT %(batch)s {dialect.skip_locked}"
    )
    deleted = db.run_query(
        f"DELETE FROM {ROLLUP_TABLE} WHERE {dialect.match_subquery('id', expired_query)} "
        f"RETURNING id",
        batch=batch,
    )
    db.run_query(
        f"""DELETE FROM {WORKER_ROLLUP_TABLE} WHERE NOT EXISTS (
        SELECT 1 FROM {Worker._meta.db_table} WHERE id = worker_id)"""
    )
    return len(deleted)


def delete_queue_metrics(names: Collection[str]) -> None:
    """Remove temporary queues from all metrics."""
    # Attempt counts first: an aggregation that has locked some of them commits before the rollups
    # are deleted.
    with db.atomic():
        db.get_queryset(AttemptCount).filter(queue_name__in=names).delete()
        db.get_queryset(Rollup).filter(queue_name__in=names).delete()


def get_window_start(seconds: float, *, by_task: bool) -> int:
    """Return the start of a window of `seconds` that ends now, rounded down to its resolution."""
    step = get_resolution(seconds, by_task=by_task)
    return int((clock.now() - seconds) // step * step)


def get_resolution(seconds: float, *, by_task: bool) -> int:
    """Return MINUTE if minute rollups are retained for a window of `seconds`, otherwise HOUR."""
    minutes = TASK_MINUTES if by_task else QUEUE_MINUTES
    return MINUTE if seconds <= minutes.retention_seconds - HOUR else HOUR


def get_totals(
    since: int,
    *,
    step: int | None = None,
    by_task: bool = False,
    queue: str | None = None,
    task: str | None = None,
) -> list[AttemptTotals]:
    """Return totals from `since` on, keyed by interval index if `step`, then name if `by_task`."""
    needs_task_tier = by_task or task is not None
    minutes, hours = (TASK_MINUTES, TASK_HOURS) if needs_task_tier else (QUEUE_MINUTES, QUEUE_HOURS)
    if step and (step % HOUR or since % HOUR):
        ranges = [f"tier = {minutes.id} AND start >= {since}"]
    else:
        ranges = _build_tier_ranges(since, minutes, hours)
    keys = [*([f"(start - {since}) / {step}"] if step else []), *(["name"] if by_task else [])]
    return _query_totals(keys, ranges, since, queue, task)


def get_lifetime_totals() -> list[AttemptTotals]:
    """Return the totals of all attempts ever recorded, keyed by queue and task."""
    return _query_totals(["queue_name", "name"], [f"tier = {LIFETIME.id}"], 0, None, None)


def count_outcomes(starts: Sequence[int], queue: str | None) -> list[tuple[int, int]]:
    """Return (succeeded, failed) counts from each timestamp in `starts` until now."""

    def build_rows_query(since: int) -> str:
        ranges = _build_tier_ranges(since, QUEUE_MINUTES, QUEUE_HOURS)
        return _build_rows_query(ranges, since, queue, None)

    windows = " UNION ALL ".join(
        f"""SELECT {index} AS position, ending, sum(count) AS count
        FROM ({build_rows_query(since)}) AS source
        GROUP BY ending"""
        for index, since in enumerate(starts)
    )
    counts = {
        (index, ending): int(count) for index, ending, count in db.run_query(windows, queue=queue)
    }
    return [
        (
            counts.get((index, Ending.SUCCEEDED), 0),
            sum(counts.get((index, failure), 0) for failure in FAILURE_ENDINGS),
        )
        for index in range(len(starts))
    ]


def count_worker_outcomes(
    ids: Collection[int], *, since_reset: bool = True
) -> dict[int, tuple[int, int]]:
    """Return (succeeded, failed) counts by worker id, omitting workers that have no rows."""
    in_workers = db.get_dialect().match_json_list("worker_id", "ids")
    reset_columns = "succeeded - succeeded_at_reset, failed - failed_at_reset"
    rows = db.run_query(
        f"""SELECT worker_id, sum(successes), sum(failures) FROM (
            SELECT {_WORKER_COLUMNS} FROM {ATTEMPT_COUNT_TABLE} WHERE {in_workers}
            UNION ALL SELECT worker_id, {reset_columns if since_reset else "succeeded, failed"}
            FROM {WORKER_ROLLUP_TABLE} WHERE {in_workers}
        ) AS counts GROUP BY worker_id""",
        ids=db.to_json(list(ids)),
    )
    return {pk: (int(succeeded), int(failed)) for pk, succeeded, failed in rows}


def reset_worker_outcomes(worker_id: int) -> None:
    """Reset a worker's counts after the caller commits: aggregation needs the row's lock."""
    commits.run_after_commit(lambda: _write_reset(worker_id))


def _write_reset(worker_id: int) -> None:
    succeeded, failed = count_worker_outcomes([worker_id], since_reset=False).get(worker_id, (0, 0))
    with db.atomic():
        db.get_queryset(WorkerRollup).bulk_create(
            [
                WorkerRollup(
                    worker_id=worker_id, succeeded_at_reset=succeeded, failed_at_reset=failed
                )
            ],
            update_conflicts=True,
            unique_fields=["worker_id"],
            update_fields=["succeeded_at_reset", "failed_at_reset"],
        )


def _build_tier_ranges(since: int, minutes: Tier, hours: Tier) -> list[str]:
    """Cover the time from `since` with the fewest rows: minutes to the next hour, then hours."""
    hour = math.ceil(since / HOUR) * HOUR
    return [
        f"tier = {minutes.id} AND start >= {since} AND start < {hour}",
        f"tier = {hours.id} AND start >= {hour}",
    ]


def _query_totals(
    keys: list[str], ranges: list[str], since: int, queue: str | None, task: str | None
) -> list[AttemptTotals]:
    groups = ", ".join([*keys, "ending", "state", "bucket"])
    rows = db.run_query(
        f"""SELECT {groups}, {_build_sum_list()}
        FROM ({_build_rows_query(ranges, since, queue, task)}) AS source
        GROUP BY {groups}""",
        queue=queue,
        task=task,
    )
    return [
        AttemptTotals(tuple(key), ending, state, bucket, int(count), run_seconds, wait_seconds)
        for *key, ending, state, bucket, count, run_seconds, wait_seconds in rows
    ]


def _build_rows_query(ranges: list[str], since: int, queue: str | None, task: str | None) -> str:
    """Return a query for `ranges` of the rollups, plus the attempt counts not yet aggregated."""
    filters = "" if queue is None else " AND queue_name = %(queue)s"
    filters += "" if task is None else f" AND {_TRUNCATED_NAME} = substr(%(task)s, 1, 400)"
    columns = f"start, queue_name, name, ending, state, bucket, {', '.join(_SUM_COLUMNS)}"
    pending_query = _build_attempt_counts_query(
        f"at >= {db.get_dialect().to_timestamp(str(since))}{filters}"
    )
    rollup_queries = [
        f"SELECT {columns} FROM {ROLLUP_TABLE} WHERE {where}{filters}" for where in ranges
    ]
    return " UNION ALL ".join([pending_query, *rollup_queries])


def _build_attempt_counts_query(where: str) -> str:
    """Return a query for attempt counts with the columns of a rollup.

    Times are rounded to binary fractions, so their sum does not depend on the order of addition:
    Prometheus would treat a decrease in a counter's last bit as a counter reset.
    """
    dialect = db.get_dialect()
    return f"""SELECT CAST(floor({dialect.to_epoch_seconds("at")} / {MINUTE}) AS bigint) *
        {MINUTE} AS start,
        queue_name, {_TRUNCATED_NAME} AS name, ending, state, bucket, count,
        round({dialect.greatest}(run_seconds, 0) * {2**20}) / {2**20} AS run_seconds,
        round(wait_seconds * {2**10}) / {2**10} AS wait_seconds FROM {ATTEMPT_COUNT_TABLE}
            WHERE {where}"""


def _build_sum_list() -> str:
    return ", ".join(f"sum({column})" for column in _SUM_COLUMNS)


def _build_increments(table: str, columns: Sequence[str]) -> str:
    return ", ".join(f"{column} = {table}.{column} + excluded.{column}" for column in columns)
