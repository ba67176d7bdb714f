"""Periodic jobs that aggregate attempt counts into rollups, and prune old rollups."""

from collections.abc import Callable

from django_ray.monitoring import rollups
from django_ray.worker.periodic_jobs import PeriodicJob


def _rerun_after_full_batch(run: Callable[[], int]) -> Callable[[], int]:
    """Wrap `run` so that only a full batch causes an early rerun.

    Under load there are always some rows to aggregate.
    """
    return lambda: row_count if (row_count := run()) >= rollups.BATCH_SIZE else 0


JOBS = [
    PeriodicJob(
        "aggregate attempt counts", 10, _rerun_after_full_batch(rollups.aggregate_attempt_counts)
    ),
    PeriodicJob("prune rollups", 600, _rerun_after_full_batch(rollups.delete_expired_rollups)),
]
