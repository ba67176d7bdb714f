"""Driver connections that are reused by one task after another, with a reset in between."""

import logging
import os
import select
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

from psycopg import IsolationLevel, sql

from django_ray.db import query_plans
from django_ray.runtime.isolation.snapshots import AttributeSnapshot

logger = logging.getLogger("django_ray")

# DISCARD ALL, which cannot share a round trip with another statement, less DISCARD PLANS.
RESET_SQL = (
    "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; UNLISTEN *; "
    "SELECT pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES"
)
CANCEL_TIMEOUT_SECONDS = 2.0
LIMIT_WARNING_SECONDS = 30.0
# libpq's PGTransactionStatusType and ExecStatusType.
IDLE, ACTIVE, IN_TRANSACTION, IN_FAILED_TRANSACTION = range(4)
COMMAND_OK, COPY_STATUSES = 1, (3, 4, 8)


class PooledConnection:
    """A driver connection. This base class cannot be reset, so it serves one task only."""

    #: Its transactions keep one snapshot, so they fail if a row that they update has changed.
    has_strict_isolation = False
    #: The statements since the last reset that cannot have changed the session.
    plain_read_count = 0

    def __init__(self, raw: Any, wrapper: Any) -> None:
        self.raw = raw
        self.isolation_level = getattr(wrapper, "isolation_level", None)
        max_age = wrapper.settings_dict["CONN_MAX_AGE"]
        self.expires_at = inf if max_age is None else time.monotonic() + max_age

    def is_usable(self) -> bool:
        """Return whether the server has kept the idle session open."""
        return True

    def is_in_transaction(self) -> bool:
        """Return whether a transaction is open."""
        return False

    def reset(self, *, is_stateful: bool) -> bool:
        """Restore the state of a new session, and return whether that succeeded.

        `is_stateful` is False if only the ORM's and this package's statements have run.
        """
        return False

    def cancel_query(self) -> None:
        """Stop the running statement, if any. Any thread may call this."""

    def discard_results(self) -> None:
        """Read the results of a statement whose caller was interrupted."""

    def close(self) -> None:
        """Stop the running statement, and close the connection."""
        self.cancel_query()
        with suppress(Exception):
            self.raw.close()


class PostgreSQLConnection(PooledConnection):
    """A psycopg connection, which is reset with SQL."""

    def __init__(self, raw: Any, wrapper: Any) -> None:
        super().__init__(raw, wrapper)
        self._create_cursor, raw.cursor = raw.cursor, self._count_cursor
        self._cursor_count = 0
        raw.autocommit = True
        self._snapshot = AttributeSnapshot(raw)
        self._is_behind_pooler = query_plans.is_behind_pooler(raw)
        (default_level,) = raw.execute("SHOW default_transaction_isolation").fetchone()
        level = raw.isolation_level or IsolationLevel[default_level.upper().replace(" ", "_")]
        self.has_strict_isolation = level > IsolationLevel.READ_COMMITTED
        # Otherwise Django would spend a round trip on it for each task.
        set_time_zone = sql.SQL("; SET TIME ZONE {}").format(wrapper.timezone_name or sql.DEFAULT)
        self._reset_sql = RESET_SQL.encode() + set_time_zone.as_bytes(raw)
        self._poller = select.poll()
        self._poller.register(raw.fileno(), select.POLLIN)

    def is_usable(self) -> bool:
        # An idle session has nothing to read, unless the server has ended it.
        return not self._poller.poll(0)

    def is_in_transaction(self) -> bool:
        return self.raw.pgconn.transaction_status in (IN_TRANSACTION, IN_FAILED_TRANSACTION)

    def reset(self, *, is_stateful: bool) -> bool:
        raw = self.raw
        if raw.pgconn.transaction_status != IDLE:
            return False
        if self._snapshot.has_changed():
            self._snapshot.restore()
        # Each statement has a cursor of its own, so any other cursor bypassed Django's wrappers.
        is_unchanged = not is_stateful and self._cursor_count == self.plain_read_count
        self._cursor_count = self.plain_read_count = 0
        if is_unchanged:
            return True
        if self._is_behind_pooler:
            # A reset would reach an arbitrary server session, which other clients share.
            return not is_stateful
        query_plans.clear_statement_cache(raw)
        if raw.prepare_threshold is not None:
            raw._prepared.clear()
        try:
            return bool(raw.pgconn.exec_(self._reset_sql).status == COMMAND_OK)
        except raw.Error:
            return False

    def cancel_query(self) -> None:
        if self.raw.pgconn.transaction_status == ACTIVE:
            with suppress(self.raw.Error):
                self.raw.cancel_safe(timeout=CANCEL_TIMEOUT_SECONDS)

    def _count_cursor(self, *args: Any, **kwargs: Any) -> Any:
        self._cursor_count += 1
        return self._create_cursor(*args, **kwargs)

    def discard_results(self) -> None:
        pgconn = self.raw.pgconn
        while pgconn.transaction_status == ACTIVE and (result := pgconn.get_result()):
            if result.status in COPY_STATUSES:
                self.raw.close()


