"""Loads the function, options and arguments of a claimed task."""

import json
from functools import lru_cache
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

from django_ray import conf
from django_ray.conf import task_options
from django_ray.exceptions import PayloadCorrupt, PermanentError, UnknownTask
from django_ray.payloads import load_value
from django_ray.queue.records import Claim
from django_ray.tasks import declarations, registry
from django_ray.tasks.failure_handlers import build_call, load_failed_call
from django_ray.utils.task_types import AnyTask
from django_ray.values import EncodedValue

SEQUENCE_TYPES = (list, tuple)


class LoadedTask(NamedTuple):
    """A task with the options of one call applied."""

    task: AnyTask
    options: task_options.TaskOptions
    is_async: bool
    # For an on_failure task whose stored input is that of the task that failed.
    failures: list[dict[str, Any]] | None = None


@lru_cache(maxsize=4096)
def _load_task(name: str, options: str | None, version: int) -> LoadedTask:
    task = registry.resolve_task(name)
    overrides = json.loads(options) if options else {}
    failures = overrides.pop(declarations.FAILURES_KEY, None)
    if unknown_options := overrides.keys() - task_options.PARSERS.keys():
        raise UnknownTask(
            f"A call of {name!r} has the option {min(unknown_options)}, unknown to this code."
        )
    combined = declarations.merge_options(task.func, overrides)
    if version > combined.version:
        raise UnknownTask(
            f"The input of {name!r} has version {version}; this code has {combined.version}."
        )
    return LoadedTask(task, combined, iscoroutinefunction(task.func), failures)


conf.register_cache_reset(_load_task.cache_clear)


def load_task(claim: Claim) -> LoadedTask:
    """Return the task and options of `claim`. Raise `UnknownTask` if they need other code."""
    return _load_task(claim.name, claim.options, claim.version)


def load_arguments(
    claim: Claim, loaded: LoadedTask, deferred: list[EncodedValue] | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """Return the `(args, kwargs)` of `claim`, upgraded to the task's current version.

    The values that still need `restore_values` are appended to `deferred`.
    """
    try:
        load = load_failed_call if loaded.failures else load_value
        call = load(claim.input, claim.input_payload_id, deferred)
        if not _is_call(call):
            raise PayloadCorrupt("The stored input is not a list of arguments and keywords.")
    except PayloadCorrupt:
        # The corrupt input may be the failure that this `on_failure` handler has to report.
        if not loaded.failures:
            raise
        call = None
    if loaded.failures:
        call = build_call(loaded.failures, call)
    if claim.version < loaded.options.version and loaded.options.upgrade:
        call = loaded.options.upgrade(claim.version, call[0], call[1])
        if not _is_call(call):
            raise PermanentError(f"The upgrade of {claim.name} must return (args, kwargs).")
    return call[0], call[1]


def _is_call(call: Any) -> bool:
    return (
        isinstance(call, SEQUENCE_TYPES)
        and len(call) == 2
        and isinstance(call[0], SEQUENCE_TYPES)
        and isinstance(call[1], dict)
    )
