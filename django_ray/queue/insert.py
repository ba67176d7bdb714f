"""Bulk insert of task rows, in as few statements as their sizes allow."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import batched, repeat
from typing import Any

import msgspec

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, Dialect
from django_ray.models import TaskExecution
from django_ray.models.fields import InstantField
from django_ray.queue.limits import wakeups
from django_ray.queue.records import TaskRow
from django_ray.states import Hold

CHUNK_ROWS, CHUNK_BYTES = 5000, 16 * 2**20
_FIELDS = {field.column: field for field in TaskExecution._meta.concrete_fields}
_DEFAULTS = {name: field.db_default for name, field in _FIELDS.items() if field.has_db_default()}
_SKIP_DUPLICATES = """ON CONFLICT (name, unique_key, unique_slot) WHERE unique_slot IS NOT NULL
    DO NOTHING"""


def insert_rows(rows: Sequence[TaskRow]) -> dict[int, int]:
    """Insert `rows`, whose inputs must be saved already, and return their ids by token.

    A row whose unique key is taken is skipped.
    """
    ids: dict[int, int] = {}
    for chunk in split_into_chunks(rows):
        shared, varying = _partition_columns(chunk)
        statement = _build_statement(db.get_dialect(), tuple(shared), tuple(varying))
        if varying:
            shared["rows"] = db.to_json(
                list(map(_get_row_type(tuple(varying)), *varying.values(), strict=False))
            )
        ids.update(db.run_query(statement, **shared))
        if ("limit_key" in shared or "limit_key" in varying) and not db.is_postgresql():
            wakeups.wake_keys(row["limit_key"] for row in chunk if row.get("hold") == Hold.LIMITED)
    return ids


def split_into_chunks(
    rows: Sequence[TaskRow], max_rows: int = CHUNK_ROWS
) -> Iterator[Sequence[TaskRow]]:
    """Yield chunks of at most `max_rows` rows, and at most CHUNK_BYTES of input if divisible."""
    for chunk in batched(rows, max_rows, strict=False):
        yield from _split_by_size(chunk)


def _split_by_size(chunk: Sequence[TaskRow]) -> Iterator[Sequence[TaskRow]]:
    if (
        len(chunk) == 1
        or sum(map(len, filter(None, _get_column_values(chunk, "input")))) <= CHUNK_BYTES
    ):
        yield chunk
    else:
        yield from _split_by_size(chunk[: len(chunk) // 2])
        yield from _split_by_size(chunk[len(chunk) // 2 :])


def _get_column_values(chunk: Sequence[TaskRow], name: str) -> list[Any]:
    return list(map(dict.get, chunk, repeat(name), repeat(_DEFAULTS.get(name))))


def _partition_columns(chunk: Sequence[TaskRow]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return the shared and the varying columns. Shared values are sent once, defaults never."""
    if len(chunk) == 1:
        return {key: value for key, value in chunk[0].items() if value != _DEFAULTS.get(key)}, {}
    shared, varying = {}, {}
    for name in sorted(set().union(*chunk)):
        values = _get_column_values(chunk, name)
        if values.count(values[0]) < len(values):
            varying[name] = values
        elif values[0] != _DEFAULTS.get(name):
            shared[name] = values[0]
    return shared, varying


@lru_cache(maxsize=512)
def _get_row_type(columns: tuple[str, ...]) -> type[msgspec.Struct]:
    return msgspec.defstruct("Row", columns, gc=False)


@lru_cache(maxsize=512)
def _build_statement(sql: Dialect, shared: tuple[str, ...], varying: tuple[str, ...]) -> str:
    values = {column: f"%({column})s" for column in shared}
    values |= {column: f'given."{column}"' for column in varying}
    types = {}
    for column, value in values.items():
        if isinstance(_FIELDS[column], InstantField):
            values[column], types[column] = sql.to_timestamp(value), "float8"
        else:
            types[column] = str(_FIELDS[column].cast_db_type(db.get_connection()))
    source = f"VALUES ({', '.join(values.values())})"
    if varying:
        rows = sql.unpack_json_rows(
            "rows", "given", **{column: types[column] for column in varying}
        )
        # Without WHERE, SQLite reads ON CONFLICT as part of a join.
        source = f"SELECT {', '.join(values.values())} FROM {rows} WHERE true"
    names = ", ".join(f'"{column}"' for column in values)
    conflict = _SKIP_DUPLICATES if "unique_slot" in values else ""
    insert = f"INSERT INTO {TASK_TABLE} ({names}) {source} {conflict} RETURNING token, id"
    if "limit_key" not in values or not db.is_postgresql():
        return insert
    # One statement, so that a limited enqueue costs no second commit.
    return f"""WITH inserted AS ({insert}, limit_key, priority, hold),
        woken AS ({wakeups.build_wake_statement("inserted")}) SELECT token, id FROM inserted"""
