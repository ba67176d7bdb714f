"""Validating a call of a task and converting it to column values. Nothing is written here."""

import hashlib
import inspect
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from django.conf import settings
from django.tasks.exceptions import InvalidTask

from django_ray import conf, payloads
from django_ray.conf import task_options
from django_ray.exceptions import InvalidOption, InvalidValue
from django_ray.payloads import codec
from django_ray.queue import rotated_keys
from django_ray.queue.records import TaskRow
from django_ray.states import FAIR_POOL_SUFFIX, Hold
from django_ray.tasks import declarations, middleware, registry
from django_ray.utils import clock, parsing
from django_ray.utils.task_types import AnyTask
from django_ray.values import EncodedValue
from django_ray.values.display import has_ambiguous_text

# Keys and queue names go into indexes, whose entries are limited in size.
MAX_KEY_LENGTH = 200


class TaskRowFactory:
    """Builds the rows for calls of one task with the same options.

    The options are validated and the shared columns are computed once. Raises InvalidTask or
    InvalidOption.
    """

    def __init__(self, task: AnyTask) -> None:
        registry.require_importable(task)
        if len(task.queue_name) > MAX_KEY_LENGTH or not task.queue_name.isprintable():
            raise InvalidTask(
                f"queue_name must be at most {MAX_KEY_LENGTH} printable characters, "
                f"got {task.queue_name!r}."
            )
        overrides = getattr(task, "overrides", {})
        self.task = task
        self.name = registry.get_task_name(task)
        self.options = options = declarations.merge_options(task.func, overrides)
        declarations.validate_options(options, self.name)
        self.is_limited = options.is_limited
        is_fair = options.fairness_key is not None
        columns = {
            "name": self.name,
            "version": options.version,
            "backend": task.backend,
            "queue_name": task.queue_name,
            "priority": int(task.priority),
            "pool": options.get_pool_name(inspect.iscoroutinefunction(task.func))
            + FAIR_POOL_SUFFIX * is_fair,
            "solo": not options.prefetch or options.max_reclaims == 0,
            "hold": Hold.LIMITED if self.is_limited else Hold.NONE,
            "options": declarations.dump_runner_options(overrides),
            "on_failure": _dump_failure_handler(options.on_failure, self.name),
            "max_attempts": options.max_attempts,
            "max_reclaims": options.max_reclaims,
            "unique_for": options.unique_for,
            "concurrency_limit": 1 if options.ordered else options.concurrency_limit,
            "ordered": options.ordered or None,
            "rate_limit": options.rate_limit and str(options.rate_limit),
            "retention": options.retention,
            "run_after": task.run_after and clock.to_seconds(task.run_after),
            **getattr(task, "columns", {}),
        }
        for column, label in (("name", "name"), ("pool", "placement options")):
            if (byte_count := len(columns[column].encode())) > parsing.MAX_INDEXED_BYTES:
                raise InvalidOption(
                    f"{self.name[:200]}: its {label} must be at most "
                    f"{parsing.MAX_INDEXED_BYTES:,} bytes, got {byte_count:,}."
                )
        self.columns = {key: value for key, value in columns.items() if value is not None}
        self.is_plain = options.unique_key is None and not (
            self.is_limited or is_fair or options.expires or "run_after" in self.columns
        )

    def build_row(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        now: float,
        get_scope: Callable[[], str] = middleware.get_key_scope,
    ) -> TaskRow:
        """Return the row for one call. `get_scope` returns the middleware's part of its key."""
        row = self.build_bulk_row(args, kwargs, now, generate_tokens(1)[0], get_scope)
        rotated_keys.apply_fallback_keys([row])
        return row

    def build_bulk_row(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        now: float,
        token: int,
        get_scope: Callable[[], str],
    ) -> TaskRow:
        """Like `build_row`, but the caller runs `apply_fallback_keys` once on all rows."""
        registry.check_arguments(self.task.func, len(args) + self.task.takes_context, *kwargs)
        try:
            text = codec.dumps_call(args, kwargs)
            payloads.check_size(text, "The input")
        except InvalidValue as error:
            raise type(error)(f"Cannot enqueue {self.name}: {error}") from None
        row = self.columns.copy()
        row["token"] = token
        row["input"] = text
        row["enqueued_at"] = row["due_at"] = now
        if not self.is_plain:
            self._apply_options(row, args, kwargs, now, get_scope)
        return row

    def _apply_options(
        self,
        row: TaskRow,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        now: float,
        get_scope: Callable[[], str],
    ) -> None:
        options = self.options
        due_at = row["due_at"] = max(now + (options.debounce or 0), row.get("run_after", now))
        if due_at > now:
            row["hold"] = Hold.DEFERRED
        if options.expires:
            row["expires_at"] = min(due_at + options.expires, declarations.LATEST_TIME)
        if options.unique_key is not None:
            key, scope = self._compute_key("unique_key", args, kwargs), get_scope()
            _set_key(row, "unique_key", f"{key} @{scope}" if scope else key)
            row["unique_slot"] = 0
            if options.debounce:
                row["debounce"] = options.debounce
        if self.is_limited:
            owner = row["limit_key"] = get_limit_owner(self.name, options.limit_group)
            if options.limit_key is not None:
                _set_key(row, "limit_key", self._compute_key("limit_key", args, kwargs), owner)
        if options.rate_cost is not None:
            cost = row["rate_cost"] = self._compute_number("rate_cost", args, kwargs)
            if problem := declarations.find_excessive_cost(cost, options.rate_limit):
                raise InvalidOption(f"{self.name}: {problem}")
        if options.fairness_key is not None:
            row["fairness_key"] = to_storable_key(self._compute_key("fairness_key", args, kwargs))
        if options.fairness_weight is not None:
            row["fairness_weight"] = self._compute_number("fairness_weight", args, kwargs)

    def _compute_key(self, option: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        if getattr(self.options, option) is True:
            return codec.dumps_canonical(normalize_arguments(self.task, args, kwargs))
        key = self._compute_value(option, args, kwargs)
        if key is None or not _has_stable_text(key):
            raise InvalidOption(f"{self.name}: {option} gave {key!r}, not text or a number.")
        return str(key)

    def _compute_number(self, option: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
        value = self._compute_value(option, args, kwargs)
        if value is None or callable(value):
            raise InvalidOption(f"{self.name}: {option} gave {value!r}, not a number.")
        number: float = task_options.parse_options({option: value}, self.name)[option]
        return number

    def _compute_value(self, option: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        value = getattr(self.options, option)
        try:
            return value(*args, **kwargs) if callable(value) else value
        except TypeError as error:
            # With no frame below this one, the arguments did not match the signature.
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            problem = f"its {option} function must take the task's arguments: {error}"
            raise InvalidOption(f"{self.name}: {problem}") from None


def get_limit_owner(task_name: str, group: str | None) -> str:
    """Return the `limit_key` column of a task without a key. A key is appended after a space."""
    return f"group:{group}" if group else f"task:{task_name}"


def build_limit_key(owner: str, key: str) -> str:
    """Return the `limit_key` column that a call with this `key` would get now."""
    row: TaskRow = {"name": ""}
    _set_key(row, "limit_key", key, owner)
    rotated_keys.apply_fallback_keys([row])
    return str(row["limit_key"])


def _set_key(row: TaskRow, column: str, key: str, prefix: str = "") -> None:
    def join(stored: str) -> str:
        return " ".join(filter(None, (prefix, stored)))

    row[column] = join(to_storable_key(key))
    if conf.get_config().encryption_keys:
        for secret in settings.SECRET_KEY_FALLBACKS:
            fallback = column, join(compute_digest(key, secret))
            row.setdefault(rotated_keys.FALLBACK_KEYS, []).append(fallback)


def normalize_arguments(task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the arguments by name, as they are stored, without defaults.

    So f(1), f(x=1) and f() with a default of 1 give the same result.
    """
    args, kwargs = codec.loads(codec.dumps_call(args, kwargs), decode_pure=False)
    try:
        bound = registry.bind_arguments(task, args, kwargs)
    except TypeError as error:
        raise TypeError(f"The arguments do not fit {task.name}(): {error}") from None
    defaults = {name: parameter.default for name, parameter in bound.signature.parameters.items()}
    return {
        name: value
        for name, value in bound.arguments.items()
        if type(value) not in (type(defaults[name]), EncodedValue) or value != defaults[name]
    }


_factories: dict[AnyTask, TaskRowFactory] = {}
conf.register_cache_reset(_factories.clear)


def get_factory(task: AnyTask) -> TaskRowFactory:
    """Return the factory for `task`. It is cached unless the task has per-call values."""
    if task.run_after is not None or isinstance(task, declarations.RayTask):
        return TaskRowFactory(task)
    if task not in _factories:
        if len(_factories) > 10_000:
            _factories.clear()
        _factories[task] = TaskRowFactory(task)
    return _factories[task]


def generate_tokens(count: int) -> list[int]:
    """Return random numbers that fit a signed 64-bit column, from one system call."""
    return [number >> 1 for number in memoryview(secrets.token_bytes(8 * count)).cast("Q")]


def to_storable_key(key: str) -> str:
    """Return `key` if any database can index it and encryption is off, else its digest."""
    fits = len(key) <= MAX_KEY_LENGTH and key.isprintable() and not key.startswith("sha256:")
    return key if fits and not conf.get_config().encryption_keys else compute_digest(key)


def compute_digest(text: str, secret: str | bytes | None = None) -> str:
    """Return the SHA-256 of `text`, or its HMAC under encryption."""
    keyed_hash = payloads.hash_key(text, secret)
    return "sha256:" + (
        keyed_hash or hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    )


def _has_stable_text(key: Any) -> bool:
    """Return False for a set, or for an object whose text contains its memory address."""
    if has_ambiguous_text(key):
        return False
    defines_str = any("__str__" in vars(base) for base in type(key).__mro__[:-1])
    return defines_str or isinstance(key, int | float | tuple | list)


def _dump_failure_handler(handler: AnyTask | str | None, name: str) -> str | None:
    if handler is None:
        return None
    task = registry.resolve_task(handler) if isinstance(handler, str) else handler
    # A handler from TASK_DEFAULTS applies to itself too, and would handle its own failures.
    if registry.get_task_name(task) == name:
        return None
    registry.require_importable(task)
    location = f"{name}: on_failure"
    registry.require_storable(task, location)
    declarations.validate_options(
        declarations.merge_options(task.func, getattr(task, "overrides", {})), location
    )
    try:
        registry.check_arguments(task.func, 1 + task.takes_context)
    except TypeError as error:
        raise InvalidOption(f"{location} is called with one dict. {error}") from None
    return json.dumps(registry.dump_reference(task))


def build_default_row(
    name: str, route: Mapping[str, Any], args: Sequence[Any], now: float
) -> TaskRow:
    """Return a row with default options, for a task that this process cannot load."""
    return {
        **route,
        "name": name,
        "pool": "",
        "hold": Hold.NONE,
        "token": generate_tokens(1)[0],
        "input": codec.dumps_call(args, {}),
        "enqueued_at": now,
        "due_at": now,
    }
