"""Purging of unreferenced payloads, old inputs, and storage objects that have no row.

A payload is locked, rechecked and marked PURGING, and its object is deleted only after that commit.
A transaction that is about to reference a payload locks its row, so it is skipped.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from itertools import batched, chain
from pathlib import PurePosixPath
from typing import Any

from django.apps import apps
from django.db import IntegrityError, transaction

from django_ray import db
from django_ray.db import lock_timeout
from django_ray.db.dialects import TASK_TABLE, build_not_exists
from django_ray.exceptions import PayloadUnavailable
from django_ray.models import PayloadChunk, PayloadState, TaskInputPayload
from django_ray.payloads import artifact_references, django_storage, ownership, store
from django_ray.payloads.store import PAYLOAD_TABLE
from django_ray.utils import clock

# Few enough that deleting the largest payloads from the database is still a short transaction.
DELETE_BATCH_SIZE = 20
SCAN_WINDOW_ROWS = 1000
# How long cleanup keeps an unreferenced payload after its creation or its purge.
GRACE_SECONDS = 3600.0
ADOPTION_WAIT_MS = 20


@cache
def get_reference_fields() -> list[Any]:
    """Return every model field of django_ray that references a payload."""
    return [
        field
        for model in apps.get_app_config("django_ray").get_models()
        for field in model._meta.local_fields
        if field.related_model is TaskInputPayload
    ]


def find_unreferenced(after: str) -> tuple[list[str], str]:
    """Return the unreferenced keys in the window after key `after`, and the next cursor or ""."""
    old = f"coalesce(p.purged_at, p.created_at) <= {db.get_dialect().to_timestamp('%(before)s')}"
    return _scan_window(
        f"{old} AND {_build_unreferenced_condition()}", after, before=clock.now() - GRACE_SECONDS
    )


def delete_unreferenced(keys: Collection[str | None]) -> int:
    """Delete the unreferenced payloads among `keys`, and return their count.

    A failed deletion is left for the next periodic cleanup.
    """
    removed = 0
    for batch in batched(sorted(filter(None, set(keys))), DELETE_BATCH_SIZE, strict=False):
        rows = mark_purging(batch, _build_unreferenced_condition())
        removed += _delete_rows([row.key for row in rows if row.state == PayloadState.PURGED])
        if stored := [row for row in rows if row.state == PayloadState.PURGING]:
            if db.get_connection().in_atomic_block:
                # A rollback would bring back the rows, but not their objects.
                transaction.on_commit(partial(_delete_payloads, stored), db.get_alias())
            else:
                removed += _delete_payloads(stored)
    return removed


def delete_unused_artifacts(after: str) -> int:
    """Delete old, unused artifacts in the window after id `after`. Return the count of parts.

    Most artifacts are deleted with their last reference. This finds those that never had one.
    """
    before = clock.now() - GRACE_SECONDS
    ids = artifact_references.find_unused(after, before)
    # The window may be short, at the end of the table.
    ids = ids or artifact_references.find_unused("", before)
    if not ids:
        return 0
    delete_rows = partial(artifact_references.delete_unused, ids[: 5 * DELETE_BATCH_SIZE])
    return delete_unreferenced(db.run_in_transaction(delete_rows))


def find_old_inputs(before: float) -> Iterator[Sequence[str]]:
    """Yield batches of keys used only as the input of tasks that finished before `before`."""
    after = ""
    while True:
        keys, after = _scan_window(_build_old_input_condition(), after, before=before)
        yield from batched(keys, DELETE_BATCH_SIZE, strict=False)
        if not after:
            return


def mark_inputs_purging(keys: Sequence[str], before: float) -> list[TaskInputPayload]:
    """Call `mark_purging` for the `keys` that `find_old_inputs(before)` still matches."""
    return mark_purging(keys, _build_old_input_condition(), before=before)


def mark_purging(keys: Sequence[str], condition: str, **params: Any) -> list[TaskInputPayload]:
    """Mark the `keys` that still meet `condition`, and the parts of artifacts that only they held.

    The caller must call `delete_object` on each returned row.
    """
    sql = db.get_dialect()
    select_sql = f"""SELECT p."key" FROM {PAYLOAD_TABLE} AS p
        WHERE {sql.match_json_list('p."key"', "keys", "text")} AND {condition}"""

    def mark() -> list[TaskInputPayload]:
        locked = _query_keys(f"{select_sql} {sql.skip_locked}", keys=db.to_json(keys), **params)
        if not locked:
            return []
        # A second statement sees references committed by a transaction that just released its lock.
        purgeable_keys = _query_keys(select_sql, keys=db.to_json(locked), **params)
        rows = db.get_queryset(TaskInputPayload).filter(pk__in=purgeable_keys)
        active, now = rows.filter(state=PayloadState.ACTIVE), clock.now_datetime()
        active.exclude(storage="").update(state=PayloadState.PURGING, purged_at=now)
        active.filter(storage="").update(state=PayloadState.PURGED, purged_at=now)
        db.get_queryset(PayloadChunk).filter(payload_key__in=purgeable_keys).delete()
        part_keys = artifact_references.delete_unused(
            artifact_references.delete_references(purgeable_keys)
        )
        parts = mark_purging(part_keys, _build_unreferenced_condition()) if part_keys else []
        return [*rows, *parts]

    return db.run_in_transaction(mark)


def delete_object(row: TaskInputPayload) -> None:
    """Delete the storage object of a PURGING payload. Raises PayloadUnavailable.

    An object that belongs to another database, of which this one is a copy, is kept.
    """
    if row.state == PayloadState.PURGING:
        if ownership.is_owned(row.storage, ownership.get_directory(row.location)):
            django_storage.delete_object(row.storage, row.location)
        _update_row(row, state=PayloadState.PURGED, cleanup_error="")


def record_failure(row: TaskInputPayload, error: str) -> None:
    """Store `error` as the payload's `cleanup_error`."""
    _update_row(row, cleanup_error=error)


