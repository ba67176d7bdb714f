"""The worker pages."""

from collections.abc import Mapping

from django.http import Http404, HttpRequest, HttpResponse

from django_ray import operations
from django_ray.admin.views.base import (
    PAGE_SIZE,
    SLOW_REFRESH_SECONDS,
    ActionView,
    AdminView,
    Operation,
)
from django_ray.operations import metrics
from django_ray.operations.workers import WorkerInfo, find_workers


class WorkerListView(AdminView):
    """Lists current workers, then recently ended ones."""

    def get(self, request: HttpRequest) -> HttpResponse:
        workers = operations.list_workers(ended=True)
        return self.render(
            "workers",
            current=attach_counts([info for info in workers if not info.row.reclaimed]),
            ended=attach_counts([info for info in workers if info.row.reclaimed]),
            refresh=SLOW_REFRESH_SECONDS,
        )


class WorkerDetailView(AdminView):
    """Shows one worker, its claimed tasks and its Ray cluster."""

    def get(self, request: HttpRequest, key: str) -> HttpResponse:
        if not key.isdecimal():
            raise Http404
        row = find_workers(key)[0]
        current = (info for info in operations.list_workers() if info.row.pk == row.pk)
        worker = next(current, WorkerInfo(row, silence=0.0, report={}))
        return self.render(
            "worker",
            title=f"Worker {row.pk}",
            worker=worker,
            counts=operations.get_worker_counts([row.pk])[row.pk],
            tasks=operations.list_tasks(worker=row.pk, limit=PAGE_SIZE).items,
            clusters=operations.list_clusters([worker]),
            refresh=None if row.reclaimed else SLOW_REFRESH_SECONDS,
        )


class WorkerActionView(ActionView):
    """Drains or restarts workers."""

    def get_operations(self) -> Mapping[str, Operation]:
        return {"drain": operations.drain_worker, "restart": operations.restart_worker}


def attach_counts(workers: list[WorkerInfo]) -> list[tuple[WorkerInfo, metrics.OutcomeCounts]]:
    """Pair each worker with its attempt counts."""
    counts = operations.get_worker_counts([info.row.pk for info in workers])
    return [(info, counts[info.row.pk]) for info in workers]
