"""Delete expired node details, topology that was never published, and empty progress records."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.db import Error
from django.db.models import Exists, F, OuterRef, QuerySet

from django_ray import db
from django_ray.exceptions import get_class_path
from django_ray.models import (
    TaskExecution,
    WorkflowManifest,
    WorkflowManifestPage,
    WorkflowNodeDetail,
    WorkflowRun,
)
from django_ray.utils import clock
from django_ray.workflows.progress import locking
from django_ray.workflows.progress.schema import Aggregates

MIN_ORPHAN_AGE_SECONDS = 3600
MAX_ERROR_LENGTH = 200


class CleanupCounts(NamedTuple):
    """The numbers of items of one category in one pass."""

    eligible: int
    deleted: int = 0
    failed: int = 0


class CleanupCategory(NamedTuple):
    """One kind of deletable item."""

    name: str
    # Evaluated again under the locks, for each item.
    get_candidates: Callable[[], QuerySet[Any]]
    age_field: str
    delete: Callable[[Any], object]


def clean_up_progress(batch_size: int, *, delete: bool) -> dict[str, CleanupCounts]:
    """Count, and with `delete` also delete, up to `batch_size` items of each category."""
    counts = {}
    for category in CATEGORIES:
        untried_first = F("cleanup_failed_at").asc(nulls_first=True)
        ordered = category.get_candidates().order_by(untried_first, category.age_field, "pk")
        items = list(ordered.values_list("pk", "run_id")[:batch_size])
        outcomes = [_try_delete(category, pk, run_id) for pk, run_id in items] if delete else []
        counts[category.name] = CleanupCounts(
            len(items), outcomes.count(True), outcomes.count(None)
        )
    return counts


def _try_delete(category: CleanupCategory, pk: Any, run_id: str) -> bool | None:
    """Return True if the item was deleted, False if it is no longer eligible, None on an error."""

    def delete_locked() -> bool:
        task_id = (
            db.get_queryset(WorkflowRun).filter(pk=run_id).values_list("task_id", flat=True).first()
        )
        if task_id is not None:
            locking.lock_attempt(task_id, run_id)
        item = locking.lock_first(category.get_candidates().filter(pk=pk))
        if item is not None:
            category.delete(item)
        return item is not None

    try:
        return db.run_in_transaction(delete_locked)
    except Error as error:
        # The message could quote a row, so only the class is kept.
        note = f"{get_class_path(type(error))[:MAX_ERROR_LENGTH]}: message redacted"
        failure = {"cleanup_error": note, "cleanup_failed_at": clock.now_datetime()}
        try:
            with db.atomic():
                db.get_queryset(category.get_candidates().model).filter(pk=pk).update(**failure)
        except Error:
            db.disconnect()
        return None


def _get_inactive_runs() -> QuerySet[WorkflowRun]:
    active = TaskExecution.objects.filter(
        pk=OuterRef("task_id"),
        finished_at=None,
        run_uuid=OuterRef("run_id"),
        attempts=OuterRef("attempt_number") - 1,
        execution_generation=OuterRef("execution_generation"),
    )
    return db.get_queryset(WorkflowRun).filter(~Exists(active))


def _get_runs_with_expired_detail() -> QuerySet[WorkflowRun]:
    return _get_inactive_runs().filter(expires_at__lte=clock.now_datetime(), cleaned_at=None)


def _delete_detail(run: WorkflowRun) -> None:
    db.get_queryset(WorkflowNodeDetail).filter(run_id=run.pk).delete()
    db.get_queryset(WorkflowRun).filter(pk=run.pk).update(
        cleaned_at=clock.now_datetime(),
        cleanup_error=None,
        cleanup_failed_at=None,
        **Aggregates.create_empty().as_columns(),
    )


def _get_old_rows(model: Any) -> QuerySet[Any]:
    return db.get_queryset(model).filter(
        created_at__lte=clock.to_datetime(clock.now() - MIN_ORPHAN_AGE_SECONDS)
    )


def _get_pending_manifests() -> QuerySet[WorkflowManifest]:
    referring_runs = WorkflowRun.objects.filter(pk=OuterRef("run_id"), manifest_id=OuterRef("pk"))
    return _get_old_rows(WorkflowManifest).filter(
        ~Exists(referring_runs), state=WorkflowManifest.PENDING
    )


def _get_unreferenced_pages() -> QuerySet[WorkflowManifestPage]:
    referring_manifests = WorkflowManifest.objects.filter(
        run_id=OuterRef("run_id"), pages__contains=OuterRef("digest")
    )
    return _get_old_rows(WorkflowManifestPage).filter(~Exists(referring_manifests))


def _get_empty_runs() -> QuerySet[WorkflowRun]:
    related_models: tuple[Any, ...] = (WorkflowManifest, WorkflowManifestPage, WorkflowNodeDetail)
    conditions = [~Exists(model.objects.filter(run_id=OuterRef("pk"))) for model in related_models]
    return _get_inactive_runs().filter(*conditions, manifest_id=None, detail_revision=0)


def _delete_row(row: Any) -> None:
    db.get_queryset(type(row)).filter(pk=row.pk).delete()


# In this order, one pass deletes everything that an abandoned publication left.
CATEGORIES = (
    CleanupCategory("expired_detail", _get_runs_with_expired_detail, "expires_at", _delete_detail),
    CleanupCategory("pending_manifests", _get_pending_manifests, "created_at", _delete_row),
    CleanupCategory("unreferenced_pages", _get_unreferenced_pages, "created_at", _delete_row),
    CleanupCategory("empty_runs", _get_empty_runs, "created_at", _delete_row),
)
