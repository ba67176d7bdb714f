"""Enqueuing calls. Django imports this before models load, hence the late imports."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from logging import DEBUG
from typing import TYPE_CHECKING, Any, cast, overload

from asgiref.sync import sync_to_async
from django.conf import settings
from django.tasks import Task, TaskResult, signals
from django.utils.json import normalize_json

from django_ray.utils import clock, garbage_collection
from django_ray.utils.task_types import AnyResult

if TYPE_CHECKING:
    from django_ray.queue.enqueue import EnqueuedTask
    from django_ray.queue.records import TaskRow


__all__ = ["aenqueue_many", "call", "enqueue_many"]


def call[**P, R](task: Task[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
    """Return one call of `task`, for `enqueue_many`."""
    if not isinstance(task, Task):
        raise TypeError(f"call() needs a task, not {task!r}; decorate it with @task.")
    return task, args, kwargs


@overload
def enqueue_many[R](calls: Iterable[Call[R]]) -> list[TaskResult[..., R]]: ...
@overload
def enqueue_many(calls: Iterable[Call]) -> list[AnyResult]: ...
def enqueue_many(calls: Iterable[Call]) -> list[AnyResult]:
    """Enqueue all of the calls or none, and return their results in order."""
    calls = list(calls)
    for index, item in enumerate(calls):
        if not (isinstance(item, tuple) and len(item) == 3 and isinstance(item[0], Task)):
            raise TypeError(f"Item {index} is {item!r}; write call(task, *args, **kwargs).")
    by_backend = {task.backend: task for task, _, _ in calls}
    foreign_aliases = {
        alias
        for alias, task in by_backend.items()
        if not getattr(task.get_backend(), "supports_bulk_enqueue", False)
    }
    return (
        _enqueue_mixed_calls(calls, foreign_aliases)
        if foreign_aliases
        else _enqueue_ray_calls(calls)
    )


def _enqueue_ray_calls(calls: list[Call]) -> list[AnyResult]:
    with garbage_collection.pause_collection():
        for task, _, _ in calls:
            if hasattr(task, "enqueue_with_others"):
                return cast("list[AnyResult]", task.enqueue_with_others(calls))
        return enqueue_calls(calls) if calls else []


def _enqueue_mixed_calls(calls: list[Call], foreign_aliases: set[str]) -> list[AnyResult]:
    """Enqueue the calls for other backends last, since they may be unable to roll back."""
    ray_calls = {}
    for index, (task, args, kwargs) in enumerate(calls):
        if task.backend in foreign_aliases and not hasattr(task, "enqueue_with_others"):
            task.get_backend().validate_task(task)
            normalize_json([args, kwargs])
        else:
            ray_calls[index] = calls[index]
    if not ray_calls:
        # Tests often swap in Django's immediate or dummy backend, and have no database.
        return [task.enqueue(*args, **kwargs) for task, args, kwargs in calls]
    from django_ray import db

    with db.atomic():
        results = dict(zip(ray_calls, _enqueue_ray_calls(list(ray_calls.values())), strict=True))
        for index, (task, args, kwargs) in enumerate(calls):
            if index not in ray_calls:
                # The immediate backend swallows a task's error, which may have marked a rollback.
                with db.atomic():
                    results[index] = task.enqueue(*args, **kwargs)
    return [results[index] for index in range(len(calls))]


@overload
async def aenqueue_many[R](calls: Iterable[Call[R]]) -> list[TaskResult[..., R]]: ...
@overload
async def aenqueue_many(calls: Iterable[Call]) -> list[AnyResult]: ...
async def aenqueue_many(calls: Iterable[Call]) -> list[AnyResult]:
    """Run `enqueue_many` from async code."""
    return await sync_to_async(enqueue_many)(calls)


type SaveRows = Callable[[list[TaskRow]], list[EnqueuedTask]]
type Call[R = Any] = tuple[Task[..., R], Sequence[Any], Mapping[str, Any]]


def enqueue_calls(calls: Sequence[Call], save: SaveRows | None = None) -> list[AnyResult]:
    """Validate every call, then store them all, with `save` if it is given.

    The result of a duplicate is that of the task that holds its unique key.
    """
    from django_ray.queue import enqueue, rotated_keys
    from django_ray.tasks import middleware, results, row_factory
    from django_ray.utils.public_ids import format_public_id

    now, context = clock.now(), middleware.capture_values()
    captured = middleware.encode_context(context)
    get_scope: Callable[[], str] = str
    if middleware.get_layers():
        get_scope = cache(partial(middleware.get_key_scope, context))
    factories: dict[int, row_factory.TaskRowFactory] = {}
    rows, senders = [], {}
    for (task, args, kwargs), token in zip(
        calls, row_factory.generate_tokens(len(calls)), strict=True
    ):
        if (factory := factories.get(id(task))) is None:
            backend = task.get_backend()
            backend.validate_task(task)
            senders[task.backend] = type(backend)
            factory = factories[id(task)] = row_factory.get_factory(task)
        rows.append(row := factory.build_bulk_row(args, kwargs, now, token, get_scope))
        if captured:
            row["captured"] = captured
    if settings.SECRET_KEY_FALLBACKS:
        rotated_keys.apply_fallback_keys(rows)
    inputs = [row["input"] for row in rows]

    stored = save(rows) if save else enqueue.enqueue_rows(rows, is_new_work=True)
    enqueued_at = clock.to_datetime(now)
    task_results = [
        results.build_ready_result(
            task,
            format_public_id(enqueued.pk, enqueued.token),
            enqueued_at,
            results.decode_call(text),
        )
        for (task, _, _), text, enqueued in zip(calls, inputs, stored, strict=True)
    ]
    if _has_enqueue_receivers():
        for result, enqueued in zip(task_results, stored, strict=True):
            if enqueued.created:
                signals.task_enqueued.send(senders[result.backend], task_result=result)
    if holder_ids := {enqueued.pk for enqueued in stored if not enqueued.created}:
        from django_ray.queue import queries

        holders = results.build_results(queries.get_tasks(holder_ids))
        return [
            holders.get(enqueued.pk, result)
            for result, enqueued in zip(task_results, stored, strict=True)
        ]
    return task_results


def _has_enqueue_receivers() -> bool:
    """Return False if task_enqueued would reach only Django's receiver, which would log nothing."""
    receivers = [entry[0][0] for entry in signals.task_enqueued.receivers]
    return receivers != [id(signals.log_task_enqueued)] or signals.logger.isEnabledFor(DEBUG)
