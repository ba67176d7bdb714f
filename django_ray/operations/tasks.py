"""Cancel, retry, enqueue and delete tasks, individually or by filter."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from django.tasks.exceptions import InvalidTask

from django_ray import db
from django_ray.exceptions import AdmissionRejected, InvalidOption, InvalidValue, UnknownTask
from django_ray.models import TaskExecution
from django_ray.operations import runs, task_queries
from django_ray.operations.base import (
    NotFound,
    OperationError,
    OperationResult,
    TaskId,
    clamp_attempts,
    find_task,
    format_count,
    record_action,
)
from django_ray.operations.deletion import ProgressCallback, delete_tasks, find_purged_inputs
from django_ray.operations.task_queries import TaskFilters, append_task_suggestion
from django_ray.queue import transitions
from django_ray.states import RETRYABLE_STATES, Kind, State, StopReason
from django_ray.tasks import registry
from django_ray.utils import parsing
from django_ray.utils.public_ids import parse_public_id
from django_ray.utils.task_types import AnyResult

# The order matters: during a bulk cancel, tasks move from QUEUED to RUNNING, and cancelled ones to
# CANCELLING.
CANCELLABLE_STATES = (State.CANCELLING, State.WAITING, State.QUEUED, State.RUNNING)


def cancel(
    task_id: TaskId, *, terminate: bool = True, by: str | None = None, note: str = ""
) -> OperationResult:
    """Cancel a task or a run. Without `terminate`, running code is asked to stop but not killed."""
    row = find_task(task_id)
    if row.kind == Kind.RUN:
        return runs.cancel_run(row.pk, terminate=terminate, by=by, note=note)
    if _is_being_cancelled(row, terminate):
        return OperationResult(0, f"task {row.pk} is already being cancelled; nothing to cancel")
    if not (state := transitions.cancel_tasks([row.pk], terminate=terminate).get(row.pk)):
        return OperationResult(0, f"task {row.pk} has already finished; nothing to cancel")
    record_action("cancel", row.public_id, by=by, note=note, task=row.pk)
    stopping_message = f"asked task {row.pk} to stop; it will be CANCELLED once it has"
    return OperationResult(
        1, f"cancelled task {row.pk}" if state == State.CANCELLED else stopping_message
    )


def retry_task(
    task_id: TaskId, *, attempts: int = 1, by: str | None = None, note: str = ""
) -> OperationResult:
    """Give a failed, cancelled or expired task or run more attempts."""
    row = find_task(task_id)
    attempts = clamp_attempts(attempts)
    if row.kind:
        return runs.retry_run(row.pk, attempts=attempts, by=by, note=note)
    if row.state not in RETRYABLE_STATES:
        return OperationResult(0, f"task {row.pk} is {row.state}; nothing to retry")
    if skip_reason := _requeue_tasks([row.pk], attempts).get(row.pk):
        if find_task(row.pk).state not in RETRYABLE_STATES:
            return OperationResult(0, f"task {row.pk} has just been retried; nothing to retry")
        raise OperationError(f"Task {row.pk} cannot be retried: {skip_reason}.")
    record_action("retry", row.public_id, by=by, note=note, task=row.pk)
    return OperationResult(1, f"requeued task {row.pk} on queue {row.queue_name}")


def cancel_tasks(
    *,
    terminate: bool = True,
    by: str | None = None,
    note: str = "",
    progress: ProgressCallback | None = None,
    **filters: Unpack[TaskFilters],
) -> OperationResult:
    """Cancel every unfinished task that matches `filters`."""
    count = 0
    for state in _select_states(filters, CANCELLABLE_STATES, "cancelled"):
        for rows in task_queries.iter_task_batches({**filters, "state": state}):
            ids = [row.pk for row in rows if not _is_being_cancelled(row, terminate)]
            count += len(transitions.cancel_tasks(ids, terminate=terminate))
            if progress:
                progress(count)
    record_action("cancel", describe_filters(filters), by=by, note=note, count=count)
    if not count:
        return OperationResult(0, append_task_suggestion("nothing to cancel", filters))
    return OperationResult(count, f"cancelled {format_count(count, 'task')}")


def retry_tasks(
    *,
    attempts: int = 1,
    by: str | None = None,
    note: str = "",
    progress: ProgressCallback | None = None,
    **filters: Unpack[TaskFilters],
) -> OperationResult:
    """Retry every dead letter that matches, or with `state` the cancelled or expired tasks."""
    state, attempts = (
        _select_states(filters, RETRYABLE_STATES, "retried")[0],
        clamp_attempts(attempts),
    )
    scanned_count = task_count = 0
    reopened: set[int] = set()
    skip_reasons: Counter[str] = Counter()
    for rows in task_queries.iter_task_batches({**filters, "state": state}):
        task_ids = [row.pk for row in rows if not row.kind]
        skipped = _requeue_tasks(task_ids, attempts)
        task_count += len(task_ids) - len(skipped)
        skip_reasons.update(skipped.values())
        # A run that fails again at once must not be reopened for a step of a later batch.
        run_rows = [row for row in rows if row.kind and (row.root_id or row.pk) not in reopened]
        if run_rows:
            result = runs.retry_runs(
                [row.pk for row in run_rows], attempts=attempts, by=by, note=note
            )
            reopened.update(parse_public_id(run_id)[0] for run_id in result.retried)
            skip_reasons.update(result.skipped.values())
        if progress:
            progress(scanned_count := scanned_count + len(rows))
    count = task_count + len(reopened)
    record_action("retry", describe_filters(filters), by=by, note=note, count=count)
    counts = {"task": task_count, "run": len(reopened)}
    summary = " and ".join(format_count(size, noun) for noun, size in counts.items() if size)
    message = f"requeued {summary}" if count else "nothing to retry"
    if skip_reasons:
        commonest_reason = skip_reasons.most_common(1)[0][0]
        message += f"; left {skip_reasons.total():,}, most often because {commonest_reason}"
    return OperationResult(
        count, message if scanned_count else append_task_suggestion(message, filters)
    )


def purge_dead_letters(
    *,
    by: str | None = None,
    note: str = "",
    progress: ProgressCallback | None = None,
    **filters: Unpack[TaskFilters],
) -> OperationResult:
    """Delete the matching dead letters. A step is deleted only with its run, if that failed."""

    def iter_root_ids() -> Iterator[int]:
        for rows in task_queries.iter_task_batches(filters, task_queries.list_dead_letters):
            yield from dict.fromkeys(row.root_id or row.pk for row in rows)

    count = delete_tasks(iter_root_ids(), progress=progress, state=State.FAILED)
    record_action("purge dead letters", describe_filters(filters), by=by, note=note, count=count)
    message = f"deleted {format_count(count, 'dead letter')}" if count else "nothing to delete"
    if task_queries.list_dead_letters(limit=1, **filters).items:
        message += "; some remain, such as steps of runs that have not failed"
    return OperationResult(count, message if count else append_task_suggestion(message, filters))


def find_dead_letter(task_id: TaskId) -> TaskExecution:
    """Return the task's row. Raise NotFound if there is none, or if it is not FAILED."""
    if (row := find_task(task_id)).state != State.FAILED:
        raise NotFound(f"Task {row.pk} is not a dead letter: it is {row.state}.")
    return row