class SQLiteConnection(PooledConnection):
    """An SQLite connection, which is reused unless a task has changed its session."""

    def __init__(self, raw: Any, wrapper: Any) -> None:
        super().__init__(raw, wrapper)
        self._has_session_state = False
        raw.set_authorizer(self._watch_action)

    def is_in_transaction(self) -> bool:
        with suppress(sqlite3.ProgrammingError):
            return bool(self.raw.in_transaction)
        return False

    def reset(self, *, is_stateful: bool) -> bool:
        with suppress(sqlite3.ProgrammingError):
            return not (self.raw.in_transaction or self._has_session_state)
        return False

    def cancel_query(self) -> None:
        with suppress(sqlite3.ProgrammingError):
            self.raw.interrupt()

    def _watch_action(self, action: int, first: Any, second: Any, schema: Any, trigger: Any) -> int:
        if action in (sqlite3.SQLITE_PRAGMA, sqlite3.SQLITE_ATTACH) or schema == "temp":
            self._has_session_state = True
        return sqlite3.SQLITE_OK


def wrap_connection(raw: Any, wrapper: Any) -> PooledConnection:
    """Return the PooledConnection class for the wrapper's vendor, around `raw`."""
    classes = {"postgresql": PostgreSQLConnection, "sqlite": SQLiteConnection}
    return classes.get(wrapper.vendor, PooledConnection)(raw, wrapper)


class ConnectionPool:
    """The idle connections of one process. At most `limit` for each alias are in use at once."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._idle: dict[str, list[PooledConnection]] = defaultdict(list)
        self._permits: dict[str, threading.Semaphore] = {}
        self._inherited: list[Any] = []
        self._pid = os.getpid()

    def acquire_permit(self, alias: str, check_interrupted: Callable[[], None]) -> None:
        """Wait until `alias` is below the limit. `check_interrupted` may raise to end the wait."""
        self._check_fork()
        if self._limit is None:
            return
        permits = self._permits.setdefault(alias, threading.Semaphore(self._limit))
        warn_at = time.monotonic() + LIMIT_WARNING_SECONDS
        while not permits.acquire(timeout=0.1):
            check_interrupted()
            if time.monotonic() > warn_at:
                warn_at = inf
                message = "Waiting for a connection to %r: all %d ASYNC_CONNECTIONS are in use."
                logger.warning(message, alias, self._limit)

    def release_permit(self, alias: str) -> None:
        """Undo `acquire_permit`."""
        if self._limit is not None:
            self._permits[alias].release()

    def take(self, alias: str) -> PooledConnection | None:
        """Return an idle connection that the server has not closed."""
        self._check_fork()
        with suppress(IndexError):
            while not (connection := self._idle[alias].pop()).is_usable():
                connection.close()
            return connection
        return None

    def put(self, alias: str, connection: PooledConnection) -> None:
        """Keep `connection` for the next task."""
        self._idle[alias].append(connection)

    def close_idle(self, *, expired_only: bool) -> None:
        """Close idle connections. CONN_MAX_AGE applies only here, since reconnecting is slow."""
        for alias in [*self._idle]:
            for connection in [*iter(lambda: self.take(alias), None)]:  # noqa: B023
                if expired_only and connection.expires_at > time.monotonic():
                    self.put(alias, connection)
                else:
                    connection.close()

    def _check_fork(self) -> None:
        if self._pid != os.getpid():
            # Kept referenced, because closing them would end the parent's sessions.
            self._inherited.append(self._idle)
            self._idle, self._limit, self._pid = defaultdict(list), None, os.getpid()
