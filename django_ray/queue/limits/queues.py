"""The QUEUE_LIMITS setting, which applies at the claim."""

from collections.abc import Sequence
from math import inf

from django_ray import conf, db
from django_ray.db.dialects import TASK_TABLE
from django_ray.queue.limits import locks, permits
from django_ray.queue.limits.permits import QUEUE_PREFIX, Permit, PermitUsage
from django_ray.queue.records import Claim
from django_ray.utils import clock, parsing


def is_limited(claim: Claim) -> bool:
    """Return whether a limit of the task or of its queue applies to `claim`."""
    return claim.limit_key is not None or claim.queue_name in conf.get_config().queue_limits


def lock_queues(queues: Sequence[str]) -> dict[str, int]:
    """Lock these limited queues until the transaction ends, and return their free slots."""
    locks.lock_keys([QUEUE_PREFIX + queue for queue in queues], db.get_dialect().for_update)
    return {queue: _count_free_slots(queue) for queue in queues}


def get_next_queue_permit_time(queues: Sequence[str]) -> float | None:
    """Return when the rate limit of one of these queues next frees a slot."""
    limited = (queue for queue in queues if queue in conf.get_config().queue_limits)
    return min(filter(None, (_get_usage(queue)[1].next_expiry for queue in limited)), default=None)


def record_claims(claims: Sequence[Claim]) -> None:
    """Disable prefetch for claims from limited queues, and issue their rate limit permits."""
    issued = []
    for claim in claims:
        claim.solo = True
        if rate := conf.get_config().queue_limits[claim.queue_name].get("rate_limit"):
            issued.append(Permit(QUEUE_PREFIX + claim.queue_name, claim.id, rate.seconds))
    permits.issue_permits(issued)


def _count_free_slots(queue: str) -> int:
    claimed_count, usage = _get_usage(queue)
    if usage.unspent_count > claimed_count:
        permits.spend_orphaned_permits()
    limit = conf.get_config().queue_limits[queue]
    rate = limit.get("rate_limit")
    free_slots = (limit.get("concurrency_limit") or parsing.MAX_COUNT) - claimed_count
    return int(min(free_slots, rate.starts - usage.total_cost if rate else inf))


def _get_usage(queue: str) -> tuple[int, PermitUsage]:
    claimed = " + ".join(
        f"(SELECT count(*) FROM {TASK_TABLE} WHERE state = '{state}' AND queue_name = %(queue)s)"
        for state in ("RUNNING", "CANCELLING")
    )
    ((claimed_count, *usage),) = db.execute_prepared(
        f"SELECT {claimed}, {permits.build_usage_columns(db.get_dialect(), '%(key)s')}",
        queue=queue,
        key=QUEUE_PREFIX + queue,
        now=clock.now(),
    )
    return claimed_count, PermitUsage(*usage)
