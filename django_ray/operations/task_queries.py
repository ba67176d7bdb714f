"""List the tasks and dead letters that match filters, newest first."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, TypedDict, Unpack

from django_ray import db, payloads, states
from django_ray.models import TaskExecution
from django_ray.monitoring import queue_stats, task_search
from django_ray.operations.base import (
    LARGE_COLUMNS,
    MAX_PAGE_SIZE,
    OperationError,
    Page,
    append_suggestion,
    parse_cursor,
    validate_page_size,
)
from django_ray.queue import queries
from django_ray.states import FailureReason, State
from django_ray.tasks import declarations, registry, row_factory
from django_ray.utils import clock, parsing

# Ids increase with `enqueued_at`, except for clock skew between the hosts that enqueue.
MAX_CLOCK_SKEW_SECONDS = 300.0


class TaskFilters(TypedDict, total=False):
    """The keyword filters of listings and bulk operations. None and "" mean no filter."""

    task: str | None
    queue: str | None
    state: str | None
    key: str | None
    schedule: str | None
    worker: int | None
    reason: str | None
    error_class: str | None
    #: The maximum time since the enqueue or, for dead letters, since the failure.
    since: parsing.Duration | None


@dataclass(frozen=True)
class DeadLetterGroup:
    """The dead letters with the same task, reason and error class."""

    task: str
    reason: str | None
    error_class: str | None
    count: int
    last_failed_at: datetime
    latest_id: str
    error: str | None


def list_tasks(
    *, limit: int = 50, cursor: int | str | None = None, **filters: Unpack[TaskFilters]
) -> Page[TaskExecution]:
    """Return a page of the tasks that match `filters`, newest first."""
    return _fetch_page(*_parse_filters(filters), limit, cursor)


def _fetch_page(
    criteria: task_search.SearchCriteria,
    min_enqueued_at: float | None,
    limit: int,
    cursor: int | str | None,
) -> Page[TaskExecution]:
    limit = validate_page_size(limit)
    ids = task_search.search_task_ids(criteria, parse_cursor(cursor), limit + 1)
    stored = (
        db.get_queryset(TaskExecution)
        .defer(*LARGE_COLUMNS)
        .filter(pk__in=ids[:limit])
        .order_by("-pk")
    )
    rows = [queries.decrypt_task(row) for row in stored]
    has_more = len(ids) > limit
    if min_enqueued_at is not None and rows:
        has_more = (
            has_more
            and clock.to_seconds(rows[-1].enqueued_at) > min_enqueued_at - MAX_CLOCK_SKEW_SECONDS
        )
        rows = [row for row in rows if clock.to_seconds(row.enqueued_at) >= min_enqueued_at]
    return Page(rows, ids[limit - 1] if has_more else None)


def list_dead_letters(
    *, limit: int = 100, cursor: int | str | None = None, **filters: Unpack[TaskFilters]
) -> Page[TaskExecution]:
    """Return a page of the dead letters that match `filters`, newest first."""
    return _fetch_page(_parse_dead_letter_filters(filters), None, limit, cursor)


def dead_letter_groups(
    *, limit: int = 100, **filters: Unpack[TaskFilters]
) -> list[DeadLetterGroup]:
    """Group dead letters by task, reason and error class, largest group first."""
    groups = task_search.group_dead_letters(
        _parse_dead_letter_filters(filters), validate_page_size(limit)
    )
    rows = db.get_queryset(TaskExecution).only("token", "error")
    latest = rows.in_bulk([group.newest for group in groups])
    return [
        DeadLetterGroup(
            group.task,
            group.reason,
            group.error_class,
            group.size,
            clock.to_datetime(group.last_failed),
            row.public_id,
            row.error and payloads.decrypt_text(row.error),
        )
        for group in groups
        if (row := latest.get(group.newest))
    ]


def iter_task_batches(
    filters: TaskFilters, list_page: Callable[..., Page[TaskExecution]] = list_tasks
) -> Iterator[list[TaskExecution]]:
    """Yield every matching task in batches, once only, even if it matches again after an action."""
    cursor = None
    while True:
        page = list_page(limit=MAX_PAGE_SIZE, cursor=cursor, **filters)
        yield page.items
        if (cursor := page.cursor) is None:
            return


def list_task_and_queue_names() -> tuple[list[str], list[str]]:
    """Return the sorted task names and queue names that can be used as filters."""
    pairs = task_search.list_name_queue_pairs()
    pairs += [(name, task.queue_name) for name, task in registry.get_all_tasks().items()]
    queues = {queue for _, queue in pairs} | {
        group.queue for group in queue_stats.list_ready_groups()
    }
    return sorted({name for name, _ in pairs}), sorted(queues)


def to_stored_key(key: str) -> str:
    """Return a unique key in its stored form. A key that is already a digest is unchanged.

    Long keys are stored as digests, as are all keys when encryption is on.
    """
    return key if key.startswith("sha256:") else row_factory.to_storable_key(key)


def parse_choice(choices: type, value: str) -> str:
    """Return the member of `choices` that matches `value`, ignoring case."""
    known = {choice.lower(): choice for choice in states.get_values(choices)}
    if choice := known.get(value.strip().lower().replace("-", "_")):
        return choice
    raise OperationError(
        f"{value!r} is not a {choices.__name__.lower()}; choose from {', '.join(known)}."
    )


def _parse_dead_letter_filters(filters: TaskFilters) -> task_search.SearchCriteria:
    return replace(_parse_filters({**filters, "state": State.FAILED})[0], dead_letters=True)


def _parse_filters(filters: TaskFilters) -> tuple[task_search.SearchCriteria, float | None]:
    """Return the search criteria for `filters`, and the earliest enqueue time if there is one."""
    if unknown := filters.keys() - TaskFilters.__annotations__.keys():
        raise TypeError(f"There is no filter named {min(unknown)!r}.")
    values: dict[str, Any] = {
        name: value for name, value in filters.items() if value not in (None, "")
    }
    for name, value in values.items():
        if isinstance(value, str) and (
            "\0" in value or value.encode(errors="replace").decode() != value
        ):
            raise OperationError(
                f"The {name} {value!r} contains a character that no task can have."
            )
    if "task" in values:
        values["task"] = resolve_task_name(values["task"].strip())
    if "key" in values:
        values["key"] = to_stored_key(values["key"]), values["key"]
    if "state" in values:
        values["state"] = parse_choice(State, values["state"])
    if "reason" in values:
        values["reason"] = parse_choice(FailureReason, values["reason"])
    if "reason" in values or "error_class" in values:
        values.setdefault("state", State.FAILED)
    min_enqueued_at = None
    if "since" in values:
        try:
            min_enqueued_at = max(1.0, clock.now() - parsing.parse_duration(values.pop("since")))
        except ValueError as error:
            raise OperationError(f"since: {error}.") from None
    if values.get("state") == State.FAILED:
        return task_search.SearchCriteria(**values, failed_after=min_enqueued_at), None
    return task_search.SearchCriteria(**values), min_enqueued_at


def resolve_task_name(name: str) -> str:
    """Resolve a bare function name to a task's full name. Raise OperationError if ambiguous."""
    if "." in name or name in registry.get_all_tasks() or name in declarations.declared_names:
        return name
    # Rows may outlive their task's code.
    candidates = _filter_by_short_name(name, registry.get_all_tasks()) or _filter_by_short_name(
        name, dict(task_search.list_name_queue_pairs())
    )
    if name in candidates or not candidates:
        return name
    if len(candidates) > 1:
        raise OperationError(
            f"{name!r} could be any of {', '.join(candidates)}; give the full name."
        )
    return candidates[0]


def append_task_suggestion(message: str, filters: TaskFilters) -> str:
    """Append to `message` a spelling suggestion for the `task` filter, if there is one."""
    if not (task := filters.get("task")):
        return message
    names = list_task_and_queue_names()[0]
    known = names if "." in task else [_get_short_name(name) for name in names]
    return append_suggestion(message, task.strip(), known)


def _filter_by_short_name(short_name: str, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if _get_short_name(name) == short_name)


def _get_short_name(name: str) -> str:
    return name.rpartition(".")[2]
