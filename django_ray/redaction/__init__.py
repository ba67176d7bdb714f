"""Masking a project's secrets in text, for rows, logs, mail and traces."""

import html
import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from django.conf import settings

from django_ray import conf

# Masking a shorter word would mangle more text than it protects.
MIN_SECRET_LENGTH = 5
_URL_PASSWORD = re.compile(r"(?<=://)([^\s:/@]{0,200}):([^\s/@]{1,500})(?=@)")

_SECRET_NAME = re.compile(
    r"PASSW|PASSPHRASE|SECRET|CREDENTIAL|((?<!BY)PASS|PWD|TOKEN|KEY)S?(?![A-Z])", re.IGNORECASE
)
# Names such as PASSWORD_HASHERS, KEY_PREFIX and ROUTING_KEY, whose values are ordinary words.
_PUBLIC_NAME = re.compile(
    r"_(BACKENDS?|CLAIM|CLASS(ES)?|FIELDS?|FILE|FUNCTION|HASHERS|HEADER|MODEL|NAME|PATH|PREFIX"
    r"|SERIALIZER|TYPES?|UR[IL]|VALIDATORS)$"
    r"|(CACHE|LIMIT|PARTITION|PRIMARY|PUBLIC|PUBLISHABLE|ROUTING|SORT|UNIQUE)_?KEY",
    re.IGNORECASE,
)
MASK = "********"
# A shorter secret may be part of an ordinary word, so it is masked only as a whole word.
MIN_UNAMBIGUOUS_SECRET_LENGTH = 12
_SECRET_PARAMETER = re.compile(
    r"""([?&;](?:
        [\w.-]{0,40}(?:token|secret|passw(?:or)?d|signature|credential|(?:api|access|account)key)
        |(?:[\w.-]{0,40}[_.-])?(?:key|sig|pwd|pass|auth|jwt)
    )s?=)[^\s&;\#"'<>\\]+""",
    re.IGNORECASE | re.VERBOSE,
)
_BEARER_TOKEN = re.compile(r"Bearer [\w.~+/=-]{16,}")


def redact(text: str) -> str:
    """Mask the secrets in the settings, and credentials in URLs and headers, in linear time."""
    for secret in _get_secrets():
        if secret not in text:
            continue
        if len(secret) >= MIN_UNAMBIGUOUS_SECRET_LENGTH:
            text = text.replace(secret, MASK)
        else:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, text)
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1:{MASK}", text)
    if "=" in text:
        text = _SECRET_PARAMETER.sub(rf"\1{MASK}", text)
    return _BEARER_TOKEN.sub(f"Bearer {MASK}", text)


@cache
def _get_secrets() -> list[str]:
    """Return each secret in each form that it takes in a message, the longest first."""
    # Not through `settings`, which warns of or refuses deprecated names, and an empty SECRET_KEY.
    holder = settings._wrapped  # type: ignore[misc]
    values = {name: getattr(holder, name) for name in dir(settings) if name.isupper()}
    # These may come from the environment, and not from DJANGO_RAY.
    config = conf.load_config()[0]
    values |= {f"DJANGO_RAY_{key}": getattr(config, key.lower()) for key in conf.SETTING_FIELDS}
    secrets = {text for text in _find_secrets(values, False) if len(text) >= MIN_SECRET_LENGTH}
    return sorted(
        {form for text in secrets for form in _get_encoded_forms(text)}, key=len, reverse=True
    )


conf.register_cache_reset(_get_secrets.cache_clear)


def _find_secrets(value: Any, is_secret: bool) -> Iterator[str]:
    # `isinstance` would evaluate a lazy object.
    value_type = type(value)
    if issubclass(value_type, Mapping):
        for name, item in value.items():
            yield from _find_secrets(item, _is_secret_name(str(name), default=is_secret))
    elif issubclass(value_type, list | tuple | set | frozenset):
        for item in value:
            yield from _find_secrets(item, is_secret)
    elif issubclass(value_type, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="backslashreplace")
        if is_secret:
            yield text
        for _, password in _URL_PASSWORD.findall(text):
            yield from (password, unquote(password))


def _is_secret_name(name: str, *, default: bool) -> bool:
    return not _PUBLIC_NAME.search(name) and (default or bool(_SECRET_NAME.search(name)))


def _get_encoded_forms(secret: str) -> set[str]:
    """Return the secret as it is, and as a URL, HTML, JSON and repr() write it."""
    data = secret.encode(errors="backslashreplace")
    in_repr = repr(secret)[1:-1]
    # repr() escapes a single quote only if the text around it has a double quote.
    literals = {secret, in_repr, repr(f'"{secret}')[2:-1], json.dumps(secret)[1:-1]}
    return {*literals, *map(html.escape, literals), quote(data), quote_plus(data), quote(data, "")}
