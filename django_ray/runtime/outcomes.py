"""Builds the outcome of an attempt that did not succeed: retry, requeue or fail."""

import logging
import random
from typing import Any

from django_ray import conf
from django_ray.conf import task_options
from django_ray.exceptions import (
    PayloadCorrupt,
    Retry,
    TaskCancelled,
    TaskExpired,
    TaskLost,
    TaskTimeout,
    UnknownTask,
)
from django_ray.queue.changes import CANCELLED_MESSAGE
from django_ray.queue.records import Claim, Outcome
from django_ray.queue.transitions import EXPIRED_MESSAGE
from django_ray.redaction import errors
from django_ray.runtime import task_loader
from django_ray.states import Ending, FailureReason, State, StopReason
from django_ray.utils import clock

logger = logging.getLogger("django_ray")

# Lost tasks are requeued with this much jitter, so that many deaths cause no thundering herd.
RECLAIM_JITTER_SECONDS = 0.2


def build_error_outcome(claim: Claim, error: BaseException, *, final: bool = False) -> Outcome:
    """Return the outcome of an attempt that raised `error`. `final` rules out a retry."""
    if isinstance(error, Retry):
        return _build_snooze_outcome(claim, error)
    details: dict[str, Any] = errors.describe_error(error)
    timed_out = isinstance(error, TaskTimeout)
    details["ending"] = Ending.TIMED_OUT if timed_out else Ending.FAILED
    options = _get_options(claim)
    if isinstance(error, PayloadCorrupt):
        reason = FailureReason.INTEGRITY
    elif final or not options.is_retryable(error):
        reason = FailureReason.PERMANENT
    elif claim.attempts + 1 >= claim.max_attempts:
        reason = FailureReason.RETRYABLE
    else:
        return claim.build_outcome(
            State.QUEUED, due=_get_due_time(_get_retry_delay(options, claim, error)), **details
        )
    return claim.build_outcome(
        State.FAILED, reason=FailureReason.TIMEOUT if timed_out else reason, **details
    )


def build_stopped_outcome(claim: Claim, stop_reason: str) -> tuple[Outcome, Exception]:
    """Return the outcome and error of an attempt that was killed or acknowledged a stop request."""
    error: Exception
    if stop_reason == StopReason.TIMEOUT:
        timeout = _get_options(claim).timeout or 0
        error = TaskTimeout(f"The task was stopped at its timeout of {timeout:g} s.")
        return build_error_outcome(claim, error), error
    if stop_reason == StopReason.USER:
        error = TaskCancelled(CANCELLED_MESSAGE)
        details = errors.describe_error(error)
        return claim.build_outcome(State.CANCELLED, ending=Ending.CANCELLED, **details), error
    error = TaskLost("The task was interrupted because its worker or runner had to stop.")
    return _build_reclaim_outcome(claim, Ending.INTERRUPTED, error, counts_as_reclaim=False), error


def build_lost_outcome(
    claim: Claim, ending: str, cause: str, *, alone: bool, is_innocent: bool = False
) -> tuple[Outcome, Exception]:
    """Return the outcome and error of an attempt whose process died.

    `alone` means that this task caused the crash, so it counts against `max_reclaims`.
    `is_innocent` means that it did not. With neither, the crash is shared, and counts only if the
    task was already isolated.
    """
    error = TaskLost(cause)
    if is_innocent:
        return _build_reclaim_outcome(claim, ending, error, counts_as_reclaim=False), error
    outcome = _build_reclaim_outcome(
        claim, ending, error, counts_as_reclaim=alone or claim.is_isolated
    )
    outcome.losses = None if alone else 1
    return outcome, error


def build_unknown_task_outcome(claim: Claim, error: UnknownTask) -> Outcome:
    """Requeue a task for a worker with newer code, or fail it after `UNKNOWN_TASK_TIMEOUT`."""
    now = clock.now()
    unknown_since = claim.unknown_since or now
    remaining_seconds = conf.get_config().unknown_task_timeout - (now - unknown_since)
    details = errors.describe_error(error)
    if remaining_seconds <= 0:
        logger.error("Task %s failed: %s", claim.public_id, error)
        return claim.build_outcome(State.FAILED, reason=FailureReason.UNKNOWN_TASK, **details)
    delay = min(max(1, (now - unknown_since) / 10), 30) * random.uniform(1, 2)
    return claim.build_outcome(
        State.QUEUED,
        due=now + min(delay, remaining_seconds),
        unknown_since=unknown_since,
        **details,
    )


def build_unavailable_outcome(claim: Claim, error: Exception) -> Outcome:
    """Requeue a task whose payload storage is unavailable.

    None of the task's code has run, so this does not count as an attempt.
    """
    logger.warning(
        "Task %s cannot read its input yet: %s", claim.public_id, errors.redact(str(error))
    )
    due = _get_due_time(min(task_options.get_default_retry_delay(claim.execution_generation), 60))
    return claim.build_outcome(State.QUEUED, due=due, **errors.describe_error(error))


def build_expired_outcome(claim: Claim) -> Outcome:
    """Return the outcome of a task that expired before it started."""
    return claim.build_outcome(State.EXPIRED, **errors.describe_error(TaskExpired(EXPIRED_MESSAGE)))


def _build_snooze_outcome(claim: Claim, retry: Retry) -> Outcome:
    outcome = claim.build_outcome(
        State.QUEUED, ending=Ending.SNOOZED, due=_get_due_time(retry.after)
    )
    if retry.pause_key and claim.limit_key:
        outcome.paused_until = outcome.due
    elif retry.pause_key:
        message = "%s raised Retry(pause_key=True), which needs a concurrency_limit or rate_limit."
        logger.error(f"{message} Only this call waits.", claim.name)
    return outcome


def _build_reclaim_outcome(
    claim: Claim, ending: str, error: TaskLost, *, counts_as_reclaim: bool
) -> Outcome:
    details: dict[str, Any] = {"ending": ending, **errors.describe_error(error)}
    if claim.max_reclaims == 0 or (counts_as_reclaim and claim.reclaims >= claim.max_reclaims):
        return claim.build_outcome(State.FAILED, reason=FailureReason.RECLAIM_LIMIT, **details)
    due = (
        None
        if ending == Ending.INTERRUPTED
        else _get_due_time(random.uniform(0, RECLAIM_JITTER_SECONDS))
    )
    return claim.build_outcome(
        State.QUEUED, due=due, reclaims=1 if counts_as_reclaim else None, **details
    )


def _get_options(claim: Claim) -> task_options.TaskOptions:
    try:
        return task_loader.load_task(claim).options
    except Exception:
        # The task is unknown, or its stored options cannot be read.
        return task_options.TaskOptions()


def _get_retry_delay(
    options: task_options.TaskOptions, claim: Claim, error: BaseException
) -> float:
    try:
        return options.get_retry_delay(claim.attempts + 1, error)
    except Exception:
        logger.exception("The backoff function of %s failed; using the default.", claim.name)
        return task_options.get_default_retry_delay(claim.attempts + 1)


def _get_due_time(seconds: float) -> float | None:
    return clock.now() + seconds if seconds else None
