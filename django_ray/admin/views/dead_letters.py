"""The dead letter pages."""

from collections.abc import Mapping

from django.http import HttpRequest, HttpResponse

from django_ray import operations
from django_ray.admin.views.base import ActionView, AdminView, Operation

MAX_GROUPS = 100


class DeadLetterListView(AdminView):
    """Lists the largest groups of dead letters."""

    def get(self, request: HttpRequest) -> HttpResponse:
        groups = operations.dead_letter_groups(limit=MAX_GROUPS + 1)
        return self.render(
            "dead_letters", groups=groups[:MAX_GROUPS], has_more=len(groups) > MAX_GROUPS
        )


class DeadLetterActionView(ActionView):
    """Retries one group: the task name in `target`, with the posted `reason` and `error_class`."""

    def get_operations(self) -> Mapping[str, Operation]:
        return {"retry": self._retry_group}

    def _retry_group(self, task_name: str, *, by: str) -> operations.OperationResult:
        if not task_name.strip():
            raise operations.OperationError("No task was named, so nothing was retried.")
        data = self.request.POST
        return operations.retry_tasks(
            task=task_name, reason=data.get("reason"), error_class=data.get("error_class"), by=by
        )
