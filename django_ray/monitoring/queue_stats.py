"""Counts of unfinished tasks and dead letters, and statistics of the database server."""

from typing import NamedTuple

from django_ray import db, states
from django_ray.db.dialects import READY_SQL, TASK_TABLE
from django_ray.db.skip_scan import build_ordered_equality, build_skip_scan
from django_ray.monitoring.task_search import FAILED_CONDITION, LISTED_CONDITION
from django_ray.queue.limits.overrides import match_scope

# The oldest wait is read from this many rows at the head of each group. Reading every row would
# cost ten times more.
HEAD_ROW_COUNT = 1000
# The size of a larger group is estimated, so that no backlog makes the query slow.
EXACT_BELOW = 100_000
# The number of id ranges that an estimate samples, and the number of ids in each.
STRETCHES, STRETCH = 500, 40
# A task that a worker could not start comes due again within a minute, so it is among these.
_DUE_SOONEST_SQL = f"""SELECT id, name, unknown_since, error_class FROM {TASK_TABLE}
    WHERE hold = 'deferred'
    ORDER BY due_at LIMIT {HEAD_ROW_COUNT}"""


class ReadyGroup(NamedTuple):
    """The ready tasks of one queue, pool and priority."""

    queue: str
    pool: str
    size: int
    oldest_due: float


class LimitKeyUsage(NamedTuple):
    """How many tasks hold a limit key's slots, how many wait, and the newest task's id."""

    key: str
    holding: int
    waiting: int
    newest: int


class WaitingRunStats(NamedTuple):
    """The number of runs that wait for an operator or a signal."""

    size: int
    # The id of the oldest run, and the earliest enqueue time.
    run: int
    since: float


class ServerStats(NamedTuple):
    """PostgreSQL's connection usage, and its oldest transaction that blocks vacuum."""

    connections: int
    max_connections: int
    is_read_only: bool
    oldest_pid: int | None
    oldest_seconds: float | None


def list_ready_groups() -> list[ReadyGroup]:
    """Return the size and oldest due time of each group of ready tasks."""
    same_priority = build_ordered_equality("priority", "ready.priority")

    def select_in_group(columns: str, limit: int, order: str = "priority DESC, id") -> str:
        return f"""SELECT {columns} FROM {TASK_TABLE} WHERE {READY_SQL}
            AND queue_name = ready.queue_name
            AND pool = ready.pool AND {same_priority} ORDER BY {order} LIMIT {limit}"""

    rows = db.execute_with_index_scans(
        f"""SELECT queue_name, pool, priority, ({select_in_group("id", 1)}),
            ({select_in_group("id", 1, "priority, id DESC")}),
            (SELECT count(*) FROM ({select_in_group("1", EXACT_BELOW)}) AS counted),
            (SELECT {db.get_dialect().to_epoch_seconds("min(due_at)")}
                FROM ({select_in_group("due_at", HEAD_ROW_COUNT)}) AS head)
        FROM ({build_skip_scan(TASK_TABLE, READY_SQL, ("queue_name", "pool", "priority DESC"))})
            AS ready"""
    )
    return [
        ReadyGroup(
            queue,
            pool.removesuffix(states.FAIR_POOL_SUFFIX),
            size if size < EXACT_BELOW else _estimate_group_size(queue, pool, *id_range),
            oldest,
        )
        for queue, pool, *id_range, size, oldest in rows
    ]


