"""Shared SQL fragments, planner hints, and the SQL that differs between the databases."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from django_ray import states

TASK_TABLE = "django_ray_task"
SECONDS_BEFORE_EPOCH = 62_135_596_800
# Spelled as in the partial indexes, which SQLite matches word for word.
READY_SQL = "state = 'QUEUED' AND hold = ''"
# The `hold` of a task that has become due.
DUE_HOLD_SQL = "CASE WHEN limit_key IS NULL THEN '' ELSE 'limited' END"


def format_sql_list(constants: Iterable[str]) -> str:
    """Format `constants` as an SQL list. They are not escaped, so never pass user input."""
    return "({})".format(", ".join(f"'{constant}'" for constant in constants))


CLAIMED_SQL = format_sql_list(states.CLAIMED_STATES)


# Planner hints: each has the same value as the plain SQL, and rules out a slow query plan.


def unindex_text(column: str) -> str:
    """Return the value of a text `column`, in a form for which the planner can choose no index."""
    return f"{column} || ''"


def unindex_number(column: str) -> str:
    """Like `unindex_text`, for a numeric `column`."""
    return f"{column} + 0"


def build_not_exists(source: str) -> str:
    """Return `NOT EXISTS (SELECT 1 FROM source)`, evaluated as one lookup for each row.

    It is a scalar subquery, because PostgreSQL may evaluate EXISTS by hashing a whole index.
    """
    return f"(SELECT 1 FROM {source} LIMIT 1) IS NULL"


class Dialect(ABC):
    """The SQL fragments that each supported database must provide."""

    for_update: str
    skip_locked: str
    #: The column that most quickly finds a row which the same statement has locked.
    row_locator: str
    greatest: str
    least: str
    #: The database's clock, in seconds since the epoch.
    server_time: str

    @abstractmethod
    def to_timestamp(self, seconds: str) -> str:
        """Convert an expression in seconds since the epoch to a timestamp."""

    @abstractmethod
    def to_epoch_seconds(self, instant: str) -> str:
        """Convert a timestamp expression to seconds since the epoch."""

    @abstractmethod
    def unpack_json_rows(self, parameter: str, alias: str, **types: str) -> str:
        """Return a table built from `parameter`, which holds a JSON list of objects."""

    @abstractmethod
    def match_json_list(self, column: str, parameter: str, kind: str = "bigint") -> str:
        """Return the condition that `column` is in the JSON list that `parameter` holds."""

    @abstractmethod
    def match_subquery(self, column: str, query: str) -> str:
        """Return `column IN (query)`, in a form that can only be planned as index lookups."""

    @abstractmethod
    def match_by_index(self, key: str, value: str) -> str:
        """Return `key = value` for a join, in a form that forces an index lookup on `key`."""

    @abstractmethod
    def extract_json_number(self, parameter: str, key: str) -> str:
        """Return the number under `key` in the JSON object that `parameter` holds."""

    @abstractmethod
    def count_bytes(self, column: str) -> str:
        """Return the size in bytes of the ASCII text in `column`."""

    @abstractmethod
    def select_ids_per_row(self, rows: str, query: str) -> str:
        """Select the task ids that the correlated `query` returns for each of `rows`."""

    @abstractmethod
    def select_quota_ids(self, rows: str, query: str) -> str:
        """Like `select_ids_per_row`, but lock and select only the first `given.quota` ids.

        `rows` has the alias `given`. The parameter `max_quota` is the largest quota.
        """

    @abstractmethod
    def aggregate_json(self, value: str) -> str:
        """Aggregate `value` into the text of a JSON list."""


class PostgreSQL(Dialect):
    """SQL fragments for PostgreSQL."""

    for_update, skip_locked = "FOR UPDATE", "FOR UPDATE SKIP LOCKED"
    row_locator = "ctid"
    greatest, least = "greatest", "least"
    server_time = "date_part('epoch', clock_timestamp())"

    def to_timestamp(self, seconds: str) -> str:
        return f"to_timestamp({seconds})"

    def to_epoch_seconds(self, instant: str) -> str:
        return f"date_part('epoch', {instant})"

    def unpack_json_rows(self, parameter: str, alias: str, **types: str) -> str:
        columns = ", ".join(f'"{name}" {kind}' for name, kind in types.items())
        return f"json_to_recordset(%({parameter})s::json) AS {alias}({columns})"

    def match_json_list(self, column: str, parameter: str, kind: str = "bigint") -> str:
        items = f"SELECT json_array_elements_text(%({parameter})s::json)::{kind}"
        return f"{column} = ANY(ARRAY({items}))"

    def match_subquery(self, column: str, query: str) -> str:
        return f"{column} = ANY(ARRAY({query}))"

    def match_by_index(self, key: str, value: str) -> str:
        # With =, a table that seems empty may be scanned instead.
        return f"{key} = ANY(ARRAY[{value}])"

    def extract_json_number(self, parameter: str, key: str) -> str:
        return f"((SELECT %({parameter})s::jsonb) -> {key})::float8"

    def count_bytes(self, column: str) -> str:
        return f"octet_length({column})"

    def select_ids_per_row(self, rows: str, query: str) -> str:
        return f"SELECT picked.id FROM {rows}, LATERAL ({query}) AS picked"

    def select_quota_ids(self, rows: str, query: str) -> str:
        return self.select_ids_per_row(rows, f"{query} LIMIT given.quota {self.skip_locked}")

    def aggregate_json(self, value: str) -> str:
        return f"json_agg({value})::text"


class SQLite(Dialect):
    """SQL fragments for SQLite."""

    # One writer at a time: there is nothing to lock or skip.
    for_update = skip_locked = ""
    row_locator = "id"
    greatest, least = "max", "min"
    server_time = "((julianday('now') - 2440587.5) * 86400)"

    def to_timestamp(self, seconds: str) -> str:
        # Counted from the year 1, since division of a negative number rounds the wrong way.
        micro = f"(CAST(round(({seconds}) * 1e6) AS INTEGER) + {SECONDS_BEFORE_EPOCH * 10**6})"
        whole = f"datetime({micro} / 1000000 - {SECONDS_BEFORE_EPOCH}, 'unixepoch')"
        return f"({whole} || printf('.%%06d', {micro} %% 1000000))"

    def to_epoch_seconds(self, instant: str) -> str:
        return f"(strftime('%%s', substr({instant}, 1, 19)) + substr({instant}, 20))"

    def unpack_json_rows(self, parameter: str, alias: str, **types: str) -> str:
        columns = ", ".join(f"json_extract(value, '$.{name}') AS \"{name}\"" for name in types)
        # LIMIT stops SQLite from merging this into the query and parsing a value at each mention.
        return f"(SELECT {columns} FROM json_each(%({parameter})s) LIMIT -1 OFFSET 0) AS {alias}"

    def match_json_list(self, column: str, parameter: str, kind: str = "bigint") -> str:
        return f"{column} IN (SELECT value FROM json_each(%({parameter})s))"

    def match_subquery(self, column: str, query: str) -> str:
        return f"{column} IN ({query})"

    def match_by_index(self, key: str, value: str) -> str:
        # With =, SQLite may read a whole analyzed table into a Bloom filter.
        return f"{key} IN ({value}, NULL)"

    def extract_json_number(self, parameter: str, key: str) -> str:
        return f"(SELECT value FROM json_each(%({parameter})s) WHERE key = {key})"

    def count_bytes(self, column: str) -> str:
        return f"length({column})"

    def select_ids_per_row(self, rows: str, query: str) -> str:
        return (
            f"SELECT picked.id FROM {rows} CROSS JOIN {TASK_TABLE} AS picked "
            f"ON picked.id IN ({query})"
        )

    def select_quota_ids(self, rows: str, query: str) -> str:
        # SQLite's LIMIT cannot refer to a column.
        numbered = f"SELECT id, row_number() OVER () AS number FROM ({query} LIMIT %(max_quota)s)"
        return self.select_ids_per_row(
            rows, f"SELECT id FROM ({numbered}) WHERE number <= given.quota"
        )

    def aggregate_json(self, value: str) -> str:
        return f"json_group_array({value})"


DIALECTS: dict[str, Dialect] = {"postgresql": PostgreSQL(), "sqlite": SQLite()}
