"""Periodic jobs that publish the progress of workflow runs, and repair stranded runs."""

import logging

from django_ray.worker.periodic_jobs import PeriodicJob
from django_ray.workflows.engine import repair
from django_ray.workflows.progress import publishing

logger = logging.getLogger("django_ray")

PUBLISH_INTERVAL_SECONDS, REPAIR_INTERVAL_SECONDS = 0.9, 30.0
REPAIR_PAGE_SIZE = 2000


def publish_run_progress() -> int:
    """Publish progress snapshots. Return the count if the batch was full, and otherwise 0."""
    # Skip the runs that another worker has just published.
    published_count = publishing.publish_progress(spare=PUBLISH_INTERVAL_SECONDS / 2)
    return published_count if published_count == publishing.RUNS_PER_PASS else 0


class StrandedRunRepair:
    """Repairs stranded runs. Each call checks the next page of waiting runs, and wraps around."""

    _cursor = 0

    def __call__(self) -> int:
        root_ids, self._cursor = repair.scan_stranded_roots(self._cursor, REPAIR_PAGE_SIZE)
        repaired = [root_id for root_id in root_ids if repair.repair_run(root_id)]
        for root_id in repaired:
            logger.warning("Run %s was stranded, and has been repaired.", root_id)
        return len(repaired)


JOBS = [
    PeriodicJob(
        "workflow progress",
        PUBLISH_INTERVAL_SECONDS,
        publish_run_progress,
        lambda snapshot: snapshot.has_runs,
    ),
    PeriodicJob(
        "stranded runs",
        REPAIR_INTERVAL_SECONDS,
        StrandedRunRepair(),
        lambda snapshot: snapshot.has_runs,
    ),
]
