"""Admitting the held tasks of limit keys: from "limited" to ready."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from django_ray import db
from django_ray.db import notifications
from django_ray.db.dialects import READY_SQL, TASK_TABLE, Dialect, unindex_text
from django_ray.db.skip_scan import build_skip_scan
from django_ray.queue import fairness
from django_ray.queue.limits import capacity, locks, overrides, permits, stopped_queues, wakeups
from django_ray.queue.limits.capacity import KeyCapacity

# A pass blocks the worker's loop, and so delays a task that is enqueued during it.
KEYS_PER_PASS, WAKEUPS_PER_PASS = 100, 250

type QueueFilter = Mapping[str, object]


class AdmitResult(NamedTuple):
    """The result of one pass of admission."""

    task_count: int = 0
    # Pairs of a limit key and a rate_limit of its tasks that cannot be parsed.
    invalid_rates: Sequence[tuple[str, str]] = ()
    # The `after` argument for the next `admit_tasks`, or "" if this pass reached the last key.
    resume_after: str = ""


class HeldTask(NamedTuple):
    """A locked candidate for admission."""

    key: str
    priority: int
    id: int
    cost: float | None
    fairness_key: str | None


def admit_woken_tasks() -> AdmitResult:
    """Make ready as many held tasks as the limits allow, for the keys that were woken."""

    def admit() -> AdmitResult:
        keys = wakeups.take_woken_keys(WAKEUPS_PER_PASS)
        return _admit_keys(keys, stopped_queues.get_filter_params()) if keys else AdmitResult()

    # No task starts before its claim, whose commit is durable.
    return db.run_in_transaction(admit, is_durable=False)


def admit_tasks(after: str = "") -> AdmitResult:
    """Like `admit_woken_tasks`, for the next keys greater than `after`.

    This finds what no wake-up names, such as the tasks of a queue that was resumed.
    """
    keys, queue_filter = _list_held_keys(after), stopped_queues.get_filter_params()
    actionable = [
        each.state.key
        for each in capacity.get_capacities(keys, queue_filter)
        if each.free_slots
        or each.must_revoke
        or each.has_orphaned_permits
        or each.new_period
        or each.has_outdated_wakeup
        or each.invalid_rate
    ]
    result = AdmitResult()
    if actionable:
        result = db.run_in_transaction(lambda: _admit_keys(actionable, queue_filter))
    return result._replace(resume_after=keys[-1] if len(keys) == KEYS_PER_PASS else "")


def _admit_keys(keys: Collection[str], queue_filter: QueueFilter) -> AdmitResult:
    sql = db.get_dialect()
    locked = locks.lock_keys(keys, sql.skip_locked)
    # The worker that holds another key's lock may have counted before the event that woke it.
    wakeups.wake_keys({*keys} - {*locked})
    capacities = capacity.get_capacities(locked, queue_filter)
    if _correct_usage(capacities, queue_filter):
        capacities = capacity.get_capacities(locked, queue_filter)
    available = {each.state.key: each for each in capacities if each.free_slots > 0}
    admitted = _select_within_cost(_lock_candidates(available, queue_filter), available)
    if admitted:
        _make_ready(admitted, available)
        notifications.notify_queue_changed()
    _update_locks(capacities, {task.key for task in admitted})
    return AdmitResult(
        len(admitted),
        [(each.state.key, each.invalid_rate) for each in capacities if each.invalid_rate],
    )


def _correct_usage(capacities: list[KeyCapacity], queue_filter: QueueFilter) -> bool:
    """Revoke slots that no task will use, and correct permits. Return whether any changed."""
    blocked = [each for each in capacities if each.must_revoke]
    head_priority = f"(SELECT priority FROM {TASK_TABLE} WHERE id = %(head)s)"
    for each in blocked:
        source = (
            overrides.build_ready_source("%(key)s")
            if each.is_paused
            else capacity.build_revocable_source(db.get_dialect(), "%(key)s", head_priority)
        )
        overrides.revoke_slots(
            f"SELECT id {source}", key=each.state.key, head=each.state.head_id, **queue_filter
        )
    if has_orphans := any(each.has_orphaned_permits for each in capacities):
        permits.spend_orphaned_permits()
    periods = {each.state.key: period for each in capacities if (period := each.new_period)}
    for key, period in periods.items():
        permits.change_period(key, period)
    return has_orphans or bool(blocked or periods)


def _lock_candidates(
    available: Mapping[str, KeyCapacity], queue_filter: QueueFilter
) -> list[HeldTask]:
    """Lock and return the next held tasks of each key."""

    def lock_rows(kind: str, quotas: list[dict[str, object]]) -> list[HeldTask]:
        if not quotas:
            return []
        rows = db.execute_prepared(
            _build_candidate_sql(db.get_dialect(), kind),
            quotas=db.to_json(quotas),
            max_quota=max(each.free_slots for each in available.values()),
            **queue_filter,
        )
        return [HeldTask(*row) for row in rows]

    unordered = {key: each for key, each in available.items() if not each.state.is_ordered}
    fair_quotas = [
        quota
        for key, each in unordered.items()
        if each.state.has_fairness_rivals
        for quota in _plan_fair_quotas(key, each.free_slots, queue_filter)
    ]
    fair = lock_rows("fair", fair_quotas)
    # If a transaction has locked the tasks that fairness chose, the oldest others go instead.
    plain_keys = unordered.keys() - {task.key for task in fair}
    plain = lock_rows(
        "plain", [{"key": key, "quota": unordered[key].free_slots} for key in plain_keys]
    )
    heads = [each.state.head_id for each in available.values() if each.state.is_ordered]
    return fair + plain + lock_rows("ordered", [{"head": head, "quota": 1} for head in heads])


@lru_cache(maxsize=1000)
def _get_shares(key: str) -> fairness.FairShares:
    """Return this process's record of how the fairness keys have used the limit `key`."""
    return fairness.FairShares()


