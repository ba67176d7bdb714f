"""Django's database connections, which each task finds as a new process would.

After a task, the wrapper's attributes are restored and its driver connection goes to a pool. The
next task that needs one initializes it as Django's `connect()` does, so `connection_created`
receivers and `assume_role` apply as usual.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext, suppress
from typing import Any

from django.db import Error, OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from django_ray.runtime.isolation.pool import (
    ACTIVE,
    ConnectionPool,
    PooledConnection,
    wrap_connection,
)
from django_ray.runtime.isolation.snapshots import AttributeSnapshot
from django_ray.runtime.isolation.statements import is_plain_read, is_stateful

# Connections that a forked child inherited. Closing one would end the parent's session.
_inherited: list[Any] = []


class Session:
    """One thread's DatabaseWrapper for one alias."""

    def __init__(self, wrapper: Any, pool: ConnectionPool, lock: threading.RLock) -> None:
        self.wrapper, self._pool, self._lock = wrapper, pool, lock
        self.connection: PooledConnection | None = None
        self.is_interrupted = self._is_default = False
        self._has_permit = self._is_stateful = self._has_set_isolation = False
        self._connect = wrapper.get_new_connection
        self._check_health = wrapper.close_if_health_check_failed
        with suppress(Error):
            wrapper.close()
        wrapper.get_new_connection = self._check_out
        if wrapper.vendor == "postgresql" and type(wrapper).connect is BaseDatabaseWrapper.connect:
            wrapper.connect = self._connect_wrapper
        # Django calls this before it creates each cursor.
        wrapper.close_if_health_check_failed = self._prepare_statement
        wrapper.execute_wrappers.append(self._watch_statement)
        self.snapshot = AttributeSnapshot(wrapper)

    @property
    def has_strict_isolation(self) -> bool:
        connection = self.connection
        return bool(connection and (connection.has_strict_isolation or self._has_set_isolation))

    def reset(self) -> bool:
        """Undo what a task did, and return whether an open transaction was rolled back."""
        wrapper = self.wrapper
        was_in_transaction = wrapper.in_atomic_block or bool(
            self.connection and self.connection.is_in_transaction()
        )
        self._check_in()
        wrapper.queries_log.clear()
        self.snapshot.restore()
        self.is_interrupted = False
        return bool(was_in_transaction)

    def release_if_stateless(self) -> None:
        """Return the connection to the pool, unless the task may depend on its session."""
        wrapper = self.wrapper
        is_pinned = self._is_stateful or wrapper.in_atomic_block or not wrapper.autocommit
        if self.connection and not is_pinned and not self.connection.is_in_transaction():
            self._check_in()
            wrapper.connection = None

    def _connect_wrapper(self) -> None:
        """Do what `connect()` does, less the steps that an untouched wrapper does not need."""
        wrapper = self.wrapper
        is_untouched = wrapper.settings_dict["AUTOCOMMIT"] and not self.snapshot.has_changed()
        if not (is_untouched and (connection := self._take_idle())):
            BaseDatabaseWrapper.connect(wrapper)
            return
        wrapper.connection, wrapper.autocommit = self._use(connection, is_default=True), True
        wrapper.init_connection_state()
        connection_created.send(sender=type(wrapper), connection=wrapper)

    def _check_out(self, params: dict[str, Any]) -> Any:
        self._acquire_permit()
        connection = self._take_idle() if self._has_default_settings() else None
        connection = connection or wrap_connection(self._connect(params), self.wrapper)
        return self._use(connection, is_default=self._has_default_settings())

    def _acquire_permit(self) -> None:
        if not self._has_permit:
            self._pool.acquire_permit(self.wrapper.alias, self._raise_if_interrupted)
            self._has_permit = True

    def _take_idle(self) -> PooledConnection | None:
        self._acquire_permit()
        return self._pool.take(self.wrapper.alias)

    def _use(self, connection: PooledConnection, *, is_default: bool) -> Any:
        # Django's `get_new_connection` sets this on PostgreSQL.
        self.wrapper.isolation_level = connection.isolation_level
        self.connection, self._is_default = connection, is_default
        return connection.raw

    def _check_in(self) -> None:
        # The lock keeps a late cancellation away from the connection's next user.
        with self._lock if self.is_interrupted else nullcontext():
            connection, self.connection = self.connection, None
        if connection and self._is_default and connection.reset(is_stateful=self._is_stateful):
            self._pool.put(self.wrapper.alias, connection)
        elif connection:
            connection.close()
        if self._has_permit:
            self._pool.release_permit(self.wrapper.alias)
        self._has_permit = self._is_stateful = self._has_set_isolation = False

    def _has_default_settings(self) -> bool:
        return bool(self.wrapper.settings_dict == self.snapshot.get_saved("settings_dict"))

    def _raise_if_interrupted(self) -> None:
        if self.is_interrupted:
            self.is_interrupted = False
            raise OperationalError("The task was interrupted while it waited for a connection.")

    def _prepare_statement(self) -> None:
        if self.is_interrupted or self.has_strict_isolation:
            # Waits for a cancellation or a progress report that another thread has in flight.
            with self._lock:
                if self.is_interrupted and self.connection:
                    self.connection.discard_results()
                self.is_interrupted = False
        self._check_health()

    def _watch_statement(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        # A named cursor, as `iterator()` uses, lives in the session.
        is_named = getattr(context["cursor"].cursor, "name", None)
        if not is_named and self.connection and is_plain_read(sql):
            self.connection.plain_read_count += 1
        elif is_named or is_stateful(sql):
            self._is_stateful = True
            self._has_set_isolation |= "isolation level" in str(sql).lower()
        return execute(sql, params, many, context)


class ThreadSessions:
    """The sessions of one thread that runs tasks."""

    def __init__(self, wrappers: Iterable[Any], pool: ConnectionPool) -> None:
        #: While it is held, no session with strict isolation or an interrupt starts a statement.
        self.lock = threading.RLock()
        self.sessions = [Session(wrapper, pool, self.lock) for wrapper in wrappers]

    def reset(self) -> bool:
        """Undo what a task did, and return whether an open transaction was rolled back."""
        was_in_transaction = False
        for session in self.sessions:
            if session.snapshot.has_changed() or session.is_interrupted:
                was_in_transaction |= session.reset()
        return was_in_transaction

    def release_stateless(self) -> None:
        """Return to the pool the connections whose sessions the task cannot depend on."""
        for session in self.sessions:
            session.release_if_stateless()

    def cancel_queries(self, before: Callable[[], Any] = lambda: None) -> None:
        """Call `before`, then stop running statements. The thread's next statement is spared."""
        with self.lock:
            for session in self.sessions:
                session.is_interrupted = True
            before()
            for session in self.sessions:
                if session.connection:
                    session.connection.cancel_query()

    def has_snapshot(self, alias: str) -> bool:
        """Return whether a transaction with strict isolation is open. Hold `lock` to call it."""
        return any(
            session.wrapper.alias == alias
            and session.has_strict_isolation
            and not session.wrapper.autocommit
            for session in self.sessions
        )


class ForeignConnection:
    """A connection that a task opened outside a Session, usually in a thread of its own."""

    def __init__(self, wrapper: Any, attempts: Collection[Any]) -> None:
        self._wrapper, self._attempts = wrapper, attempts
        self._thread = threading.current_thread()
        wrapper.close_if_health_check_failed = self._close_if_stale

    def close_if_unused(self, ending: Any) -> bool:
        """Close the connection if no task can be using it, and return whether it is closed.

        `ending` is an attempt whose function has returned. The session may hold its locks.
        """
        wrapper = self._wrapper
        if (raw := wrapper.connection) is None:
            return True
        is_stale = all(each is ending or each.is_finished for each in self._attempts)
        is_idle = wrapper.vendor == "postgresql" and raw.pgconn.transaction_status != ACTIVE
        if self._thread.is_alive() and not (is_stale and is_idle and not wrapper.in_atomic_block):
            return False
        wrapper.connection = None
        vars(wrapper).pop("close_if_health_check_failed", None)
        with suppress(Exception):
            raw.close()
        return True

    def _close_if_stale(self) -> None:
        """Runs in the connection's own thread, which may outlive the tasks that opened it."""
        wrapper = self._wrapper
        if not wrapper.in_atomic_block and all(attempt.is_finished for attempt in self._attempts):
            vars(wrapper).pop("close_if_health_check_failed", None)
            with suppress(Error):
                wrapper.close()


def forget_inherited_connections() -> None:
    """Make a forked child open its own connections instead of sharing its parent's."""
    for wrapper in connections.all(initialized_only=True):
        is_in_memory = wrapper.vendor == "sqlite" and wrapper.is_in_memory_db()  # type: ignore[attr-defined]
        if wrapper.connection is not None and not is_in_memory:
            _inherited.append(wrapper.connection)
            wrapper.connection, wrapper.in_atomic_block = None, False
