"""Deletion of everything that a benchmark's temporary queue stored."""

from django_ray import db
from django_ray.models import TaskAttempt, TaskExecution, Worker, WorkerRollup
from django_ray.monitoring import rollups, task_search

DELETE_BATCH_SIZE = 900


def delete_queue_rows(queue: str) -> None:
    """Delete the tasks, attempts, rollups and workers of `queue`. Stop its workers first."""
    cursor = None
    while ids := task_search.search_task_ids(
        task_search.SearchCriteria(queue=queue), cursor, DELETE_BATCH_SIZE
    ):
        with db.atomic():
            db.get_queryset(TaskAttempt).filter(task_id__in=ids).delete()
            db.get_queryset(TaskExecution).filter(pk__in=ids).only("pk").delete()
        cursor = ids[-1]
    rollups.delete_queue_metrics([queue])
    workers = db.get_queryset(Worker).filter(queues=[queue])
    db.get_queryset(WorkerRollup).filter(worker_id__in=workers.values("pk")).delete()
    workers.delete()
