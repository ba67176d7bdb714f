"""The database connection of django_ray, and how statements and transactions run on it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context
from functools import cache
from typing import Any

import msgspec
from django.core.exceptions import ImproperlyConfigured
from django.db import (
    DEFAULT_DB_ALIAS,
    Error,
    InterfaceError,
    InternalError,
    OperationalError,
    connections,
    models,
    router,
    transaction,
)

from django_ray import conf
from django_ray.db.dialects import DIALECTS, Dialect
from django_ray.models import TaskExecution

# What a restart, a broken network or a failover to a read-only server raises.
OUTAGE_ERRORS = (OperationalError, InterfaceError, InternalError)
# Connection, read-only server, ended idle transaction, login, missing database, resources,
# shutdown, I/O. An error without an SQLSTATE comes from the client's side of the connection.
_OUTAGE_SQLSTATES = ("08", "25006", "25P03", "28", "3D", "53", "57P", "58")
_SQLITE_OUTAGE_CODES = tuple(
    f"SQLITE_{name}"
    for name in ("BUSY", "LOCKED", "IOERR", "FULL", "CANTOPEN", "READONLY", "NOMEM", "PROTOCOL")
)
SQLITE_LOCK_TIMEOUT_SECONDS = 60.0
MAX_DEADLOCK_TRIES = 5
# Our statements rely on seeing what has committed while they waited for a row.
_READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
NETWORK_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
}


def get_alias() -> str:
    """Return the database alias of django_ray's tables.

    Reads use the write alias too, because a replica may not have the row yet.
    """
    worker_alias = _get_worker_alias()
    if router.routers and (routed := router.db_for_write(TaskExecution)) != worker_alias:
        raise ImproperlyConfigured(
            f"A database router sends django_ray to {routed!r} here, but to {worker_alias!r} in a "
            "worker, which would never run these tasks. Route app_label 'django_ray' to one "
            "database, and carry the tenant with TASK_MIDDLEWARE."
        )
    return worker_alias


@cache
def _get_worker_alias() -> str:
    """Ask the routers from a new thread, which has no request's or tenant's state."""
    if not router.routers:
        return DEFAULT_DB_ALIAS
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(Context().run, router.db_for_write, TaskExecution).result()


conf.register_cache_reset(_get_worker_alias.cache_clear)


def is_outage(error: BaseException) -> bool:
    """Return whether the database as a whole is unavailable, and not just one statement."""
    if not isinstance(error, OUTAGE_ERRORS):
        return False
    if code := getattr(error.__cause__, "sqlite_errorname", None):
        return bool(code.startswith(_SQLITE_OUTAGE_CODES))
    state = _get_sqlstate(error)
    return state.startswith(_OUTAGE_SQLSTATES) or not state


def is_contention(error: BaseException) -> bool:
    """Return whether a lock, a conflict or statement_timeout ended the statement."""
    return _get_sqlstate(error) in ("55P03", "40001", "40P01", "57014")


def _get_sqlstate(error: BaseException) -> str:
    return getattr(error.__cause__, "sqlstate", None) or ""


def get_connection() -> Any:
    """Return this thread's connection to the database of django_ray's tables."""
    return connections[get_alias()]


def is_postgresql() -> bool:
    """Return whether django_ray's tables are in PostgreSQL."""
    return bool(get_connection().vendor == "postgresql")


def get_dialect() -> Dialect:
    """Return the SQL dialect. Raises ImproperlyConfigured for an unsupported database."""
    try:
        return DIALECTS[get_connection().vendor]
    except KeyError:
        name = get_connection().display_name
        raise ImproperlyConfigured(f"django_ray needs PostgreSQL or SQLite, not {name}.") from None


def get_queryset[Model: models.Model](model: type[Model]) -> models.QuerySet[Model]:
    """Return all rows of `model`, on the write alias."""
    return model._default_manager.using(get_alias())


def to_json(value: Any) -> str:
    """Encode a JSON parameter for a `Dialect` fragment. Never pass users' raw values."""
    return msgspec.json.encode(value).decode()


