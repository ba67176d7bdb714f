"""Isolation for `testing.drain()`, whose tasks must run on the test's own connections."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from django_ray.runtime.isolation import pool
from django_ray.runtime.isolation.statements import is_stateful

# What is left of a reset inside the test's transaction, whose cursors and tables must stay.
_RESET_SQL = "RESET ROLE; RESET ALL; SELECT pg_advisory_unlock_all()"
_SESSION_SETTINGS_SQL = """SELECT name, current_setting(name) FROM pg_settings
    WHERE source = 'session' UNION ALL SELECT 'role', current_setting('role')"""


class BorrowedSession:
    """One connection for the duration of one task."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._settings: list[tuple[str, str]] | None = None
        # A backend such as django-tenants' keeps the current tenant in attributes of its own.
        initial = vars(connections.create_connection(wrapper.alias))
        base = object.__new__(type(wrapper))
        BaseDatabaseWrapper.__init__(base, wrapper.settings_dict, wrapper.alias)
        self._attributes = {
            name: getattr(wrapper, name) for name in initial.keys() - vars(base).keys()
        }
        vars(wrapper).update({name: initial[name] for name in self._attributes})
        wrapper.execute_wrappers.append(self._watch_statement)

    def roll_back(self) -> bool:
        """Close the connection if the task left a transaction open, and return whether it did."""
        wrapper, raw = self._wrapper, self._wrapper.connection
        if raw is None or any(block._from_testcase for block in wrapper.atomic_blocks):
            return False
        if wrapper.vendor == "postgresql":
            status = raw.pgconn.transaction_status
            is_open = status in (pool.IN_TRANSACTION, pool.IN_FAILED_TRANSACTION)
        else:
            is_open = getattr(raw, "in_transaction", False)
        is_open = is_open or wrapper.in_atomic_block
        has_changed = wrapper.autocommit != wrapper.settings_dict["AUTOCOMMIT"]
        if is_open or has_changed or (wrapper.errors_occurred and not wrapper.is_usable()):
            # close() inside atomic() would leave the connection unusable until that block exits.
            wrapper.in_atomic_block = wrapper.needs_rollback = False
            wrapper.atomic_blocks, wrapper.savepoint_ids = [], []
            with suppress(Error):
                wrapper.close()
        return bool(is_open)

    def restore_settings(self) -> None:
        """Undo the task's SET statements, unless a rollback is about to."""
        wrapper, raw = self._wrapper, self._wrapper.connection
        settings, self._settings = self._settings, None
        if settings is None or raw is None:
            return
        if raw.pgconn.transaction_status in (pool.IDLE, pool.IN_TRANSACTION):
            raw.execute(_RESET_SQL)
            connection_created.send(sender=type(wrapper), connection=wrapper)
            for setting in settings:
                raw.execute("SELECT set_config(%s, %s, false)", setting)

    def release(self) -> None:
        """Restore the test's own attributes of the connection."""
        self._wrapper.execute_wrappers.remove(self._watch_statement)
        vars(self._wrapper).update(self._attributes)

    def _watch_statement(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        if self._settings is None and self._wrapper.vendor == "postgresql" and is_stateful(sql):
            with self._wrapper.wrap_database_errors:
                self._settings = self._wrapper.connection.execute(_SESSION_SETTINGS_SQL).fetchall()
        return execute(sql, params, many, context)
