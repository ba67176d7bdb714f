"""Outcomes for the tasks that were running when their runner's process exited."""

from django_ray.queue.records import Claim, Outcome
from django_ray.runtime import lost_attempts
from django_ray.states import Ending, StopReason
from django_ray.supervision.protocol import ExitReport


def build_exit_outcome(
    exit_report: ExitReport, claim: Claim, started: float, stop_reason: str | None
) -> Outcome:
    """Return the outcome of `claim`, which was still running according to `exit_report`."""
    ending = exit_report.ending
    if stop_reason or not ending:
        return lost_attempts.finish_stopped_attempt(
            claim, stop_reason or StopReason.SHUTDOWN, started
        )
    # If several tasks were running, or the whole node was lost, the responsible task is unknown.
    is_sole_cause = (
        len(exit_report.running or ()) == 1
        and ending in (Ending.CRASHED, Ending.OUT_OF_MEMORY)
        and exit_report.cause_owner == "own"
    )
    is_innocent = exit_report.cause_owner == "other"
    return lost_attempts.finish_lost_attempt(
        claim, ending, exit_report.cause, started, alone=is_sole_cause, is_innocent=is_innocent
    )
