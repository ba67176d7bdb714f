"""Formatting of stored arguments, results and checkpoints for a page or a download."""

import json
from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse

from django_ray import payloads
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.operations import OperationError
from django_ray.payloads import codec
from django_ray.redaction.errors import redact, to_storable_text
from django_ray.values.display import describe_typed_parts

MAX_TEXT_LENGTH = 20_000
MAX_SINGLE_LINE_LENGTH = 80


@dataclass(frozen=True)
class DisplayValue:
    """A stored value as parts/value.html shows it."""

    text: str = ""
    #: Why `text` is not the whole value.
    note: str = ""
    payload_key: str | None = None


def format_value(
    inline: str | None, payload_key: str | None, *, is_arguments: bool = False
) -> DisplayValue | None:
    """Format a stored value for a page, or return None if there is no value.

    A payload is linked, not loaded: it may be 100 MB, or its storage may be unavailable.
    """
    if inline is None or payload_key:
        return DisplayValue(payload_key=payload_key) if payload_key else None
    try:
        text = payloads.load_json(inline, None)
        # The description of an array is short whatever its size.
        if len(text) > MAX_TEXT_LENGTH and not codec.has_types(text):
            note = f"It is {len(text):,} characters long."
            return DisplayValue(to_storable_text(text, MAX_TEXT_LENGTH), note)
        value = describe_typed_parts(codec.loads(text))
        if is_arguments:
            args, kwargs = value
            keywords = (f"{name}={_format_json(item)}" for name, item in dict(kwargs).items())
            text = ",\n".join([*map(_format_json, args), *keywords])
        else:
            text = _format_json(value)
    except (PayloadCorrupt, PayloadUnavailable, TypeError, ValueError) as error:
        return DisplayValue(note=to_storable_text(f"It cannot be read: {error}", MAX_TEXT_LENGTH))
    return DisplayValue(to_storable_text(text, MAX_TEXT_LENGTH))


def build_download(file_stem: str, inline: str | None, payload_key: str | None) -> HttpResponse:
    """Return a stored value, with secrets redacted, as the attachment `<file_stem>.json`."""
    try:
        text = payloads.load_json(inline, payload_key)
    except (PayloadCorrupt, PayloadUnavailable) as error:
        raise OperationError(redact(str(error))) from None
    headers = {"Content-Disposition": f'attachment; filename="{file_stem}.json"'}
    return HttpResponse(redact(text), content_type="application/json", headers=headers)


def _format_json(value: Any) -> str:
    line = json.dumps(value, ensure_ascii=False)
    if len(line) <= MAX_SINGLE_LINE_LENGTH:
        return line
    return json.dumps(value, ensure_ascii=False, indent=2)
