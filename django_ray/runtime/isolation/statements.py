"""Judging from its text what a statement can do to its database session."""

import re
from functools import lru_cache

# The ORM's statements, which quote their tables, and this package's.
_GENERATED = re.compile(
    r"""\(*SELECT\s.*?\sFROM\s[("]|(INSERT\sINTO|UPDATE|DELETE\sFROM)\s"|.*?\bdjango_ray
    |SELECT\spg_notify|(RELEASE\s|ROLLBACK\sTO\s)?SAVEPOINT\s|BEGIN""",
    re.DOTALL | re.VERBOSE,
)
_STATEFUL_FUNCTIONS = ("set_config", "advisory_lock")
_BEFORE_PARENTHESIS = re.compile(r'([\w"]+)\s*\(')
# Keywords, and the built-in functions that the ORM commonly generates.
_PURE_WORDS = re.compile(
    r"ALL|AND|ANY|AS|AVG|BY|CAST|COALESCE|COUNT|DATE_TRUNC|DISTINCT|ELSE|EXISTS|EXTRACT|FILTER|FROM"
    r"|HAVING|IN|JOIN|LENGTH|LIKE|LOWER|MAX|MIN|NOT|ON|OR|OVER|SELECT|SUM|THEN|UNION|UPPER|WHEN|WHERE"
)
# A longer statement is not worth keeping in a cache.
_MAX_CACHED_LENGTH = 10_000


def is_stateful(sql: object) -> bool:
    """Return whether the task's later statements may rely on session state that `sql` sets."""
    if not isinstance(sql, str) or not _GENERATED.match(sql):
        return True
    return any(map(sql.lower().__contains__, _STATEFUL_FUNCTIONS))


def is_plain_read(sql: object) -> bool:
    """Return whether `sql` is one SELECT that fires no trigger and calls no unknown function."""
    return isinstance(sql, str) and len(sql) <= _MAX_CACHED_LENGTH and _check_read(sql)


@lru_cache(maxsize=512)
def _check_read(sql: str) -> bool:
    return (
        sql.startswith("SELECT ")
        and ";" not in sql
        and "INTO" not in sql.upper()
        and all(map(_PURE_WORDS.fullmatch, _BEFORE_PARENTHESIS.findall(sql)))
    )
