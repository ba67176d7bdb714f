"""Error handling that the worker's threads share."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from django_ray import db
from django_ray.exceptions import WorkerError
from django_ray.redaction.errors import redact

logger = logging.getLogger("django_ray")


class OutageTracker:
    """Logs each database outage once, however many of the worker's threads it affects."""

    def __init__(self) -> None:
        self._affected_threads: set[int] = set()
        self._lock = threading.Lock()

    def record_failure(self, error: Exception) -> None:
        """Close this thread's connection, and log `error` if no other thread has failed yet."""
        db.disconnect()
        with self._lock:
            if not self._affected_threads:
                cause = redact(" ".join(str(error).split()))
                logger.warning("The database is unavailable (%s). Trying until it is back.", cause)
            self._affected_threads.add(threading.get_ident())

    def record_success(self) -> None:
        """Mark this thread as reconnected, and log the recovery if it is the last one."""
        # An iteration that never connected does not show that the database is available.
        if threading.get_ident() in self._affected_threads and db.get_connection().connection:
            with self._lock:
                self._affected_threads.discard(threading.get_ident())
                if not self._affected_threads:
                    logger.info("The database is back.")


class ErrorGuard:
    """Isolates a failing step from the others, and logs it once until it succeeds again."""

    def __init__(self) -> None:
        self._failing_steps: set[str] = set()

    @contextmanager
    def contain_errors(self, step: str) -> Iterator[None]:
        """Suppress errors in the block, except a database outage or a `WorkerError`."""
        try:
            yield
        except Exception as error:
            if db.is_outage(error) or isinstance(error, WorkerError):
                raise
            if not db.is_contention(error) and step not in self._failing_steps:
                logger.exception("%s failed.", step)
                self._failing_steps.add(step)
        else:
            self._failing_steps.discard(step)
