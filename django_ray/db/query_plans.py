"""Planner settings and prepared statements, for fast and stable query plans on PostgreSQL."""

import itertools
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import psycopg

# A queue is empty one moment and has a million rows the next, so its statistics mislead the
# planner. These leave it only index lookups. SET LOCAL is safe behind PgBouncer.
DISABLED_PLAN_TYPES = ("seqscan", "bitmapscan", "sort", "hashjoin", "mergejoin")
PLANNER_SETTINGS = {
    **{f"enable_{plan}": "off" for plan in DISABLED_PLAN_TYPES},
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
    # Starting parallel workers takes longer than these statements do.
    "max_parallel_workers_per_gather": "0",
}
SET_PLANNER_SQL = "".join(
    f"SET LOCAL {name} = {value};" for name, value in PLANNER_SETTINGS.items()
)
_COPY_SETTING = "set_config('{}', current_setting('{}'), true)".format
SAVE_SETTINGS_SQL = (
    f"SELECT {', '.join(_COPY_SETTING(f'django_ray.{name}', name) for name in PLANNER_SETTINGS)};"
)
RESTORE_SETTINGS_SQL = (
    f";SELECT {', '.join(_COPY_SETTING(name, f'django_ray.{name}') for name in PLANNER_SETTINGS)}"
)
PARAMETER_TYPES = {str: "text", int: "bigint", float: "float8", bool: "boolean"}

_statement_numbers = itertools.count()
# For each connection, the EXECUTE of each statement. None for one that goes through a pooler.
_statements_by_connection: WeakKeyDictionary[Any, dict[Any, str] | None] = WeakKeyDictionary()


def execute_statement(
    connection: Any,
    sql: str,
    params: Mapping[str, Any],
    *,
    prepare: bool,
    restore_settings: bool,
    setup: str = "",
) -> list[Any]:
    """Run the statements in `setup`, such as SET_PLANNER_SQL, then `sql`, and return its rows.

    Pass `restore_settings` in an application's transaction, whose own queries must not be affected
    by the planner settings.
    """
    with psycopg.ClientCursor(connection) as cursor:
        if prepare and (statements := _get_prepared_statements(cursor)) is not None:
            sql = _prepare_statement(cursor, statements, sql, params)
        try:
            cursor.execute(
                SAVE_SETTINGS_SQL + setup + sql + RESTORE_SETTINGS_SQL
                if restore_settings
                else setup + sql,
                params,
            )
        except psycopg.errors.InvalidSqlStatementName as error:
            # Someone ran DEALLOCATE or DISCARD. Callers recover as from a lost connection.
            del _statements_by_connection[connection]
            raise psycopg.OperationalError(str(error)) from error
        cursor.set_result(-1 - restore_settings)
        return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []


def clear_statement_cache(connection: Any) -> None:
    """Record that the session's prepared statements have been deallocated."""
    if statements := _statements_by_connection.get(connection):
        statements.clear()


def is_behind_pooler(connection: Any) -> bool:
    """Return whether `connection` goes through a connection pooler such as PgBouncer."""
    # A pooler reports a synthetic process id to its clients.
    (pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
    return bool(pid != connection.info.backend_pid)


def _get_prepared_statements(cursor: Any) -> dict[Any, str] | None:
    connection = cursor.connection
    if connection not in _statements_by_connection:
        _statements_by_connection[connection] = None if is_behind_pooler(connection) else {}
    return _statements_by_connection[connection]


def _prepare_statement(
    cursor: Any, statements: dict[Any, str], sql: str, params: Mapping[str, Any]
) -> str:
    """Prepare `sql` once, and return its EXECUTE statement.

    Planning a claim or an outcome takes several times as long as running it.
    """
    key = sql, *map(type, params.values())
    if key not in statements:
        name = f"django_ray_{next(_statement_numbers)}"
        used = [param for param in params if f"%({param})s" in sql]
        non_null = [param for param in used if params[param] is not None]
        body = sql % (dict.fromkeys(used, "NULL") | {p: f"${n}" for n, p in enumerate(non_null, 1)})
        types = ", ".join(PARAMETER_TYPES[type(params[param])] for param in non_null)
        values = ", ".join(f"%({param})s" for param in non_null)
        cursor.execute(f"PREPARE {name} {f'({types})' if non_null else ''} AS {body}")
        statements[key] = f"EXECUTE {name} {f'({values})' if non_null else ''}"
    return statements[key]
