"""Exceptions as text that is bounded, storable and free of the project's secrets."""

import traceback

from django_ray.exceptions import get_class_path
from django_ray.redaction import MASK, redact

__all__ = [
    "MASK",
    "MAX_SUMMARY_LENGTH",
    "MAX_TRACEBACK_LENGTH",
    "describe_error",
    "get_message",
    "redact",
    "to_storable_text",
]

MAX_TRACEBACK_LENGTH, MAX_SUMMARY_LENGTH = 32_000, 500


def get_message(error: BaseException) -> str:
    """Return `str(error)`, or a placeholder if that raises."""
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


def describe_error(error: BaseException) -> dict[str, str]:
    """Return the `error_class`, `error` and `traceback` fields of an Outcome."""
    name, message = type(error).__qualname__, get_message(error)
    summary = " ".join(
        to_storable_text(f"{name}: {message}" if message else name, MAX_SUMMARY_LENGTH).split()
    )
    return {
        "error_class": to_storable_text(get_class_path(type(error)), MAX_SUMMARY_LENGTH),
        "error": summary,
        "traceback": to_storable_text(
            "".join(traceback.format_exception(error)), MAX_TRACEBACK_LENGTH
        ),
    }


def to_storable_text(text: str, limit: int) -> str:
    """Redact `text`, and escape the characters that a text column rejects.

    Text longer than `limit` loses its middle, so that both ends are kept.
    """
    if len(text := redact(text)) > limit:
        half = limit // 2
        text = f"{text[:half]}\n[... {len(text) - 2 * half:,} characters cut ...]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
