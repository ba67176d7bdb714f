"""Maintenance jobs that every worker runs. Each run is bounded, and safe to run concurrently."""

from collections.abc import Callable
from typing import NamedTuple

from django_ray.queue.snapshot import QueueSnapshot


class PeriodicJob(NamedTuple):
    """A function that the maintenance thread calls at an interval."""

    name: str
    # Seconds between runs. A job that returns a count above 0 runs again soon.
    interval: float
    run: Callable[[], int]
    # Returns False to skip the run when the worker's latest queue snapshot shows no work for it.
    is_needed: Callable[[QueueSnapshot], bool] = lambda snapshot: True
