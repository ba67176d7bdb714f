"""Builds outcomes and sends `task_finished` for attempts that could not do so themselves."""

from contextlib import suppress
from typing import Any

from django_ray import db, payloads
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.queue import limits, task_updates
from django_ray.queue.records import Claim, Outcome
from django_ray.runtime import outcomes, task_signals
from django_ray.states import StopReason
from django_ray.tasks import registry
from django_ray.utils import clock


def finish_stopped_attempt(claim: Claim, stop_reason: str, started_at: float | None) -> Outcome:
    """Return the outcome of an attempt that was killed for `stop_reason`, and send its signal."""
    return _finish_attempt(claim, *outcomes.build_stopped_outcome(claim, stop_reason), started_at)


def finish_lost_attempt(
    claim: Claim,
    ending: str,
    cause: str,
    started_at: float | None,
    *,
    alone: bool,
    is_innocent: bool = False,
) -> Outcome:
    """Return the outcome of an attempt whose process died, and send its signal.

    See `outcomes.build_lost_outcome` for `alone` and `is_innocent`.
    """
    if claim.reclaims or claim.losses:
        with suppress(*db.OUTAGE_ERRORS):
            claim.reclaims, claim.losses = task_updates.get_crash_counts(claim)
    return _finish_attempt(
        claim,
        *outcomes.build_lost_outcome(claim, ending, cause, alone=alone, is_innocent=is_innocent),
        started_at,
    )


def record_running_attempts(slow: list[tuple[Claim, float]], overdue: list[Claim]) -> None:
    """Record the rate-limit use of `slow` attempts, and mark `overdue` ones as timing out.

    An outage is ignored, because storing the outcome makes up for a write that failed.
    """
    with suppress(*db.OUTAGE_ERRORS):
        limits.spend_permits(
            {claim.id: started_at for claim, started_at in slow if limits.is_limited(claim)}
        )
        if overdue:
            task_updates.mark_stopping(overdue, StopReason.TIMEOUT)


def _finish_attempt(
    claim: Claim, outcome: Outcome, error: Exception, started_at: float | None
) -> Outcome:
    outcome.started, outcome.finished = started_at or None, clock.now()
    call: Any = [], {}
    if claim.input and not claim.input_payload_id:
        with suppress(PayloadCorrupt, PayloadUnavailable):
            call = payloads.load_value(claim.input, None)
    # The outcome must be stored even if the row is corrupt.
    with suppress(Exception):
        task = registry.resolve_or_placeholder(claim.name)
        result = task_signals.build_running_result(
            claim, task, call, started_at or outcome.finished
        )
        task_signals.send_task_finished(result, outcome, None, error)
    return outcome
