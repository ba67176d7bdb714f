"""SQL that reads an index one group of rows at a time. It works on any table with an `id`."""

from collections.abc import Sequence

from django_ray import db

MAX_BIGINT = 2**63 - 1


def build_skip_scan(
    table: str,
    condition: str,
    order: Sequence[str],
    *,
    fixed: int = 0,
    start: str = "true",
    then_by: Sequence[str] = (),
    select: str = "",
) -> str:
    """Return a query for the distinct values of an index's leading columns.

    It seeks from each combination of values to the next, so its cost does not depend on the row
    count. `condition` selects the partial index, and sets the first `fixed` columns of `order`.
    `start` is a condition on the first combination only. `select` lists other columns to return, of
    each combination's first row in the order `then_by`.
    """
    columns = [column.removesuffix(" DESC") for column in order]

    def build_seek(*terms: str) -> str:
        where = " AND ".join([condition, *terms])
        return f"""(SELECT id FROM {table}
            WHERE {where} ORDER BY {", ".join([*order, *then_by])} LIMIT 1)"""

    next_seeks = [
        build_seek(
            *(f"{prefix} = last.{prefix}" for prefix in columns[fixed:depth]),
            f"{column} {'>' if column == order[depth] else '<'} last.{column}",
        )
        for depth, column in enumerate(columns)
        if depth >= fixed
    ]
    # SQLite's coalesce needs two arguments.
    next_id = f"coalesce({', '.join(reversed(next_seeks))}, NULL)"
    source = (
        f"seek CROSS JOIN {table} AS last "
        f"WHERE {db.get_dialect().match_by_index('last.id', 'row_id')}"
    )
    # The LIMIT keeps a caller's filter from being pushed into the join, where it would scan.
    return f"""
        WITH RECURSIVE seek(row_id) AS (
            SELECT {build_seek(start)}
            UNION ALL SELECT {next_id} FROM {source})
        SELECT {select or ", ".join(columns)} FROM {source} LIMIT {MAX_BIGINT}"""


def build_ordered_equality(column: str, value: str) -> str:
    """Return `column = value` in a form that keeps `column` in the query's sort order.

    With `=`, PostgreSQL drops the column from `ORDER BY column, id` and may scan the primary key.
    """
    return f"{column} BETWEEN {value} AND {value}" if db.is_postgresql() else f"{column} = {value}"
