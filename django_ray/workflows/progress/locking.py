"""Lock one attempt of a run, in the order that publication uses."""

from django.db.models import Model, QuerySet

from django_ray import db
from django_ray.models import TaskExecution, WorkflowRun
from django_ray.queue import queries
from django_ray.queue.row_locks import lock_roots

_TASK_FIELDS = ("root", "run_uuid", "attempts", "execution_generation", "finished_at", "summary")


def lock_attempt(task_pk: int, run_id: str) -> tuple[TaskExecution | None, WorkflowRun | None]:
    """Lock the root, the task row and the attempt's record, and return the last two."""
    tasks = db.get_queryset(TaskExecution).filter(pk=task_pk)
    lock_roots([root_id or task_pk for root_id in tasks.values_list("root_id", flat=True)])
    return lock_first(tasks.only(*_TASK_FIELDS)), lock_first(
        db.get_queryset(WorkflowRun).filter(pk=run_id)
    )


def lock_first[Row: Model](rows: QuerySet[Row]) -> Row | None:
    """Lock `rows` and return the first, or None."""
    return next(iter(rows.select_for_update()), None)


def is_current_attempt(run: WorkflowRun, task: TaskExecution | None) -> bool:
    """Return whether `run` is the attempt that the task's row describes."""
    if task is None:
        return False
    identity = task.run_uuid, queries.get_attempt_number(task), task.execution_generation
    return identity == (run.run_id, run.attempt_number, run.execution_generation)