def _plan_fair_quotas(key: str, slots: int, queue_filter: QueueFilter) -> list[dict[str, object]]:
    shares, live = _get_shares(key), stopped_queues.build_live_filter(db.get_dialect())
    backlogs = shares.list_backlogs(
        key, f"hold = 'limited' AND limit_key = %(key)s AND {live}", "1", key=key, **queue_filter
    )
    quotas = shares.plan_quotas(backlogs, slots, slots, lambda backlog: backlog.rate_cost)
    return [
        {"key": key, "priority": backlog.priority, "fairness_key": backlog.key, "quota": quota}
        for backlog, quota in quotas.items()
    ]


def _select_within_cost(
    candidates: list[HeldTask], available: Mapping[str, KeyCapacity]
) -> list[HeldTask]:
    """Return each key's candidates in order, up to the first that its rate limit cannot afford."""
    free_costs: dict[str, float] = {}
    selected = []
    for task in sorted(candidates, key=lambda task: (-task.priority, task.id)):
        cost = 1 if task.cost is None else task.cost
        if task.key not in free_costs:
            free_costs[task.key] = available[task.key].get_cost_allowance(cost)
        free_costs[task.key] -= cost
        if free_costs[task.key] >= 0:
            selected.append(task)
            if available[task.key].state.has_fairness_rivals:
                _get_shares(task.key).charge(task.fairness_key, cost)
    return selected


def _make_ready(tasks: list[HeldTask], available: Mapping[str, KeyCapacity]) -> None:
    sql = db.get_dialect()
    for can_share in (False, True):
        if ids := [task.id for task in tasks if available[task.key].can_share_slots == can_share]:
            db.execute_prepared(
                f"""UPDATE {TASK_TABLE} SET hold = '', slot = %(base)s + id
                WHERE {sql.match_json_list("id", "ids")}""",
                ids=db.to_json(ids),
                # Random, since a task may be admitted again while its earlier slot is in use.
                base=secrets.randbits(62) if can_share else None,
            )
    permits.issue_permits(
        [
            permits.Permit(task.key, task.id, rate.seconds, task.cost)
            for task in tasks
            if (rate := available[task.key].rate)
        ]
    )


def _update_locks(capacities: list[KeyCapacity], admitted_keys: set[str]) -> None:
    rows = [
        dict(zip(("set_by", "concurrency", "rate"), each.declared, strict=True))
        | {
            "key": each.state.key,
            "head": each.state.head_id if each.state.key in admitted_keys else None,
            "timer": each.wake_at,
            "yielding": each.is_yielding or None,
        }
        for each in capacities
        if each.state.key in admitted_keys or each.has_outdated_wakeup
    ]
    if rows:
        db.execute_prepared(_build_update_locks_sql(db.get_dialect()), locks=db.to_json(rows))


def _list_held_keys(after: str) -> list[str]:
    """Return the keys that have held tasks, by a skip scan of the django_ray_limited index."""
    keys = build_skip_scan(
        TASK_TABLE, "hold = 'limited'", ["limit_key"], start="limit_key > %(after)s"
    )
    rows = db.execute_prepared(f"SELECT * FROM ({keys}) AS held LIMIT {KEYS_PER_PASS}", after=after)
    return [key for (key,) in rows]


@cache
def _build_candidate_sql(sql: Dialect, kind: str) -> str:
    live = stopped_queues.build_live_filter(sql)
    queries = {
        "plain": capacity.build_held_query(sql, "given.key"),
        # If a transaction has locked the head, no later task may take its place.
        "ordered": f"""SELECT id FROM {TASK_TABLE} WHERE id = given.head
            AND {unindex_text("hold")} = 'limited'""",
        "fair": fairness.build_backlog_query(
            f"hold = 'limited' AND limit_key = given.key AND {live}"
        ),
    }
    types = {"key": "text", "head": "bigint", **fairness.QUOTA_TYPES}
    ids = sql.select_quota_ids(sql.unpack_json_rows("quotas", "given", **types), queries[kind])
    return f"""SELECT limit_key, priority, id, rate_cost, fairness_key FROM {TASK_TABLE}
        WHERE {sql.match_subquery("id", ids)}"""


@cache
def _build_update_locks_sql(sql: Dialect) -> str:
    """Return SQL that stores each key's limits, its wake-up, and the task that it must yield to."""
    types = {"key": "text", "set_by": "bigint", "concurrency": "int", "rate": "text"}
    types |= {"head": "bigint", "timer": "float8", "yielding": "bool"}
    last_ready = f"""SELECT id FROM {TASK_TABLE} AS t WHERE limit_key IS NOT NULL AND {READY_SQL}
        AND t.queue_name = head.queue_name AND t.pool = head.pool
        AND t.priority BETWEEN head.priority AND head.priority
        ORDER BY t.priority DESC, t.id DESC LIMIT 1"""
    return f"""
        UPDATE {locks.TABLE} SET set_by = updated.set_by, concurrency_limit = updated.concurrency,
            rate_limit = updated.rate, wake_at = {sql.to_timestamp("updated.timer")},
            is_yielding = updated.yielding,
            yields_to_id = CASE WHEN updated.head IS NULL THEN yields_to_id ELSE
                (SELECT ({last_ready}) FROM {TASK_TABLE} AS head WHERE head.id = updated.head) END
        FROM {sql.unpack_json_rows("locks", "updated", **types)}
        WHERE {sql.match_by_index(f"{locks.TABLE}.key", "updated.key")}"""
