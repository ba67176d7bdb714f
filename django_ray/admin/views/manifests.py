"""The workflow manifest pages."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from django_ray import db, operations
from django_ray.admin.views.base import AdminView
from django_ray.models import WorkflowManifest
from django_ray.operations.base import parse_cursor
from django_ray.workflows.progress import schema


class ManifestListView(AdminView):
    """Lists the manifests of one page of runs, because manifest ids are not ordered."""

    def get(self, request: HttpRequest) -> HttpResponse:
        page = operations.list_runs(cursor=parse_cursor(request.GET.get("cursor")))
        rows = db.get_queryset(WorkflowManifest).filter(
            run__task_id__in=[run.pk for run in page.items]
        )
        rows = rows.select_related("run").defer("pages").order_by("-run__task_id", "-created_at")
        return self.render("manifests", rows=list(rows), cursor=page.cursor)


class ManifestDetailView(AdminView):
    """Shows one manifest and the digests of its pages."""

    def get(self, request: HttpRequest, key: str) -> HttpResponse:
        manifest = get_object_or_404(
            db.get_queryset(WorkflowManifest).select_related("run"), pk=key
        )
        pages = schema.decode_digests(manifest.pages)
        return self.render("manifest", title=f"Manifest {key[:8]}", manifest=manifest, pages=pages)
