"""Operating system facilities for measuring and killing a runner's processes."""

import os
import resource
import secrets
import signal
import sys
import time
from collections import deque
from contextlib import suppress

import psutil

VMSTAT_PATH = "/proc/vmstat"
# A large process takes seconds to exit, so its exit is detected that long after the kill.
OOM_WINDOW_SECONDS = 5


class RunnerProcess:
    """A runner's process and its descendants."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._cpu_totals = 0, 0
        # A tag that every descendant inherits, whatever it does to its session, parent or
        # environment. Linux has ignored this limit since 2.4.
        self._tag = 2**32 + secrets.randbits(60)
        with suppress(AttributeError, psutil.Error):
            hard_limit = self._process.rlimit(psutil.RLIMIT_LOCKS)[1]
            self._process.rlimit(psutil.RLIMIT_LOCKS, (self._tag, hard_limit))
        self.sample_cpu_times()

    def sample_cpu_times(self) -> tuple[float, float]:
        """Return the seconds spent on a CPU, and waiting for one, since the last call.

        Both are 0 on systems other than Linux.
        """
        previous = self._cpu_totals
        with suppress(OSError), open(f"/proc/{self._process.pid}/schedstat", "rb", 0) as file:
            cpu_time, wait_time, _ = map(int, file.read(100).split())
            self._cpu_totals = cpu_time, wait_time
        return (self._cpu_totals[0] - previous[0]) / 1e9, (self._cpu_totals[1] - previous[1]) / 1e9

    def get_resident_size(self) -> int:
        """Return the resident size in bytes, or 0 if the process has exited."""
        with suppress(psutil.Error):
            return self._process.memory_info().rss
        return 0

    def list_process_tree(self) -> list[psutil.Process]:
        """Return the runner's descendants, and the orphans that have its tag or process group."""
        processes = set()
        with suppress(psutil.Error):
            processes.update(self._process.children(recursive=True))
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != self._process.pid and self._is_related(pid):
                    processes.add(psutil.Process(pid))
        return list(processes)

    def kill_process_tree(self) -> None:
        """Kill the runner and every process in its process tree."""
        with suppress(psutil.Error):
            # Stopped first, so that it cannot start a child after the scan.
            self._process.send_signal(signal.SIGSTOP)
        killed: set[psutil.Process] = set()
        # Repeated, in case a descendant forked just before it was killed.
        while found := {*self.list_process_tree()} - killed:
            killed |= found
            for process in found:
                with suppress(psutil.Error):
                    process.kill()
        with suppress(psutil.Error):
            self._process.kill()

    def _is_related(self, pid: int) -> bool:
        if os.getpgid(pid) == self._process.pid:
            return True
        return (
            sys.platform == "linux" and resource.prlimit(pid, psutil.RLIMIT_LOCKS)[0] == self._tag
        )


def get_largest_process_size() -> int:
    """Return the resident size of the machine's largest process, in bytes."""
    sizes = (process.info["memory_info"] for process in psutil.process_iter(["memory_info"]))
    return max((size.rss for size in sizes if size), default=0)


class OomKillDetector:
    """Detects recent OOM kills. Linux counts them, but does not identify the processes."""

    def __init__(self) -> None:
        self._counts = deque([self._read_count()], OOM_WINDOW_SECONDS)
        self._counted_at = time.monotonic()

    def sample(self) -> None:
        """Record the kernel's kill count. Call this at least once a second."""
        if (now := time.monotonic()) - self._counted_at >= 1:
            self._counted_at = now
            self._counts.append(self._read_count())

    def has_recent_kill(self) -> bool:
        """Return whether the kill count rose in about the last OOM_WINDOW_SECONDS."""
        return self._read_count() > self._counts[0]

    def _read_count(self) -> int:
        with suppress(OSError), open(VMSTAT_PATH) as file:
            return int(dict(map(str.split, file)).get("oom_kill", 0))
        return 0
