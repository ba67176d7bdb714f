"""Synchronizes tests with tasks that run in other processes."""

import os
import time
from pathlib import Path

# Longer than two of Ray's 60 s waits for a process to register, which it retries.
TIMEOUT_SECONDS = 150


def wait_until(condition, timeout=TIMEOUT_SECONDS, what=None):
    """Wait until `condition()` is true, and return its value."""
    deadline, interval = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s: {what or condition}"
        time.sleep(interval)
        interval = min(interval * 1.1, 0.1)
    return value


def record_start(path):
    """Append this process's id and the time to the start log of the latch at `path`."""
    with open(f"{path}.starts", "a") as log:
        log.write(f"{os.getpid()} {time.time()}\n")


def record_end(path):
    """Append this process's id to the end log of the latch at `path`."""
    with open(f"{path}.ends", "a") as log:
        log.write(f"{os.getpid()}\n")


def wait_for_file(path):
    wait_until(Path(path).exists, timeout=TIMEOUT_SECONDS)


class FileLatch:
    """The test's side of a task that records each start and then waits for a file."""

    def __init__(self, path):
        self.path = str(path)

    def starts(self):
        """Return the process id and time of each start so far."""
        log = Path(f"{self.path}.starts")
        lines = log.read_text().splitlines() if log.exists() else []
        return [(int(pid), float(at)) for pid, at in map(str.split, lines)]

    def finished_pids(self):
        log = Path(f"{self.path}.ends")
        return [*map(int, log.read_text().split())] if log.exists() else []

    def wait_for_starts(self, count=1, timeout=TIMEOUT_SECONDS):
        wait_until(lambda: len(self.starts()) >= count, timeout, what=f"{count} starts")
        return self.starts()

    def open(self):
        """Release the tasks that wait on this latch."""
        Path(self.path).touch()
