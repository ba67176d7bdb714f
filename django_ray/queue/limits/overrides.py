"""Limits that change at run time: operators' overrides, and pauses that tasks ask for."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from django_ray import db
from django_ray.db import notifications
from django_ray.db.dialects import READY_SQL, TASK_TABLE, unindex_text
from django_ray.models import LimitOverride
from django_ray.queue.limits import locks, permits, wakeups
from django_ray.utils import clock


class Scope(NamedTuple):
    """One limit key, or with `is_prefix` every key of a task or group."""

    key: str
    is_prefix: bool

    def match(self, column: str) -> str:
        """Return the condition that `column` is in it. The parameter `scope` must be `key`."""
        return match_scope(column) if self.is_prefix else f"{column} = %(scope)s"


class Override(NamedTuple):
    """The overrides that apply to one key, merged."""

    concurrency_limit: int | None = None
    rate_limit: str | None = None
    is_paused: bool = False
    # When the first of them ends.
    expires_at: float | None = None


def get_overrides(keys: Collection[str]) -> dict[str, Override]:
    """Return the overrides of those `keys` that have one. A key's own outranks its task's."""
    sql, scopes = db.get_dialect(), {key: _list_scopes(key) for key in keys}
    expiry = sql.to_epoch_seconds("expires_at")
    rows = db.execute_prepared(
        f"""SELECT key, is_prefix, concurrency_limit, rate_limit, is_paused, {expiry}
        FROM {LimitOverride._meta.db_table} WHERE {sql.match_json_list("key", "keys", "text")}
            AND coalesce({expiry} > %(now)s, true)""",
        keys=db.to_json(list(set().union(*scopes.values()))),
        now=clock.now(),
    )
    stored = {key: Override(*values) for key, _, *values in rows}
    prefixes = {key for key, is_prefix, *_ in rows if is_prefix}
    return {
        key: _merge_overrides(found)
        for key in (keys if stored else ())
        if (
            found := [
                stored[scope]
                for scope in scopes[key]
                if scope in prefixes or (scope == key and key in stored)
            ]
        )
    }


def list_overridden_keys(scope: str | None, limit: int) -> list[str]:
    """Return up to `limit` keys that have a current override, optionally only within `scope`."""
    rows = db.run_query(
        f"""SELECT key FROM {LimitOverride._meta.db_table}
        WHERE coalesce({db.get_dialect().to_epoch_seconds("expires_at")} > %(now)s, true)
            AND {match_scope("key") if scope else "true"} ORDER BY key LIMIT %(limit)s""",
        scope=scope,
        limit=limit,
        now=clock.now(),
    )
    return [key for (key,) in rows]


def match_scope(column: str) -> str:
    """Return the condition that `column` is the parameter `scope`, or extends it after a space."""
    return f"substr({column} || ' ', 1, length(%(scope)s) + 1) = %(scope)s || ' '"


def save_override(scope: Scope, values: Mapping[str, Any]) -> None:
    """Replace the override of `scope` with `values`."""

    def save() -> None:
        LimitOverride(**scope._asdict(), **values).save(using=db.get_alias())
        _readmit_scope(scope)

    db.run_in_transaction(save)


def delete_override(scope: Scope) -> int:
    """Delete the override of `scope`, and end its keys' pauses. Return how many of both ended."""

    def delete() -> int:
        deleted_count, _ = db.get_queryset(LimitOverride).filter(key=scope.key).delete()
        resumed = db.run_query(
            f"""UPDATE {locks.TABLE} SET paused_until = NULL WHERE {scope.match("key")}
            AND paused_until > {db.get_dialect().to_timestamp("%(now)s")} RETURNING key""",
            scope=scope.key,
            now=clock.now(),
        )
        _readmit_scope(scope)
        return deleted_count + len(resumed)

    return db.run_in_transaction(delete)


def pause_keys(pauses: Collection[tuple[str, float]]) -> None:
    """Admit no task of each key before its time. Call this in a transaction."""
    sql = db.get_dialect()
    for key, until in dict(sorted(pauses)).items():
        latest = f"{sql.greatest}(%(until)s, coalesce({sql.to_epoch_seconds('paused_until')}, 0))"
        locks.lock_keys([key], sql.for_update)
        db.execute_prepared(
            f"""UPDATE {locks.TABLE} SET paused_until = {sql.to_timestamp(latest)}
            WHERE key = %(key)s""",
            key=key,
            until=until,
        )
        revoke_slots(f"SELECT id {build_ready_source('%(key)s')}", key=key)


def build_ready_source(key: str) -> str:
    """Return the FROM and WHERE clauses for the admitted, unclaimed tasks of `key`."""
    return f"""FROM {TASK_TABLE} WHERE limit_key = {key} AND finished_at IS NULL AND hold = ''
        AND {unindex_text("state")} = 'QUEUED'"""


def revoke_slots(ready_ids: str, **params: object) -> None:
    """Hold again the ready tasks whose ids the query `ready_ids` selects, except locked ones."""
    sql = db.get_dialect()
    unlocked = sql.match_subquery("id", f"{ready_ids} {sql.skip_locked}")
    revoked = db.execute_with_index_scans(
        f"UPDATE {TASK_TABLE} SET hold = 'limited' WHERE {unlocked} RETURNING id", **params
    )
    permits.revoke_unspent([pk for (pk,) in revoked])


def _readmit_scope(scope: Scope) -> None:
    """Make the unclaimed tasks of `scope` pass admission again, under its new limits."""
    keys = db.run_query(
        f"SELECT key FROM {locks.TABLE} WHERE {scope.match('key')}", scope=scope.key
    )
    revoke_slots(
        f"""SELECT id FROM {TASK_TABLE} WHERE limit_key IS NOT NULL AND {READY_SQL}
        AND {scope.match("limit_key")}""",
        scope=scope.key,
    )
    wakeups.wake_keys(key for (key,) in keys)
    notifications.notify_queue_changed()


def _list_scopes(key: str) -> list[str]:
    """Return `key`, then each prefix that ends before a space. A group's name may have spaces."""
    words = key.split(" ")
    return [" ".join(words[:count]) for count in range(len(words), 0, -1)]


def _merge_overrides(overrides: list[Override]) -> Override:
    concurrency_limits, rate_limits, pauses, expiries = zip(*overrides, strict=True)
    return Override(
        next(filter(None, concurrency_limits), None),
        next(filter(None, rate_limits), None),
        any(pauses),
        min(filter(None, expiries), default=None),
    )
