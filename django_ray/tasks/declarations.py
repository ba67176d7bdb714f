"""Task options: how they are declared, checked and combined."""

import inspect
import json
import re
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Unpack

from django.tasks import Task

from django_ray import conf
from django_ray.conf.task_options import (
    IDENTITY_OPTIONS,
    PARSERS,
    Options,
    TaskOptions,
    parse_options,
)
from django_ray.exceptions import InvalidOption
from django_ray.queue.records import Claim
from django_ray.utils import parsing
from django_ray.utils.task_types import AnyTask, GenericTask

# The per-call options that runners need. The others become columns at enqueue.
RUNNER_OPTIONS = ("backoff", "retry_on", "never_retry_on", "timeout", "soft_timeout")
KEY_OPTIONS = ("unique_key", "limit_key", "fairness_key")
# The options, and columns, whose values may be computed from the arguments.
COMPUTED_OPTIONS = (*KEY_OPTIONS, "fairness_weight", "rate_cost")
# A key in the `options` column of an on_failure task: see `failure_handlers`.
FAILURES_KEY = "failures"
# The range of epoch seconds that is a valid datetime in every time zone.
EARLIEST_TIME = datetime(1, 1, 2, tzinfo=UTC).timestamp()
LATEST_TIME = datetime(9999, 12, 31, tzinfo=UTC).timestamp()

# Import paths by the names and aliases that @options has declared.
declared_names: dict[str, str] = {}


@dataclass(frozen=True, kw_only=True)
class RayTask[**P = ..., R = Any](GenericTask[P, R]):
    """A task with per-call options, which `.using()` preserves."""

    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Values for the row that no option sets, such as a schedule's `scheduled_for`.
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)

    def get_claim_handler(self, claim: Claim) -> Callable[..., None] | None:
        """Return what a runner calls in place of `func`, if that ends the claim by itself."""
        return None


def options[Function: Callable[..., Any]](
    **given: Unpack[Options],
) -> Callable[[Function], Function]:
    """Set a task's options. Write it under @task. Other backends ignore it."""

    def decorate(func: Function) -> Function:
        if isinstance(func, Task):
            raise InvalidOption(f"{func.module_path}: write @options under @task, not above it.")
        declare_options(func, given, "@options")
        return func

    return decorate


def declare_options(func: Callable[..., Any], given: Mapping[str, Any], decorator: str) -> None:
    """Validate `given` and add it to the options of `func`. Error messages name `decorator`."""
    path = f"{func.__module__}.{func.__qualname__}"
    location = f"{decorator} of {path}"
    declared = get_declared_options(func) | parse_options(given, location)
    _reject_key_templates(func, declared, location)
    if problem := _find_contradiction(declared):
        raise InvalidOption(f"{location}: {problem}")
    for name in filter(None, (declared.get("name"), *(declared.get("aliases") or ()))):
        if declared_names.setdefault(name, path) != path:
            raise InvalidOption(f"{path} and {declared_names[name]} are both named {name!r}.")
    func.django_ray_options = declared  # type: ignore[attr-defined]


