"""The options of a task: their names, types, defaults and parsers."""

import json
import random
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from django.tasks import Task

from django_ray.conf import option_hints
from django_ray.exceptions import InvalidOption, PermanentError, get_class_path
from django_ray.utils import parsing
from django_ray.utils.task_types import AnyTask

PLACEMENT_OPTIONS = (
    "num_cpus",
    "num_gpus",
    "memory",
    "resources",
    "accelerator_type",
    "label_selector",
)
# These describe the function itself, so they cannot differ between calls.
IDENTITY_OPTIONS = ("name", "aliases", "version", "upgrade")
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 2.0, 3600.0
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1_000_000


def _parse_callable(value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"{value!r} is not a function")
    return value


def _parse_exception_classes(value: Any) -> tuple[str, ...]:
    classes = value if isinstance(value, list | tuple | set) else [value]
    for error_class in classes:
        if not (isinstance(error_class, type) and issubclass(error_class, BaseException)):
            raise ValueError(f"{error_class!r} is not an exception class")
    return tuple(get_class_path(error_class) for error_class in classes)


def _parse_key_option(value: Any) -> Any:
    if not (callable(value) or isinstance(value, str | int)):
        raise ValueError(f"{value!r} is not text, a function of the arguments, or True")
    return None if value is False else value


def _parse_weight(value: Any) -> float:
    if not MIN_WEIGHT <= (weight := parsing.parse_amount(value)) <= MAX_WEIGHT:
        raise ValueError(f"it must be between {MIN_WEIGHT} and {MAX_WEIGHT:,}, got {value!r}")
    return weight


def _allow_function(parse: parsing.Parser) -> parsing.Parser:
    return lambda value: value if callable(value) else parse(value)


def _parse_task(value: Any) -> Any:
    # TASK_DEFAULTS can only name a task: settings load before tasks do.
    if not isinstance(value, Task | str):
        raise ValueError(f"{value!r} is not a task; decorate it with @task")
    return value


def _parse_num_gpus(value: Any) -> float:
    if (gpus := parsing.parse_amount(value)) > 1 and not gpus.is_integer():
        raise ValueError(f"Ray gives a fraction of one GPU or whole GPUs, not {value!r}")
    return gpus


def _parse_resources(value: Any) -> dict[str, float]:
    if {"CPU", "GPU"} & parsing.parse_dict(value).keys():
        raise ValueError("ask for CPUs and GPUs with num_cpus and num_gpus")
    return {name: parsing.parse_amount(quantity) for name, quantity in value.items()}


def _parse_labels(value: Any) -> dict[str, str]:
    return {name: parsing.parse_text(label) for name, label in parsing.parse_dict(value).items()}


def _define_option(parse: parsing.Parser, default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse})


type ErrorClasses = type[BaseException] | Collection[type[BaseException]]
type KeyOption = str | int | Callable[..., Any]
type NumberOption = float | Callable[..., float]


class Options(TypedDict, total=False):
    """The keywords of `@options` and `with_options`. None switches an option off."""

    max_attempts: int | None
    backoff: parsing.Duration | Callable[[int, Any], parsing.Duration] | None
    retry_on: ErrorClasses | None
    never_retry_on: ErrorClasses | None
    max_reclaims: int | None
    prefetch: bool | None
    on_failure: AnyTask | str | None
    timeout: parsing.Duration | None
    soft_timeout: parsing.Duration | None
    expires: parsing.Duration | None
    num_cpus: float | None
    num_gpus: float | None
    memory: int | str | None
    resources: Mapping[str, float] | None
    accelerator_type: str | None
    label_selector: Mapping[str, str] | None
    runtime_env: str | None
    unique_key: KeyOption | None
    unique_for: parsing.Duration | None
    debounce: parsing.Duration | None
    concurrency_limit: int | None
    rate_limit: str | None
    limit_key: KeyOption | None
    limit_group: str | None
    rate_cost: NumberOption | None
    ordered: bool | None
    fairness_key: KeyOption | None
    fairness_weight: NumberOption | None
    name: str | None
    aliases: Collection[str] | None
    version: int | None
    upgrade: Callable[[int, list[Any], dict[str, Any]], Any] | None
    retention: parsing.Duration | None


