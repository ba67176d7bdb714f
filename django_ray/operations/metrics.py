"""Metrics for dashboards: attempt outcomes over time, and current task counts."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from django_ray import states
from django_ray.monitoring import rollups
from django_ray.monitoring.rollups import AttemptTotals
from django_ray.monitoring.task_counts import count_by_state
from django_ray.states import Ending, State
from django_ray.utils import clock, parsing

MAX_POINTS = 5000


@dataclass(frozen=True)
class OutcomeCounts:
    """Succeeded and failed attempts. Cancelled, snoozed and interrupted ones count as neither."""

    succeeded: int = 0
    failed: int = 0

    @property
    def success_rate(self) -> float | None:
        total = self.succeeded + self.failed
        return self.succeeded / total if total else None


@dataclass(frozen=True)
class Activity(OutcomeCounts):
    """Statistics of the attempts that ended in one period."""

    #: Failures caused by the loss of a runner, worker or Ray node.
    crashed: int = 0
    #: The failures that left their task FAILED.
    dead_letters: int = 0
    attempts: int = 0
    per_second: float = 0.0
    #: Seconds from due to started.
    mean_wait: float | None = None
    mean_run: float | None = None
    #: Percentiles of run time, in seconds, accurate to within a factor of two.
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


@dataclass(frozen=True)
class SeriesPoint:
    """The activity in the `seconds` from `start`."""

    start: datetime
    seconds: int
    activity: Activity


@dataclass(frozen=True)
class TaskTotals:
    """The number of stored tasks in each state."""

    states: dict[str, int]
    #: The states whose counts come from a sample.
    estimated: frozenset[str]


def activity(
    window: parsing.Duration = "1h", *, queue: str | None = None, task: str | None = None
) -> Activity:
    """Summarize the attempts that ended in the last `window`, which starts on a whole minute."""
    since = rollups.get_window_start(_parse_window(window), by_task=task is not None)
    return _summarize_attempts(
        rollups.get_totals(since, queue=queue, task=task), clock.now() - since
    )


def activity_by_task(
    window: parsing.Duration = "1h", *, queue: str | None = None
) -> dict[str, Activity]:
    """Return the activity in the last `window` by task name, most attempts first."""
    since = rollups.get_window_start(_parse_window(window), by_task=True)
    groups = rollups.group_totals(
        rollups.get_totals(since, by_task=True, queue=queue), _get_first_key
    )
    activities = {
        str(name): _summarize_attempts(attempt_totals, clock.now() - since)
        for name, attempt_totals in groups.items()
    }
    return dict(sorted(activities.items(), key=lambda item: (-item[1].attempts, item[0])))


def series(
    window: parsing.Duration = "1h",
    *,
    points: int = 60,
    queue: str | None = None,
    task: str | None = None,
) -> list[SeriesPoint]:
    """Split the last `window` into at most `points` equal intervals. The last is incomplete."""
    seconds, now = _parse_window(window), clock.now()
    if parsing.parse_count(points) > MAX_POINTS:
        raise ValueError(f"A series has at most {MAX_POINTS:,} points, got points={points}.")
    unit = rollups.get_resolution(seconds, by_task=task is not None)
    step = math.ceil(seconds / points / unit) * unit
    if step > rollups.HOUR:
        step = math.ceil(step / rollups.HOUR) * rollups.HOUR
    step_count = math.ceil(seconds / step)
    since = (int(now // step) - step_count + 1) * step
    groups = rollups.group_totals(
        rollups.get_totals(since, step=step, queue=queue, task=task), _get_first_key
    )
    return [
        SeriesPoint(
            clock.to_datetime(start),
            step,
            _summarize_attempts(groups[index], min(step, now - start)),
        )
        for index, start in enumerate(range(since, since + step_count * step, step))
    ]


def totals() -> TaskTotals:
    """Count the stored tasks by state. Counts below 50,000 are exact."""
    return TaskTotals(*count_by_state())


def get_worker_counts(worker_ids: Collection[int]) -> dict[int, OutcomeCounts]:
    """Return each worker's outcome counts since it started or its counts were reset."""
    counts = rollups.count_worker_outcomes(worker_ids)
    return {pk: OutcomeCounts(*counts.get(pk, ())) for pk in worker_ids}


def reset_worker_counts(worker_id: int) -> OutcomeCounts:
    """Reset a worker's counts to zero and return the old ones. No other metric changes."""
    old_counts = get_worker_counts([worker_id])[worker_id]
    rollups.reset_worker_outcomes(worker_id)
    return old_counts


def _parse_window(window: parsing.Duration) -> float:
    if (seconds := parsing.parse_positive_duration(window)) > rollups.HISTORY_SECONDS:
        raise ValueError(
            f"window must be at most {rollups.HISTORY_SECONDS // rollups.DAY} days, got {window}."
        )
    return seconds


def _get_first_key(entry: AttemptTotals) -> str | int:
    return entry.key[0]


def _summarize_attempts(attempt_totals: Sequence[AttemptTotals], seconds: float) -> Activity:
    if not (attempts := sum(entry.attempts for entry in attempt_totals)):
        return Activity()
    failures = [entry for entry in attempt_totals if entry.ending in rollups.FAILURE_ENDINGS]
    return Activity(
        succeeded=sum(
            entry.attempts for entry in attempt_totals if entry.ending == Ending.SUCCEEDED
        ),
        failed=sum(entry.attempts for entry in failures),
        crashed=sum(entry.attempts for entry in failures if entry.ending in states.CRASH_ENDINGS),
        dead_letters=sum(entry.attempts for entry in failures if entry.state == State.FAILED),
        attempts=attempts,
        per_second=attempts / max(seconds, 1),
        mean_wait=sum(entry.wait_seconds for entry in attempt_totals) / attempts,
        mean_run=sum(entry.run_seconds for entry in attempt_totals) / attempts,
        p50=_estimate_percentile(attempt_totals, attempts * 0.5),
        p95=_estimate_percentile(attempt_totals, attempts * 0.95),
        p99=_estimate_percentile(attempt_totals, attempts * 0.99),
    )


def _estimate_percentile(attempt_totals: Sequence[AttemptTotals], rank: float) -> float:
    """Return the mean run time of the bucket with `rank`; exact if all run times are equal."""
    buckets = rollups.group_totals(attempt_totals, lambda entry: entry.bucket)
    for _, entries in sorted(buckets.items()):
        attempts = sum(entry.attempts for entry in entries)
        if (rank := rank - attempts) <= 0:
            return sum(entry.run_seconds for entry in entries) / attempts
    raise AssertionError("unreachable")
