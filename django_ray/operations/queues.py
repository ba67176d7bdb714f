"""List, pause and resume queues, and explain why a task is waiting."""

import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from django_ray import conf, db
from django_ray.exceptions import PayloadUnavailable, get_class_path
from django_ray.models import QueuePause, TaskExecution
from django_ray.monitoring import queue_stats
from django_ray.operations.base import (
    OperationError,
    OperationResult,
    append_suggestion,
    format_count,
    format_time,
    record_action,
)
from django_ray.operations.limits import describe_limit_keys, describe_limits
from django_ray.operations.run_queries import describe_wait_target
from django_ray.operations.workers import WorkerInfo, list_workers
from django_ray.queue import commands
from django_ray.states import Hold, State
from django_ray.utils import clock, parsing

# The fields of QueueInfo that count tasks.
TASK_COUNT_FIELDS = ("ready", "deferred", "limited", "waiting", "running", "dead_letters")
PAYLOAD_UNAVAILABLE_PATH = get_class_path(PayloadUnavailable)


@dataclass(frozen=True)
class QueueInfo:
    """A queue's task counts, pause state and worker count."""

    name: str
    paused: bool
    ready: int
    deferred: int
    limited: int
    #: Tasks that wait for steps, a timer, a signal or a paused run.
    waiting: int
    running: int
    dead_letters: int
    #: Seconds since the oldest ready task became due.
    oldest_wait: float | None
    workers: int
    #: The number of ready tasks in each pool (placement).
    pools: dict[str, int]


class BlockedReason(NamedTuple):
    """Why a due task cannot start, and the operator's remedy."""

    message: str
    advice: str


def list_queues(workers: list[WorkerInfo] | None = None) -> list[QueueInfo]:
    """Return each queue that has unfinished tasks, dead letters, a worker, a limit or a pause."""
    workers = list_workers() if workers is None else workers
    paused = set(db.get_queryset(QueuePause).values_list("queue_name", flat=True))
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    pools: dict[str, Counter[str]] = defaultdict(Counter)
    oldest_waits: dict[str, float] = {}
    for queue, status, count in queue_stats.count_non_ready_tasks():
        counts[queue][status] += count
    for group in queue_stats.list_ready_groups():
        pools[group.queue][group.pool] += group.size
        oldest_waits[group.queue] = max(
            oldest_waits.get(group.queue, 0.0), clock.now() - group.oldest_due
        )
    served_queues = {
        queue for info in workers if info.takes_work for queue in info.row.queues or ()
    }
    return [
        QueueInfo(
            name=name,
            paused=name in paused,
            ready=pools[name].total(),
            deferred=counts[name][Hold.DEFERRED],
            limited=counts[name][Hold.LIMITED],
            waiting=counts[name][State.WAITING] + counts[name][Hold.PAUSED],
            running=counts[name][State.RUNNING],
            dead_letters=counts[name][State.FAILED],
            oldest_wait=oldest_waits.get(name),
            workers=len(_filter_serving_workers(name, workers)),
            pools=dict(pools[name]),
        )
        for name in sorted(
            {*counts, *pools, *paused, *served_queues, *conf.get_config().queue_limits}
        )
    ]


def pause_queue(name: str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Stop workers from claiming from the queue until it is resumed. Claimed tasks continue."""
    name = _parse_queue_name(name)
    known_queues = [queue.name for queue in list_queues()]
    if not commands.pause_queue(name):
        return OperationResult(0, f"queue {name} is already paused; nothing to pause")
    record_action("pause queue", name, by=by, note=note)
    return OperationResult(1, append_suggestion(f"paused queue {name}", name, known_queues))


def resume_queue(name: str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Let workers claim from a paused queue again."""
    name = _parse_queue_name(name)
    if not commands.resume_queue(name):
        known_queues = [queue.name for queue in list_queues()]
        message = f"queue {name} is not paused; nothing to resume"
        return OperationResult(0, append_suggestion(message, name, known_queues))
    record_action("resume queue", name, by=by, note=note)
    return OperationResult(1, f"resumed queue {name}")


def get_wait_reason(task: TaskExecution, workers: list[WorkerInfo] | None = None) -> str | None:
    """Return one sentence on why a QUEUED or WAITING task waits, or None for other states."""
    if task.state == State.WAITING:
        return f"It waits for {describe_wait_target(task)}."
    if task.state != State.QUEUED:
        return None
    if task.hold == Hold.PAUSED:
        return "Its run is paused."
    if task.unknown_since:
        return f"No worker that claimed it has the code of {task.name}."
    if task.hold == Hold.DEFERRED and task.error_class == PAYLOAD_UNAVAILABLE_PATH:
        return "A payload or its encryption key is out of reach; the task is retried periodically."
    if task.hold == Hold.DEFERRED and clock.to_seconds(task.due_at) > clock.now():
        subject = "Its next attempt" if task.execution_generation else "It"
        return f"{subject} is due at {format_time(clock.to_seconds(task.due_at))}."
    is_paused = db.get_queryset(QueuePause).filter(queue_name=task.queue_name).exists()
    if workers is None:
        workers = [] if is_paused else list_workers()
    if reason := get_blocked_reason(
        task.queue_name, task.runner_pool, workers, is_paused=is_paused
    ):
        return reason.message
    if task.hold == Hold.LIMITED:
        (info,) = describe_limit_keys({task.limit_key or "": 1})
        return (
            f"It waits under the limit of {info.key}: {info.limits}. {info.reason or ''}".rstrip()
        )
    if limit := conf.get_config().queue_limits.get(task.queue_name):
        limits = describe_limits(limit.get("concurrency_limit"), limit.get("rate_limit"))
        return f"It waits under the limit of queue {task.queue_name}: {limits}."
    worker_count = len(_filter_serving_workers(task.queue_name, workers))
    return f"It waits for a free runner; its queue has {format_count(worker_count, 'worker')}."


def get_blocked_reason(
    queue: str, pool: str, workers: list[WorkerInfo], *, is_paused: bool
) -> BlockedReason | None:
    """Return why no worker can start a due task of this queue and pool, or None if one can."""
    argument = shlex.quote(queue)
    if is_paused:
        advice = f"Run `django_ray queues resume {argument}`."
        return BlockedReason(f"Queue {queue} is paused.", advice)
    if not (serving := _filter_serving_workers(queue, workers)):
        advice = f"Start one: `manage.py django_ray_worker --queue={argument}`."
        return BlockedReason(f"No worker serves queue {queue}.", advice)
    if not (connected := [info for info in serving if info.is_connected]):
        advice = "Check the Ray head node, and read the workers' logs."
        return BlockedReason(f"The workers of queue {queue} are not connected to Ray.", advice)
    if all(pool in info.unplaceable for info in connected):
        cause = connected[0].unplaceable[pool].rstrip(".")
        advice = f"Add a Ray node that satisfies the placement ({pool or 'any'}), or cancel them."
        return BlockedReason(f"Ray cannot place it: {cause}.", advice)
    return None


def _filter_serving_workers(queue: str, workers: list[WorkerInfo]) -> list[WorkerInfo]:
    return [info for info in workers if info.takes_work and info.row.serves_queue(queue)]


def _parse_queue_name(name: str) -> str:
    try:
        return parsing.parse_text(name)
    except ValueError:
        raise OperationError(f"{name!r} is not the name of a queue.") from None
