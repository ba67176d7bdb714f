"""Stores a list of outcomes so that one locked or invalid row does not block the others."""

import logging
from collections.abc import Iterator
from itertools import batched

from msgspec.structs import replace

from django_ray import db
from django_ray.db import lock_timeout
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.queue import complete, row_locks
from django_ray.queue.records import CompletedClaim, Outcome
from django_ray.runtime import outcomes

logger = logging.getLogger("django_ray")

_TEXT_FIELDS = ("error_class", "error", "traceback", "runner")


def store_outcomes(completed: list[CompletedClaim]) -> list[CompletedClaim]:
    """Store what can be stored, and return the rest for a later call. Raises `db.OUTAGE_ERRORS`."""
    if not (error := _try_store(completed)):
        return []
    if _is_transient(error):
        locked, unlocked = split_locked(completed)
        if locked or len(completed) == 1:
            return (locked or completed) + store_outcomes(unlocked if locked else [])
    if len(completed) > 1:
        halves = batched(completed, (len(completed) + 1) // 2, strict=False)
        return [pair for half in halves for pair in store_outcomes([*half])]
    return [] if _store_fallback(completed[0], error) else completed


def split_locked(
    completed: list[CompletedClaim],
) -> tuple[list[CompletedClaim], list[CompletedClaim]]:
    """Return the outcomes whose rows another transaction has locked, and the others."""
    locked_ids = row_locks.find_locked_tasks([claim.id for claim, _ in completed])
    locked = [pair for pair in completed if pair[0].id in locked_ids]
    return locked, [pair for pair in completed if pair[0].id not in locked_ids]


def _try_store(completed: list[CompletedClaim], *, runs_hooks: bool = True) -> Exception | None:
    try:
        complete.complete_claims(completed, runs_hooks=runs_hooks)
    except Exception as error:
        if db.is_outage(error):
            raise
        return error
    return None


def _is_transient(error: Exception) -> bool:
    return db.is_contention(error) or isinstance(
        error, lock_timeout.LockTimeout | PayloadUnavailable
    )


def _store_fallback(completed: CompletedClaim, error: Exception) -> bool:
    """Store as much of an outcome as the database accepts, and return whether it accepted any."""
    claim, outcome = completed
    for fallback, runs_hooks in _iter_fallbacks(completed, error):
        if not (failure := _try_store([(claim, fallback)], runs_hooks=runs_hooks)):
            if fallback.state != outcome.state or not runs_hooks:
                logger.error("Task %s failed: %s", claim.public_id, fallback.error)
            return True
        if _is_transient(failure):
            return False
    logger.error("The outcome of task %s cannot be stored: %s", claim.public_id, error)
    return False


def _iter_fallbacks(completed: CompletedClaim, error: Exception) -> Iterator[tuple[Outcome, bool]]:
    claim, outcome = completed
    # The database's encoding may lack a character of the error message.
    yield _escape_text(outcome), True
    cause = PayloadCorrupt(f"Its outcome could not be stored: {type(error).__name__}: {error}")
    failure = _escape_text(outcomes.build_error_outcome(claim, cause))
    failure.started, failure.finished = outcome.started, outcome.finished
    yield failure, True
    yield failure, False
    yield replace(failure, ending=None), False


def _escape_text(outcome: Outcome) -> Outcome:
    escaped = {
        name: text.encode("ascii", "backslashreplace").decode()
        for name in _TEXT_FIELDS
        if (text := getattr(outcome, name))
    }
    return replace(outcome, **escaped)
