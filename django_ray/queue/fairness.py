"""Dividing a capacity between fairness keys, by start-time fair queueing.

Each key has a virtual time: what it has consumed, divided by its weight. The key with the least
goes next. A key that had no waiting task starts from the current virtual time, so it is served at
once and has saved up nothing. The state is in memory, and each worker is fair by itself.
"""

import heapq
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, Dialect
from django_ray.db.skip_scan import build_skip_scan

# One decision compares this many keys. With more, the window moves on each time.
WINDOW_KEYS = 50
MAX_REMEMBERED_KEYS = 50_000
# Quick tasks are planned in groups of this weight.
QUANTUM = 0.02
#: The types of the columns of `given` that `build_backlog_query` and `select_quota_ids` read.
QUOTA_TYPES = {"priority": "int", "fairness_key": "text", "quota": "int"}


class Backlog(NamedTuple):
    """The waiting tasks of one fairness key, described by the first of them."""

    # The queue, or the limit key, under which they wait.
    source: str
    # None for the tasks that have no fairness key, which count as one key.
    key: str | None
    priority: int
    id: int
    name: str
    weight: float
    rate_cost: float
    # The part of the capacity's budget that the first task takes.
    size: float


class FairShares:
    """The virtual times of the keys that share one capacity."""

    def __init__(self) -> None:
        # In the order of their last use.
        self._times: dict[str | None, float] = {}
        self._weights: dict[str | None, float] = {}
        self._waiting_keys: set[str | None] = set()
        self._virtual_now = 0.0
        self._window_starts: dict[str, str] = {}

    def list_backlogs(
        self, source: str, where: str, size: str, /, **params: object
    ) -> list[Backlog]:
        """Return the next window of keys, at the top priority of the tasks that match `where`.

        `where` must select a range of a fairness index. `size` is SQL for `Backlog.size`.
        """
        statement = _build_window_sql(db.get_dialect(), where, size)

        def read_window(start: str, key_count: int) -> list[Backlog]:
            rows = db.execute_prepared(statement, start=start, key_count=key_count, **params)
            return [Backlog(source, *row) for row in rows]

        start = self._window_starts.pop(source, "")
        backlogs = read_window(start, WINDOW_KEYS)
        if start and len(backlogs) < WINDOW_KEYS:
            backlogs = [*dict.fromkeys(backlogs + read_window("", WINDOW_KEYS - len(backlogs)))]
        if len(backlogs) == WINDOW_KEYS:
            self._window_starts[source] = backlogs[-1].key or ""
        return backlogs

    def plan_quotas(
        self,
        backlogs: Sequence[Backlog],
        budget: float,
        max_count: int,
        estimate_cost: Callable[[Backlog], float],
    ) -> dict[Backlog, int]:
        """Return how many tasks to take from each of `backlogs`. Nothing is charged."""
        self._activate_keys(backlogs)
        heap = [(self._times[each.key], each.id, each) for each in backlogs]
        heapq.heapify(heap)
        quotas: dict[Backlog, int] = {}
        # A large task ends the plan if it does not fit, so that small ones cannot starve it.
        while heap and max_count > 0 and (backlog := heap[0][2]).size <= budget + 1e-6:
            count = min(
                max(1, int(min(QUANTUM, budget) / backlog.size)), max(1, max_count // len(heap))
            )
            quotas[backlog] = quotas.get(backlog, 0) + count
            budget, max_count = budget - count * backlog.size, max_count - count
            finish_time = heap[0][0] + count * estimate_cost(backlog) / backlog.weight
            heapq.heapreplace(heap, (finish_time, backlog.id, backlog))
        return quotas

    def charge(self, key: str | None, cost: float) -> None:
        """Add `cost` to what `key` has consumed. A negative cost corrects an estimate."""
        if key in self._times:
            self._times[key] += cost / self._weights[key]

    def move_to_back(self, keys: Sequence[str | None]) -> None:
        """Put `keys` behind all waiting keys, because their tasks cannot be taken now."""
        latest = max(self._times[key] for key in self._waiting_keys)
        self._times |= dict.fromkeys(keys, latest + 1e-6)

    def _activate_keys(self, backlogs: Sequence[Backlog]) -> None:
        times = self._times
        for backlog in backlogs:
            time = times.pop(backlog.key, self._virtual_now)
            was_waiting = backlog.key in self._waiting_keys
            times[backlog.key] = time if was_waiting else max(time, self._virtual_now)
            self._weights[backlog.key] = backlog.weight
        self._waiting_keys = {backlog.key for backlog in backlogs}
        earliest = min((times[key] for key in self._waiting_keys), default=0)
        self._virtual_now = max(self._virtual_now, earliest)
        if len(times) > MAX_REMEMBERED_KEYS:
            self._times = dict([*times.items()][MAX_REMEMBERED_KEYS // 2 :])
            self._weights = {key: self._weights[key] for key in self._times}


def build_backlog_query(where: str) -> str:
    """Return the query for the ids, in order, of the backlog that a row of `given` names."""
    # BETWEEN keeps the key in the ORDER BY, which then only a fairness index can serve.
    return f"""SELECT id FROM {TASK_TABLE} WHERE {where} AND fairness_key IS NOT NULL
        AND priority = given.priority
        AND fairness_key BETWEEN given.fairness_key AND given.fairness_key
        ORDER BY fairness_key, id"""


def build_backlog_columns(size: str) -> str:
    """Return the SELECT list for a Backlog without its `source`."""
    return f"""fairness_key, priority, id, name,
        CASE WHEN fairness_weight > 0 THEN fairness_weight ELSE 1 END,
        coalesce(rate_cost, 1), CAST({size} AS float)"""


@lru_cache(maxsize=64)
def _build_window_sql(sql: Dialect, where: str, size: str) -> str:
    keyed = f"{where} AND fairness_key IS NOT NULL"
    top_priority = f"""(SELECT priority FROM {TASK_TABLE} WHERE {keyed}
        ORDER BY priority DESC, fairness_key LIMIT 1)"""
    heads = build_skip_scan(
        TASK_TABLE,
        f"{keyed} AND priority = {top_priority}",
        ["fairness_key"],
        start="fairness_key >= %(start)s",
        then_by=["id"],
        select=build_backlog_columns(size),
    )
    return f"SELECT * FROM ({heads}) AS heads LIMIT %(key_count)s"
