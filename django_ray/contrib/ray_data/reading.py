"""Reading a queryset as a Ray Dataset, with one query for each range of primary keys."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow
import ray.data
from django.db.models import QuerySet
from ray.data.block import BlockMetadata

from django_ray.contrib.ray_data.columns import to_arrow_column
from django_ray.contrib.ray_data.project import RemoteQuerySet, require_ray


def read_queryset(
    queryset: QuerySet[Any, Any], *, rows_per_block: int = 10_000, concurrency: int = 8
) -> ray.data.Dataset:
    """Return a lazy Dataset of the committed rows of `queryset`, with the columns of `values()`.

    At most `concurrency` blocks are read at once, each on its own connection. Raises ValueError for
    a queryset whose rows would change if it were split by primary key.
    """
    require_ray("read_queryset")
    source = QuerySetSource(queryset, rows_per_block)
    dataset: ray.data.Dataset = ray.data.read_datasource(
        source,
        compute=ray.data.TaskPoolStrategy(size=concurrency),
        override_num_blocks=len(source.key_ranges),
    )
    return dataset


class QuerySetSource(ray.data.Datasource):
    """The ranges of a queryset. The first and last are open, so together they miss no row."""

    def __init__(self, queryset: QuerySet[Any, Any], rows_per_block: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if not isinstance(queryset, QuerySet):
            raise TypeError(
                f"queryset must be a QuerySet, such as Model.objects.all(), got {queryset!r}."
            )
        if type(rows_per_block) is not int or rows_per_block < 1:
            raise ValueError(f"rows_per_block must be an integer above 0, got {rows_per_block!r}.")
        query = queryset.query
        all_names = [field.attname for field in queryset.model._meta.concrete_fields]
        self._names = list(query.selected or [*all_names, *query.annotation_select])
        if problem := _find_unsplittable_clause(queryset):
            raise ValueError(f"A queryset with {problem} cannot be split by primary key.")
        self._remote = RemoteQuerySet(queryset, queryset.db)
        self.key_ranges = list(pairwise([None, *_find_boundaries(queryset, rows_per_block), None]))

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[ray.data.ReadTask]:
        """Return a task for each range, whatever parallelism Ray asks for."""
        metadata = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        return [
            ray.data.ReadTask(partial(_read_range, self._remote, self._names, *bounds), metadata)
            for bounds in self.key_ranges
        ]


def _find_unsplittable_clause(queryset: QuerySet[Any, Any]) -> str | None:
    query, key_fields = queryset.query, set(queryset.model._meta.pk_fields)

    def lacks_key(expressions: Any) -> bool:
        return not key_fields <= {getattr(expression, "target", None) for expression in expressions}

    if query.is_sliced or query.combinator:
        return "a slice" if query.is_sliced else f"{query.combinator}()"
    if query.distinct_fields or (query.distinct and query.selected and lacks_key(query.select)):
        return "distinct() over other columns"
    if isinstance(query.group_by, tuple) and lacks_key(query.group_by):
        return "an aggregate over groups of rows"
    parts: list[Any] = [query.where, *query.annotations.values()]
    if any(part.contains_over_clause for part in parts):
        return "a window function"
    return None


def _find_boundaries(queryset: QuerySet[Any, Any], rows_per_block: int) -> Iterator[Any]:
    """Yield the last key of each block but the final one. Each query scans one block's keys."""
    keys = remaining = queryset.order_by("pk").values_list("pk", flat=True)
    while len(pair := list(remaining[rows_per_block - 1 : rows_per_block + 1])) == 2:
        yield pair[0]
        remaining = keys.filter(pk__gt=pair[0])


def _read_range(remote: RemoteQuerySet, names: list[str], after: Any, last: Any) -> Iterator[Any]:
    bounds = {"pk__gt": after, "pk__lte": last}
    with remote.connect() as queryset:
        selected = queryset.filter(**{key: pk for key, pk in bounds.items() if pk is not None})
        rows = list(selected.order_by("pk").values_list(*names))
        fields = [queryset.query.resolve_ref(name).output_field for name in names]
    columns = [
        to_arrow_column([row[index] for row in rows], field) for index, field in enumerate(fields)
    ]
    yield pyarrow.table(columns, names)
