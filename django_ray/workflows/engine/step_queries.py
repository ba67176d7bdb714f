"""Delete the workflow records of runs that are being deleted."""

from collections.abc import Collection
from typing import Any

from django_ray import db, models
from django_ray.models import TaskExecution
from django_ray.states import Kind


def delete_run_records(root_ids: Collection[int]) -> None:
    """Delete the events, signals and progress of these runs and their child runs.

    Call this before their task rows are deleted.
    """
    children = (
        db.get_queryset(TaskExecution).filter(root_id__in=root_ids, kind=Kind.RUN).values("pk")
    )
    groups: tuple[Any, ...] = children, root_ids
    for run_ids in groups:
        attempts = db.get_queryset(models.WorkflowRun).filter(task_id__in=run_ids)
        for model in (
            models.WorkflowManifest,
            models.WorkflowManifestPage,
            models.WorkflowNodeDetail,
        ):
            db.get_queryset(model).filter(run_id__in=attempts.values("pk")).delete()
        attempts.delete()
        db.get_queryset(models.WorkflowEvent).filter(run_id__in=run_ids).delete()
        db.get_queryset(models.WorkflowSignal).filter(run_id__in=run_ids).delete()
        db.get_queryset(models.WorkflowSignalKey).filter(run_id__in=run_ids).delete()
