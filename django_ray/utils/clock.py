"""The scheduling clock, in seconds since the epoch. Tests advance it by setting `offset`."""

import time
from datetime import UTC, datetime

from django.conf import settings
from django.utils import timezone

offset = 0.0


def now() -> float:
    """Return the current time in seconds since the epoch."""
    return time.time() + offset


def to_datetime(seconds: float) -> datetime:
    """Convert epoch seconds to an aware datetime, or to naive local time under USE_TZ=False."""
    if settings.USE_TZ:
        return datetime.fromtimestamp(seconds, UTC)
    return datetime.fromtimestamp(seconds, timezone.get_default_timezone()).replace(tzinfo=None)


def to_seconds(value: datetime) -> float:
    """Convert a datetime to epoch seconds. A naive one is read in the default time zone."""
    if value.tzinfo is None:
        value = value.replace(tzinfo=timezone.get_default_timezone())
    return value.timestamp()


def now_datetime() -> datetime:
    """Return the current time as a datetime."""
    return to_datetime(now())