def find_orphaned_objects(storage: str, before: float) -> Iterator[TaskInputPayload]:
    """Yield an unsaved row for each object written before `before` that has no row.

    The enqueue that wrote such an object has rolled back, or is still open.
    """
    owned = filter(partial(ownership.is_owned, storage), ownership.list_directories(storage))
    for names in chain.from_iterable(
        django_storage.list_objects(storage, directory) for directory in owned
    ):
        matches = {name: store.KEY_PATTERN.fullmatch(PurePosixPath(name).name) for name in names}
        old = {m[0]: (name, m) for name, m in matches.items() if m and int(m["written"]) <= before}
        among = db.get_dialect().match_json_list('"key"', "keys", "text")
        known = _query_keys(
            f'SELECT "key" FROM {PAYLOAD_TABLE} WHERE {among}', keys=db.to_json(list(old))
        )
        for key in old.keys() - known:
            name, match = old[key]
            yield TaskInputPayload(
                key=key,
                digest=match["digest"],
                size=django_storage.get_object_size(storage, name),
                storage=storage,
                location=name,
                state=PayloadState.PURGING,
                created_at=clock.to_datetime(int(match["written"])),
                purged_at=clock.now_datetime(),
            )


def adopt_orphan(orphan: TaskInputPayload) -> bool:
    """Insert the row of an orphaned object, and return whether that succeeded.

    It can only succeed if the transaction that wrote the object rolled back.
    """
    try:
        with lock_timeout.limit_lock_wait(ADOPTION_WAIT_MS):
            orphan.save(force_insert=True, using=db.get_alias())
    except IntegrityError, lock_timeout.LockTimeout:
        return False
    return True


