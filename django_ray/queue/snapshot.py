"""What there is to do on all queues, read by a few index lookups."""

from functools import cache
from typing import NamedTuple

from django_ray import db
from django_ray.db.dialects import (
    CLAIMED_SQL,
    READY_SQL,
    TASK_TABLE,
    Dialect,
    unindex_text,
)
from django_ray.db.skip_scan import build_skip_scan
from django_ray.queue import cancel_requests
from django_ray.queue.claim import ORDER, build_unpaused_condition
from django_ray.queue.limits import wakeups
from django_ray.states import FAIR_POOL_SUFFIX


class QueueHead(NamedTuple):
    """The next ready task of one queue and pool."""

    queue_name: str
    pool: str
    priority: int
    id: int
    has_fairness_key: bool


class QueueSnapshot(NamedTuple):
    """What there is to do on all queues, at one moment."""

    heads: list[QueueHead]
    next_due: float | None
    next_expiry: float | None
    # When a limit key is next woken. 0 means now.
    next_wakeup: float | None
    has_limited: bool
    has_runs: bool
    has_cancel_requests: bool


def read_snapshot() -> QueueSnapshot:
    """Return the state of all queues that are not paused, by a few index lookups."""
    *heads, (_, _, limited, _, due, expiry, wakeup, runs, requests) = db.execute_prepared(
        _build_snapshot_sql(db.get_dialect())
    )
    flags = map(bool, (limited, runs, requests))
    return QueueSnapshot([_build_head(*head[:4]) for head in heads], due, expiry, wakeup, *flags)


def _build_head(queue_name: str, pool: str, priority: int, pk: int) -> QueueHead:
    runner_pool = pool.removesuffix(FAIR_POOL_SUFFIX)
    return QueueHead(queue_name, runner_pool, priority, pk, runner_pool != pool)


@cache
def _build_snapshot_sql(sql: Dialect) -> str:
    def select_first(value: str, where: str, order: str) -> str:
        return f"(SELECT {value} FROM {TASK_TABLE} WHERE {where} ORDER BY {order} LIMIT 1)"

    no_time = "CAST(NULL AS float)"
    expiring = f"expires_at IS NOT NULL AND {unindex_text('state')} NOT IN {CLAIMED_SQL}"
    heads = build_skip_scan(
        TASK_TABLE,
        READY_SQL,
        ["queue_name", "pool"],
        then_by=[ORDER],
        select="queue_name, pool, priority, id",
    )
    return f"""
        SELECT *, {no_time}, {no_time}, {no_time}, 0, 0 FROM ({heads}) AS head
        WHERE {build_unpaused_condition("head.queue_name")}
        UNION ALL
        SELECT NULL, NULL, {select_first("1", "hold = 'limited'", "limit_key")}, NULL,
            {select_first(sql.to_epoch_seconds("due_at"), "hold = 'deferred'", "due_at")},
            {select_first(sql.to_epoch_seconds("expires_at"), expiring, "expires_at")},
            {wakeups.build_next_wakeup(sql)},
            {select_first("1", "state = 'WAITING' AND phase IS NOT NULL", "id")},
            (SELECT 1 FROM {cancel_requests.TABLE} LIMIT 1)
        ORDER BY 4 NULLS LAST"""
