"""Termination of the database sessions of runners that have exited."""

import logging
import threading
from collections.abc import Callable

from django_ray.db import runner_sessions
from django_ray.queue.records import CompletedClaim
from django_ray.runtime import db_retry
from django_ray.runtime.isolation.threads import THREAD_PREFIX

logger = logging.getLogger("django_ray")


class SessionTerminator:
    """Withholds the outcomes of a dead runner's tasks until their SQL has stopped too."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._pending: list[tuple[threading.Event, list[CompletedClaim]]] = []

    def add(self, session_name: str, completed: list[CompletedClaim]) -> None:
        """Terminate the sessions of `session_name` in a thread, then release `completed`."""
        if completed:
            self._pending.append((done := threading.Event(), completed))
            name, arguments = THREAD_PREFIX + "terminator", (session_name, done)
            threading.Thread(
                target=self._terminate_sessions, name=name, args=arguments, daemon=True
            ).start()

    def collect(self) -> list[CompletedClaim]:
        """Remove and return the outcomes whose statements have stopped."""
        ready = [entry for entry in self._pending if entry[0].is_set()]
        self._pending = [entry for entry in self._pending if entry not in ready]
        return [pair for _, completed in ready for pair in completed]

    def list_pending(self) -> list[CompletedClaim]:
        """Return the outcomes that have not been collected."""
        return [pair for _, completed in self._pending for pair in completed]

    def _terminate_sessions(self, session_name: str, done: threading.Event) -> None:
        try:
            db_retry.retry_until_available(runner_sessions.end_runner_sessions, session_name)
        except Exception:
            logger.exception("The database sessions of a dead runner could not be ended.")
        done.set()
        self._wake()
