"""Computing a schedule's times, as epoch seconds."""

import itertools
import math
import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from django.conf import settings

from django_ray.utils import clock, parsing

MIN_INTERVAL_SECONDS = 1.0
# Stored times have microsecond precision, so one that is read back may be slightly early.
ROUNDING_SECONDS = 1e-4
CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Timing(NamedTuple):
    """A cron expression in a time zone, or an interval in seconds."""

    cron: str | None
    every: float | None
    timezone: str

    def iterate_times(self, after: float, starts_at: float) -> Iterator[float]:
        """Yield the scheduled times later than `after`, in order."""
        if self.every:
            first = max(math.floor((after + ROUNDING_SECONDS - starts_at) / self.every), 0) + 1
            yield from (starts_at + number * self.every for number in itertools.count(first))
        else:
            while (
                time := _get_next_cron_time(self.cron, self.timezone, after + ROUNDING_SECONDS)
            ) is not None:
                yield (after := time)

    def list_latest_times(
        self, count: int, first: float, now: float, starts_at: float
    ) -> list[float]:
        """Return at least the last `count` times from `first` to `now`, or all if there are fewer.

        The window doubles backwards from `now`, to avoid iterating over a long outage.
        """
        window = 60.0
        while True:
            candidates = self.iterate_times(
                max(now - window, first - 2 * ROUNDING_SECONDS), starts_at
            )
            times = list(
                itertools.takewhile(lambda time: time <= now + ROUNDING_SECONDS, candidates)
            )
            if len(times) >= count or now - window < first - 2 * ROUNDING_SECONDS:
                return times
            window *= 2

    def __str__(self) -> str:
        return f"every {self.every:.10g}s" if self.every else f"{self.cron} ({self.timezone})"


def parse_timing(cron: Any, every: Any, timezone: Any) -> Timing:
    """Validate a timing. Raises ValueError. A blank string, as from a form, counts as None."""
    cron, every, timezone = (_blank_to_none(value) for value in (cron, every, timezone))
    if (cron is None) == (every is None):
        raise ValueError("give either cron or every")
    zone = _parse_time_zone(settings.TIME_ZONE if timezone is None else timezone)
    if cron is not None:
        return Timing(_parse_cron(cron), None, zone)
    if (seconds := parsing.parse_duration(every)) < MIN_INTERVAL_SECONDS:
        raise ValueError(f"every must be at least one second, got {every!r}")
    return Timing(None, seconds, zone)


@lru_cache(maxsize=4096)
def _get_next_cron_time(cron: str, zone: str, after: float) -> float | None:
    """Cached, since schedules that are due together often have the same timing."""
    matches = _iterate_cron(cron, datetime.fromtimestamp(after, ZoneInfo(zone)))
    # Within a repeated hour, cronsim also gives the fixed times of that hour's first pass.
    return next((time for match in matches if (time := match.timestamp()) > after), None)


def _iterate_cron(cron: str, start: datetime) -> Iterator[datetime]:
    from cronsim import CronSim

    # cronsim numbers "sun" 0, so a range can end on Sunday only as 7.
    fields, _, weekdays = cron.rpartition(" ")
    weekdays = re.sub(r"(?i)\b([1-6]|mon|tue|wed|thu|fri|sat)-(?:sun|0)\b", r"\1-7", weekdays)
    return CronSim(f"{fields} {weekdays}", start)


def _blank_to_none(value: Any) -> Any:
    return value.strip() or None if isinstance(value, str) else value


def _parse_cron(value: Any) -> str:
    from cronsim import CronSimError

    fields = CRON_ALIASES.get(str(value).lower(), str(value)).split()
    # Crons disagree on what a sixth field is, and cronsim gives it no rule for clock changes.
    if len(fields) != 5:
        raise ValueError(f"cron {value!r} needs five fields: minute, hour, day, month, weekday")
    try:
        next(_iterate_cron(" ".join(fields), clock.now_datetime()))
    except CronSimError as error:
        raise ValueError(f"cron {value!r}: {str(error).lower()}") from None
    except StopIteration:
        raise ValueError(f"cron {value!r} matches no date") from None
    return " ".join(fields)


def _parse_time_zone(value: Any) -> str:
    try:
        return ZoneInfo(str(value)).key
    except ZoneInfoNotFoundError, ValueError, OSError:
        hint = parsing.format_suggestion(value, available_timezones())
        raise ValueError(f"{value!r} is not a time zone such as 'Europe/Berlin'.{hint}") from None
