"""Writing and reading TaskInputPayload rows and their content. No writer waits for another."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from django.db import connections, router, transaction

from django_ray import conf
from django_ray.exceptions import PayloadCorrupt
from django_ray.models import PayloadChunk, PayloadState, TaskInputPayload
from django_ray.payloads import django_storage, encryption, ownership
from django_ray.utils import clock

PAYLOAD_TABLE, CHUNK_TABLE = TaskInputPayload._meta.db_table, PayloadChunk._meta.db_table
CHUNK_BYTES = 2**20
# The digest, the time of writing and a random part.
KEY_PATTERN = re.compile(r"(?P<digest>[0-9a-f]{64})-(?P<written>[0-9]{10})-[0-9a-f]{12}")

_in_database = ContextVar("django_ray_payloads_in_database", default=False)


@contextmanager
def force_database_storage() -> Iterator[None]:
    """Store payloads in the database: a worker's transactions must not wait for PAYLOAD_STORAGE."""
    token = _in_database.set(True)
    try:
        yield
    finally:
        _in_database.reset(token)


def save_payload(text: str, key: encryption.NullKey) -> str:
    """Store `text`, or reuse an equal payload, and return the payload key.

    The payload is safe from purges until the transaction ends.
    """
    storage = "" if _in_database.get() else conf.get_config().payload_storage or ""
    digest = key.compute_digest(text)
    with transaction.atomic(_get_alias()):
        prefix = f"{ownership.get_own_directory()}/" if storage else ""
        if shared := _lock_newest_copy(digest, storage, prefix):
            # A new task must not inherit a copy that has been damaged or lost since.
            with suppress(PayloadCorrupt):
                if _read_content(_get_active_row(shared)) == text:
                    return shared
        return _write_payload(key.encrypt(text), digest, key.id, storage, prefix)


def load_payload(payload_key: str) -> str:
    """Return a payload's verified text. Raises PayloadCorrupt or PayloadUnavailable."""
    row = _get_active_row(payload_key)
    text = _read_content(row)
    verify_digest(row, text)
    return text


def verify_digest(row: TaskInputPayload, content: str | bytes) -> None:
    """Raise PayloadCorrupt unless the decrypted `content` has the digest in the key of `row`."""
    if not row.key.startswith(encryption.get_key_by_id(row.encryption_key).compute_digest(content)):
        raise PayloadCorrupt(f"Payload {row.key} does not match its digest.")


def build_row(digest: str, size: int, key_id: str, storage: str, prefix: str) -> TaskInputPayload:
    """Return an unsaved row with a new key, and with a location below `prefix` in `storage`."""
    key = f"{digest}-{int(clock.now())}-{secrets.token_hex(6)}"
    return TaskInputPayload(
        key=key,
        digest=digest,
        size=size,
        encryption_key=key_id,
        storage=storage,
        location=f"{prefix}{key[:2]}/{key}" if storage else "",
        created_at=clock.now_datetime(),
    )


def read_object(row: TaskInputPayload) -> bytes:
    """Return the stored bytes of a payload in a storage. Raises as `load_payload` does."""
    if (stored := django_storage.read_object(row.storage, row.location)) is None:
        raise PayloadCorrupt(f"{row.location} is missing from storage {row.storage!r}.")
    return stored


def format_purged_message(row: TaskInputPayload) -> str:
    """Return the end of an error message that says when `row` was purged."""
    return f"was purged on {row.purged_at:%Y-%m-%d} by django_ray_purge_inputs"


def _lock_newest_copy(digest: str, storage: str, prefix: str) -> str | None:
    """Lock the newest active payload with `digest`, so that purges skip it, and return its key.

    A row that a purge has locked is skipped here. An object outside `prefix` is not shared, because
    another database may delete it.
    """
    newest = f"""SELECT "key" FROM {PAYLOAD_TABLE} WHERE digest = %s AND storage = %s
        AND substr(location, 1, {len(prefix)}) = %s
        AND state = '{PayloadState.ACTIVE}' ORDER BY created_at DESC LIMIT 1"""
    if connections[_get_alias()].vendor == "postgresql":
        statement = f"{newest} FOR KEY SHARE SKIP LOCKED"
    else:
        # A transaction that reads before it writes fails at once if another writes.
        statement = (
            f'UPDATE {PAYLOAD_TABLE} SET size = size WHERE "key" = ({newest}) RETURNING "key"'
        )
    return next((key for (key,) in _execute_unlogged(statement, digest, storage, prefix)), None)


def _write_payload(stored: str, digest: str, key_id: str, storage: str, prefix: str) -> str:
    row = build_row(digest, len(stored), key_id, storage, prefix)
    key, rows = row.key, TaskInputPayload.objects.using(_get_alias())
    # The row comes first: the search for orphans relies on colliding with it.
    row.save(force_insert=True, using=_get_alias())
    if not storage:
        insert = f"INSERT INTO {CHUNK_TABLE} (payload_key, number, text) VALUES (%s, %s, %s)"
        for number, start in enumerate(range(0, len(stored), CHUNK_BYTES)):
            _execute_unlogged(insert, key, number, stored[start : start + CHUNK_BYTES])
    elif (location := django_storage.write_object(storage, row.location, stored)) != row.location:
        rows.filter(pk=key).update(location=location)
    return key


def _get_active_row(payload_key: str) -> TaskInputPayload:
    row = TaskInputPayload.objects.using(_get_alias()).filter(pk=payload_key).first()
    if row is None:
        raise PayloadCorrupt(f"Payload {payload_key} is missing.")
    if row.state != PayloadState.ACTIVE:
        raise PayloadCorrupt(f"The value {format_purged_message(row)}.")
    return row


def _read_content(row: TaskInputPayload) -> str:
    key = encryption.get_key_by_id(row.encryption_key)
    if not row.storage:
        select = f"SELECT text FROM {CHUNK_TABLE} WHERE payload_key = %s ORDER BY number"
        return key.decrypt("".join(text for (text,) in _execute_unlogged(select, row.key)))
    return key.decrypt(read_object(row).decode("ascii", "replace"))


def _execute_unlogged(statement: str, *params: Any) -> list[Any]:
    """Run `statement` outside Django's query log, which keeps payloads in memory under DEBUG."""
    connection: Any = connections[_get_alias()]
    with connection.cursor() as logged, connection.wrap_database_errors:
        cursor = logged.cursor
        if connection.vendor == "postgresql":
            from psycopg import Cursor

            # Django's cursor would quote each chunk into the statement, for the server to parse.
            cursor = Cursor(connection.connection)
        cursor.execute(statement, params)
        return list(cursor.fetchall()) if cursor.description else []


def _get_alias() -> str:
    return router.db_for_write(TaskInputPayload)
