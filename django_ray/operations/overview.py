"""Summary counts for the whole deployment."""

from typing import Any

from django_ray.operations.queues import TASK_COUNT_FIELDS, QueueInfo, list_queues
from django_ray.operations.runs import count_stranded
from django_ray.operations.workers import WorkerInfo, list_workers
from django_ray.schedules import queries


def stats(
    workers: list[WorkerInfo] | None = None, queues: list[QueueInfo] | None = None
) -> dict[str, Any]:
    """Return the counts of tasks, live workers, stranded runs and failing schedules."""
    workers = list_workers() if workers is None else workers
    queues = list_queues(workers) if queues is None else queues
    return {
        **{name: sum(getattr(queue, name) for queue in queues) for name in TASK_COUNT_FIELDS},
        "oldest_wait_seconds": round(
            max((queue.oldest_wait or 0.0 for queue in queues), default=0.0), 3
        ),
        "paused_queues": sum(queue.paused for queue in queues),
        "workers": sum(info.is_live for info in workers),
        "lease_expired": sum(info.inflight for info in workers if not info.is_live),
        "stranded_runs": count_stranded(),
        "failing_schedules": queries.filter_failing().count(),
    }
