"""The worker's hooks for the chaos and benchmark commands."""

import logging
import os
import signal
import time
from collections.abc import Callable

from django_ray.queue import workers

logger = logging.getLogger("django_ray")


class FaultInjector:
    """Applies the faults that `django_ray chaos` requests, and reports polls to a benchmark."""

    def __init__(self, on_poll: Callable[[], None] = lambda: None) -> None:
        self.on_poll = on_poll
        self._partitioned_until = 0.0

    @property
    def is_partitioned(self) -> bool:
        """Whether all of the worker's threads must act as if the database were unreachable."""
        return time.monotonic() < self._partitioned_until

    def apply_command(self, command: str, worker_id: int) -> None:
        """Apply `kill` or `partition:<seconds>`, and ignore any other command."""
        if command == "kill":
            logger.warning("Killing this worker, as `django_ray chaos` requested.")
            os.kill(os.getpid(), signal.SIGKILL)
        elif command.startswith("partition:"):
            seconds = float(command.partition(":")[2])
            message = "Leaving the database for %g s, as `django_ray chaos` requested."
            logger.warning(message, seconds)
            workers.clear_command(worker_id)
            self._partitioned_until = time.monotonic() + seconds
