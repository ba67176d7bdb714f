"""The ADMISSION setting, which rejects new tasks beyond a rate or a backlog size.

An enqueue only reads and inserts, so it locks no shared row.
"""

import time
from dataclasses import dataclass

from django_ray import conf, db
from django_ray.db.dialects import READY_SQL, TASK_TABLE
from django_ray.exceptions import AdmissionRejected
from django_ray.utils import clock, parsing

ADMISSION_RECORD_TABLE = "django_ray_ticket"
# The time that a backlog takes to shrink cannot be predicted.
BACKLOG_RETRY_AFTER_SECONDS = 5.0
# A larger backlog is slow to count, so its count is cached for 20 times the query's duration.
MIN_CACHED_BACKLOG, CACHE_TIME_FACTOR = 1000, 20


@dataclass
class _BacklogEstimate:
    task_count: int = 0
    valid_until: float = 0.0


_estimate = _BacklogEstimate()


def enforce_admission(task_count: int) -> None:
    """Record that `task_count` tasks are being enqueued, or raise AdmissionRejected."""
    if not task_count:
        return
    limits = conf.get_config().admission
    max_backlog, rate = limits.get("max_backlog"), limits.get("rate_limit")
    if max_backlog:
        _reject_oversized_call(
            task_count, max_backlog, f"max_backlog of {max_backlog:,}", BACKLOG_RETRY_AFTER_SECONDS
        )
        if _estimate_backlog(max_backlog) + task_count > max_backlog:
            message = f"The backlog is full: ADMISSION's max_backlog is {max_backlog:,} tasks."
            raise AdmissionRejected(message, BACKLOG_RETRY_AFTER_SECONDS)
    if rate:
        _reject_oversized_call(task_count, rate.starts, f"rate_limit of {rate}", rate.seconds)
        if retry_after := get_retry_after(rate, task_count):
            message = f"Tasks are coming too fast: ADMISSION's rate_limit is {rate}."
            raise AdmissionRejected(f"{message} Try again in {retry_after:.3g} s.", retry_after)
        _insert_records(task_count)
    _estimate.task_count += task_count


def count_backlog(limit: int) -> int:
    """Count the tasks that are due and unclaimed, up to `limit`."""
    # ORDER BY makes the planner use the partial indexes.
    counts = " + ".join(
        f"""(SELECT count(*) FROM (SELECT 1 FROM {TASK_TABLE} WHERE {where}
            ORDER BY {order} LIMIT %(limit)s) AS waiting)"""
        for where, order in ((READY_SQL, "queue_name, pool"), ("hold = 'limited'", "limit_key"))
    )
    return min(int(db.execute_with_index_scans(f"SELECT {counts}", limit=limit)[0][0]), limit)


def get_retry_after(rate: parsing.Rate, task_count: int = 1) -> float:
    """Return the seconds until `rate` allows `task_count` more tasks.

    That is when the newest record that they would displace leaves the sliding window.
    """
    rows = db.run_query(
        f"""SELECT {db.get_dialect().to_epoch_seconds("at")} FROM {ADMISSION_RECORD_TABLE}
        WHERE id <= (SELECT max(id) FROM {ADMISSION_RECORD_TABLE}) - %(remaining)s
            ORDER BY id DESC LIMIT 1""",
        remaining=rate.starts - task_count,
    )
    return max(float(rows[0][0]) + rate.seconds - clock.now(), 0) if rows else 0


def count_admitted(rate: parsing.Rate) -> int:
    """Count the tasks that were admitted in the current window of `rate`."""
    statement = (
        f"SELECT count(*) FROM {ADMISSION_RECORD_TABLE} "
        f"WHERE at > {db.get_dialect().to_timestamp('%(since)s')}"
    )
    return int(db.run_query(statement, since=clock.now() - rate.seconds)[0][0])


def reset_admission() -> None:
    """Delete all admission records, and invalidate this process's backlog estimate."""
    db.run_query(f"DELETE FROM {ADMISSION_RECORD_TABLE}")
    _invalidate_estimate()


def delete_expired_records(batch_size: int = 10_000) -> int:
    """Delete records that have left the window. Return their count if more may remain, else 0."""
    sql, rate = db.get_dialect(), conf.get_config().admission.get("rate_limit")
    # A worker may lack the ADMISSION that web processes have in their environment.
    age = rate.seconds if rate else 86400
    oldest = (
        f"SELECT id FROM {ADMISSION_RECORD_TABLE} ORDER BY id LIMIT %(batch)s {sql.skip_locked}"
    )
    rows = db.execute_with_index_scans(
        f"""DELETE FROM {ADMISSION_RECORD_TABLE} WHERE {sql.match_subquery("id", oldest)}
        AND at <= {sql.to_timestamp("%(before)s")} RETURNING id""",
        batch=batch_size,
        before=clock.now() - age,
    )
    return len(rows) if len(rows) == batch_size else 0


def _reject_oversized_call(task_count: int, maximum: int, setting: str, retry_after: float) -> None:
    if task_count > maximum:
        message = (
            f"{task_count:,} tasks at once can never pass ADMISSION's {setting}; enqueue fewer."
        )
        raise AdmissionRejected(message, retry_after)


def _estimate_backlog(limit: int) -> int:
    if (start := time.monotonic()) >= _estimate.valid_until:
        _estimate.task_count = count_backlog(limit)
        if _estimate.task_count >= MIN_CACHED_BACKLOG:
            _estimate.valid_until = start + min((time.monotonic() - start) * CACHE_TIME_FACTOR, 1)
    return _estimate.task_count


def _insert_records(task_count: int) -> None:
    db.run_query(
        f"""INSERT INTO {ADMISSION_RECORD_TABLE} (at) WITH RECURSIVE series(n) AS (
            SELECT 1 UNION ALL SELECT n + 1 FROM series WHERE n < %(task_count)s)
        SELECT {db.get_dialect().to_timestamp("%(now)s")} FROM series""",
        task_count=task_count,
        now=clock.now(),
    )


def _invalidate_estimate() -> None:
    _estimate.valid_until = 0


conf.register_cache_reset(_invalidate_estimate)
