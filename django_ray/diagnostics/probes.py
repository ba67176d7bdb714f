"""The tasks that chaos tests and benchmarks enqueue."""

import time
from collections.abc import Callable
from typing import Any

from django.tasks import task

from django_ray.backends import RayTaskBackend, list_ray_backends
from django_ray.conf import task_options
from django_ray.operations.base import OperationError
from django_ray.tasks import declarations
from django_ray.utils.task_types import AnyTask


def get_backends() -> list[RayTaskBackend]:
    """Return the project's Ray task backends, or raise OperationError if it has none."""
    if configured := list_ray_backends():
        return configured
    raise OperationError("No entry of TASKS uses django_ray.backends.RayTaskBackend.")


def _declare_probe(func: Callable[..., Any]) -> AnyTask:
    """Declare a task that is valid under any TASKS setting, and unaffected by TASK_DEFAULTS."""
    backend = get_backends()[0]
    without_defaults = declarations.options(**dict.fromkeys(task_options.PARSERS))(func)
    return task(backend=backend.alias, queue_name=min(backend.queues, default="default"))(
        without_defaults
    )


@_declare_probe
def empty_probe() -> None:
    """Return immediately."""
    return None


@_declare_probe
def slow_probe(seconds: float) -> None:
    """Sleep for `seconds`."""
    time.sleep(seconds)
