"""`save_artifact` and `Artifact`. Apps may import them before models load, hence late imports."""

import io
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Literal

from asgiref.sync import sync_to_async

from django_ray.exceptions import InvalidValue, get_class_path
from django_ray.values import arrays, registry

if TYPE_CHECKING:
    from _typeshed import SupportsRead
    from numpy.typing import NDArray

type ArtifactContent = NDArray[Any] | bytes | bytearray | memoryview | SupportsRead[bytes]


@dataclass(frozen=True, slots=True)
class Artifact:
    """A reference to the content that `save_artifact` stored. Pass or return it like any value."""

    id: str
    #: The number of bytes that `open` reads.
    size: int
    kind: Literal["array", "bytes"]

    def __post_init__(self) -> None:
        # The id becomes a file name.
        if not re.fullmatch(r"[0-9a-f]{32}", self.id):
            raise ValueError(f"id must be 32 hexadecimal digits, got {self.id!r}.")

    def __str__(self) -> str:
        return f"{self.id} ({self.kind}, {self.size:,} bytes)"

    def load(self) -> Any:
        """Return the bytes, or a read-only array that is memory-mapped from a cache on this host.

        Raises PayloadCorrupt if the content is deleted or altered, and PayloadUnavailable.
        """
        from django_ray.payloads import artifact_cache

        if self.kind == "array":
            with artifact_cache.open_cached(self.id, self.size, self.open) as file:
                return arrays.map_array(file)
        with self.open() as file:
            return file.read(self.size)

    def open(self) -> IO[bytes]:
        """Return a seekable binary stream of the content. For an array it is a .npy file.

        Opening and reading raise as `load` does.
        """
        from django_ray.payloads.artifact_store import ArtifactReader

        return io.BufferedReader(ArtifactReader(self.id, self.size))

    async def aload(self) -> Any:
        """Run `load` from async code."""
        return await sync_to_async(self.load)()

    async def aopen(self) -> IO[bytes]:
        """Run `open` from async code. The stream's reads block, so call them in a thread too."""
        return await sync_to_async(self.open)()


def save_artifact(content: ArtifactContent) -> Artifact:
    """Stream a NumPy array, bytes, or the rest of a binary file to PAYLOAD_STORAGE.

    The artifact is deleted with the last task that refers to it. Raises InvalidValue,
    ImproperlyConfigured or PayloadUnavailable.
    """
    from django_ray.payloads import artifact_store
    from django_ray.runtime.context import active_attempt

    attempt = active_attempt.get()
    artifact_id, size = artifact_store.write_artifact(
        _get_write_function(content), attempt.claim.id if attempt else None
    )
    return Artifact(artifact_id, size, "array" if arrays.is_array(content) else "bytes")


async def asave_artifact(content: ArtifactContent) -> Artifact:
    """Run `save_artifact` from async code."""
    return await sync_to_async(save_artifact)(content)


def _get_write_function(content: Any) -> Callable[[Any], object]:
    """Return a function that writes `content` to a file. Raises InvalidValue."""
    kind = type(content).__qualname__
    if arrays.is_array(content):
        try:
            arrays.describe_dtype(content)
        except InvalidValue as error:
            raise InvalidValue(f"content is a {kind} {error}") from None
        return partial(arrays.write_array, content)
    if isinstance(content, bytes | bytearray | memoryview):
        return lambda file: file.write(content)
    if hasattr(content, "read") and isinstance(content.read(0), bytes):
        return partial(shutil.copyfileobj, content)
    raise InvalidValue(
        f"content must be a NumPy array, bytes or a binary file, got a {kind}. "
        "Pass text.encode(), or open(path, 'rb')."
    )


registry.add_type(
    registry.ValueType(
        "artifact",
        get_class_path(Artifact),
        # `payloads.artifact_references` finds the id as the first item.
        lambda artifact: [artifact.id, artifact.size, artifact.kind],
        lambda fields: Artifact(*fields),
    )
)
