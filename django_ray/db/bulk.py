"""Bulk writes to small tables, without model instances."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import batched
from typing import Any

from django.db.models import Model

from django_ray import db
from django_ray.db.dialects import Dialect
from django_ray.models.fields import InstantField

CHUNK_ROWS = 5000
type Row = Mapping[str, Any]


def insert_rows(model: type[Model], rows: Sequence[Row], on_conflict: str = "") -> None:
    """Insert `rows`, which must all have the same columns. Times are epoch seconds."""
    for chunk in batched(rows, CHUNK_ROWS, strict=False):
        source, values = _build_row_source(db.get_dialect(), model, tuple(rows[0]))
        db.execute_prepared(
            f"""INSERT INTO {model._meta.db_table} ({", ".join(f'"{name}"' for name in values)})
            SELECT {", ".join(values.values())} FROM {source} WHERE true {on_conflict}""",
            rows=db.to_json(chunk),
        )


def update_rows(model: type[Model], rows: Sequence[Row], *keys: str) -> None:
    """Update the rows that match on the `keys` columns, setting the other columns of `rows`."""
    if rows:
        table = model._meta.db_table
        source, values = _build_row_source(db.get_dialect(), model, tuple(rows[0]))
        changes = ", ".join(f'"{name}" = {new}' for name, new in values.items() if name not in keys)
        match = " AND ".join(
            db.get_dialect().match_by_index(f"{table}.{key}", values[key]) for key in keys
        )
        db.execute_prepared(
            f"UPDATE {table} SET {changes} FROM {source} WHERE {match}", rows=db.to_json(rows)
        )


@lru_cache(maxsize=128)
def _build_row_source(
    sql: Dialect, model: type[Model], names: tuple[str, ...]
) -> tuple[str, dict[str, str]]:
    fields = {field.column: field for field in model._meta.concrete_fields}
    types, values = {}, {}
    for name in names:
        field, value = fields[name], f'given."{name}"'
        if isinstance(field, InstantField):
            types[name], values[name] = "float8", sql.to_timestamp(value)
        else:
            types[name], values[name] = str(field.cast_db_type(db.get_connection())), value
    return sql.unpack_json_rows("rows", "given", **types), values
