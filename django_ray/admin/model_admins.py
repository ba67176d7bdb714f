"""One ModelAdmin for each entry of the admin menu: its routes, views and permissions.

To add a page, write an `AdminView` subclass in `django_ray.admin.views`, and add it to `routes`
and `load_views()` of its ModelAdmin under the same route name.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import models, router, transaction
from django.http import HttpRequest, HttpResponseBase
from django.urls import URLPattern, path
from django.views import View

from django_ray.admin.permissions import VIEW, VIEW_DATA
from django_ray.models import Schedule, TaskExecution, TaskInputPayload, Worker, WorkflowManifest
from django_ray.models.admin_proxies import Dashboard, DeadLetter, Queue, Run

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

type ViewsByRoute = Mapping[str, type[View]]

LIST_ROUTE = {"changelist": ""}
ACTION_ROUTE = {"act": "act/"}
DETAIL_ROUTE = {"change": "<path:key>/change/"}


class BaseModelAdmin(ModelAdmin):
    """A ModelAdmin with none of Django's built-in views, so no row can be edited by hand."""

    #: URL patterns by route name. Django's admin links to "changelist", "add" and "change".
    routes: ClassVar[dict[str, str]] = LIST_ROUTE

    def load_views(self) -> ViewsByRoute:
        """Import and return the view class for each name in `routes`.

        This runs per request, not when the URLconf loads, because views import all of
        `django_ray.operations`, which would slow the startup of every process.
        """
        raise NotImplementedError

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(VIEW)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_urls(self) -> list[URLPattern]:
        return [
            path(pattern, self._build_view(name), name=f"django_ray_{self.opts.model_name}_{name}")
            for name, pattern in self.routes.items()
        ]

    def _build_view(self, route_name: str) -> Callable[..., HttpResponseBase]:
        # Bulk operations commit in short batches, which ATOMIC_REQUESTS would join into one.
        @transaction.non_atomic_requests(using=router.db_for_write(TaskExecution))
        def view(request: HttpRequest, **kwargs: str) -> Any:
            if not self.has_view_permission(request):
                raise PermissionDenied
            return self.load_views()[route_name].as_view(model_admin=self)(request, **kwargs)

        return self.admin_site.admin_view(view)


class DashboardAdmin(BaseModelAdmin):
    """The overview of throughput, queues, workers and health checks."""

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import dashboard

        return {"changelist": dashboard.DashboardView}


class TaskAdmin(BaseModelAdmin):
    """Tasks, with their attempts and stored values."""

    routes = LIST_ROUTE | ACTION_ROUTE | DETAIL_ROUTE | {"download": "<str:key>/<slug:part>.json"}

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import tasks

        return {
            "changelist": tasks.TaskListView,
            "act": tasks.TaskActionView,
            "change": tasks.TaskDetailView,
            "download": tasks.TaskDownloadView,
        }


class DeadLetterAdmin(BaseModelAdmin):
    """Failed tasks, grouped by task name and error."""

    routes = LIST_ROUTE | ACTION_ROUTE

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import dead_letters

        return {
            "changelist": dead_letters.DeadLetterListView,
            "act": dead_letters.DeadLetterActionView,
        }


class RunAdmin(BaseModelAdmin):
    """Workflow runs, with their graphs and steps."""

    routes = LIST_ROUTE | ACTION_ROUTE | DETAIL_ROUTE | {"steps": "<str:key>/steps/"}

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import runs

        return {
            "changelist": runs.RunListView,
            "act": runs.RunActionView,
            "change": runs.RunDetailView,
            "steps": runs.StepListView,
        }


class ManifestAdmin(BaseModelAdmin):
    """The stored graph topologies of workflow runs."""

    routes = LIST_ROUTE | DETAIL_ROUTE

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import manifests

        return {"changelist": manifests.ManifestListView, "change": manifests.ManifestDetailView}


class QueueAdmin(BaseModelAdmin):
    """Queues, with their backlogs."""

    routes = LIST_ROUTE | ACTION_ROUTE

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import queues

        return {"changelist": queues.QueueListView, "act": queues.QueueActionView}


class WorkerAdmin(BaseModelAdmin):
    """Current and recently ended workers."""

    routes = LIST_ROUTE | ACTION_ROUTE | DETAIL_ROUTE

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import workers

        return {
            "changelist": workers.WorkerListView,
            "act": workers.WorkerActionView,
            "change": workers.WorkerDetailView,
        }


class PayloadAdmin(BaseModelAdmin):
    """Values that are too large for a task's row."""

    routes = LIST_ROUTE | DETAIL_ROUTE | {"download": "<path:key>/content.json"}

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import payloads

        return {
            "changelist": payloads.PayloadListView,
            "change": payloads.PayloadDetailView,
            "download": payloads.PayloadDownloadView,
        }


class ScheduleAdmin(BaseModelAdmin):
    """Schedules. A user who can write one can run any task with any arguments."""

    routes = (
        LIST_ROUTE
        | ACTION_ROUTE
        | DETAIL_ROUTE
        | {"add": "add/", "preview": "preview/", "delete": "delete/"}
    )

    def load_views(self) -> ViewsByRoute:
        from django_ray.admin.views import schedules

        return {
            "changelist": schedules.ScheduleListView,
            "act": schedules.ScheduleActionView,
            "change": schedules.ScheduleDetailView,
            "add": schedules.ScheduleAddView,
            "preview": schedules.SchedulePreviewView,
            "delete": schedules.ScheduleDeleteView,
        }

    def has_add_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perms([VIEW, "django_ray.add_schedule"])

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        # VIEW_DATA is required because the form shows the arguments.
        return request.user.has_perms([VIEW, VIEW_DATA, "django_ray.change_schedule"])

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perms([VIEW, "django_ray.delete_schedule"])


MODEL_ADMINS: dict[type[models.Model], type[BaseModelAdmin]] = {
    Dashboard: DashboardAdmin,
    TaskExecution: TaskAdmin,
    DeadLetter: DeadLetterAdmin,
    Run: RunAdmin,
    WorkflowManifest: ManifestAdmin,
    Queue: QueueAdmin,
    Worker: WorkerAdmin,
    Schedule: ScheduleAdmin,
    TaskInputPayload: PayloadAdmin,
}
