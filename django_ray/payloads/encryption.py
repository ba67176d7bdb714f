"""ENCRYPTION_KEYS: AES-256-GCM, written as `e1:<key id>:<base64 of nonce and ciphertext>`."""

import base64
import hashlib
import hmac
import os
import re
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec

from django.utils.crypto import salted_hmac
from django.utils.encoding import force_bytes

from django_ray import conf
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable

# No JSON begins with this letter.
ENCRYPTED_PREFIX = "e"
NONCE_BYTES = 12
MIN_KEY_LENGTH = 32
NOT_INSTALLED_MESSAGE = (
    "ENCRYPTION_KEYS needs cryptography: pip install 'django-ray-tasks[encryption]'."
)
_ALTERED_MESSAGE = "The encrypted value has been altered."
_HEADER = re.compile(rf"{ENCRYPTED_PREFIX}1:([0-9a-f]{{12}}):")


class NullKey:
    """The key interface, and the no-op key that is used while encryption is off."""

    id = ""

    def encrypt(self, text: str) -> str:
        """Return `text` in its stored form."""
        return text

    def decrypt(self, stored: str) -> str:
        """Return the plaintext of `stored`. Raises PayloadCorrupt if it has been altered."""
        return stored

    def encrypt_bytes(self, content: bytes) -> bytes:
        """Return `content` in its stored form, which has no header."""
        return content

    def decrypt_bytes(self, stored: bytes) -> bytes:
        """Return the plaintext of `stored`. Raises PayloadCorrupt if it has been altered."""
        return stored

    def compute_digest(self, content: str | bytes) -> str:
        """Return the hex digest by which payloads with equal content are shared."""
        return hashlib.sha256(force_bytes(content)).hexdigest()


class EncryptionKey(NullKey):
    """An AES-GCM key, an HMAC key and a key id, derived from one of ENCRYPTION_KEYS."""

    def __init__(self, secret: str) -> None:
        try:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
            from cryptography.hazmat.primitives.hashes import SHA256
            from cryptography.hazmat.primitives.kdf.hkdf import HKDF
        except ImportError:
            raise PayloadUnavailable(NOT_INSTALLED_MESSAGE) from None
        derived = HKDF(SHA256(), 70, salt=None, info=b"django_ray").derive(secret.encode())
        self._cipher, self._mac_key = AESGCM(derived[:32]), derived[32:64]
        self.id = derived[64:].hex()
        self._header = format_header(self.id)

    def encrypt(self, text: str) -> str:
        return self._header + base64.b64encode(self.encrypt_bytes(text.encode())).decode()

    def decrypt(self, stored: str) -> str:
        try:
            return self.decrypt_bytes(base64.b64decode(stored[len(self._header) :])).decode()
        except ValueError:
            raise PayloadCorrupt(_ALTERED_MESSAGE) from None

    def encrypt_bytes(self, content: bytes) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, None)

    def decrypt_bytes(self, stored: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            view = memoryview(stored)
            return self._cipher.decrypt(view[:NONCE_BYTES], view[NONCE_BYTES:], None)
        except InvalidTag, ValueError:
            raise PayloadCorrupt(_ALTERED_MESSAGE) from None

    def compute_digest(self, content: str | bytes) -> str:
        # A plain digest would let whoever reads the table confirm a guess.
        return hmac.digest(self._mac_key, force_bytes(content), "sha256").hex()


@cache
def _get_keys() -> dict[str, NullKey]:
    """Return the keys by id, with the write key first."""
    return {
        key.id: key for key in (*map(EncryptionKey, conf.get_config().encryption_keys), NullKey())
    }


conf.register_cache_reset(_get_keys.cache_clear)


def get_write_key() -> NullKey:
    """Return the key that encrypts new values: the first of ENCRYPTION_KEYS, or a NullKey."""
    return next(iter(_get_keys().values()))


def get_key_by_id(key_id: str) -> NullKey:
    """Return the key with id `key_id`.

    An unknown id raises PayloadUnavailable, not PayloadCorrupt: a deploy may be about to add it.
    """
    if key_id not in _get_keys():
        raise PayloadUnavailable(
            f"The value is encrypted with key {key_id}, which is not in this process's "
            f"ENCRYPTION_KEYS (it has {', '.join(filter(None, _get_keys())) or 'none'})."
        )
    return _get_keys()[key_id]


def format_header(key_id: str) -> str:
    """Return the prefix of the values that are encrypted with key `key_id`."""
    return f"{ENCRYPTED_PREFIX}1:{key_id}:"


def get_key_for_value(stored: str) -> NullKey:
    """Return the key that the header of `stored` names. Raises PayloadCorrupt if it has none."""
    if not (match := _HEADER.match(stored)):
        raise PayloadCorrupt("The stored value is neither JSON nor encrypted.")
    return get_key_by_id(match[1])


def encrypt_text(text: str) -> str:
    """Return a task's text, such as an error, as it is stored. Without keys that is `text`."""
    return get_write_key().encrypt(text)


def decrypt_text(stored: str) -> str:
    """Return the text for display. Text that was stored unencrypted is returned unchanged.

    If the key is missing or the ciphertext is damaged, the result is a sentence that says so.
    """
    if not _HEADER.match(stored):
        return stored
    try:
        return get_key_for_value(stored).decrypt(stored)
    except (PayloadCorrupt, PayloadUnavailable) as error:
        return str(error)


def hash_key(text: str, secret: str | bytes | None = None) -> str | None:
    """Return the HMAC of a key derived from task arguments, or None while encryption is off.

    `secret` defaults to SECRET_KEY, so that rotating ENCRYPTION_KEYS does not change the result.
    """
    if not conf.get_config().encryption_keys:
        return None
    value = text.encode(errors="surrogatepass")
    return salted_hmac("django_ray.keys", value, secret, algorithm="sha256").hexdigest()


def check_keys(config: conf.Config) -> Iterator[str]:
    """Yield a system check message for each problem with ENCRYPTION_KEYS."""
    if config.encryption_keys and not find_spec("cryptography"):
        yield NOT_INSTALLED_MESSAGE
    for number, secret in enumerate(config.encryption_keys, 1):
        if len(secret) < MIN_KEY_LENGTH:
            yield (
                f"ENCRYPTION_KEYS: key {number} is shorter than {MIN_KEY_LENGTH} characters. "
                "Make one with: python -c 'import secrets; print(secrets.token_urlsafe(32))'"
            )