@lru_cache(maxsize=1024)
def get_signature(func: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `func`, whose annotations may name TYPE_CHECKING imports."""
    return inspect.signature(func, annotation_format=Format.FORWARDREF)


def _reject_key_templates(
    func: Callable[..., Any], declared: dict[str, Any], location: str
) -> None:
    """Reject a key such as "user-{pk}": as a literal it makes all calls duplicates of the first."""
    for option in KEY_OPTIONS:
        if isinstance(key := declared.get(option), str):
            referenced_names = {key, *re.findall(r"(?:\{|%\()(\w+)", key)}
            if referenced_names & (parameters := get_signature(func).parameters).keys():
                raise InvalidOption(
                    f"{location}: {option} {key!r} is the same text for every call. To "
                    f"use an argument, give a function: lambda {', '.join(parameters)}: ..."
                )


def with_options[SomeTask: AnyTask](task: SomeTask, /, **given: Unpack[Options]) -> SomeTask:
    """Return a copy of `task` with other options. None disables an option.

    Raises InvalidOption.
    """
    if not isinstance(task, Task):
        raise InvalidOption(f"with_options needs a task, not {task!r}; decorate it with @task.")
    location = f"with_options({task.module_path})"
    overrides = parse_options(given, location)
    if identity_options := set(IDENTITY_OPTIONS) & overrides.keys():
        raise InvalidOption(
            f"{location}: {min(identity_options)} cannot differ between calls; use @options."
        )
    if callable(overrides.get("backoff")):
        raise InvalidOption(
            f"{location}: a backoff function cannot be stored; set it with @options."
        )
    if problem := _find_contradiction(overrides):
        raise InvalidOption(f"{location}: {problem}")
    return extend_task(task, overrides=overrides)


def extend_task[SomeTask: AnyTask](
    task: SomeTask, *, overrides: Mapping[str, Any] = {}, columns: Mapping[str, Any] = {}
) -> SomeTask:
    """Return a copy of `task` as a RayTask, with more options and columns. Nothing is validated."""
    extended: Any
    if isinstance(task, RayTask):
        extended = replace(
            task, overrides={**task.overrides, **overrides}, columns={**task.columns, **columns}
        )
    else:
        base = {entry.name: getattr(task, entry.name) for entry in fields(Task)}
        extended = RayTask(**base, overrides=overrides, columns=columns)
    return extended  # type: ignore[no-any-return]


def get_declared_options(func: Callable[..., Any]) -> dict[str, Any]:
    """Return the options that @options and @task have set on `func`."""
    return getattr(func, "django_ray_options", {})


def dump_runner_options(overrides: Mapping[str, Any]) -> str | None:
    """Return the `options` column: the RUNNER_OPTIONS among `overrides`, as JSON."""
    selected = {key: overrides[key] for key in RUNNER_OPTIONS if key in overrides}
    return json.dumps(selected) if selected else None


def merge_options(func: Callable[..., Any], overrides: Mapping[str, Any]) -> TaskOptions:
    """Merge TASK_DEFAULTS, @options and the per-call `overrides`. Later ones take precedence."""
    layered = {**conf.get_config().task_defaults, **get_declared_options(func), **overrides}
    values = {key: value for key, value in layered.items() if value is not None}
    if "backoff" in values or "retry_on" in values:
        values.setdefault("max_attempts", 3)
    return TaskOptions(**values)


def validate_options(merged: TaskOptions, location: str) -> None:
    """Raise InvalidOption if options conflict, or if one lacks another that it requires."""
    problem = None
    environments = conf.get_config().runtime_envs
    if merged.unique_key is None and (merged.unique_for or merged.debounce):
        problem = "unique_for and debounce need a unique_key."
    elif (merged.limit_key is not None or merged.limit_group) and not merged.is_limited:
        problem = "limit_key and limit_group need a concurrency_limit or a rate_limit, or ordered."
    elif merged.rate_cost is not None and not merged.rate_limit:
        problem = "rate_cost needs a rate_limit."
    elif merged.fairness_weight is not None and merged.fairness_key is None:
        problem = "fairness_weight needs a fairness_key."
    elif merged.runtime_env and merged.runtime_env not in environments:
        hint = parsing.format_suggestion(merged.runtime_env, environments)
        problem = f"runtime_env {merged.runtime_env!r} is not in RUNTIME_ENVS.{hint}"
    if problem := problem or _find_contradiction({key: getattr(merged, key) for key in PARSERS}):
        raise InvalidOption(f"{location}: {problem}")


def _find_contradiction(values: Mapping[str, Any]) -> str | None:
    """Return why `values` cannot hold together, whatever other options are added to them."""
    timeout, soft_timeout = values.get("timeout"), values.get("soft_timeout")
    if values.get("unique_for") and values.get("debounce"):
        return "unique_for would drop the updates that debounce promises to run; choose one."
    if timeout and soft_timeout and soft_timeout >= timeout:
        return f"soft_timeout ({soft_timeout:g} s) must be less than timeout ({timeout:g} s)."
    if values.get("ordered") and (limit := values.get("concurrency_limit") or 1) > 1:
        return f"ordered tasks run one at a time, so concurrency_limit must be 1, got {limit}."
    return find_excessive_cost(values.get("rate_cost"), values.get("rate_limit"))


def find_excessive_cost(cost: Any, rate: parsing.Rate | None) -> str | None:
    """Return the error message if a call of this `cost` could never start under `rate`."""
    if rate and isinstance(cost, float) and cost > rate.starts:
        return f"rate_cost ({cost:g}) must be at most the whole rate_limit ({rate})."
    return None
