"""Supervision of a node's runners from another process, since a busy runner answers no calls."""

import asyncio
import time
from collections.abc import Callable

import psutil

from django_ray.states import Ending
from django_ray.supervision import protocol
from django_ray.supervision.protocol import (
    AttachRunner,
    Dispatch,
    Drain,
    LeaseRenewal,
    Message,
    StopRunner,
    StopTask,
)
from django_ray.supervision.runner_monitor import RunnerMonitor
from django_ray.supervision.runner_process import OomKillDetector, get_largest_process_size

BUSY_TICK_SECONDS, IDLE_TICK_SECONDS = 0.02, 1.0
FENCED_CAUSE = "Its runner was stopped because the worker had sent nothing for LEASE seconds."
OOM_KILL_CAUSE = "Its runner's process died just as the kernel killed one for lack of memory."
EVICTED_CAUSE = "Its runner was killed as the largest on a Ray node that had run out of memory."


class Supervisor:
    """Routes messages to one RunnerMonitor for each runner, and enforces the worker's lease.

    It runs on the current event loop, and passes the messages that it produces to `emit`.
    """

    def __init__(self, emit: Callable[[Message], None], lease: float, cancel_grace: float) -> None:
        self._emit, self._cancel_grace = emit, cancel_grace
        self._monitors: dict[int, RunnerMonitor] = {}
        self._oom_kills = OomKillDetector()
        self._lease = lease
        self._loop = asyncio.get_running_loop()
        self._last_contact_at = self._lease_renewed_at = time.monotonic()
        self._timer = self._loop.call_later(IDLE_TICK_SECONDS, self._tick)
        self._is_ticking_fast = False

    def deliver(self, message: Message) -> None:
        """Handle `message`. A message for a runner that has exited is ignored."""
        match message:
            case LeaseRenewal():
                self._last_contact_at = time.monotonic()
                self._lease_renewed_at = self._last_contact_at - message.lease_age
                return
            case AttachRunner():
                self._attach_runner(message)
            case Drain():
                for runner_monitor in list(self._monitors.values()):
                    runner_monitor.drain()
            case Dispatch() if monitor := self._monitors.get(message.runner):
                if self._is_fenced:
                    monitor.kill(Ending.WORKER_LOST, FENCED_CAUSE)
                monitor.send_dispatch(message, has_lease=self._has_lease)
            case StopTask() if monitor := self._monitors.get(message.runner):
                monitor.stop_task(message)
            case protocol.RevokeUnstarted() if monitor := self._monitors.get(message.runner):
                monitor.return_unstarted()
            case protocol.EvictRunner() if monitor := self._monitors.get(message.runner):
                monitor.kill(Ending.OUT_OF_MEMORY, EVICTED_CAUSE)
            case StopRunner() if monitor := self._monitors.get(message.runner):
                monitor.stop()
        if not self._is_ticking_fast:
            self._is_ticking_fast = True
            self._timer.cancel()
            self._timer = self._loop.call_later(BUSY_TICK_SECONDS, self._tick)

    @property
    def _is_fenced(self) -> bool:
        """Whether the worker is suspended or dead, so that its outcomes would not be stored."""
        return time.monotonic() - self._last_contact_at >= self._lease

    @property
    def _has_lease(self) -> bool:
        """Whether the worker's lease is valid. If not, peers may be reclaiming its tasks."""
        return time.monotonic() - self._lease_renewed_at < self._lease

    def _attach_runner(self, message: AttachRunner) -> None:
        try:
            self._monitors[message.runner] = RunnerMonitor(
                message, self._cancel_grace, self._emit, self._handle_exit
            )
        except (OSError, psutil.Error) as error:
            self._emit(protocol.ExitReport(message.runner, [], Ending.CRASHED, str(error)))

    def _handle_exit(self, exit_report: protocol.ExitReport) -> None:
        del self._monitors[exit_report.runner]
        if exit_report.ending == Ending.CRASHED and self._oom_kills.has_recent_kill():
            exit_report.ending, exit_report.cause = Ending.OUT_OF_MEMORY, OOM_KILL_CAUSE
        if exit_report.ending == Ending.CRASHED:
            sizes = [(runner, monitor.memory) for runner, monitor in self._monitors.items()]
            exit_report.largest_runner = max(sizes, key=lambda size: size[1], default=(0, 0))
            exit_report.largest_process = get_largest_process_size()
        self._emit(exit_report)

    def _tick(self) -> None:
        self._is_ticking_fast = any(monitor.is_busy for monitor in self._monitors.values())
        interval = BUSY_TICK_SECONDS if self._is_ticking_fast else IDLE_TICK_SECONDS
        self._timer = self._loop.call_later(interval, self._tick)
        self._oom_kills.sample()
        for monitor in list(self._monitors.values()):
            if self._is_fenced and monitor.is_busy:
                monitor.kill(Ending.WORKER_LOST, FENCED_CAUSE)
                continue
            if not self._has_lease:
                monitor.stop_exclusive_tasks()
            monitor.poll(is_routine=True)