def enqueue_task(
    name: str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    queue: str | None = None,
    priority: int | None = None,
    by: str | None = None,
    note: str = "",
) -> AnyResult:
    """Enqueue a task by its name."""
    try:
        task = registry.resolve_task(task_queries.resolve_task_name(name))
    except UnknownTask as error:
        raise NotFound(
            f"{error}{parsing.format_suggestion(name, registry.get_all_tasks())}"
        ) from None
    try:
        registry.bind_arguments(task, args, kwargs or {})
    except TypeError as error:
        raise OperationError(f"The arguments do not fit {task.name}(): {error}.") from None
    try:
        result = task.using(queue_name=queue, priority=priority).enqueue(*args, **(kwargs or {}))
    except (AdmissionRejected, InvalidOption, InvalidTask, InvalidValue) as error:
        raise OperationError(str(error)) from error
    record_action(
        "enqueue", result.id, by=by, note=note, task=parse_public_id(result.id)[0] or None
    )
    return result


def describe_filters(filters: TaskFilters) -> str:
    """Format `filters` as the target of an audit log entry."""
    terms = (f"{name}={value}" for name, value in filters.items() if value not in (None, ""))
    return " ".join(terms) or "all"


def _is_being_cancelled(row: TaskExecution, terminate: bool) -> bool:
    """Return whether a cancel is redundant. A cooperative one can be upgraded to `terminate`."""
    return (
        row.state == State.CANCELLING
        and row.stop_reason == StopReason.USER
        and row.terminate >= terminate
    )


def _requeue_tasks(ids: list[int], attempts: int) -> dict[int, str]:
    """Requeue standalone tasks, and return the reason for each one that was skipped."""
    with db.atomic():
        skipped = find_purged_inputs(ids)
        eligible_ids = [pk for pk in ids if pk not in skipped]
        conflicting_ids = set(eligible_ids).difference(
            transitions.requeue_tasks(eligible_ids, attempts=attempts)
        )
    return skipped | dict.fromkeys(conflicting_ids, "another task holds its unique key")


def _select_states(filters: TaskFilters, allowed: Sequence[str], verb: str) -> Sequence[str]:
    if not (requested_state := filters.get("state")):
        return allowed
    if (state := task_queries.parse_choice(State, requested_state)) not in allowed:
        raise OperationError(f"A {state} task cannot be {verb}; choose from {', '.join(allowed)}.")
    return [state]
