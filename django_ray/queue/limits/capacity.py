"""Reading the limits and the usage of limit keys, and how many tasks they allow now."""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from functools import cache, lru_cache
from math import inf
from typing import NamedTuple

from django_ray import db
from django_ray.db.dialects import READY_SQL, TASK_TABLE, Dialect, unindex_number, unindex_text
from django_ray.queue.limits import locks, overrides, permits, stopped_queues
from django_ray.queue.limits.overrides import Override
from django_ray.queue.limits.permits import PermitUsage
from django_ray.utils import clock, parsing

# The maximum number of tasks that one key may have ahead of another key's, in one round.
MAX_READY_PER_KEY = 100
# Absorbs the rounding of fractional costs.
COST_TOLERANCE = 1e-9


class Obstacle(Enum):
    """Why the next held task of a key cannot be admitted."""

    PAUSE = auto()
    INVALID_RATE = auto()
    CONCURRENCY = auto()
    # An earlier ordered task is deferred or paused.
    ORDER = auto()
    STOPPED_QUEUE = auto()
    RATE = auto()
    # It has enough ready tasks, or yields to those of other keys.
    ROUND = auto()


class KeyState(NamedTuple):
    """A row of `_build_state_sql`, without its PermitUsage."""

    key: str
    # The held task that is next, if one may run.
    head_id: int | None
    head_cost: float
    # Held tasks at the head's priority have more than one fairness key.
    has_fairness_rivals: bool
    must_yield: bool
    used_slots: int
    ready_count: int
    # A ready task is on a stopped queue, or has a lower priority than the head.
    has_revocable_slot: bool
    newest_id: int | None
    newest_concurrency: int | None
    newest_rate: str | None
    is_ordered: bool
    # The LimitLock row.
    set_by: int
    stored_concurrency: int | None
    stored_rate: str | None
    paused_until: float
    wake_at: float | None
    is_yielding: bool


class KeyCapacity:
    """The limits that apply to one key, and what they allow now."""

    def __init__(self, state: KeyState, usage: PermitUsage, override: Override) -> None:
        self.state, self.usage, self.override = state, usage, override
        is_stored_current = state.set_by >= (state.newest_id or 0) and _is_valid(state.stored_rate)
        #: The id, concurrency_limit and rate_limit of the latest task that stated limits.
        self.declared = (
            (state.set_by, state.stored_concurrency, state.stored_rate)
            if is_stored_current
            else (state.newest_id or 0, state.newest_concurrency, state.newest_rate)
        )
        _, concurrency, rate_text = self.declared
        self.concurrency = 1 if state.is_ordered else override.concurrency_limit or concurrency
        self.invalid_rate = None if _is_valid(rate_text) else rate_text
        self.rate = _parse_rate(
            next(filter(_is_valid, filter(None, (override.rate_limit, rate_text))), None)
        )
        self.paused_until = state.paused_until if state.paused_until > clock.now() else None
        self.is_paused = override.is_paused or self.paused_until is not None
        #: The rate cost that may still be admitted.
        self.free_cost = self.rate.starts - usage.total_cost + COST_TOLERANCE if self.rate else inf
        self.obstacle = self._find_obstacle()

    def get_cost_allowance(self, first_cost: float) -> float:
        """Return the cost that may be admitted, if the next task costs `first_cost`."""
        # After a limit was lowered below a task's cost, that task gets a period to itself.
        return self.free_cost if self.usage.total_cost else max(self.free_cost, first_cost)

    @property
    def new_period(self) -> float | None:
        """The rate's period, if permits were issued for another one."""
        is_changed = self.rate and self.usage.period not in (None, self.rate.seconds)
        return self.rate.seconds if self.rate and is_changed else None

    @property
    def free_slots(self) -> int:
        """How many held tasks to consider for admission."""
        if self.obstacle or self.state.head_id is None:
            return 0
        state = self.state
        return int(
            min(
                (self.concurrency or inf) - state.used_slots,
                MAX_READY_PER_KEY - state.ready_count,
                self.get_cost_allowance(state.head_cost) / state.head_cost
                if state.head_cost
                else inf,
            )
        )

    @property
    def must_revoke(self) -> bool:
        """Whether ready tasks occupy slots that they must return."""
        state = self.state
        if self.is_paused:
            return state.ready_count > 0
        return state.has_revocable_slot and state.head_id is not None and not self.free_slots

    @property
    def has_orphaned_permits(self) -> bool:
        return self.usage.unspent_count > self.state.used_slots

    @property
    def can_share_slots(self) -> bool:
        """Whether further tasks may run in an admitted task's slot, without their own admission."""
        return not (self.rate or self.state.is_ordered or self.state.has_fairness_rivals)

    @property
    def wake_at(self) -> float | None:
        """When time alone may next let a held task in."""
        if self.state.newest_id is None:
            return None
        rate_time = self.usage.next_expiry if self.rate and not self.is_paused else None
        return min(
            filter(None, (self.paused_until, self.override.expires_at, rate_time)), default=None
        )

    @property
    def is_yielding(self) -> bool:
        return self.obstacle is Obstacle.ROUND and bool(self.state.must_yield)

    @property
    def has_outdated_wakeup(self) -> bool:
        """Whether the LimitLock row lacks the current `wake_at` or `is_yielding`."""
        state = self.state
        # The database stores microseconds.
        has_moved = abs((self.wake_at or 0) - (state.wake_at or 0)) > 1e-5
        return has_moved or self.is_yielding != bool(state.is_yielding)

    def _find_obstacle(self) -> Obstacle | None:
        state = self.state
        conditions = {
            Obstacle.PAUSE: self.is_paused,
            Obstacle.INVALID_RATE: self.invalid_rate,
            Obstacle.CONCURRENCY: state.used_slots >= (self.concurrency or inf),
            Obstacle.ORDER: state.is_ordered and state.head_id is None,
            Obstacle.STOPPED_QUEUE: state.newest_id and state.head_id is None,
            Obstacle.RATE: state.head_cost > self.get_cost_allowance(state.head_cost),
            Obstacle.ROUND: state.must_yield or state.ready_count >= MAX_READY_PER_KEY,
        }
        return next((obstacle for obstacle, holds in conditions.items() if holds), None)


