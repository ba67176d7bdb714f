"""The check result type, and the checks of queues, runs, schedules and dead letters."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from django_ray.monitoring import queue_stats
from django_ray.operations.base import format_count
from django_ray.operations.queues import PAYLOAD_UNAVAILABLE_PATH, QueueInfo, get_blocked_reason
from django_ray.operations.runs import count_stranded
from django_ray.operations.task_queries import dead_letter_groups
from django_ray.operations.workers import WorkerInfo
from django_ray.schedules import queries
from django_ray.states import FailureReason
from django_ray.utils import clock

type CheckLevel = Literal["ok", "warning", "error"]

QUEUE_WAIT_WARNING_SECONDS = 300.0
SIGNAL_WAIT_WARNING_SECONDS = 86400.0
MAX_LISTED_RESULTS = 5


@dataclass(frozen=True)
class CheckResult:
    """The result of one health check, with advice if there is a problem."""

    #: "error" means that work is blocked. "warning" is not urgent.
    level: CheckLevel
    check: str
    message: str
    advice: str = ""


def check_work(queues: list[QueueInfo], workers: list[WorkerInfo]) -> list[CheckResult]:
    """Check the queues, runs, schedules and dead letters."""
    return [
        *_check_backlog(queues, workers),
        *_check_runs(),
        *_check_schedules(),
        *_check_dead_letters(queues),
    ]


def _check_backlog(queues: list[QueueInfo], workers: list[WorkerInfo]) -> Iterator[CheckResult]:
    results = [result for queue in queues for result in _check_queue(queue, workers)]
    for name, count in queue_stats.count_unknown_tasks():
        message = f"No worker has the code of {name}, which blocks {format_count(count, 'task')}."
        advice = (
            "Deploy it and restart the workers. If it was renamed, list this name in `aliases`."
        )
        results.append(CheckResult("error", "queues", message, advice))
    count, oldest_id = queue_stats.count_deferred_by_error(PAYLOAD_UNAVAILABLE_PATH)
    if count:
        message = (
            f"A payload or its encryption key is out of reach of {format_count(count, 'task')}."
        )
        advice = (
            f"`django_ray tasks inspect {oldest_id}` gives the error. "
            "Workers need the same PAYLOAD_STORAGE and ENCRYPTION_KEYS as the site."
        )
        results.append(CheckResult("error", "queues", message, advice))
    yield from results or [CheckResult("ok", "queues", "Every queue with a backlog has a worker.")]


def _check_queue(queue: QueueInfo, workers: list[WorkerInfo]) -> list[CheckResult]:
    due_count = queue.ready + queue.limited
    backlogs = {pool: f"{format_count(count, 'task')} ready" for pool, count in queue.pools.items()}
    if queue.paused or (not queue.workers and (due_count or queue.deferred)):
        # These reasons apply to every pool, so report the whole queue once.
        backlogs = {"": f"{format_count(due_count, 'task')} ready and {queue.deferred:,} deferred"}
    level: CheckLevel = "error" if due_count and not queue.paused else "warning"
    results = [
        CheckResult(
            level, "queues", f"Queue {queue.name} has {backlog}. {reason.message}", reason.advice
        )
        for pool, backlog in backlogs.items()
        if (reason := get_blocked_reason(queue.name, pool, workers, is_paused=queue.paused))
    ]
    if not results and (queue.oldest_wait or 0) > QUEUE_WAIT_WARNING_SECONDS:
        backlog = (
            f"{format_count(due_count, 'task')} ready, the oldest for {queue.oldest_wait:.0f} s"
        )
        advice = (
            "See what runs with `django_ray tasks inflight`; add workers or raise --concurrency."
        )
        return [CheckResult("warning", "queues", f"Queue {queue.name} has {backlog}.", advice)]
    return results


def _check_runs() -> Iterator[CheckResult]:
    if stranded_count := count_stranded():
        message = (
            f"{format_count(stranded_count, 'run')} stranded: no task, "
            f"timer or signal can advance them."
        )
        yield CheckResult("error", "runs", message, "Run `django_ray runs repair`.")
    else:
        yield CheckResult("ok", "runs", "None is stranded.")
    paused, signals = queue_stats.get_waiting_run_stats()
    if paused.size:
        message = f"{format_count(paused.size, 'run')} paused; the oldest is {paused.run}."
        advice = f"Run `django_ray runs resume {paused.run}`; see `runs list --state paused`."
        yield CheckResult("warning", "runs", message, advice)
    if signals.size:
        yield CheckResult(
            "warning" if clock.now() - signals.since > SIGNAL_WAIT_WARNING_SECONDS else "ok",
            "runs",
            f"{format_count(signals.size, 'signal')} awaited, the oldest by run {signals.run}.",
            f"See which with `django_ray runs steps {signals.run}`; send it with `runs signal`.",
        )


def _check_schedules() -> Iterator[CheckResult]:
    failing = list(queries.filter_failing().values_list("name", flat=True)[:MAX_LISTED_RESULTS])
    for name in failing:
        advice = (
            "`django_ray schedules list` shows why. "
            f"Fix that, or run `django_ray schedules pause {shlex.quote(name)}`."
        )
        yield CheckResult("error", "schedules", f"Schedule {name} cannot enqueue its task.", advice)
    if not failing:
        yield CheckResult("ok", "schedules", "None is failing.")


def _check_dead_letters(queues: list[QueueInfo]) -> Iterator[CheckResult]:
    if not (total := sum(queue.dead_letters for queue in queues)):
        yield CheckResult("ok", "dead letters", "There are none.")
        return
    groups = dead_letter_groups()
    # A task that crashes its runner affects other tasks, so list it however rare it is.
    groups.sort(key=lambda group: group.reason != FailureReason.RECLAIM_LIMIT)
    for group in groups[:MAX_LISTED_RESULTS]:
        total -= group.count
        verb = "kept crashing" if group.reason == FailureReason.RECLAIM_LIMIT else "failed"
        filters = f"--task {shlex.quote(group.task)} --reason {group.reason}"
        yield CheckResult(
            "warning",
            "dead letters",
            f"{format_count(group.count, 'task')} of {group.task} {verb} ({group.error_class}).",
            f"Read `django_ray dlq inspect {group.latest_id}`. Once the cause is fixed, "
            f"`django_ray dlq retry {filters}`.",
        )
    if total > 0:
        advice = "See them with `django_ray dlq list --group`."
        yield CheckResult("warning", "dead letters", f"There are {total:,} more.", advice)
