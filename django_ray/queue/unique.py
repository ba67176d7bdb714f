"""`unique_key`, `unique_for` and `debounce`, enforced by the django_ray_unique constraint."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import batched
from typing import Any, NamedTuple

from django.db import OperationalError, connections

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, Dialect, unindex_number, unindex_text
from django_ray.queue.insert import CHUNK_ROWS, insert_rows, split_into_chunks
from django_ray.queue.records import TaskRow
from django_ray.states import Hold, State
from django_ray.utils import clock, parsing

MAX_DEBOUNCE_PERIODS = 10
# Small, because the planner may compare every row of a chunk with every task that it updates.
POSTPONE_CHUNK_ROWS = 200
# How long a worker waits for a key. It is long enough for another worker to commit.
KEY_LOCK_TIMEOUT_MS = 100
type UniqueKey = tuple[str, str]

_OTHER_HOLDER = f"""SELECT 1 FROM {TASK_TABLE} AS other WHERE other.name = t.name
    AND other.unique_key = t.unique_key AND other.unique_slot IS NOT NULL
    AND {unindex_number("other.id")} <> t.id AND other.finished_at IS NULL"""
# Conditions on a task with the alias `t`. Tasks that share a key run one at a time, oldest first.
KEY_IS_HELD = f"(t.unique_key IS NOT NULL AND EXISTS ({_OTHER_HOLDER}))"
MUST_WAIT = f"""(t.unique_slot IS NOT NULL
    AND EXISTS ({_OTHER_HOLDER} AND ({unindex_number("other.id")} < t.id
        OR {unindex_text("other.hold")} <> 'deferred')))"""

SERIALIZATION_FAILURE = "40001"
# The columns that a debounced task takes from its newest call, with their types.
_REPLACED_COLUMNS = {
    **dict.fromkeys(("input", "input_payload_id", "captured", "options", "on_failure"), "text"),
    **dict.fromkeys(("backend", "queue_name", "pool", "limit_key", "rate_limit"), "text"),
    **dict.fromkeys(("version", "priority", "max_reclaims", "concurrency_limit"), "int"),
    **dict.fromkeys(("retention", "fairness_weight", "rate_cost"), "float8"),
    **dict.fromkeys(("solo", "ordered"), "bool"),
    "fairness_key": "text",
}


class KeyHolder(NamedTuple):
    """The task that holds a unique key. `is_expired` means that its `unique_for` has passed."""

    id: int
    token: int
    state: str
    is_expired: bool


def build_recheck_time(sql: Dialect) -> str:
    """Return SQL for when to check MUST_WAIT again: after 10% of the wait so far, 0.25 to 5 s."""
    delay = f"(%(now)s - {sql.to_epoch_seconds('t.enqueued_at')}) / 10"
    return sql.to_timestamp(f"%(now)s + {sql.least}({sql.greatest}({delay}, 0.25), 5)")


def build_key_expiry(sql: Dialect, prefix: str = "") -> str:
    """Return SQL for when a task's key expires, or NULL while the task is unfinished."""
    return f"{sql.to_epoch_seconds(f'{prefix}finished_at')} + coalesce({prefix}unique_for, 0)"


def insert_or_find_holders(rows: Sequence[TaskRow]) -> dict[int, tuple[int, int]]:
    """Insert the rows whose unique key is free.

    Return the id and token of the task that holds each row's key, by the row's token.
    """
    groups: dict[UniqueKey, list[TaskRow]] = defaultdict(list)
    for row in rows:
        groups[row["name"], row["unique_key"]].append(row)
    holders: dict[UniqueKey, tuple[int, int]] = {}
    run_round = _run_round_in_snapshot if _is_in_snapshot() else _run_round
    # Keys are taken in one order, so that two bulk enqueues cannot deadlock.
    for keys in batched(sorted(groups), CHUNK_ROWS, strict=False):
        pending = {key: _merge_duplicates(groups[key]) for key in keys}
        # A key is missing from a round's result only if a concurrent enqueue inserted it, and the
        # next round finds that row.
        while pending:
            holders |= run_round(pending)
            pending = {key: row for key, row in pending.items() if key not in holders}
    return {row["token"]: holders[key] for key, group in groups.items() for row in group}


