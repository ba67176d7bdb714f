"""The standard library's UUID, Decimal, date and time types."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

from django_ray.values.registry import ValueType, add_type


def _format_zone(value: datetime | time) -> str:
    """Return the suffix of RFC 9557 for a named time zone, such as "[Europe/Paris]", or ""."""
    zone = value.tzinfo
    return f"[{zone.key}]" if isinstance(zone, ZoneInfo) and zone.key else ""


def _split_zone(text: str) -> tuple[str, ZoneInfo | None]:
    iso_text, _, key = text.removesuffix("]").partition("[")
    return iso_text, ZoneInfo(key) if key else None


def _encode_datetime(value: datetime) -> str:
    return datetime.isoformat(value) + _format_zone(value)


def _decode_datetime(text: str) -> datetime:
    iso_text, zone = _split_zone(text)
    value = datetime.fromisoformat(iso_text)
    if zone is None:
        return value
    for fold in (0, 1):
        if (local := value.replace(tzinfo=zone, fold=fold)).utcoffset() == value.utcoffset():
            return local
    # The zone's rules have changed since the value was stored. Keep the instant.
    return value.astimezone(zone)


def _encode_time(value: time) -> str:
    return time.isoformat(value) + _format_zone(value)


def _decode_time(text: str) -> time:
    iso_text, zone = _split_zone(text)
    value = time.fromisoformat(iso_text)
    return value.replace(tzinfo=zone) if zone else value


def _encode_timedelta(value: timedelta) -> list[int]:
    return [value.days, value.seconds, value.microseconds]


add_type(ValueType("uuid", "uuid.UUID", UUID.__str__, UUID))
add_type(ValueType("decimal", "decimal.Decimal", Decimal.__str__, Decimal))
add_type(ValueType("datetime", "datetime.datetime", _encode_datetime, _decode_datetime))
add_type(ValueType("date", "datetime.date", date.isoformat, date.fromisoformat))
add_type(ValueType("time", "datetime.time", _encode_time, _decode_time))
add_type(
    ValueType("timedelta", "datetime.timedelta", _encode_timedelta, lambda parts: timedelta(*parts))
)
