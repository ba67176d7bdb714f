"""The django.tasks backend. Django builds it before models load, hence the late imports."""

from collections.abc import Callable
from dataclasses import fields
from datetime import datetime, timedelta
from inspect import isfunction
from typing import Any, cast

from django.apps import apps
from django.core import checks
from django.tasks import Task, TaskResult, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist

from django_ray.exceptions import InvalidOption
from django_ray.tasks import declarations, registry
from django_ray.tasks.enqueuing import enqueue_calls
from django_ray.utils import clock
from django_ray.utils.task_types import AnyResult, AnyTask

_TASK_FIELDS = frozenset(entry.name for entry in fields(Task))
# The options that @task was given, by function.
_decorator_options: dict[Callable[..., Any], dict[str, Any]] = {}


class DeclaredTask(Task):  # type: ignore[type-arg]  # Generic only in the stubs.
    """The class that `@task` instantiates. Extra keywords act as `@options` on the function."""

    __slots__ = ()

    def __init__(self, *, func: Callable[..., Any], **keywords: Any) -> None:
        options = {key: keywords.pop(key) for key in [*keywords] if key not in _TASK_FIELDS}
        # @task never passes run_after; copies made by using() or pickle always do.
        if "run_after" not in keywords and isfunction(func):
            if _decorator_options.get(func, options) != options:
                raise InvalidOption(
                    f"{func.__module__}.{func.__qualname__} is declared twice with different "
                    "options. Declare it once, and derive variants with with_options()."
                )
            if options:
                declarations.declare_options(func, options, "@task")
            _decorator_options[func] = options
        super().__init__(func=func, **keywords)


class RayTaskBackend(BaseTaskBackend):
    """A django.tasks backend that stores tasks in the database, for workers to run on Ray."""

    task_class = DeclaredTask

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True
    supports_bulk_enqueue = True

    def validate_task(self, task: AnyTask) -> None:
        if task.run_after is not None:
            _check_run_after(task.run_after)
        super().validate_task(task)
        registry.register_task(task)

    def enqueue[**P, R](self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        return cast("TaskResult[P, R]", enqueue_calls([(task, args, kwargs)])[0])

    def get_result(self, result_id: str) -> AnyResult:
        from django_ray.queue import queries
        from django_ray.tasks import results

        if (row := queries.get_task(result_id)) is None:
            raise TaskResultDoesNotExist(result_id)
        return results.build_results([row])[row.id]

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        if apps.is_installed("django_ray"):
            return []
        message = f"TASKS[{self.alias!r}] uses RayTaskBackend, but its app is not installed."
        hint = "Add 'django_ray' to INSTALLED_APPS."
        return [checks.Error(message, hint=hint, id="django_ray.E001")]


def _check_run_after(run_after: object) -> None:
    if not isinstance(run_after, datetime):
        is_delay = isinstance(run_after, timedelta | int | float)
        hint = " For a delay, write timezone.now() + timedelta(...)." if is_delay else ""
        raise InvalidTask(f"run_after must be a datetime, got {run_after!r}.{hint}")
    if not declarations.EARLIEST_TIME <= clock.to_seconds(run_after) <= declarations.LATEST_TIME:
        raise InvalidTask(f"run_after must be from 0001-01-02 to 9999-12-31 UTC, got {run_after}.")


def list_ray_backends() -> list[RayTaskBackend]:
    """Return the backends in TASKS that are a RayTaskBackend."""
    return [backend for backend in task_backends.all() if isinstance(backend, RayTaskBackend)]