def build_successor_row(row: TaskRow) -> TaskRow:
    """Return a copy of `row` that can be inserted while another task holds its key.

    Its `unique_slot` cannot conflict, and it is deferred so that MUST_WAIT applies to it.
    """
    return _copy_with_slot(row, -row["token"]) | {"hold": Hold.DEFERRED}


def release_keys(ids: Sequence[int]) -> None:
    """Release the unique keys that these tasks hold."""
    among = db.get_dialect().match_json_list("id", "ids")
    db.run_query(f"UPDATE {TASK_TABLE} SET unique_slot = NULL WHERE {among}", ids=db.to_json(ids))


def _is_in_snapshot() -> bool:
    """Return whether the transaction cannot see what others have committed since it began."""
    connection = db.get_connection()
    if connection.vendor != "postgresql" or connection.get_autocommit():
        return False
    return db.run_query("SHOW transaction_isolation")[0][0] in ("repeatable read", "serializable")


def _run_round_in_snapshot(rows: dict[UniqueKey, TaskRow]) -> dict[UniqueKey, tuple[int, int]]:
    """Call `_run_round` in a savepoint, and bisect a conflict down to the keys that cause it."""
    try:
        with db.atomic():
            return _run_round(rows)
    except OperationalError as error:
        if getattr(error.__cause__, "sqlstate", "") != SERIALIZATION_FAILURE:
            raise
    if len(rows) > 1:
        first, second = batched(rows.items(), (len(rows) + 1) // 2, strict=False)
        return _run_round_in_snapshot(dict(first)) | _run_round_in_snapshot(dict(second))
    ((key, row),) = rows.items()
    # This transaction cannot update the holder, so a debounced call becomes its successor.
    holder = None if "debounce" in row else _get_holders([key], _query_outside_transaction).get(key)
    if holder and not holder.is_expired:
        return {key: (holder.id, holder.token)}
    return {key: (insert_rows([build_successor_row(row)])[row["token"]], row["token"])}


def _query_outside_transaction(statement: str, /, **params: Any) -> list[Any]:
    connection = connections.create_connection(db.get_connection().alias)
    with closing(connection), connection.cursor() as cursor:
        cursor.execute(statement, params)
        return list(cursor.fetchall())


def _run_round(rows: dict[UniqueKey, TaskRow]) -> dict[UniqueKey, tuple[int, int]]:
    holders = _get_holders(list(rows), db.run_query)
    if expired_keys := [key for key, holder in holders.items() if holder.is_expired]:
        release_keys([holders.pop(key).id for key in expired_keys])
    postponed = _postpone_tasks(
        [
            {**row, "holder": holder.id}
            for key, row in rows.items()
            if "debounce" in row and (holder := holders.get(key)) and holder.state == State.QUEUED
        ]
    )
    found, new_rows = {}, {}
    for key, row in rows.items():
        holder = holders.get(key)
        if holder and ("debounce" not in row or holder.id in postponed):
            found[key] = holder.id, holder.token
        else:
            new_rows[key] = _copy_with_slot(row, holder.id if holder else 0)
    ids = insert_rows(list(new_rows.values()))
    tokens = {key: row["token"] for key, row in new_rows.items()}
    return found | {key: (ids[token], token) for key, token in tokens.items() if token in ids}


def _copy_with_slot(row: TaskRow, unique_slot: int) -> TaskRow:
    """Return a copy to insert. It has no "debounce" entry, which is not a column."""
    copy = {**row, "unique_slot": unique_slot}
    copy.pop("debounce", None)
    return copy


def _merge_duplicates(group: list[TaskRow]) -> TaskRow:
    """Return the first row, or for a debounce the last row with the first one's token."""
    return {**group[-1], "token": group[0]["token"]} if "debounce" in group[-1] else group[0]


def _get_holders(
    keys: list[UniqueKey], query: Callable[..., list[Any]]
) -> dict[UniqueKey, KeyHolder]:
    """Return the newest holder of each key. Debounce and `build_successor_row` add holders."""
    sql = db.get_dialect()
    holders_of_key = f"""SELECT id FROM {TASK_TABLE} WHERE name = given.name
        AND unique_key = given.key
        AND unique_slot IS NOT NULL ORDER BY unique_slot DESC LIMIT 10"""
    ids = sql.select_ids_per_row(
        sql.unpack_json_rows("keys", "given", name="text", key="text"), holders_of_key
    )
    rows = query(
        f"""SELECT id, name, unique_key, token, state, {build_key_expiry(sql)} <= %(now)s
        FROM {TASK_TABLE} WHERE {sql.match_subquery("id", ids)}""",
        keys=db.to_json([{"name": name, "key": key} for name, key in keys]),
        now=clock.now(),
    )
    return {(name, key): KeyHolder(pk, *rest) for pk, name, key, *rest in sorted(rows)}


def _postpone_tasks(rows: list[TaskRow]) -> set[int]:
    """Update queued tasks with their newest call, and return their ids.

    Their row locks hide them from workers until commit. A step is skipped, so that it keeps the
    arguments that its workflow gave it.
    """
    if not rows:
        return set()
    sql = db.get_dialect()
    types = _REPLACED_COLUMNS | {"holder": "bigint", "max_attempts": "bigint"}
    types |= dict.fromkeys(("due_at", "run_after", "expires_at", "debounce"), "float8")
    latest = f"{sql.to_epoch_seconds('t.enqueued_at')} + new.debounce * {MAX_DEBOUNCE_PERIODS}"
    # due_at never decreases, so a retry keeps its backoff.
    due = f"""{sql.greatest}({sql.least}(new.due_at, {latest}), {sql.to_epoch_seconds("t.due_at")},
        coalesce(new.run_after, 0))"""
    expires = f"{sql.greatest}({due}, %(now)s) + new.expires_at - new.due_at"
    # A task that was admitted under one limit or at one cost must queue again for another.
    hold = f"""CASE WHEN {due} > %(now)s OR t.hold = 'deferred' THEN 'deferred'
        WHEN new.limit_key IS NULL THEN ''
        WHEN new.limit_key = t.limit_key AND coalesce(new.rate_cost = t.rate_cost, true) THEN t.hold
        ELSE 'limited' END"""
    statement = f"""
        UPDATE {TASK_TABLE} AS t
            SET {", ".join(f"{column} = new.{column}" for column in _REPLACED_COLUMNS)},
            max_attempts = {sql.least}(t.attempts + new.max_attempts, {parsing.MAX_COUNT}),
            checkpoint = NULL, checkpoint_payload_id = NULL, due_at = {sql.to_timestamp(due)},
            hold = {hold}, expires_at = {sql.to_timestamp(expires)}
        FROM {sql.unpack_json_rows("rows", "new", **types)}
        WHERE {unindex_number("t.id")} = new.holder AND {sql.match_json_list("t.id", "ids")}
            AND {unindex_text("t.state")} = 'QUEUED' AND coalesce(t.root_id, 0) = 0 RETURNING id"""
    postponed: set[int] = set()
    for chunk in split_into_chunks(rows, POSTPONE_CHUNK_ROWS):
        given = db.to_json([{column: row.get(column) for column in types} for row in chunk])
        ids = db.to_json([row["holder"] for row in chunk])
        postponed.update(
            pk for (pk,) in db.run_query(statement, rows=given, ids=ids, now=clock.now())
        )
    return postponed
