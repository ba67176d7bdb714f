"""The queue pages."""

from collections.abc import Mapping

from django.http import HttpRequest, HttpResponse

from django_ray import operations
from django_ray.admin.views.base import SLOW_REFRESH_SECONDS, ActionView, AdminView, Operation


class QueueListView(AdminView):
    """Lists queues. Empty ones are included, so they can be paused before tasks arrive."""

    def get(self, request: HttpRequest) -> HttpResponse:
        queues = operations.list_queues()
        _, known_names = operations.list_task_and_queue_names()
        empty_queues = sorted({*known_names} - {queue.name for queue in queues})
        return self.render(
            "queues", queues=queues, empty_queues=empty_queues, refresh=SLOW_REFRESH_SECONDS
        )


class QueueActionView(ActionView):
    """Pauses or resumes queues."""

    def get_operations(self) -> Mapping[str, Operation]:
        return {"pause": operations.pause_queue, "resume": operations.resume_queue}
