"""What a schedule enqueues and when. Code, operations and the admin share this validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.tasks import Task

from django_ray.exceptions import InvalidOption
from django_ray.schedules import timing
from django_ray.schedules.timing import Timing
from django_ray.tasks import registry
from django_ray.utils import parsing
from django_ray.utils.task_types import AnyTask

MAX_NAME_LENGTH = 200
MAX_INPUT_BYTES = 64 * 2**10
MAX_CATCH_UP = 10_000
_PARSERS: dict[str, parsing.Parser] = {
    "overlap": parsing.parse_bool,
    "catch_up": partial(parsing.parse_count, least=0),
}


@dataclass(frozen=True)
class ScheduleDefinition:
    """A validated schedule."""

    name: str
    task: AnyTask
    timing: Timing
    #: [args, kwargs] as JSON.
    input: str
    overlap: bool
    catch_up: int

    def get_columns(self) -> dict[str, Any]:
        """Return the values of the Schedule row, with the input not yet encrypted."""
        return {
            "name": self.name,
            "task_name": registry.get_task_name(self.task),
            "backend": self.task.backend,
            "queue_name": self.task.queue_name,
            "priority": int(self.task.priority),
            "options": registry.dump_overrides(self.task),
            "input": self.input,
            **self.timing._asdict(),
            "overlap": self.overlap,
            "catch_up": self.catch_up,
        }


def build_definition(
    name: Any,
    task: Any,
    cron: Any,
    every: Any,
    timezone: Any,
    args: Any,
    kwargs: Any,
    overlap: Any,
    catch_up: Any,
) -> ScheduleDefinition:
    """Validate the arguments of `schedule`, and return the definition. Raises InvalidOption."""
    try:
        if (length := len(parsing.parse_text(name))) > MAX_NAME_LENGTH:
            raise ValueError(f"name must be at most {MAX_NAME_LENGTH} characters, got {length}")
        if not isinstance(task, Task):
            raise ValueError(f"{task!r} is not a task; decorate it with @task")
        if task.run_after is not None:
            raise ValueError("its task cannot have a run_after")
        parsed = parsing.parse_keys({"overlap": overlap, "catch_up": catch_up}, _PARSERS)
        if parsed["catch_up"] is None or parsed["catch_up"] > MAX_CATCH_UP:
            raise ValueError(f"catch_up must be from 0 to {MAX_CATCH_UP:,}, got {catch_up!r}")
        return ScheduleDefinition(
            parsing.parse_text(name),
            task,
            timing.parse_timing(cron, every, timezone),
            _encode_arguments(task, () if args is None else args, {} if kwargs is None else kwargs),
            bool(parsed["overlap"]),
            parsed["catch_up"],
        )
    except ValueError as error:
        raise InvalidOption(f"Schedule {name!r}: {error}") from None


def load_task(name: str, options: str | None, **route: Any) -> AnyTask:
    """Return the task that `get_columns` stored. Raises UnknownTask or InvalidTask."""
    return registry.apply_overrides(registry.resolve_task(name).using(**route), options)


def _encode_arguments(task: AnyTask, args: Any, kwargs: Any) -> str:
    from django_ray.payloads import codec, has_artifacts

    if not isinstance(args, list | tuple):
        raise ValueError(f"args must be a list, not {type(args).__name__}")
    if not isinstance(kwargs, Mapping):
        raise ValueError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    try:
        registry.bind_arguments(task, args, kwargs)
    except TypeError as error:
        raise ValueError(f"the arguments do not fit {task.name}(): {error}") from None
    if len(text := codec.dumps_call(args, kwargs)) > MAX_INPUT_BYTES:
        raise ValueError(
            f"args and kwargs are limited to {MAX_INPUT_BYTES:,} bytes of JSON, got {len(text):,}"
        )
    if has_artifacts(text):
        raise ValueError("args and kwargs cannot hold an artifact, because only tasks keep one")
    return text
