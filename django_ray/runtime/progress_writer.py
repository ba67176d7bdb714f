"""Stores progress and metadata from a background thread, at a bounded rate."""

import logging
import threading
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from django.db import Error

from django_ray import db
from django_ray.queue import task_updates
from django_ray.runtime.isolation.threads import THREAD_PREFIX

if TYPE_CHECKING:
    from django_ray.runtime.attempt import Attempt

logger = logging.getLogger("django_ray")

# An attempt's last report is stored with its outcome, so a short task causes no write here.
WRITE_INTERVAL_SECONDS = 0.4
# The thread exits and closes its connection after this long without a report.
IDLE_TIMEOUT_SECONDS = 10.0


class ProgressWriter:
    """Writes the latest reports of all of a process's attempts, once in each interval."""

    def __init__(self) -> None:
        self._pending: set[Attempt] = set()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def schedule_write(self, attempt: Attempt) -> None:
        """Include `attempt` in the next write, starting the thread if necessary."""
        if attempt in self._pending or not attempt.environment.reports_live:
            return
        with self._lock:
            self._pending.add(attempt)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name=THREAD_PREFIX + "progress-writer", daemon=True
                )
                self._thread.start()

    def cancel_write(self, attempt: Attempt) -> None:
        """Remove `attempt` from the next write."""
        with self._lock:
            self._pending.discard(attempt)

    def _run(self) -> None:
        try:
            idle_seconds = 0.0
            while True:
                time.sleep(WRITE_INTERVAL_SECONDS)
                with self._lock:
                    attempts, self._pending = self._pending, set()
                    idle_seconds = 0 if attempts else idle_seconds + WRITE_INTERVAL_SECONDS
                    if idle_seconds > IDLE_TIMEOUT_SECONDS:
                        self._thread = None
                        return
                self._save_reports([attempt for attempt in attempts if not attempt.is_finished])
        finally:
            db.disconnect()

    def _save_reports(self, attempts: list[Attempt]) -> None:
        if not attempts:
            return
        try:
            db.get_connection().ensure_connection()
            with ExitStack() as locks:
                writable = [attempt for attempt in attempts if _is_row_writable(attempt, locks)]
                saved_ids = task_updates.save_reports(
                    [(attempt.claim, *attempt.get_report()) for attempt in writable]
                )
        except Error as error:
            logger.debug("Progress was not stored: %s", type(error).__name__)
            db.disconnect()
            saved_ids = set()
        for attempt in attempts:
            if attempt.claim.id not in saved_ids:
                self.schedule_write(attempt)


def _is_row_writable(attempt: Attempt, locks: ExitStack) -> bool:
    """Return whether the attempt's row may be written now, adding its lock to `locks`.

    Under REPEATABLE READ, a write to the row would make the task's own checkpoint fail.
    """
    if (scope := attempt.scope) is None:
        return True
    if not scope.lock.acquire(blocking=False):
        return False
    locks.callback(scope.lock.release)
    return not scope.has_snapshot(db.get_alias())


progress_writer = ProgressWriter()
