"""List limit keys with their usage, and override limits without a deploy."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.tasks import Task

from django_ray.conf.task_options import TaskOptions, parse_options
from django_ray.exceptions import InvalidOption, UnknownTask
from django_ray.monitoring import queue_stats
from django_ray.operations.base import (
    OperationError,
    OperationResult,
    format_time,
    record_action,
    validate_page_size,
)
from django_ray.operations.task_queries import resolve_task_name
from django_ray.queue.limits import capacity, overrides, stopped_queues
from django_ray.queue.limits.capacity import KeyCapacity, Obstacle
from django_ray.queue.limits.overrides import Scope
from django_ray.tasks import declarations, registry, row_factory
from django_ray.utils import clock, parsing
from django_ray.utils.task_types import AnyTask

_REASONS = {
    Obstacle.INVALID_RATE: "Its stored rate_limit cannot be parsed.",
    Obstacle.CONCURRENCY: "All its slots are in use.",
    Obstacle.ORDER: "An earlier ordered task is deferred, paused or on a stopped queue.",
    Obstacle.STOPPED_QUEUE: "Its tasks are on a queue that is paused or has no worker.",
    Obstacle.ROUND: "Tasks that were admitted earlier wait for a free runner.",
    None: "A slot is free, and a worker has yet to fill it.",
}


@dataclass(frozen=True)
class LimitInfo:
    """The limits of one key, with overrides applied, and how much of them is in use."""

    key: str
    limits: str
    used_slots: int
    #: The starts, or their `rate_cost`, that count in the current period.
    used_rate: float | None
    waiting: int
    #: Why its next task waits.
    reason: str | None
    is_paused: bool
    is_overridden: bool
    override_expires_at: datetime | None


def list_limits(
    *, task: AnyTask | str | None = None, group: str | None = None, limit: int = 100
) -> list[LimitInfo]:
    """Return the overrides, then the limit keys in use, those with the largest backlog first."""
    owner = _resolve_owner(task, group) if task or group else None
    limit = validate_page_size(limit)
    usages = queue_stats.list_limit_key_usage(limit, owner)
    backlogs = dict.fromkeys(overrides.list_overridden_keys(owner, limit), 0)
    return describe_limit_keys(backlogs | {each.key: each.waiting for each in usages})[:limit]


def override_limit(
    task: AnyTask | str | None = None,
    *,
    group: str | None = None,
    key: object = None,
    concurrency_limit: int | None = None,
    rate_limit: str | None = None,
    paused: bool = False,
    expires_in: parsing.Duration | None = None,
    by: str | None = None,
    note: str = "",
) -> OperationResult:
    """Change or pause the limits of a task or group, or of one of its keys.

    This replaces an earlier override of the same target. Claimed tasks continue.
    """
    given = {"concurrency_limit": concurrency_limit, "rate_limit": rate_limit}
    try:
        values = parse_options(given, "Cannot override the limit")
        duration = None if expires_in is None else parsing.parse_positive_duration(expires_in)
    except (InvalidOption, ValueError) as error:
        raise OperationError(str(error)) from None
    concurrency, rate = values["concurrency_limit"], values["rate_limit"]
    if not (concurrency or rate or paused):
        raise OperationError("Give a concurrency_limit or a rate_limit, or pause the limit.")
    scope = _resolve_scope(task, group, key)
    _reject_ineffective(scope, _resolve_owner(task, group), concurrency)
    expires_at = duration and clock.now() + duration
    overrides.save_override(
        scope,
        {
            "concurrency_limit": concurrency,
            "rate_limit": rate and str(rate),
            "is_paused": paused,
            "expires_at": clock.to_datetime(expires_at) if expires_at else None,
        },
    )
    change = ", ".join(filter(None, (describe_limits(concurrency, rate), "paused" * paused)))
    change += f" until {format_time(expires_at)}" if expires_at else ""
    record_action("set limit", f"{scope.key}: {change}", by=by, note=note)
    return OperationResult(1, f"set {scope.key} to {change}")


def clear_limit_override(
    task: AnyTask | str | None = None,
    *,
    group: str | None = None,
    key: object = None,
    by: str | None = None,
    note: str = "",
) -> OperationResult:
    """Undo `override_limit` for the same target, and end the pauses that its tasks asked for."""
    scope = _resolve_scope(task, group, key)
    if not (count := overrides.delete_override(scope)):
        return OperationResult(0, f"{scope.key} has no override or pause; nothing to clear")
    record_action("clear limit", scope.key, by=by, note=note)
    return OperationResult(count, f"restored the declared limits of {scope.key}")


def describe_limit_keys(backlogs: Mapping[str, int]) -> list[LimitInfo]:
    """Return a LimitInfo for each key of `backlogs`, which has its number of held tasks."""
    capacities = capacity.get_capacities(backlogs, stopped_queues.get_filter_params())
    by_key = {each.state.key: each for each in capacities}
    return [_build_info(by_key[key], waiting) for key, waiting in backlogs.items()]


def describe_limits(concurrency: int | None, rate: Any) -> str:
    """Format a concurrency limit and a rate limit, either of which may be None."""
    parts = [concurrency and f"{concurrency} at once", rate and f"{rate}"]
    return " and ".join(str(part) for part in parts if part)


def _build_info(key: KeyCapacity, waiting: int) -> LimitInfo:
    limits, expires_at = describe_limits(key.concurrency, key.rate), key.override.expires_at
    return LimitInfo(
        key=key.state.key,
        limits=f"{limits}, in order" if key.state.is_ordered else limits,
        used_slots=key.state.used_slots,
        used_rate=key.usage.total_cost if key.rate else None,
        waiting=waiting,
        reason=_describe_obstacle(key) if waiting or key.is_paused else None,
        is_paused=key.is_paused,
        is_overridden=any(key.override),
        override_expires_at=clock.to_datetime(expires_at) if expires_at else None,
    )


def _describe_obstacle(key: KeyCapacity) -> str:
    def format_end(seconds: float | None) -> str:
        return f" until {format_time(seconds)}" if seconds else ""

    if key.override.is_paused:
        return f"An operator paused it{format_end(key.override.expires_at)}."
    if key.is_paused:
        return f"A task paused it{format_end(key.paused_until)}."
    if key.obstacle is Obstacle.RATE:
        return f"Its rate is used up{format_end(key.usage.next_expiry)}."
    return _REASONS[key.obstacle]


def _resolve_scope(task: AnyTask | str | None, group: str | None, key: object) -> Scope:
    owner = _resolve_owner(task, group)
    if key is None:
        return Scope(owner, is_prefix=True)
    if not str(key):
        raise OperationError("key is empty. To change the limits of every key, omit it.")
    # `list_limits` shows long and encrypted keys as digests.
    is_digest = str(key).startswith("sha256:")
    stored = f"{owner} {key}" if is_digest else row_factory.build_limit_key(owner, str(key))
    return Scope(stored, is_prefix=False)


def _reject_ineffective(scope: Scope, owner: str, concurrency: int | None) -> None:
    """Raise OperationError if an override would change less, or more, than it says."""
    declared = _get_declared_limits()
    own = declared.get(owner, [])
    if concurrency and concurrency > 1 and any(options.ordered for options in own):
        raise OperationError(f"{owner} is ordered, so its tasks run one at a time.")
    is_unkeyed = own and all(options.limit_key is None for options in own)
    if is_unkeyed and not scope.is_prefix and not _is_in_use(scope.key):
        raise OperationError(f"{owner} has no limit_key; omit the key.")
    if scope.is_prefix and (others := [each for each in declared if each.startswith(f"{owner} ")]):
        raise OperationError(
            f"{others[0]} cannot be told from a key of {owner}; rename one, or give a key."
        )


def _get_declared_limits() -> dict[str, list[TaskOptions]]:
    """Return the options of the limited tasks, by the task or group that owns their limits."""
    declared = defaultdict(list)
    for name, task in registry.get_all_tasks().items():
        if (options := declarations.merge_options(task.func, {})).is_limited:
            declared[row_factory.get_limit_owner(name, options.limit_group)].append(options)
    return declared


def _resolve_owner(task: AnyTask | str | None, group: str | None) -> str:
    """Return the limit key of `task` or `group`. Refuse one that has no limit, such as a typo."""
    if bool(task) == bool(group):
        raise OperationError("Give either a task or a limit group.")
    if group:
        try:
            owner = row_factory.get_limit_owner("", parsing.parse_indexed_text(group))
        except ValueError as error:
            raise OperationError(f"group: {error}") from None
        if owner in _get_declared_limits() or _is_in_use(owner):
            return owner
        raise OperationError(f"No task has the limit_group {group!r}.")
    name = registry.get_task_name(task) if isinstance(task, Task) else resolve_task_name(str(task))
    owner = row_factory.get_limit_owner(name, None)
    try:
        options = row_factory.get_factory(
            task if isinstance(task, Task) else registry.resolve_task(name)
        ).options
    except UnknownTask as error:
        problem = str(error)
    else:
        if options.is_limited:
            return row_factory.get_limit_owner(name, options.limit_group)
        problem = f"{name} has no concurrency_limit or rate_limit to override; pause its queue."
    if _is_in_use(owner):
        return owner
    raise OperationError(problem)


def _is_in_use(owner: str) -> bool:
    """Return whether rows refer to `owner`, whose limits may come from `with_options`."""
    return bool(
        overrides.list_overridden_keys(owner, 1) or queue_stats.list_limit_key_usage(1, owner)
    )
