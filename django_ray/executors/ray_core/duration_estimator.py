"""Estimates of each task's duration, which determine how many calls go in one dispatch."""

from collections import defaultdict
from collections.abc import Iterable
from math import inf

from django_ray.queue.claim import BATCH_BYTES
from django_ray.queue.records import Claim, CompletedClaim

# Long enough to amortize the database's cost, short enough that a crash repeats little work.
DISPATCH_SECONDS = 0.08
MAX_DISPATCH_SIZE = 1000
# The estimate follows about this many recent attempts.
SAMPLE_WINDOW = 30
MAX_SAMPLE_SECONDS = 2 * DISPATCH_SECONDS
MAX_TASK_NAMES = 500
SMALL_RESULT_BYTES = BATCH_BYTES // MAX_DISPATCH_SIZE
MIN_RUNNING_FRACTION = 0.2


class DurationEstimator:
    """Keeps a moving average of the duration of each task name, and the resulting weight."""

    def __init__(self) -> None:
        self.mean_seconds: dict[str, float] = {}
        #: The fraction of a dispatch that one call occupies. A task that is not listed has weight
        #: 1.
        self.weights: dict[str, float] = {}
        self._sample_counts: dict[str, int] = {}

    def get_weight(self, claim: Claim) -> float:
        """Return the fraction of a dispatch that `claim` occupies, at most 1."""
        return self.weights.get(claim.name, 1.0) if claim.is_prefetchable else 1.0

    def is_short(self, claim: Claim) -> bool:
        """Return whether the task's calls are seldom long enough to be capped as samples."""
        return not claim.solo and self.mean_seconds.get(claim.name, inf) < 0.9 * MAX_SAMPLE_SECONDS

    def get_max_dispatch_size(self) -> int:
        """Return how many calls of the fastest known task fit in one dispatch."""
        return round(1 / min(self.weights.values(), default=1))

    def record_outcomes(
        self, completed: Iterable[CompletedClaim], cpu_wait_seconds: float
    ) -> float:
        """Record the durations of `completed`, and return their sum less `cpu_wait_seconds`.

        Counting the wait for a CPU would make tasks seem slow on a busy machine, and so add runners
        to it.
        """
        samples = defaultdict(list)
        result_sizes: dict[str, int] = {}
        for claim, outcome in completed:
            if outcome.result and len(outcome.result) > SMALL_RESULT_BYTES:
                result_sizes[claim.name] = max(result_sizes.get(claim.name, 0), len(outcome.result))
            if outcome.started and outcome.finished:
                samples[claim.name].append(outcome.finished - outcome.started)
        total = sum(map(sum, samples.values()))
        running_fraction = (
            max(MIN_RUNNING_FRACTION, 1 - cpu_wait_seconds / total) if total > 0 else 1
        )
        for name, durations in samples.items():
            self.add_samples(
                name,
                [duration * running_fraction for duration in durations]
                if running_fraction < 0.9
                else durations,
            )
            # Results count like inputs, since the worker holds a whole dispatch of them in memory.
            if name in result_sizes and name in self.weights:
                self.weights[name] = min(
                    max(self.weights[name], result_sizes[name] / BATCH_BYTES), 0.5
                )
        return total * running_fraction

    def add_samples(self, name: str, durations: list[float]) -> None:
        """Update the mean duration and the weight of the task `name` with `durations`."""
        if len(self._sample_counts) >= MAX_TASK_NAMES and name not in self._sample_counts:
            self._evict(next(iter(self._sample_counts)))
        # One very slow call must not inflate the estimate for thousands of fast ones after it.
        total = sum(durations)
        if total > MAX_SAMPLE_SECONDS:
            total = sum(min(duration, MAX_SAMPLE_SECONDS) for duration in durations)
        sample_count = self._sample_counts.pop(name, 0)
        history_count = min(sample_count, SAMPLE_WINDOW)
        mean = (self.mean_seconds.get(name, 0) * history_count + total) / (
            history_count + len(durations)
        )
        self.mean_seconds[name], self._sample_counts[name] = mean, sample_count + len(durations)
        # Dispatches grow with the sample count: a task's first call may be its only fast one.
        weight = max(
            mean / DISPATCH_SECONDS, 1 / MAX_DISPATCH_SIZE, 0.25 / self._sample_counts[name]
        )
        if weight < 1:
            self.weights[name] = weight
        else:
            self.weights.pop(name, None)

    def _evict(self, name: str) -> None:
        for table in (self.mean_seconds, self.weights, self._sample_counts):
            table.pop(name, None)