def get_capacities(keys: Collection[str], queue_filter: Mapping[str, object]) -> list[KeyCapacity]:
    """Return the capacity of each key. `queue_filter` is from `stopped_queues`."""
    if not keys:
        return []
    rows = db.execute_prepared(
        _build_state_sql(db.get_dialect()),
        keys=db.to_json([{"key": key} for key in keys]),
        now=clock.now(),
        **queue_filter,
    )
    found, no_override = overrides.get_overrides(keys), Override()
    return [
        KeyCapacity(KeyState(*row[4:]), PermitUsage(*row[:4]), found.get(row[4], no_override))
        for row in rows
    ]


def build_held_query(sql: Dialect, key: str) -> str:
    """Return the query for the ids of the held tasks of `key` on live queues, in order."""
    held = f"hold = 'limited' AND limit_key = {key} AND {stopped_queues.build_live_filter(sql)}"
    return f"SELECT id FROM {TASK_TABLE} WHERE {held} ORDER BY priority DESC, id"


def build_revocable_source(sql: Dialect, key: str, min_priority: str) -> str:
    """Return the FROM and WHERE clauses for the ready tasks that should return their slots."""
    return f"""{overrides.build_ready_source(key)} AND (NOT {stopped_queues.build_live_filter(sql)}
        OR {unindex_number("priority")} < {min_priority} AND ordered IS NULL)"""


@lru_cache(maxsize=1024)
def _parse_rate(text: str | None) -> parsing.Rate | None:
    return parsing.parse_rate(text) if text else None


def _is_valid(rate_text: str | None) -> bool:
    try:
        _parse_rate(rate_text)
    except ValueError:
        return False
    return True


# This query must stay fast when the statistics say that the table is empty and all plans cost the
# same. So tasks are joined only by index, and `BETWEEN x AND x` keeps a column in an ORDER BY that
# only one index can serve.
@cache
def _build_state_sql(sql: Dialect) -> str:
    unfinished = f"FROM {TASK_TABLE} WHERE limit_key = given.key AND finished_at IS NULL"

    def select_first(hold: str, direction: str = "") -> str:
        return f"""(SELECT id {unfinished} AND hold BETWEEN '{hold}' AND '{hold}'
            ORDER BY hold {direction}, id {direction} LIMIT 1)"""

    def select_rival(comparison: str) -> str:
        return f"""(SELECT 1 FROM {TASK_TABLE} WHERE hold = 'limited' AND limit_key = given.key
            AND priority = head.priority AND fairness_key {comparison} head.fairness_key
            ORDER BY fairness_key LIMIT 1)"""

    ordered_head = f"""(SELECT id FROM {TASK_TABLE} AS oldest WHERE id = {select_first("limited")}
        AND {stopped_queues.build_live_filter(sql)}
        AND coalesce({unindex_number("id")} < {select_first("deferred")}, true)
        AND coalesce({unindex_number("id")} < {select_first("paused")}, true))"""
    is_overtaken = f"""{READY_SQL} AND limit_key <> given.key AND id > head.id
        AND queue_name = head.queue_name AND pool = head.pool AND priority = head.priority"""
    return f"""
        WITH listed AS MATERIALIZED (
            SELECT key, {select_first("limited", "DESC")} AS newest_id
            FROM {sql.unpack_json_rows("keys", "given", key="text")}),
        held AS MATERIALIZED (
            SELECT key, newest_id, newest.concurrency_limit, newest.rate_limit, newest.ordered,
                CASE WHEN newest.ordered THEN {ordered_head}
                    ELSE ({build_held_query(sql, "given.key")} LIMIT 1) END AS head_id
            FROM listed AS given
            LEFT JOIN {TASK_TABLE} AS newest ON {sql.match_by_index("newest.id", "newest_id")})
        SELECT {permits.build_usage_columns(sql, "given.key")},
            given.key, given.head_id, coalesce(head.rate_cost, 1),
            head.fairness_key IS NOT NULL AND given.ordered IS NULL
                AND coalesce({select_rival("<")}, {select_rival(">")}) IS NOT NULL,
            (SELECT {is_overtaken} FROM {TASK_TABLE} WHERE id = stored.yields_to_id),
            (SELECT count(DISTINCT coalesce(slot, -id)) {unfinished} AND hold = ''
                AND ({unindex_text("state")} <> 'WAITING' OR phase <> 'opening')),
            (SELECT count(*) {overrides.build_ready_source("given.key")}),
            (SELECT 1 {build_revocable_source(sql, "given.key", "head.priority")} LIMIT 1)
                IS NOT NULL,
            given.newest_id, given.concurrency_limit, given.rate_limit, given.ordered,
            coalesce(stored.set_by, 0), stored.concurrency_limit, stored.rate_limit,
            coalesce({sql.to_epoch_seconds("stored.paused_until")}, 0),
            {sql.to_epoch_seconds("stored.wake_at")}, stored.is_yielding
        FROM held AS given
        LEFT JOIN {TASK_TABLE} AS head ON {sql.match_by_index("head.id", "given.head_id")}
        LEFT JOIN {locks.TABLE} AS stored ON {sql.match_by_index("stored.key", "given.key")}"""
