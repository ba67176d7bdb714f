"""List and release unique keys, and list the limit keys that tasks hold or wait for."""

from dataclasses import dataclass

from django_ray import db
from django_ray.models import TaskExecution
from django_ray.monitoring import queue_stats
from django_ray.operations.base import (
    LARGE_COLUMNS,
    MAX_PAGE_SIZE,
    OperationResult,
    format_count,
    record_action,
    validate_page_size,
)
from django_ray.operations.limits import describe_limits
from django_ray.operations.task_queries import resolve_task_name, to_stored_key
from django_ray.queue import unique
from django_ray.utils import clock


@dataclass(frozen=True)
class LockInfo:
    """A held unique key, or the usage of a limit key. `kind` is "unique" or "limit"."""

    kind: str
    task: str
    key: str
    detail: str
    holder_id: str | None = None
    holding: int = 1
    waiting: int = 0


def list_locks(
    *, task: str | None = None, key: str | None = None, limit: int = 100
) -> list[LockInfo]:
    """Return the limit keys in use, then the held unique keys, filtered by `task` and `key`."""
    task, limit = task and resolve_task_name(task), validate_page_size(limit)
    usages = queue_stats.list_limit_key_usage(MAX_PAGE_SIZE)
    holder_ids = queue_stats.list_unique_key_holders(
        task, key and to_stored_key(key), clock.now(), limit
    )
    rows = (
        db.get_queryset(TaskExecution)
        .defer(*LARGE_COLUMNS)
        .in_bulk([*holder_ids, *(usage.newest for usage in usages)])
    )
    limit_locks = [
        LockInfo(
            "limit",
            row.name,
            usage.key,
            describe_limits(row.concurrency_limit, row.rate_limit),
            holding=usage.holding,
            waiting=usage.waiting,
        )
        for usage in usages
        if (row := rows.get(usage.newest)) and task in (None, row.name) and key in (None, usage.key)
    ]
    unique_locks = [
        LockInfo("unique", row.name, row.unique_key or "", row.state, row.public_id)
        for pk in holder_ids
        if (row := rows.get(pk))
    ]
    return [*limit_locks, *unique_locks][:limit]


def purge_locks(
    *, task: str | None = None, key: str | None = None, by: str | None = None, note: str = ""
) -> OperationResult:
    """Release unique keys, so that duplicates can be enqueued. Limits have nothing to release."""
    task, count = task and resolve_task_name(task), 0
    while True:
        holder_ids = queue_stats.list_unique_key_holders(
            task, key and to_stored_key(key), clock.now(), MAX_PAGE_SIZE
        )
        unique.release_keys(holder_ids)
        count += len(holder_ids)
        if len(holder_ids) < MAX_PAGE_SIZE:
            break
    record_action(
        "purge locks", " ".join(filter(None, (task, key))) or "all", by=by, note=note, count=count
    )
    return OperationResult(count, f"freed {format_count(count, 'unique key')}")
