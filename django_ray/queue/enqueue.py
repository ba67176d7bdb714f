"""Storing new tasks.

This runs in users' transactions, so it never locks a row that a worker waits for.
"""

from collections.abc import Sequence
from math import inf
from operator import itemgetter

from msgspec import Struct

from django_ray import conf, db, payloads
from django_ray.db import lock_timeout, notifications, write_lock
from django_ray.queue import admission, unique
from django_ray.queue.insert import insert_rows
from django_ray.queue.records import TaskRow
from django_ray.utils.public_ids import format_public_id


class EnqueuedTask(Struct, frozen=True, gc=False):
    """The stored task that an enqueued row resulted in."""

    pk: int
    token: int
    # False if the row was a duplicate, and this is the existing task that holds its unique key.
    created: bool

    @property
    def public_id(self) -> str:
        return format_public_id(self.pk, self.token)


def enqueue_rows(rows: Sequence[TaskRow], *, is_new_work: bool = False) -> list[EnqueuedTask]:
    """Store all of `rows` or none, and return the resulting task for each.

    ADMISSION applies only with `is_new_work`, and never to tasks that result from accepted work.
    """
    checks_admission = is_new_work and conf.get_config().admission
    if len(rows) == 1 and not checks_admission and not _has_unsaved_input(rows[0]):
        stored = _store_rows(rows)
    else:
        with db.atomic():
            if checks_admission:
                write_lock.acquire_write_lock()
                admission.enforce_admission(sum("schedule_name" not in row for row in rows))
            _save_inputs(rows)
            stored = _store_rows(rows)
    started_at = rows[0]["enqueued_at"] if rows and is_new_work else -inf
    notifications.notify_tasks_queued(
        map(itemgetter("queue_name", "pool", "hold"), rows), started_at
    )
    return stored


def enqueue_without_waiting(rows: Sequence[TaskRow]) -> None:
    """Store `rows` in a worker's transaction, which must not wait for users' transactions.

    A row whose unique key is locked is stored anyway, and runs after the key's holder.
    """
    if plain_rows := [row for row in rows if "unique_key" not in row]:
        enqueue_rows(plain_rows)
    unique_rows = [row for row in rows if "unique_key" in row]
    if unique_rows and not _try_enqueue(unique.KEY_LOCK_TIMEOUT_MS, unique_rows):
        for row in unique_rows:
            if not _try_enqueue(1, [row]):
                _save_inputs([row])
                insert_rows([unique.build_successor_row(row)])
                notifications.notify_queue_changed()


def _try_enqueue(timeout_ms: int, rows: Sequence[TaskRow]) -> bool:
    try:
        with lock_timeout.limit_lock_wait(timeout_ms):
            # Pass copies: `enqueue_rows` replaces inputs with payloads, which a rollback deletes.
            enqueue_rows([row.copy() for row in rows])
    except lock_timeout.LockTimeout:
        return False
    return True


def _has_unsaved_input(row: TaskRow) -> bool:
    """A row whose input is None refers to a payload that is already stored."""
    return row["input"] is not None and not payloads.is_plain(row["input"])


def _save_inputs(rows: Sequence[TaskRow]) -> None:
    for row in rows:
        if _has_unsaved_input(row):
            row["input"], row["input_payload_id"] = payloads.save_json(row["input"])


def _store_rows(rows: Sequence[TaskRow]) -> list[EnqueuedTask]:
    if not (unique_rows := [row for row in rows if "unique_key" in row]):
        ids = insert_rows(rows)
        return [EnqueuedTask(ids[token := row["token"]], token, True) for row in rows]
    write_lock.acquire_write_lock()
    ids = insert_rows([row for row in rows if "unique_key" not in row])
    tasks_by_token = {
        token: (pk, token) for token, pk in ids.items()
    } | unique.insert_or_find_holders(unique_rows)
    tokens = [row["token"] for row in rows]
    return [
        EnqueuedTask(*tasks_by_token[token], tasks_by_token[token][1] == token) for token in tokens
    ]