def _estimate_group_size(queue: str, pool: str, priority: int, first_id: int, last_id: int) -> int:
    """Estimate the size of a large group by sampling evenly spaced ranges of its ids."""
    step = max(STRETCH, (last_id - first_id + 1) // STRETCHES)
    starts = range(first_id, last_id + 1, step)
    ((match_count,),) = db.execute_with_index_scans(
        f"""SELECT sum((SELECT count(*) FROM {TASK_TABLE} WHERE {READY_SQL}
        AND queue_name = %(queue)s
            AND pool = %(pool)s AND priority = %(priority)s
            AND id >= id_range.start AND id < id_range.start + {STRETCH}))
        FROM {db.get_dialect().unpack_json_rows("starts", "id_range", start="bigint")}""",
        queue=queue,
        pool=pool,
        priority=priority,
        starts=db.to_json([{"start": start} for start in starts]),
    )
    sampled_count = sum(min(STRETCH, last_id + 1 - start) for start in starts)
    return max(EXACT_BELOW, round(int(match_count) * (last_id - first_id + 1) / sampled_count))


def count_non_ready_tasks() -> list[tuple[str, str, int]]:
    """Return (queue, state or hold, count) for held, waiting, claimed and failed tasks."""
    listed_queries = [
        f"""SELECT queue_name, CASE WHEN hold = '' THEN state ELSE hold END, count(*)
        FROM {TASK_TABLE}
        WHERE {LISTED_CONDITION} AND state = '{state}' GROUP BY state, hold, name, queue_name"""
        for state in ("QUEUED", "WAITING")
    ]
    dead_letter_query = (
        f"SELECT queue_name, 'FAILED', count(*) FROM {TASK_TABLE} "
        f"WHERE {FAILED_CONDITION} AND cause_id IS NULL"
    )
    claimed_queries = [
        f"SELECT queue_name, 'RUNNING', count(*) FROM {TASK_TABLE} WHERE state = '{state}' "
        f"GROUP BY 1"
        for state in states.CLAIMED_STATES
    ]
    return db.execute_with_index_scans(
        " UNION ALL ".join([*listed_queries, *claimed_queries, f"{dead_letter_query} GROUP BY 1"])
    )


def count_claimed_tasks() -> list[tuple[int, str, int]]:
    """Return (worker id, task name, count) for claimed tasks."""
    return db.execute_with_index_scans(
        " UNION ALL ".join(
            f"""SELECT worker_id, name, count(*) FROM {TASK_TABLE} WHERE state = '{state}'
            GROUP BY worker_id, name"""
            for state in states.CLAIMED_STATES
        )
    )


def count_unknown_tasks() -> list[tuple[str, int]]:
    """Return (task name, count) for tasks that wait for a worker that has their code."""
    return db.execute_with_index_scans(
        f"""SELECT name, count(*) FROM ({_DUE_SOONEST_SQL}) AS soonest
        WHERE unknown_since IS NOT NULL
        GROUP BY name ORDER BY name"""
    )


def count_deferred_by_error(error_class: str) -> tuple[int, int]:
    """Return the number of tasks deferred after `error_class`, and the oldest one's id."""
    ((count, oldest),) = db.execute_with_index_scans(
        f"""SELECT count(*), min(id) FROM ({_DUE_SOONEST_SQL}) AS soonest
        WHERE error_class = %(error_class)s""",
        error_class=error_class,
    )
    return count, oldest


def get_waiting_run_stats() -> tuple[WaitingRunStats, WaitingRunStats]:
    """Return statistics of paused runs, and of waits for a signal that have no timeout."""
    conditions = {
        "id": "kind = 'run' AND paused AND parent_id IS NULL",
        "parent_id": "kind = 'signal' AND expires_at IS NULL",
    }
    aggregates = ", ".join(
        f"count(*) FILTER (WHERE {condition}), min({id_column}) FILTER (WHERE {condition}), "
        + db.get_dialect().to_epoch_seconds(f"min(enqueued_at) FILTER (WHERE {condition})")
        for id_column, condition in conditions.items()
    )
    (row,) = db.execute_with_index_scans(
        f"SELECT {aggregates} FROM {TASK_TABLE} WHERE state = 'WAITING' AND phase IS NOT NULL"
    )
    return WaitingRunStats(*row[:3]), WaitingRunStats(*row[3:])


def list_limit_key_usage(limit: int, owner: str | None = None) -> list[LimitKeyUsage]:
    """Return the usage of up to `limit` limit keys, those with the most waiting tasks first."""
    rows = db.execute_with_index_scans(
        f"""SELECT limit_key, count(*) FILTER (WHERE hold = ''),
            count(*) FILTER (WHERE hold = 'limited'), max(id)
        FROM {TASK_TABLE} WHERE limit_key IS NOT NULL AND finished_at IS NULL
            AND hold IN ('', 'limited') AND {match_scope("limit_key") if owner else "true"}
        GROUP BY limit_key ORDER BY 3 DESC, 1 LIMIT %(limit)s""",
        scope=owner,
        limit=limit,
    )
    return [LimitKeyUsage(*row) for row in rows]


def list_unique_key_holders(task: str | None, key: str | None, now: float, limit: int) -> list[int]:
    """Return the ids of tasks whose unique key would reject a duplicate at the time `now`."""
    expiry = f"{db.get_dialect().to_epoch_seconds('finished_at')} + unique_for"
    rows = db.execute_with_index_scans(
        f"""SELECT id FROM {TASK_TABLE} WHERE unique_slot IS NOT NULL
            AND (finished_at IS NULL OR {expiry} > %(now)s)
            {"" if task is None else "AND name = %(task)s"}
            {"" if key is None else "AND unique_key = %(key)s"}
        ORDER BY name, unique_key LIMIT %(limit)s""",
        task=task,
        key=key,
        now=now,
        limit=limit,
    )
    return [pk for (pk,) in rows]


def get_server_stats() -> ServerStats:
    """Return PostgreSQL's statistics. A transaction blocks vacuum if it has a snapshot or wrote."""
    (row,) = db.run_query(
        """SELECT (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL AND usesysid > 0),
            current_setting('max_connections')::int
                - current_setting('superuser_reserved_connections')::int,
            current_setting('transaction_read_only')::bool, oldest.pid, oldest.seconds
        FROM (SELECT 1) AS one LEFT JOIN (
            SELECT pid, date_part('epoch', clock_timestamp() - xact_start) AS seconds
            FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
                AND backend_type = 'client backend' AND xact_start IS NOT NULL
                AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL)
            ORDER BY xact_start LIMIT 1) AS oldest ON true"""
    )
    return ServerStats(*row)
