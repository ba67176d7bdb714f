"""Writes runners' output to the driver's stdout and stderr, which block if they are not read."""

import sys
import threading
from contextlib import suppress
from queue import Full, Queue

from django_ray.supervision.protocol import RunnerOutput

# Each chunk is at most 4 KiB.
MAX_QUEUED_CHUNKS = 50_000
DROPPED_NOTICE = b"[Output was dropped here, because it was not being read.]\n"


class LogWriter:
    """Writes from a thread, so that a blocked stream cannot delay timeouts and outcomes."""

    def __init__(self) -> None:
        self._queue: Queue[RunnerOutput | None] = Queue(MAX_QUEUED_CHUNKS)
        self._has_dropped = False
        self._thread = threading.Thread(target=self._write_queued, name="log-writer", daemon=True)
        self._thread.start()

    def write(self, output: RunnerOutput) -> None:
        """Queue `output`. If the queue is full, drop it, and mark the gap before the next write."""
        try:
            if self._has_dropped:
                self._queue.put_nowait(RunnerOutput(2, DROPPED_NOTICE))
                self._has_dropped = False
            self._queue.put_nowait(output)
        except Full:
            self._has_dropped = True

    def close(self, timeout: float) -> None:
        """Stop the thread once it has written the queue, with `timeout` seconds for each wait."""
        with suppress(Full):
            self._queue.put(None, timeout=timeout)
            self._thread.join(timeout)

    def _write_queued(self) -> None:
        while output := self._queue.get():
            stream = sys.stdout if output.descriptor == 1 else sys.stderr
            with suppress(OSError):
                stream.buffer.write(output.data)
                stream.flush()
