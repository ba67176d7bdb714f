"""Tasks that are enqueued at set times. Importing this needs no models."""

from collections.abc import Callable, Mapping, Sequence
from datetime import tzinfo
from functools import partial
from typing import Any

from django.apps import apps

from django_ray.exceptions import InvalidOption
from django_ray.schedules.definition import ScheduleDefinition, build_definition
from django_ray.tasks import registry
from django_ray.utils import parsing
from django_ray.utils.task_types import AnyTask

_declared: dict[str, ScheduleDefinition] = {}
# Declared while Django imports apps.py modules, when arguments cannot be encoded yet.
_pending: list[Callable[[], ScheduleDefinition]] = []


def schedule(
    name: str,
    task: AnyTask,
    *,
    cron: str | None = None,
    every: parsing.Duration | None = None,
    timezone: str | tzinfo | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    overlap: bool = False,
    catch_up: int = 1,
) -> None:
    """Declare a schedule. Call it at the top level of an app's `tasks` module."""
    build = partial(
        build_definition, name, task, cron, every, timezone, args, kwargs, overlap, catch_up
    )
    if apps.apps_ready:
        _add_definition(build())
    else:
        _pending.append(build)


def declare_pending() -> None:
    """Finish the `schedule` calls made before apps were loaded. Raises InvalidOption."""
    for build in list(_pending):
        _add_definition(build())
    _pending.clear()


def _add_definition(definition: ScheduleDefinition) -> None:
    existing = _declared.get(definition.name)
    if existing and existing.get_columns() != definition.get_columns():
        raise InvalidOption(f"Two schedules are named {definition.name!r}.")
    _declared[definition.name] = definition


def get_declared_schedules() -> dict[str, ScheduleDefinition]:
    """Return the schedules that the code declares, by name."""
    registry.discover_tasks()
    declare_pending()
    return _declared
