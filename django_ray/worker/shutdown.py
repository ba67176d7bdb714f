"""The deadlines of a worker's drain."""

import time
from math import inf

from django_ray import conf

# Reserved at the end of the drain for killing runners and storing their tasks' outcomes.
KILL_MARGIN_SECONDS = 0.5
# How long after the deadline the worker keeps trying to store outcomes.
FLUSH_TIMEOUT_SECONDS = 3.0


class Shutdown:
    """Tracks when a draining worker interrupts its tasks, and when it exits regardless."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.is_requested = False
        self.deadline = self._exit_at = inf
        #: The monotonic time at which tasks that are still running are asked to stop.
        self.interrupt_at = inf

    def request(self, *, immediately: bool = False) -> None:
        """Start the drain, or end it now if `immediately`. Safe to call from a signal handler."""
        now = time.monotonic()
        if immediately:
            self.deadline = self.interrupt_at = now
        elif not self.is_requested:
            self.deadline = now + self._timeout
            self.interrupt_at = self.deadline - min(
                conf.get_config().cancel_grace, self._timeout / 2
            )
        self.is_requested = True

    def take_grace_period(self) -> float | None:
        """Return the seconds that running tasks get before they are killed.

        Returns None before `interrupt_at`, and after it has returned a value for that time.
        """
        if (now := time.monotonic()) < self.interrupt_at:
            return None
        self.interrupt_at = inf
        return max(0, self.deadline - KILL_MARGIN_SECONDS - now)

    def is_overdue(self) -> bool:
        """Return whether the worker must exit even if some outcomes are not stored."""
        # Counted from when the loop sees the deadline pass, which a --sync task can delay.
        if (now := time.monotonic()) > self.deadline:
            self._exit_at = min(self._exit_at, now + FLUSH_TIMEOUT_SECONDS)
        return now > self._exit_at
