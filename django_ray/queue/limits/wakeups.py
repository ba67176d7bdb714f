"""Which limit keys may have a task to admit, so that blocked keys cost nothing.

A key is woken by an event that names it, by its timer, or by the end of the round that it yields
to. Waking only saves time: `keys.admit_tasks` visits every key in turn.
"""

from collections.abc import Iterable

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, Dialect, unindex_text
from django_ray.queue.limits import locks
from django_ray.utils import clock

TABLE = "django_ray_limit_wakeup"
_ORDER = "ORDER BY priority DESC, id"
_YIELDING = f"FROM {locks.TABLE} WHERE is_yielding IS NOT NULL ORDER BY yields_to_id"
_TIMERS = f"FROM {locks.TABLE} WHERE wake_at IS NOT NULL"
_HAS_YIELDED = f"""(SELECT 1 FROM {TASK_TABLE} WHERE id = yielding.yields_to_id
    AND {unindex_text("state")} = 'QUEUED' AND {unindex_text("hold")} = '') IS NULL"""


def wake_keys(keys: Iterable[str | None]) -> None:
    """Ask workers to admit the held tasks of `keys`, those with the most urgent task first."""
    if rows := [{"key": key} for key in set(keys) if key]:
        db.execute_prepared(
            f"""INSERT INTO {TABLE} (key, priority)
            SELECT key, coalesce({_build_top_priority("given.key")}, 0)
            FROM {db.get_dialect().unpack_json_rows("keys", "given", key="text")}""",
            keys=db.to_json(rows),
        )


def build_wake_statement(tasks: str) -> str:
    """Return an INSERT that wakes the keys of the held tasks in the table `tasks`."""
    return f"""INSERT INTO {TABLE} (key, priority) SELECT limit_key, max(priority) FROM {tasks}
        WHERE hold = 'limited' GROUP BY limit_key"""


def take_woken_keys(limit: int) -> set[str]:
    """Consume up to `limit` wake-ups of each kind, and return their keys. Needs a transaction."""
    sql = db.get_dialect()
    first = f"SELECT id FROM {TABLE} {_ORDER} LIMIT %(limit)s {sql.skip_locked}"
    named = db.execute_prepared(
        f"""DELETE FROM {TABLE} WHERE {sql.match_subquery("id", first)}
        RETURNING key, {_build_top_priority(f"{TABLE}.key")}""",
        limit=limit,
    )
    due = db.execute_prepared(
        f"""SELECT key FROM (SELECT key {_TIMERS} AND wake_at <= {sql.to_timestamp("%(now)s")}
            ORDER BY wake_at LIMIT %(limit)s) AS due
        UNION ALL SELECT key FROM (SELECT key, yields_to_id {_YIELDING} LIMIT %(limit)s) AS yielding
        WHERE {_HAS_YIELDED}""",
        limit=limit,
        now=clock.now(),
    )
    return {key for key, priority in named if priority is not None} | {key for (key,) in due}


def build_next_wakeup(sql: Dialect) -> str:
    """Return SQL for when `take_woken_keys` next has work: 0 for now, or NULL for never."""
    return f"""CAST(coalesce((SELECT 0 FROM {TABLE} {_ORDER} LIMIT 1),
        (SELECT 0 FROM (SELECT yields_to_id {_YIELDING} LIMIT 1) AS yielding WHERE {_HAS_YIELDED}),
        (SELECT {sql.to_epoch_seconds("wake_at")} {_TIMERS} ORDER BY wake_at LIMIT 1)) AS float)"""


def _build_top_priority(key: str) -> str:
    return f"""(SELECT priority FROM {TASK_TABLE} WHERE hold = 'limited' AND limit_key = {key}
        {_ORDER} LIMIT 1)"""