def find_purged_inputs(ids: Sequence[int]) -> dict[int, TaskInputPayload]:
    """Return the purged input payload of each task in `ids` that has one.

    For a run or a step, any input in the whole run counts. The inputs of the other tasks stay
    locked until the caller's transaction ends.
    """
    sql = db.get_dialect()
    tasks = db.run_query(
        f"""SELECT id, coalesce(root_id, id) FROM {TASK_TABLE}
        WHERE {sql.match_json_list("id", "ids")}
        AND (kind IS NOT NULL OR input_payload_id IS NOT NULL)""",
        ids=db.to_json(ids),
    )
    input_keys = tasks and db.run_query(
        f"""SELECT id, input_payload_id FROM {TASK_TABLE}
        WHERE {sql.match_json_list("id", "roots")} AND input_payload_id IS NOT NULL
        UNION SELECT root_id, input_payload_id FROM {TASK_TABLE}
            WHERE {sql.match_json_list("root_id", "roots")}
        AND root_id IS NOT NULL AND input_payload_id IS NOT NULL""",
        roots=db.to_json(list({root for _, root in tasks})),
    )
    if not input_keys:
        return {}
    states = db.run_query(
        f"""SELECT "key", state FROM {PAYLOAD_TABLE}
        WHERE {sql.match_json_list('"key"', "keys", "text")}
        {"FOR KEY SHARE" if db.is_postgresql() else ""}""",
        keys=db.to_json([key for _, key in input_keys]),
    )
    purged_keys = [key for key, state in states if state != PayloadState.ACTIVE]
    rows = db.get_queryset(TaskInputPayload).in_bulk(purged_keys)
    by_root = {root: rows[key] for root, key in input_keys if key in rows}
    return {pk: by_root[root] for pk, root in tasks if root in by_root}


def _scan_window(condition: str, after: str, **params: Any) -> tuple[list[str], str]:
    rows = db.execute_with_index_scans(
        f"""SELECT p."key", {condition} FROM {PAYLOAD_TABLE} AS p WHERE p."key" > %(after)s
        ORDER BY p."key" LIMIT {SCAN_WINDOW_ROWS}""",
        after=after,
        **params,
    )
    return [key for key, is_match in rows if is_match], rows[-1][0] if len(
        rows
    ) == SCAN_WINDOW_ROWS else ""


def _build_unreferenced_condition(*, except_column: str = "") -> str:
    return " AND ".join(
        build_not_exists(f'{table} AS r WHERE r.{column} = p."key"')
        for table, column in ((f.model._meta.db_table, f.column) for f in get_reference_fields())
        if (table, column) != (TASK_TABLE, except_column)
    )


def _build_old_input_condition() -> str:
    before = db.get_dialect().to_timestamp("%(before)s")
    # A finished step may run again for as long as its run is unfinished.
    needed = f"""{TASK_TABLE} AS t WHERE t.input_payload_id = p."key" AND (
        t.finished_at IS NULL OR t.finished_at > {before}
        OR (SELECT run.finished_at IS NULL OR run.finished_at > {before}
            FROM {TASK_TABLE} AS run WHERE run.id = t.root_id))"""
    return f"""(p.state = '{PayloadState.PURGING}' OR p.state = '{PayloadState.ACTIVE}'
        AND (p.created_at <= {before} OR NOT ({_build_unreferenced_condition()}))
        AND {_build_unreferenced_condition(except_column="input_payload_id")}
            AND {build_not_exists(needed)})"""


def _delete_payloads(rows: list[TaskInputPayload]) -> int:
    deleted_keys = []
    for row in rows:
        try:
            delete_object(row)
            deleted_keys.append(row.key)
        except PayloadUnavailable as error:
            # Only the class: a storage's message may hold its credentials.
            record_failure(row, type(error.__cause__).__name__)
    return _delete_rows(deleted_keys)


def _delete_rows(keys: list[str]) -> int:
    statement = f'DELETE FROM {PAYLOAD_TABLE} WHERE {_build_unlocked_condition()} RETURNING "key"'
    return len(_query_keys(statement, keys=db.to_json(keys))) if keys else 0


def _build_unlocked_condition() -> str:
    """Match the `keys` parameter, except rows that a purge in an open transaction has locked."""
    sql = db.get_dialect()
    among = sql.match_json_list('"key"', "keys", "text")
    return sql.match_subquery(
        '"key"', f'SELECT "key" FROM {PAYLOAD_TABLE} WHERE {among} {sql.skip_locked}'
    )


def _query_keys(statement: str, **params: Any) -> list[str]:
    return [key for (key,) in db.execute_with_index_scans(statement, **params)]


def _update_row(row: TaskInputPayload, **values: str) -> None:
    db.run_in_transaction(
        lambda: db.get_queryset(TaskInputPayload).filter(pk=row.key).update(**values)
    )
