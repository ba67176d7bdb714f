"""Parsers for the values that settings, options and flags share. Each raises ValueError."""

import difflib
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

type Duration = float | timedelta | str

# Large enough for any real use, and small enough that now plus a duration is a valid date.
MAX_SECONDS = 100 * 366 * 86400
MAX_COUNT = 2**31 - 1
# An entry of a PostgreSQL index holds 2,704 bytes, which up to three such values share.
MAX_INDEXED_BYTES = 1000
# Patterns that pytimeparse2 accepts by guessing, each with the reason to reject it.
_AMBIGUOUS_DURATIONS = {
    r"\.\d*\.|(?<!\d)\.(?!\d)": "has a malformed number",
    # With no hours before it, as there are in 1H30M.
    r"^[^hH]*\d\s*M(?![a-zA-Z])": "may mean minutes or months; write it as '6m' or '180d'",
    r"(?i)\d\s*m(o|th)": "is in months, which vary in length; write it in days, such as '30d'",
    r"^\s*\d+:\d+\s*$": "may mean hours or minutes; write it as '1h30m' or '1m30s'",
}


class Rate(NamedTuple):
    """A rate limit: at most `starts` task starts in `seconds`."""

    starts: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.starts}/{self.seconds:.15g}s"


def parse_duration(value: Any) -> float:
    """Parse a number, a timedelta or text such as '1h30m' into seconds."""
    seconds = value
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        import pytimeparse2

        for pattern, problem in _AMBIGUOUS_DURATIONS.items():
            if re.search(pattern, value):
                raise ValueError(f"{value!r} {problem}")
        seconds = pytimeparse2.parse(value.strip())
    if not _is_number(seconds) or not 0 <= seconds <= MAX_SECONDS:
        raise ValueError(
            f"{value!r} is not a duration; give seconds, a timedelta, or text such as '90s' or "
            "'1h30m', between zero and 100 years"
        )
    return float(seconds)


def parse_duration_with_unit(value: Any) -> float:
    """Parse the age at which data is deleted, where `30` could mean seconds or days."""
    if (seconds := parse_duration(value)) and re.fullmatch(r"[-+.\d_eE]+", str(value).strip()):
        raise ValueError(f"{value!r} needs a unit, such as '{str(value).strip()}d'")
    return seconds


def parse_positive_duration(value: Any) -> float:
    """Parse a duration that must be greater than 0 into seconds."""
    if (seconds := parse_duration(value)) == 0:
        raise ValueError(f"it must be longer than zero, got {value!r}")
    return seconds


def parse_rate(value: Any) -> Rate:
    """Parse a rate such as '100/m' or '5000/10s'."""
    if isinstance(value, Rate):
        return value
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\S.*)", value) if isinstance(value, str) else None
    if not match or int(match[1]) == 0:
        raise ValueError(f"{value!r} is not a rate such as '100/m' or '5000/10s'")
    period = match[2] if match[2][0].isdigit() else f"1{match[2]}"
    # A stored rate gives its seconds as a float, which may have an exponent.
    has_exponent = re.fullmatch(r"\d(\.\d+)?e[+-]\d+s", period)
    return Rate(
        int(match[1]), parse_positive_duration(float(period[:-1]) if has_exponent else period)
    )


def parse_byte_size(value: Any) -> int:
    """Parse a number or text such as '512MB' or '2 GiB' into bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match or float(match[1]) == 0:
        raise ValueError(f"{value!r} is not a size such as 1048576, '512MB' or '2GiB'")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_count(value: Any, least: int = 1) -> int:
    """Parse an integer between `least` and MAX_COUNT."""
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if not isinstance(number, int) or isinstance(number, bool) or number < least:
        raise ValueError(f"{value!r} is not a whole number of at least {least}")
    if number > MAX_COUNT:
        raise ValueError(f"it must be at most {MAX_COUNT:,}, got {value!r}")
    return number


def parse_amount(value: Any) -> float:
    """Parse a non-negative number."""
    if not _is_number(value) or value < 0:
        raise ValueError(f"{value!r} is not a number of at least 0")
    return float(value)


def parse_bool(value: Any) -> bool:
    """Parse a boolean, or text such as 'true', 'off' or '1'."""
    word = str(value).strip().lower()
    if word not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise ValueError(f"{value!r} is neither true nor false")
    return word in ("true", "on", "yes", "1")


def parse_text(value: Any) -> str:
    """Parse non-empty printable text, and strip its surrounding whitespace."""
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError(f"{value!r} is not printable text")
    return value.strip()


def parse_indexed_text(value: Any) -> str:
    """Parse text that is stored in an indexed column."""
    if (byte_count := len((parsed := parse_text(value)).encode())) > MAX_INDEXED_BYTES:
        raise ValueError(f"it must be at most {MAX_INDEXED_BYTES:,} bytes, got {byte_count:,}")
    return parsed


def parse_dict(value: Any) -> dict[str, Any]:
    """Return a copy of a dict whose keys must be strings."""
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"it must be a dict with text keys, not {type(value).__name__}")
    return dict(value)


def parse_text_list(value: Any) -> tuple[str, ...]:
    """Parse a list of strings, or a single string, into a tuple."""
    if not isinstance(value, str | list | tuple):
        raise ValueError(f"it must be a list of text, not {type(value).__name__}")
    return tuple(parse_text(item) for item in ([value] if isinstance(value, str) else value))


def format_suggestion(word: object, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence if `word` resembles one of `known`, else ""."""
    names_by_lowercase = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(str(word).lower(), names_by_lowercase, n=1)
    return f" Did you mean {names_by_lowercase[matches[0]]!r}?" if matches else ""


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


type Parser = Callable[[Any], Any]


def parse_keys(values: Any, parsers: dict[str, Parser], noun: str = "key") -> dict[str, Any]:
    """Parse each of `values` with the parser for its key. None means "not set"."""
    parsed = {}
    for key, value in parse_dict(values).items():
        if key not in parsers:
            raise ValueError(f"unknown {noun} {key!r}.{format_suggestion(key, parsers)}")
        try:
            parsed[key] = None if value is None else parsers[key](value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return parsed
