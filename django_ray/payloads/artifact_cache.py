"""The files from which the processes of one host memory-map array artifacts."""

import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from django_ray import conf

_FILE_NAME = re.compile(r"[0-9a-f]{32}\.npy")


@contextmanager
def open_cached(
    artifact_id: str, size: int, open_source: Callable[[], IO[bytes]]
) -> Iterator[IO[bytes]]:
    """Yield a local file of `size` bytes, copied from `open_source()` unless it is cached."""
    directory = _get_directory()
    if conf.get_config().encryption_keys:
        # A file without a name leaves no plaintext behind, even after a crash.
        with tempfile.TemporaryFile(dir=directory) as file:
            _copy_content(open_source, file)
            file.seek(0)
            yield file
        return
    path = directory / f"{artifact_id}.npy"
    with path.open("a+b") as file:
        # One process downloads while the others wait. After a crash, the file is too short.
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            if os.fstat(file.fileno()).st_size < size:
                _evict_files(directory, conf.get_config().artifact_cache_bytes - size, path)
                file.truncate(0)
                _copy_content(open_source, file)
                os.fsync(file)
            os.utime(file.fileno())
        finally:
            # A memory map duplicates the descriptor, so closing the file would keep the lock.
            fcntl.flock(file, fcntl.LOCK_UN)
        file.seek(0)
        yield file


def _copy_content(open_source: Callable[[], IO[bytes]], file: IO[bytes]) -> None:
    with open_source() as source:
        shutil.copyfileobj(source, file)
    file.flush()


def _get_directory() -> Path:
    parent = conf.get_config().artifact_cache_directory or tempfile.gettempdir()
    directory = Path(parent, f"django_ray-artifacts-{os.getuid()}")
    directory.mkdir(0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(
            f"Other users can write to the artifact cache {directory}. Delete it, or set "
            "ARTIFACT_CACHE_DIRECTORY."
        )
    return directory


def _evict_files(directory: Path, max_bytes: int, kept_path: Path) -> None:
    """Delete the least recently loaded files above `max_bytes`. Their memory maps stay valid."""
    statuses = {}
    for path in directory.iterdir():
        if path != kept_path and _FILE_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):
                statuses[path] = path.stat()
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        if (max_bytes := max_bytes - statuses[path].st_size) < 0:
            path.unlink(missing_ok=True)
