"""Building Django's TaskResult from rows."""

from datetime import datetime
from typing import Any

from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TaskError

from django_ray import payloads, states
from django_ray.exceptions import PayloadCorrupt
from django_ray.payloads import codec
from django_ray.queue import queries
from django_ray.states import State
from django_ray.tasks import registry
from django_ray.utils import clock
from django_ray.utils.public_ids import format_public_id
from django_ray.utils.task_types import AnyResult, AnyTask
from django_ray.values import EncodedValue, restore_values

# Django has no cancelled or expired status; the result's last error tells them apart.
STATUS_BY_STATE = dict.fromkeys(states.FINAL_STATES, TaskResultStatus.FAILED) | {
    State.QUEUED: TaskResultStatus.READY,
    State.WAITING: TaskResultStatus.RUNNING,
    State.RUNNING: TaskResultStatus.RUNNING,
    State.CANCELLING: TaskResultStatus.RUNNING,
    State.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
}
# TaskResult is a frozen dataclass.
set_field = object.__setattr__


def build_ready_result(
    task: AnyTask, result_id: str, enqueued_at: datetime, call: Any
) -> AnyResult:
    """Return the result of a task that has not started. `call` is its decoded [args, kwargs]."""
    # TaskResult() would normalize the arguments again, which costs more than storing them.
    result = object.__new__(TaskResult)
    set_field(result, "task", task)
    set_field(result, "id", result_id)
    set_field(result, "status", TaskResultStatus.READY)
    set_field(result, "enqueued_at", enqueued_at)
    set_field(result, "started_at", None)
    set_field(result, "finished_at", None)
    set_field(result, "last_attempted_at", None)
    set_field(result, "args", call[0])
    set_field(result, "kwargs", call[1])
    set_field(result, "backend", task.backend)
    set_field(result, "errors", [])
    set_field(result, "worker_ids", [])
    set_field(result, "_return_value", None)
    return result


def add_attempts(result: AnyResult, attempts: list[queries.CountedAttempt]) -> None:
    """Add the workers, start times and errors of finished attempts to `result`."""
    for attempt in attempts:
        result.worker_ids.append(str(attempt.worker_id))
        set_field(result, "last_attempted_at", clock.to_datetime(attempt.started_at))
        if attempt.error_class:
            add_error(result, attempt.error_class, attempt.traceback or "")


def add_error(result: AnyResult, error_class: str, traceback: str) -> None:
    """Append an error to `result`, under the current import path of its class."""
    path = states.MOVED_PATHS.get(error_class, error_class)
    result.errors.append(TaskError(exception_class_path=path, traceback=traceback))


def add_running_attempt(result: AnyResult, worker_id: int | None, start_time: float | None) -> None:
    """Add the attempt in progress to `result`."""
    started_at = to_optional_datetime(start_time)
    result.worker_ids.append(str(worker_id))
    set_field(result, "last_attempted_at", started_at)
    set_field(result, "started_at", result.started_at or started_at)


def build_results(rows: list[queries.StoredTask]) -> dict[int, AnyResult]:
    """Return a TaskResult for each row, by primary key."""
    attempts = queries.get_counted_attempts({row.id: row.attempts for row in rows})
    return {row.id: _build_result(row, attempts[row.id]) for row in rows}


def to_optional_datetime(seconds: float | None) -> datetime | None:
    """Convert epoch seconds to a datetime, and None to None."""
    return None if seconds is None else clock.to_datetime(seconds)


def _build_result(row: queries.StoredTask, attempts: list[queries.CountedAttempt]) -> AnyResult:
    task = registry.copy_with_fields(
        registry.resolve_or_placeholder(row.name),
        backend=row.backend,
        queue_name=row.queue_name,
        priority=row.priority,
        run_after=to_optional_datetime(row.run_after),
    )
    result = build_ready_result(
        task,
        format_public_id(row.id, row.token),
        clock.to_datetime(row.enqueued_at),
        _load_arguments(row),
    )
    set_field(result, "status", STATUS_BY_STATE[row.state])
    set_field(result, "started_at", to_optional_datetime(row.started_at))
    set_field(result, "finished_at", to_optional_datetime(row.finished_at))
    add_attempts(result, attempts)
    if row.state in states.CLAIMED_STATES:
        add_running_attempt(result, row.worker_id, row.claimed_at)
    elif row.state == State.SUCCEEDED:
        set_field(result, "_return_value", _load_return_value(row))
    elif row.finished_at and row.error_class:
        latest = result.errors[-1].exception_class_path if result.errors else None
        if latest != states.MOVED_PATHS.get(row.error_class, row.error_class):
            add_error(result, row.error_class, payloads.decrypt_text(row.error or ""))
    return result


def decode_call(text: str) -> Any:
    """Return the [args, kwargs] of a TaskResult. Model instances stay encoded, to save queries."""
    if codec.has_types(text):
        return codec.restore(text, is_strict=False, fetch_instances=False)
    return codec.loads(text)


def _load_return_value(row: queries.StoredTask) -> Any:
    """A part that cannot be decoded stays encoded, so that the status stays readable."""
    deferred: list[EncodedValue] = []
    value = payloads.load_value(row.result, row.result_payload_id, deferred)
    return restore_values(value, is_strict=False) if deferred else value


def _load_arguments(row: queries.StoredTask) -> Any:
    """A corrupt or purged input gives empty arguments, so that the status stays readable."""
    try:
        args, kwargs = decode_call(payloads.load_json(row.input, row.input_payload_id))
    except PayloadCorrupt, ValueError, TypeError, RecursionError:
        return [], {}
    return args, kwargs
