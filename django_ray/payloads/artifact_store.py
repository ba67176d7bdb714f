"""Writing and reading the content of artifacts.

Each part is an object of its own. Memory then stays flat on storages that buffer a whole object, as
django-storages does, and a reader verifies each part before it returns a byte of it.
"""

import io
import secrets
from bisect import bisect_right
from collections.abc import Buffer, Callable
from contextlib import suppress
from operator import attrgetter

from django.core.exceptions import ImproperlyConfigured

from django_ray import conf, db
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.models import ArtifactPart, StoredArtifact, TaskInputPayload
from django_ray.payloads import cleanup, django_storage, encryption, ownership, store
from django_ray.payloads.artifact_references import DELETED_MESSAGE
from django_ray.utils import clock

PART_BYTES = 16 * 2**20


class ArtifactWriter:
    """A file-like object that writes an object to the storage for every PART_BYTES."""

    def __init__(self, storage: str) -> None:
        self.id, self.size = secrets.token_hex(16), 0
        self.parts: list[ArtifactPart] = []
        self._storage, self._directory = storage, ownership.get_own_directory()
        self._buffer = io.BytesIO()

    def write(self, content: Buffer, /) -> None:
        """Append `content`. Raises PayloadUnavailable."""
        remaining = memoryview(content).cast("B")
        while remaining:
            free_bytes = PART_BYTES - self._buffer.tell()
            self._buffer.write(remaining[:free_bytes])
            remaining = remaining[free_bytes:]
            if self._buffer.tell() == PART_BYTES:
                self.flush()

    def flush(self) -> None:
        """Write the buffered bytes as a part, whose rows are not yet saved."""
        content, self._buffer = self._buffer.getvalue(), io.BytesIO()
        if content:
            payload = _write_object(content, self._storage, self._directory)
            self.parts.append(ArtifactPart(artifact_id=self.id, start=self.size, payload=payload))
            self.size += len(content)


class ArtifactReader(io.RawIOBase):
    """A seekable stream of an artifact. It holds one part in memory."""

    def __init__(self, artifact_id: str, size: int) -> None:
        self._artifact_id, self._size = artifact_id, size
        self._parts = self._load_parts()
        self._position = self._content_start = 0
        self._content = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        """Move to `offset` from `whence`, and return the new position."""
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        if whence not in origins or origins[whence] + offset < 0:
            raise ValueError(f"Cannot seek to offset {offset} with whence {whence}.")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Buffer, /) -> int:
        """Fill `buffer` from the part at the current position, and return the byte count."""
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._content_start < len(self._content):
            self._read_current_part()
        target = memoryview(buffer).cast("B")
        source = memoryview(self._content)[self._position - self._content_start :][: len(target)]
        target[: len(source)] = source
        self._position += len(source)
        return len(source)

    def close(self) -> None:
        self._content = b""
        super().close()

    def _read_current_part(self) -> None:
        index = bisect_right(self._parts, self._position, key=attrgetter("start")) - 1
        self._content, self._content_start = b"", self._parts[index].start
        try:
            self._content = _read_object(self._parts[index].payload)
        except PayloadCorrupt:
            # `reencrypt` may have replaced the part since this stream was opened.
            self._parts = self._load_parts()
            self._content = _read_object(self._parts[index].payload)

    def _load_parts(self) -> list[ArtifactPart]:
        rows = db.get_queryset(ArtifactPart).filter(artifact_id=self._artifact_id)
        parts = list(rows.select_related("payload").order_by("start"))
        if self._size and not parts:
            raise PayloadCorrupt(f"Artifact {self._artifact_id} {DELETED_MESSAGE}")
        return parts


def write_artifact(
    write_content: Callable[[ArtifactWriter], object], creator_id: int | None
) -> tuple[str, int]:
    """Store what `write_content` writes, then commit its rows. Return its id and size.

    Objects whose rows are never committed are orphans, which `purge_inputs` finds.
    """
    writer = ArtifactWriter(_get_storage())
    try:
        write_content(writer)
        writer.flush()
    except BaseException:
        with suppress(PayloadUnavailable):
            for part in writer.parts:
                django_storage.delete_object(part.payload.storage, part.payload.location)
        raise
    with db.atomic():
        db.get_queryset(StoredArtifact).create(
            id=writer.id, creator_id=creator_id, created_at=clock.now_datetime()
        )
        db.get_queryset(TaskInputPayload).bulk_create(part.payload for part in writer.parts)
        db.get_queryset(ArtifactPart).bulk_create(writer.parts)
    return writer.id, writer.size


def reencrypt_part(payload_key: str) -> bool:
    """Replace a part's payload with one that the first key encrypts, and return True.

    Raises PayloadCorrupt and PayloadUnavailable.
    """
    parts = db.get_queryset(ArtifactPart).filter(payload=payload_key)
    if part := parts.select_related("payload").first():
        content = _read_object(part.payload)
        payload = _write_object(content, part.payload.storage, ownership.get_own_directory())
        with db.atomic():
            payload.save(force_insert=True, using=db.get_alias())
            parts.update(payload=payload)
        # The new payload is unreferenced if the artifact was deleted meanwhile.
        cleanup.delete_unreferenced([payload_key, payload.key])
    return True


def _get_storage() -> str:
    if not (storage := conf.get_config().payload_storage):
        raise ImproperlyConfigured(
            "save_artifact needs a storage that all hosts can reach. Add one to STORAGES, and set "
            "DJANGO_RAY['PAYLOAD_STORAGE'] to its alias."
        )
    return storage


def _write_object(content: bytes, storage: str, directory: str) -> TaskInputPayload:
    key = encryption.get_write_key()
    stored = key.encrypt_bytes(content)
    row = store.build_row(
        key.compute_digest(content), len(stored), key.id, storage, f"{directory}/"
    )
    row.location = django_storage.write_object(storage, row.location, stored)
    return row


def _read_object(row: TaskInputPayload) -> bytes:
    key = encryption.get_key_by_id(row.encryption_key)
    content = key.decrypt_bytes(store.read_object(row))
    store.verify_digest(row, content)
    return content
