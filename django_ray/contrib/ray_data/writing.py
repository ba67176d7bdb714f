"""Writing a Ray Dataset to a model's table, as an upsert."""

from collections.abc import Iterable, Sequence
from typing import Any

import ray.data
from django.core.exceptions import FieldDoesNotExist
from django.db import router
from django.db.models import AutoField, Model, QuerySet
from ray.data.block import BlockAccessor

from django_ray.contrib.ray_data.columns import AnyField, to_field_value
from django_ray.contrib.ray_data.project import RemoteQuerySet

ROWS_PER_TRANSACTION = 1000


def write_queryset(
    dataset: ray.data.Dataset,
    target: type[Model] | QuerySet[Any],
    *,
    unique_fields: Sequence[str] = ("pk",),
    concurrency: int = 4,
) -> int:
    """Insert the rows of `dataset`, or update those whose `unique_fields` exist. Return the count.

    Each column names a field. `target` is a model, or an unfiltered queryset that selects the
    database. Rows are committed in batches, on at most `concurrency` connections.
    """
    sink = QuerySetSink(target, unique_fields)
    dataset.write_datasink(sink, concurrency=concurrency)
    return sink.row_count


class QuerySetSink(ray.data.Datasink[int]):
    """Upserts blocks, so that Ray can repeat a block whose process was lost."""

    def __init__(self, target: type[Model] | QuerySet[Any], unique_fields: Sequence[str]) -> None:
        is_model = isinstance(target, type) and issubclass(target, Model)
        queryset: Any = QuerySet(target) if is_model else target  # type: ignore[arg-type]
        if not isinstance(queryset, QuerySet):
            raise TypeError(f"target must be a model or a QuerySet, got {target!r}.")
        if queryset.query.where or queryset.query.is_sliced:
            raise ValueError("target must not be filtered, because an upsert ignores filters.")
        if isinstance(unique_fields, str) or not unique_fields:
            raise ValueError(f"unique_fields must be a list of field names, got {unique_fields!r}.")
        model = queryset.model
        key_fields = (
            model._meta.pk_fields
            if list(unique_fields) == ["pk"]
            else [_get_field(model, name) for name in unique_fields]
        )
        self._key_names = [field.attname for field in key_fields]
        # The same choice as `bulk_create` makes.
        alias = queryset._db or router.db_for_write(model)  # type: ignore[attr-defined]
        self._remote = RemoteQuerySet(QuerySet(model), alias)
        self.row_count = 0

    def write(self, blocks: Iterable[Any], ctx: Any) -> int:
        """Upsert `blocks`, and return the count of rows."""
        with self._remote.connect() as queryset:
            return sum(
                _upsert_batch(queryset, batch, self._key_names)
                for block in blocks
                for batch in BlockAccessor.for_block(block)
                .to_arrow()
                .to_batches(ROWS_PER_TRANSACTION)
            )

    def on_write_complete(self, write_result: Any) -> None:
        self.row_count = sum(write_result.write_returns)


def _upsert_batch(queryset: QuerySet[Any], batch: Any, key_names: list[str]) -> int:
    model = queryset.model
    fields = {name: _get_field(model, name) for name in batch.schema.names}
    fields = {name: field for name, field in fields.items() if not field.generated}
    given_names = {field.attname for field in fields.values()}
    if missing_names := set(key_names) - given_names:
        raise ValueError(
            f"The dataset has no column {min(missing_names)!r}, which identifies a row. Add it, or "
            "pass unique_fields."
        )
    # One statement cannot update a row twice, so the last row of each key wins.
    instances: dict[Any, Model] = {}
    for index, row in enumerate(batch.to_pylist()):
        values = {field.attname: to_field_value(row[name], field) for name, field in fields.items()}
        key = tuple(values[name] for name in key_names)
        instances[index if None in key else key] = model(**values)
    # `bulk_create` would overwrite an `auto_now_add` column with the current time.
    update_names = [
        field.name
        for field in fields.values()
        if field.attname not in key_names
        and field not in model._meta.pk_fields
        and not getattr(field, "auto_now_add", False)
    ]
    absent_fields = [f for f in model._meta.concrete_fields if f.attname not in given_names]
    is_by_primary_key = key_names == [field.attname for field in model._meta.pk_fields]
    if is_by_primary_key and any(map(_is_required, absent_fields)):
        # A database checks NOT NULL before it finds the conflict, so such rows can only be updated.
        return queryset.bulk_update(instances.values(), update_names)
    queryset.bulk_create(
        instances.values(),
        update_conflicts=bool(update_names),
        ignore_conflicts=not update_names,
        update_fields=update_names,
        unique_fields=key_names,
    )
    return len(instances)


def _get_field(model: type[Model], name: str) -> AnyField:
    try:
        field = model._meta.pk if name == "pk" else model._meta.get_field(name)
    except FieldDoesNotExist:
        field = None
    for concrete_field in model._meta.concrete_fields:
        if concrete_field == field:
            return concrete_field
    raise ValueError(
        f"{model._meta.label} has no column {name!r}. Use dataset.drop_columns() or "
        "rename_columns()."
    )


def _is_required(field: AnyField) -> bool:
    """Return whether a row cannot be inserted without a value for `field`."""
    is_automatic = (
        isinstance(field, AutoField)
        or field.generated
        or getattr(field, "auto_now", False)
        or getattr(field, "auto_now_add", False)
    )
    return not (field.null or is_automatic) and field.get_default() is None
