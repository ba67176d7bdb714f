"""Runs a worker as a process: signal handling, the exit code and restarts."""

import gc
import logging
import os
import signal
import sys
import time
from typing import TYPE_CHECKING, Any

import psutil

from django_ray import db
from django_ray.runtime import output

if TYPE_CHECKING:
    from django_ray.worker.loop import WorkerLoop

logger = logging.getLogger("django_ray")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# `uv run` and `timeout` forward a signal that the process group has already received.
DUPLICATE_SIGNAL_SECONDS = 0.1
GC_THRESHOLD = 50_000


def run_worker(loop: WorkerLoop) -> int:
    """Run `loop` in the main thread, and return the exit code.

    The first SIGTERM or SIGINT starts a drain, and the second stops running tasks immediately.
    """
    received: list[tuple[int, float]] = []

    def handle_signal(signal_number: int, frame: Any) -> None:
        now = time.monotonic()
        if received and now - received[0][1] < DUPLICATE_SIGNAL_SECONDS:
            return
        received.append((signal_number, now))
        loop.request_stop(immediately=len(received) > 1)
        if len(received) > 1:
            loop.executor.interrupt_inline()

    output.set_up_logging()
    db.configure_worker_connections()
    # Objects loaded so far live as long as the process, so the garbage collector can skip them.
    gc.freeze()
    # A dispatch allocates thousands of objects, and all of them are freed by reference counting.
    gc.set_threshold(GC_THRESHOLD)
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in STOP_SIGNALS
    }
    try:
        loop.run()
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if loop.should_restart:
        logger.info("Restarting.")
        sys.stdout.flush()
        # Use the process's original environment, so that a changed .env file is read again.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], psutil.Process().environ())
    return 128 + received[0][0] if received else 0
