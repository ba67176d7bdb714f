"""Storage of a value's JSON: inline in the task's row, or in a payload that the row references."""

from contextlib import nullcontext
from functools import cache
from typing import Any

from django_ray import conf, db
from django_ray.exceptions import PayloadCorrupt, PayloadTooLarge
from django_ray.payloads import codec, encryption, store
from django_ray.payloads.artifact_references import add_references, has_artifacts
from django_ray.payloads.encryption import ENCRYPTED_PREFIX, decrypt_text, encrypt_text, hash_key
from django_ray.payloads.store import force_database_storage
from django_ray.values import EncodedValue

__all__ = [
    "StoredValue",
    "check_size",
    "decrypt_text",
    "encrypt_text",
    "fits_inline",
    "force_database_storage",
    "has_artifacts",
    "hash_key",
    "is_plain",
    "load_json",
    "load_text",
    "load_value",
    "save_json",
    "save_shared",
]

# The text for the row, and the key of a TaskInputPayload. One of the two is None, except for a
# fan-out's item: its text ends in a comma, and the payload that all items share holds the rest.
type StoredValue = tuple[str | None, str | None]


def check_size(text: str, what: str) -> None:
    """Raise PayloadTooLarge if `text` exceeds MAX_PAYLOAD_BYTES. `what` names it in the error."""
    if len(text) > (limit := conf.get_config().max_payload_bytes):
        raise PayloadTooLarge(
            f"{what} is {len(text):,} bytes as JSON, and MAX_PAYLOAD_BYTES is {limit:,}. "
            f"{codec.TOO_LARGE_HINT}"
        )


def is_plain(text: str) -> bool:
    """Return whether `save_json` and `load_json` would return `text` as is, with no I/O."""
    return (
        len(text) <= _get_max_plain_length()
        and text[:1] != ENCRYPTED_PREFIX
        # Plain JSON has no tab, and skips the call.
        and not ("\t" in text and has_artifacts(text))
    )


def fits_inline(text: str) -> bool:
    """Return whether `save_json` would store `text` in the row, and not as a payload."""
    return len(text) <= conf.get_config().max_inline_bytes and not has_artifacts(text)


def save_json(text: str) -> StoredValue:
    """Encrypt `text` if encryption is on, and store it as a payload unless it `fits_inline`.

    Call this in the transaction that stores the payload key: until then, nothing else protects the
    payload from a purge. Raises PayloadUnavailable, or InvalidValue for a deleted artifact.
    """
    if fits_inline(text):
        return encrypt_text(text), None
    return None, save_shared(text)


def save_shared(text: str) -> str:
    """Store `text` like `save_json`, but always as a payload, which many rows can reference."""
    key = encryption.get_write_key()
    if not has_artifacts(text):
        return store.save_payload(text, key)
    # A short value is a payload only for its references, and need not wait for the storage.
    is_short = len(text) <= conf.get_config().max_inline_bytes
    with db.atomic(), force_database_storage() if is_short else nullcontext():
        add_references(payload_key := store.save_payload(text, key), text)
    return payload_key


def load_json(inline: str | None, payload_key: str | None) -> str:
    """Return the decrypted JSON text of a stored value.

    Raises PayloadCorrupt, or PayloadUnavailable if a retry may succeed.
    """
    if inline is not None:
        text = (
            encryption.get_key_for_value(inline).decrypt(inline)
            if inline[:1] == ENCRYPTED_PREFIX
            else inline
        )
        return (
            text + store.load_payload(payload_key) if payload_key and text.endswith(",") else text
        )
    if payload_key is None:
        raise PayloadCorrupt("The value is missing.")
    return store.load_payload(payload_key)


def load_text(stored: str) -> str:
    """Decrypt `stored` like `decrypt_text`, but raise like `load_json` if that fails."""
    try:
        key = encryption.get_key_for_value(stored)
    except PayloadCorrupt:
        # It has no header, so it was stored unencrypted.
        return stored
    return key.decrypt(stored)


def load_value(
    inline: str | None, payload_key: str | None, deferred: list[EncodedValue] | None = None
) -> Any:
    """Load a stored value, and decode it like `codec.loads`. Raises as `load_json` does."""
    try:
        return codec.loads(load_json(inline, payload_key), deferred)
    except (ValueError, RecursionError) as error:
        raise PayloadCorrupt(f"The stored value is not JSON: {error}") from None


@cache
def _get_max_plain_length() -> int:
    return -1 if conf.get_config().encryption_keys else conf.get_config().max_inline_bytes


conf.register_cache_reset(_get_max_plain_length.cache_clear)
