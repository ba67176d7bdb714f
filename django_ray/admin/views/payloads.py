"""The payload pages."""

from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from django_ray import db
from django_ray.admin import value_display
from django_ray.admin.views.base import PAGE_SIZE, AdminView
from django_ray.models import ArtifactPart, TaskExecution, TaskInputPayload
from django_ray.operations import OperationError
from django_ray.operations.base import LARGE_COLUMNS
from django_ray.queue import queries


class PayloadListView(AdminView):
    """Lists payloads in key order."""

    def get(self, request: HttpRequest) -> HttpResponse:
        remaining = db.get_queryset(TaskInputPayload).filter(pk__gt=request.GET.get("cursor", ""))
        rows = list(remaining.order_by("pk")[: PAGE_SIZE + 1])
        cursor = rows[PAGE_SIZE - 1].pk if rows[PAGE_SIZE:] else None
        return self.render("payloads", rows=rows[:PAGE_SIZE], cursor=cursor)


class PayloadDetailView(AdminView):
    """Shows one payload and the tasks that reference it."""

    def get(self, request: HttpRequest, key: str) -> HttpResponse:
        payload = get_object_or_404(db.get_queryset(TaskInputPayload), pk=key)
        references = Q(input_payload=key) | Q(result_payload=key) | Q(checkpoint_payload=key)
        # No ORDER BY: with one, the planner may scan the whole table by id to find these rows.
        tasks = db.get_queryset(TaskExecution).defer(*LARGE_COLUMNS).filter(references)[:PAGE_SIZE]
        return self.render(
            "payload",
            title=f"Payload {key[:12]}",
            payload=payload,
            tasks=[*map(queries.decrypt_task, tasks)],
        )


class PayloadDownloadView(AdminView):
    """Sends a payload's content as a JSON file."""

    def has_permission(self) -> bool:
        return self.can_view_data

    def get(self, request: HttpRequest, key: str) -> HttpResponse:
        payload = get_object_or_404(db.get_queryset(TaskInputPayload), pk=key)
        if db.get_queryset(ArtifactPart).filter(payload=key).exists():
            raise OperationError("This payload is part of an artifact. Use Artifact.open().")
        return value_display.build_download(f"payload-{payload.digest[:12]}", None, payload.pk)