@dataclass(frozen=True, slots=True)
class TaskOptions:
    """The effective options of one task call, with durations in seconds."""

    max_attempts: int = _define_option(parsing.parse_count, 1)
    backoff: float | Callable[[int, BaseException], parsing.Duration] | None = _define_option(
        _allow_function(parsing.parse_duration)
    )
    retry_on: tuple[str, ...] | None = _define_option(_parse_exception_classes)
    never_retry_on: tuple[str, ...] = _define_option(_parse_exception_classes, ())
    max_reclaims: int = _define_option(lambda value: parsing.parse_count(value, least=0), 5)
    prefetch: bool = _define_option(parsing.parse_bool, True)
    on_failure: AnyTask | str | None = _define_option(_parse_task)
    timeout: float | None = _define_option(parsing.parse_positive_duration)
    soft_timeout: float | None = _define_option(parsing.parse_positive_duration)
    expires: float | None = _define_option(parsing.parse_positive_duration)
    num_cpus: float | None = _define_option(parsing.parse_amount)
    num_gpus: float | None = _define_option(_parse_num_gpus)
    memory: int | None = _define_option(parsing.parse_byte_size)
    resources: dict[str, float] | None = _define_option(_parse_resources)
    accelerator_type: str | None = _define_option(parsing.parse_text)
    label_selector: dict[str, str] | None = _define_option(_parse_labels)
    runtime_env: str | None = _define_option(parsing.parse_text)
    unique_key: Any = _define_option(_parse_key_option)
    unique_for: float | None = _define_option(parsing.parse_positive_duration)
    debounce: float | None = _define_option(parsing.parse_positive_duration)
    concurrency_limit: int | None = _define_option(parsing.parse_count)
    rate_limit: parsing.Rate | None = _define_option(parsing.parse_rate)
    limit_key: Any = _define_option(_parse_key_option)
    limit_group: str | None = _define_option(parsing.parse_indexed_text)
    rate_cost: NumberOption | None = _define_option(_allow_function(parsing.parse_amount))
    ordered: bool = _define_option(parsing.parse_bool, False)
    fairness_key: Any = _define_option(_parse_key_option)
    fairness_weight: NumberOption | None = _define_option(_allow_function(_parse_weight))
    name: str | None = _define_option(parsing.parse_indexed_text)
    aliases: tuple[str, ...] = _define_option(parsing.parse_text_list, ())
    version: int = _define_option(parsing.parse_count, 1)
    upgrade: Callable[[int, list[Any], dict[str, Any]], Any] | None = _define_option(
        _parse_callable
    )
    retention: float | None = _define_option(parsing.parse_duration_with_unit)

    @property
    def is_limited(self) -> bool:
        """Whether a call must be admitted under its limit key before it can be claimed."""
        return bool(self.concurrency_limit or self.rate_limit or self.ordered)

    def is_retryable(self, error: BaseException) -> bool:
        """Return whether `retry_on` and `never_retry_on` allow a retry after `error`."""
        # Classes are matched by name, so that a per-call rule can be stored and imports nothing.
        class_paths = {get_class_path(error_class) for error_class in type(error).__mro__}
        if isinstance(error, PermanentError) or not class_paths.isdisjoint(self.never_retry_on):
            return False
        return self.retry_on is None or not class_paths.isdisjoint(self.retry_on)

    def get_retry_delay(self, attempt: int, error: BaseException) -> float:
        """Return the seconds to wait after attempt number `attempt` failed with `error`."""
        if self.backoff is None:
            return get_default_retry_delay(attempt)
        if callable(self.backoff):
            return parsing.parse_duration(self.backoff(attempt, error))
        return self.backoff

    def get_pool_name(self, is_async: bool) -> str:
        """Return the name of the runner pool for this call: "" for a plain `def` task."""
        requirements = {
            key: value
            for key in (*PLACEMENT_OPTIONS, "runtime_env")
            if (value := getattr(self, key))
        }
        if is_async:
            requirements["async"] = True
        return (
            json.dumps(requirements, sort_keys=True, separators=(",", ":")) if requirements else ""
        )


PARSERS = {entry.name: entry.metadata["parse"] for entry in fields(TaskOptions)}


def get_default_retry_delay(attempt: int) -> float:
    """Return the exponential backoff in seconds, with up to 25% jitter, after `attempt`."""
    nominal: float = INITIAL_BACKOFF_SECONDS * 2 ** min(attempt - 1, 20)
    return min(nominal, MAX_BACKOFF_SECONDS / 1.25) * random.uniform(1, 1.25)


def _parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    option_hints.reject_foreign_options(options)
    return parsing.parse_keys(dict(options), PARSERS, "option")


def parse_options(options: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Parse `options`. Raises InvalidOption, with `where` as the prefix of its message."""
    try:
        return _parse_options(options)
    except ValueError as error:
        raise InvalidOption(f"{where}: {error}") from None


def parse_defaults(options: Any) -> dict[str, Any]:
    """Parse TASK_DEFAULTS, rejecting the options that identify a single task."""
    if misplaced := set(IDENTITY_OPTIONS) & parsing.parse_dict(options).keys():
        raise ValueError(f"{min(misplaced)} belongs to one task; set it with @options")
    return _parse_options(options)
