"""Django's task_started and task_finished signals, and the log lines that go with them."""

import logging
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.tasks import signals
from django.utils.log import RequireDebugTrue

from django_ray import db
from django_ray.backends import RayTaskBackend
from django_ray.queue import queries
from django_ray.queue.records import Claim, Outcome
from django_ray.states import COUNTED_ENDINGS, Ending, State
from django_ray.tasks import registry, results
from django_ray.tasks.results import set_field
from django_ray.utils import clock
from django_ray.utils.task_types import AnyResult, AnyTask

logger = logging.getLogger("django_ray")


def has_receivers() -> bool:
    """Return False if only Django's log receivers are connected, and no handler would emit.

    The signals can then be skipped. Building and sending a result costs as much as the rest of an
    empty task.
    """
    log_receivers = (signals.log_task_started, signals.log_task_finished)
    connected = signals.task_started.receivers + signals.task_finished.receivers
    if len(connected) > 2 or any(entry[0][0] not in map(id, log_receivers) for entry in connected):
        return True
    log = logging.getLogger("django.tasks")
    return log.isEnabledFor(logging.INFO) and any(iter_emitting_handlers(log, logging.INFO))


def iter_emitting_handlers(log: logging.Logger | None, level: int) -> Iterator[logging.Handler]:
    """Yield the handlers that would emit a record of `level`, except the last-resort handler."""
    while log:
        for handler in log.handlers:
            debug_only = any(isinstance(rule, RequireDebugTrue) for rule in handler.filters)
            is_silent = getattr(handler, "is_last_resort", False) or (
                debug_only and not settings.DEBUG
            )
            if handler.level <= level and not is_silent:
                yield handler
        log = log.parent if log.propagate else None


def build_running_result(claim: Claim, task: AnyTask, call: Any, started_at: float) -> AnyResult:
    """Build the `TaskResult` of a running attempt, including its earlier attempts."""
    stored = registry.copy_with_fields(
        task,
        backend=claim.backend,
        queue_name=claim.queue_name,
        priority=claim.priority,
        run_after=results.to_optional_datetime(claim.run_after),
    )
    result = results.build_ready_result(
        stored, claim.public_id, clock.to_datetime(claim.enqueued_at), call
    )
    set_field(result, "status", results.STATUS_BY_STATE[State.RUNNING])
    if claim.attempts:
        counts = {claim.id: claim.attempts}
        earlier_attempts = db.run_with_reconnect(lambda: queries.get_counted_attempts(counts))[
            claim.id
        ]
        results.add_attempts(result, earlier_attempts)
        set_field(
            result,
            "started_at",
            clock.to_datetime(earlier_attempts[0].started_at) if earlier_attempts else None,
        )
    results.add_running_attempt(result, claim.worker_id, started_at)
    return result


def send_task_started(result: AnyResult) -> None:
    """Send `task_started`."""
    _send_signal(signals.task_started, result)


def send_task_finished(
    result: AnyResult, outcome: Outcome, value: Any, error: BaseException | None
) -> None:
    """Update `result` from `outcome` and send `task_finished`.

    An error that will be retried is logged as a warning.
    """
    set_field(result, "status", results.STATUS_BY_STATE[outcome.state])
    set_field(result, "_return_value", value)
    if outcome.state != State.QUEUED:
        set_field(result, "finished_at", clock.to_datetime(outcome.finished or clock.now()))
    if outcome.error_class and (outcome.ending in COUNTED_ENDINGS or outcome.state != State.QUEUED):
        results.add_error(result, outcome.error_class, outcome.traceback or "")
    if error is None or outcome.state == State.QUEUED:
        _send_signal(signals.task_finished, result)
        if error is not None and outcome.ending != Ending.SNOOZED:
            message = "Task id=%s path=%s will run again: %s"
            path, exc_info = result.task.module_path, error if error.__traceback__ else None
            logger.warning(message, result.id, path, outcome.error, exc_info=exc_info)
        return
    # Django's receiver reads the traceback from sys.exc_info().
    traceback = error.__traceback__
    try:
        raise error
    except BaseException:
        error.__traceback__ = traceback
        _send_signal(signals.task_finished, result)


def _send_signal(signal: Any, result: AnyResult) -> None:
    """Send `signal`. Django logs a receiver's error, which must not change the task's outcome."""
    try:
        sender: type = type(result.task.get_backend())
    except Exception:
        sender = RayTaskBackend
    signal.send_robust(sender, task_result=result)