def run_query(sql: str, /, **params: Any) -> list[Any]:
    """Run one statement and return its rows. Django's query log and wrappers see it."""
    conn = get_connection()

    def run() -> list[Any]:
        with conn.cursor() as cursor:
            cursor.execute(sql, params)
            return list(cursor.fetchall()) if cursor.description else []

    return _retry_while_locked(conn, run)


def execute_with_index_scans(sql: str, /, **params: Any) -> list[Any]:
    """Run a worker's statement with index scans only, in one round trip, without logging it."""
    return _execute_with_index_scans(sql, params, prepare=False)


def execute_prepared(sql: str, /, **params: Any) -> list[Any]:
    """Run a statement like `execute_with_index_scans`, and cache its query plan.

    The plan must suit a table of any size: see `Dialect.match_by_index`.
    """
    return _execute_with_index_scans(sql, params, prepare=True)


def _execute_with_index_scans(sql: str, params: dict[str, Any], *, prepare: bool) -> list[Any]:
    conn = get_connection()
    if conn.connection is None:
        conn.ensure_connection()
    if conn.vendor == "postgresql":
        from django_ray.db import query_plans

        with conn.wrap_database_errors:
            in_callers_transaction = _is_in_callers_transaction(conn)
            # Our transactions have set these already, and a caller's must keep its own.
            setup = (
                ""
                if in_callers_transaction or conn.in_atomic_block
                else _READ_COMMITTED + _get_lock_sql(conn)
            )
            block = conn.atomic_blocks[0] if conn.in_atomic_block else None
            if not getattr(block, "has_planner_settings", False):
                setup += query_plans.SET_PLANNER_SQL
                # Those set inside a savepoint would end with its rollback.
                if block and not in_callers_transaction and len(conn.atomic_blocks) == 1:
                    block.has_planner_settings = True
            return query_plans.execute_statement(
                conn.connection,
                sql,
                params,
                prepare=prepare,
                restore_settings=in_callers_transaction,
                setup=setup,
            )

    def run() -> list[Any]:
        with conn.wrap_database_errors:
            return list(conn.create_cursor().execute(sql, params).fetchall())

    return _retry_while_locked(conn, run)


@contextmanager
def atomic() -> Iterator[None]:
    """Open a READ COMMITTED or IMMEDIATE transaction, or a savepoint in the caller's."""
    conn = get_connection()
    with ExitStack() as stack:
        outermost = not conn.in_atomic_block
        if outermost and conn.vendor == "sqlite":
            # A deferred transaction that reads and then writes fails at once if another writes.
            conn.ensure_connection()
            mode, conn.transaction_mode = conn.transaction_mode, "IMMEDIATE"
            try:
                _retry_while_locked(
                    conn, lambda: stack.enter_context(transaction.atomic(get_alias()))
                )
            finally:
                conn.transaction_mode = mode
        else:
            if outermost and conn.get_autocommit():
                stack.enter_context(_use_read_committed(conn.connection))
            stack.enter_context(transaction.atomic(get_alias()))
        if outermost:
            conn.atomic_blocks[0].is_django_rays = conn.commit_on_exit
        yield


@contextmanager
def _use_read_committed(raw: Any) -> Iterator[None]:
    """Override the project's isolation_level and the server's default, at no round trip."""
    from psycopg import IsolationLevel

    with get_connection().wrap_database_errors:
        previous, raw.isolation_level = raw.isolation_level, IsolationLevel.READ_COMMITTED
    try:
        yield
    finally:
        with suppress(raw.Error):
            raw.isolation_level = previous


def is_in_callers_transaction() -> bool:
    """Return whether a transaction is open that this module's `atomic` did not start."""
    return _is_in_callers_transaction(get_connection())


def _is_in_callers_transaction(conn: Any) -> bool:
    if conn.in_atomic_block:
        return not getattr(conn.atomic_blocks[0], "is_django_rays", False)
    return not conn.get_autocommit()


