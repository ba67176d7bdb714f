"""The details and event timeline of one task."""

from datetime import datetime
from typing import Any, NamedTuple

from django_ray import db, payloads, states
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.models import TaskExecution
from django_ray.operations.base import TaskId, find_task, list_actions
from django_ray.operations.queues import get_wait_reason
from django_ray.payloads import codec
from django_ray.queue import queries
from django_ray.values.display import describe_typed_parts


class TaskEvent(NamedTuple):
    """An entry of a task's timeline."""

    at: datetime
    event: str
    detail: str
    traceback: str | None = None


def summarize_task(row: TaskExecution) -> dict[str, Any]:
    """Return the fields of a task that listings show."""
    return {
        "id": row.public_id,
        "task": row.name,
        "queue": row.queue_name,
        "priority": row.priority,
        "state": row.state,
        "hold": row.hold or None,
        "attempts": row.attempts,
        "max_attempts": row.max_attempts,
        "reclaims": row.reclaims,
        "worker": row.worker_id,
        "run": row.root_id,
        "node": row.node,
        "key": row.unique_key,
        "enqueued_at": row.enqueued_at,
        "due_at": row.due_at,
        "started_at": row.started_at,
        "finished_at": row.finished_at,
        "reason": row.reason,
        "error": row.error,
    }


def inspect_task(task_id: TaskId) -> dict[str, Any]:
    """Return the task's summary with its arguments, result, checkpoint, attempts and audit log."""
    row = queries.decrypt_task(db.get_queryset(TaskExecution).get(pk=find_task(task_id).pk))
    call = _load_display_value(row.input, row.input_payload_id)
    args, kwargs = call if isinstance(call, list) and len(call) == 2 else (call, None)
    return {
        **summarize_task(row),
        "waiting": get_wait_reason(row),
        "error_class": row.error_class,
        "max_reclaims": row.max_reclaims,
        "limit_key": row.limit_key,
        "fairness_key": row.fairness_key,
        "placement": codec.loads(row.runner_pool or "null"),
        "schedule": row.schedule_name,
        "args": args,
        "kwargs": kwargs,
        "result": _load_display_value(row.result, row.result_payload_id),
        "checkpoint": _load_display_value(row.checkpoint, row.checkpoint_payload_id),
        "progress": row.progress and codec.loads(row.progress),
        "metadata": _load_display_value(row.metadata, None),
        "history": [
            {
                "attempt": attempt.number,
                "ending": attempt.ending,
                "worker": attempt.worker_id,
                "runner": attempt.runner,
                "started_at": attempt.started_at,
                "finished_at": attempt.finished_at,
                "traceback": attempt.traceback,
            }
            for attempt in reversed(queries.get_latest_attempts(row.pk))
        ],
        "actions": [
            {"at": action.at, "by": action.by, "verb": action.verb, "note": action.note}
            for action in reversed(list_actions(task=row.pk).items)
        ],
    }


def list_task_events(row: TaskExecution) -> list[TaskEvent]:
    """Return the task's events in chronological order. The last is its current state."""
    timeline = [TaskEvent(row.enqueued_at, "enqueued", f"{row.name} on queue {row.queue_name}")]
    for attempt in reversed(queries.get_latest_attempts(row.pk)):
        label = f"attempt {attempt.number}"
        timeline.append(
            TaskEvent(attempt.started_at, "started", f"{label} on worker {attempt.worker_id}")
        )
        timeline.append(TaskEvent(attempt.finished_at, attempt.ending, label, attempt.traceback))
    for action in list_actions(task=row.pk).items:
        detail = f"by {action.by}: {action.note}" if action.note else f"by {action.by}"
        timeline.append(TaskEvent(action.at, action.verb, detail))
    timeline.sort(key=lambda event: event.at)
    if row.finished_at:
        current = TaskEvent(
            row.finished_at, row.state, ": ".join(filter(None, (row.reason, row.error)))
        )
    elif row.state in states.CLAIMED_STATES:
        current = TaskEvent(row.claimed_at, row.state, f"on worker {row.worker_id}")
    else:
        current = TaskEvent(timeline[-1].at, row.state, get_wait_reason(row) or "")
    return [*timeline, current]


def _load_display_value(inline: str | None, payload_key: str | None) -> Any:
    if inline is None and payload_key is None:
        return None
    try:
        return describe_typed_parts(payloads.load_value(inline, payload_key))
    except (PayloadCorrupt, PayloadUnavailable) as error:
        return f"<unreadable: {error}>"
