"""Payloads as objects in a Django storage. Any failure of the storage is PayloadUnavailable."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage, Storage, storages
from django.db import router
from django.utils.encoding import force_bytes

from django_ray.exceptions import PayloadUnavailable, SoftTimeout
from django_ray.models import PayloadState, TaskInputPayload

# Distinguishes a lost object from an unmounted volume or the wrong bucket.
MARKER = "django_ray/README.txt"
MARKER_TEXT = b"Payloads of django_ray. Use django_ray_purge_inputs to delete them.\n"


def write_object(alias: str, name: str, content: str | bytes) -> str:
    """Write `content` to storage `alias`, and return the name that the storage assigned."""
    with _open_storage(alias) as storage:
        if not storage.exists(MARKER):
            # Marking an empty mount point would make every payload on the volume look lost.
            if _has_other_payloads(alias, name):
                _require_marker(storage)
            else:
                storage.save(MARKER, ContentFile(MARKER_TEXT))
        name = storage.save(name, ContentFile(force_bytes(content)))
        if isinstance(storage, FileSystemStorage):
            _fsync_file(Path(storage.path(name)))
        return name


def read_object(alias: str, name: str) -> bytes | None:
    """Return the object's bytes, or None if the storage is mounted but the object is missing."""
    with _open_storage(alias) as storage:
        try:
            with storage.open(name) as file:
                content: bytes = file.read()
        except FileNotFoundError:
            _require_marker(storage)
            return None
        return content


def delete_object(alias: str, name: str) -> None:
    """Delete object `name` from storage `alias`."""
    with _open_storage(alias) as storage:
        # Deleting from the wrong storage succeeds, and would orphan the object permanently.
        _require_marker(storage)
        storage.delete(name)


def get_object_size(alias: str, name: str) -> int:
    """Return the size of object `name` in bytes."""
    with _open_storage(alias) as storage:
        return storage.size(name)


def list_objects(alias: str, directory: str) -> Iterator[list[str]]:
    """Yield a list of object names for each subdirectory of `directory`."""
    for path in (f"{directory}/{name}" for name in list_directory(alias, directory)[0]):
        yield [f"{path}/{name}" for name in list_directory(alias, path)[1]]


def list_directory(alias: str, directory: str) -> tuple[list[str], list[str]]:
    """Return the names of its subdirectories and of its files. A missing directory is empty."""
    with _open_storage(alias) as storage:
        try:
            return storage.listdir(directory)
        except FileNotFoundError:
            return [], []


def require_mounted(alias: str) -> None:
    """Raise PayloadUnavailable unless storage `alias` has the MARKER file."""
    with _open_storage(alias) as storage:
        _require_marker(storage)


@contextmanager
def _open_storage(alias: str) -> Iterator[Storage]:
    try:
        yield storages[alias]
    except SoftTimeout:
        raise
    except Exception as error:
        # Storage backends have no exception class in common.
        cause = f"{type(error).__name__}: {error}"
        raise PayloadUnavailable(f"Payload storage {alias!r} failed with {cause}") from error


def _has_other_payloads(alias: str, name: str) -> bool:
    rows = TaskInputPayload.objects.using(router.db_for_write(TaskInputPayload))
    held = rows.filter(storage=alias).exclude(state=PayloadState.PURGED)
    return held.exclude(location=name).exists()


def _require_marker(storage: Storage) -> None:
    if not storage.exists(MARKER):
        raise FileNotFoundError(
            f"it has no {MARKER}. Is it mounted, and shared by all hosts? "
            "If its content is lost for good, create that file."
        )


def _fsync_file(file: Path) -> None:
    """Sync `file` and its directory, so that a power failure cannot leave a row without it."""
    for path in (file, file.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