def run_in_transaction[T](work: Callable[[], T], *, is_durable: bool = True) -> T:
    """Run `work` in a transaction, retrying on deadlock. `work` must block on nothing but SQL.

    Unless `is_durable`, the commit reaches the disk only with the next durable one.
    """
    nested = get_connection().in_atomic_block

    def run() -> T:
        with atomic():
            if not nested and is_postgresql():
                # A frozen process must not keep its row locks past its lease.
                lease_ms = int(conf.get_config().lease * 1000)
                idle_limit = f"SET LOCAL idle_in_transaction_session_timeout = {lease_ms};"
                durability = "" if is_durable else "SET LOCAL synchronous_commit = off;"
                run_query(idle_limit + durability + _get_lock_sql(get_connection()))
            return work()

    def should_retry(error: Error, try_count: int) -> bool:
        return not nested and try_count < MAX_DEADLOCK_TRIES and _get_sqlstate(error) == "40P01"

    return call_with_retry(run, should_retry)


def disconnect() -> None:
    """Drop this thread's connection; the next statement opens another."""
    with suppress(Error):
        get_connection().close()


def set_lock_timeout(milliseconds: int | None) -> None:
    """Limit this thread's row lock waits in `execute_with_index_scans` and `run_in_transaction`."""
    get_connection().django_ray_lock_timeout = milliseconds


def _get_lock_sql(conn: Any) -> str:
    milliseconds = getattr(conn, "django_ray_lock_timeout", None)
    return f"SET LOCAL lock_timeout = {milliseconds};" if milliseconds else ""


def shorten_busy_timeout() -> None:
    """Make this thread's statements fail after 1 s, without a retry, when SQLite is locked."""
    conn = get_connection()
    if conn.vendor == "sqlite":
        conn.django_ray_retry_timeout = 0
        run_query("PRAGMA busy_timeout = 1000")


def configure_worker_connections(session_name: str = "") -> None:
    """Configure the PostgreSQL connections of a worker or runner process.

    They must fail, and not hang, when the server is unreachable. Django's pool would hide that, and
    each thread here keeps its connection anyway.
    """
    for conn in connections.all():
        if conn.vendor == "postgresql" and not conn.in_atomic_block:
            conn.close()
            options = conn.settings_dict["OPTIONS"]
            if options.get("pool"):
                conn.close_pool()  # type: ignore[attr-defined]
                del options["pool"]
            options.update({**NETWORK_TIMEOUTS, **options})
            if session_name:
                own_name = options.get("application_name", "")
                options["application_name"] = f"{session_name} {own_name}".strip()


def run_with_reconnect[T](work: Callable[[], T]) -> T:
    """Run idempotent `work`, and retry it once if the server had closed the connection."""

    def should_retry(error: Error, try_count: int) -> bool:
        return try_count == 1 and not get_connection().in_atomic_block and is_outage(error)

    return call_with_retry(work, should_retry, before_retry=disconnect)


def _retry_while_locked[T](conn: Any, work: Callable[[], T]) -> T:
    """Retry a statement that is its own transaction, while another transaction blocks it.

    SQLite's busy timeout is five seconds unless the project set it. PostgreSQL reports a conflict
    only if the server's default isolation level is above READ COMMITTED.
    """
    if conn.in_atomic_block:
        return work()
    deadline = time.monotonic() + getattr(
        conn, "django_ray_retry_timeout", SQLITE_LOCK_TIMEOUT_SECONDS
    )

    def should_retry(error: Error, try_count: int) -> bool:
        if conn.vendor == "sqlite":
            is_conflict = isinstance(error, OperationalError) and "locked" in str(error)
        else:
            is_conflict = _get_sqlstate(error) == "40001" and conn.autocommit
        return is_conflict and time.monotonic() <= deadline

    return call_with_retry(work, should_retry, before_retry=lambda: time.sleep(0.01))


def call_with_retry[T](
    work: Callable[[], T],
    should_retry: Callable[[Error, int], bool],
    before_retry: Callable[[], object] | None = None,
) -> T:
    """Call `work`, and repeat it after each operational error that `should_retry` accepts.

    `should_retry` receives the error and the number of calls so far. `before_retry` can sleep or
    reconnect between calls.
    """
    try_count = 0
    while True:
        try:
            return work()
        except OUTAGE_ERRORS as error:
            try_count += 1
            if not should_retry(error, try_count):
                raise
        if before_retry:
            before_retry()
