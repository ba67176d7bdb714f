"""The id that users see: a task's primary key and its random token."""

import re

_PUBLIC_ID = re.compile(r"([0-9]{1,18})-([0-7][0-9a-f]{15})")


def format_public_id(pk: int, token: int) -> str:
    """Return a task's public id. The random token keeps users from guessing other results' ids."""
    return f"{pk}-{token:016x}"


def parse_public_id(value: object) -> tuple[int, int]:
    """Return the primary key and token of a public id, or (0, 0), which no row has, if invalid."""
    match = _PUBLIC_ID.fullmatch(str(value).strip().lower())
    return (int(match[1]), int(match[2], 16)) if match else (0, 0)
