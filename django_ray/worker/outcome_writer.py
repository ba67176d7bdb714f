"""Buffers the outcomes of finished attempts, and writes them to the database."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from math import inf

from django_ray import db
from django_ray.queue.records import CompletedClaim
from django_ray.runtime.isolation.threads import THREAD_PREFIX
from django_ray.runtime.outcome_store import split_locked, store_outcomes
from django_ray.states import State

# From this many outcomes, it is faster to store them on a second connection while the loop claims
# the next tasks.
MIN_BACKGROUND_OUTCOMES = 100
# The loop keeps claiming until the background write has taken this long.
MAX_LAG_SECONDS = 0.03
# Long enough for another worker to commit. A user's transaction may take any time.
LOCK_TIMEOUT_MS = 100
# Blocked outcomes are retried at this interval, using at most this fraction of the worker's time.
RETRY_SECONDS, RETRY_TIME_FRACTION = 0.05, 0.1


class OutcomeWriter:
    """Stores outcomes, and uses a background thread for large numbers of them.

    Its methods raise `db.OUTAGE_ERRORS`, and keep the outcomes that they could not store.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self.pending: list[CompletedClaim] = []
        self._wake_loop = wake
        self._thread = ThreadPoolExecutor(1, THREAD_PREFIX + "outcome-writer")
        #: Outcomes that wait for another transaction's lock.
        self.blocked: list[CompletedClaim] = []
        self._retry_at = 0.0
        self._background_write: tuple[list[CompletedClaim], Future[list[CompletedClaim]]] | None = (
            None
        )
        self._write_started_at = 0.0

    def flush(self, *, wait: bool) -> bool:
        """Store the pending outcomes, and return whether that may have made other tasks ready.

        With `wait`, no write is left running on the background thread.
        """
        may_have_ready_tasks = bool(self.blocked) and self._retry_blocked()
        # The outcome of a `no_prefetch` task is stored before its runner gets another task.
        wait = wait or any(claim.solo for claim, _ in self.pending)
        if self._background_write:
            is_late = self.pending and time.monotonic() - self._write_started_at > MAX_LAG_SECONDS
            if not (wait or is_late or self._background_write[1].done()):
                return may_have_ready_tasks
            (completed, future), self._background_write = self._background_write, None
            if future.exception():
                self.pending = completed + self.pending
            self.blocked += future.result()
            may_have_ready_tasks |= _may_make_tasks_ready(completed)
        if blocked_root_ids := {claim.root_id for claim, _ in self.blocked if claim.root_id}:
            # Outcomes of the same workflow run would each wait for the same lock.
            self.blocked += [pair for pair in self.pending if pair[0].root_id in blocked_root_ids]
            self.pending = [
                pair for pair in self.pending if pair[0].root_id not in blocked_root_ids
            ]
        if not (completed := self.pending):
            return may_have_ready_tasks
        if len(completed) >= MIN_BACKGROUND_OUTCOMES and not wait and db.is_postgresql():
            self._write_started_at = time.monotonic()
            self._background_write = completed, self._thread.submit(_store_in_background, completed)
            self._background_write[1].add_done_callback(lambda _: self._wake_loop())
        else:
            self.blocked += store_outcomes(completed)
            may_have_ready_tasks |= _may_make_tasks_ready(completed)
        self.pending = []
        return may_have_ready_tasks

    def get_timeout(self) -> float:
        """Return the seconds until `flush` should be called again."""
        return 0 if self.is_due else self._retry_at - time.monotonic() if self.blocked else inf

    @property
    def is_due(self) -> bool:
        """Whether `flush` has work now. A running background write wakes the loop when it ends."""
        return bool(self.pending) and not self._background_write

    @property
    def is_empty(self) -> bool:
        return not (self.pending or self._background_write or self.blocked)

    def close(self) -> None:
        """Close the background thread's connection and stop it, without waiting."""
        self._thread.submit(db.disconnect)
        self._thread.shutdown(wait=False)

    def _retry_blocked(self) -> bool:
        if (started_at := time.monotonic()) < self._retry_at:
            return False
        locked, unlocked = split_locked(self.blocked)
        self.blocked = locked + store_outcomes(unlocked)
        self._retry_at = started_at + max(
            RETRY_SECONDS, (time.monotonic() - started_at) / RETRY_TIME_FRACTION
        )
        return bool(unlocked)


def _may_make_tasks_ready(completed: list[CompletedClaim]) -> bool:
    return any(
        claim.solo or claim.limit_key or claim.root_id or outcome.state != State.SUCCEEDED
        for claim, outcome in completed
    )


def _store_in_background(completed: list[CompletedClaim]) -> list[CompletedClaim]:
    db.set_lock_timeout(LOCK_TIMEOUT_MS)
    try:
        return db.run_with_reconnect(lambda: store_outcomes(completed))
    finally:
        db.get_connection().queries_log.clear()
