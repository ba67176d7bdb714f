"""The supervisor's state for one runner: its dispatched tasks, running tasks and deadlines."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from msgspec import Raw

from django_ray.states import Ending, StopReason
from django_ray.supervision import protocol
from django_ray.supervision.protocol import STOP_REASONS, RunnerReport
from django_ray.supervision.runner_process import RunnerProcess
from django_ray.supervision.supervisor_channel import SupervisorChannel

# Once a task has run this long, the tasks queued behind it are revoked.
SLOW_TASK_SECONDS = 0.06
# In a shared runner, the time from raising an exception in a task to scheduling the kill.
INTERRUPT_GRACE_SECONDS = 0.5
EXIT_GRACE_SECONDS, MAX_THREAD_GRACE_SECONDS = 3.0, 3600.0
MAX_REPORT_DELAY_SECONDS = 0.08
MEMORY_SAMPLE_SECONDS = 0.1
# Once a dispatch has produced this much, its remaining tasks are revoked, to bound memory use.
MAX_DISPATCH_OUTPUT_BYTES = 8 * 2**20
CRASH_CAUSE = "Its runner's process died, by a signal, a crash in C code or os._exit()."


@dataclass(slots=True)
class RunningTask:
    """A task that is known to be running. Deadlines use the monotonic clock; inf means none."""

    started: float
    slow_at: float
    soft_timeout_at: float = inf
    timeout_at: float = inf
    interrupt_at: float = inf
    kill_at: float = inf
    stop_reason: str | None = None


class RunnerMonitor:
    """Enforces timeouts and cancellations for one runner, and reports its events."""

    def __init__(
        self,
        attach: protocol.AttachRunner,
        cancel_grace: float,
        emit: Callable[[protocol.Message], None],
        on_exit: Callable[[protocol.ExitReport], None],
    ) -> None:
        self._id, self._is_shared = attach.runner, attach.kind != "main"
        self._cancel_grace, self._emit, self._on_exit = cancel_grace, emit, on_exit
        self._process = RunnerProcess(attach.pid)
        self._measures_memory = attach.measures_memory
        self._channel = SupervisorChannel(attach.socket_path, self.poll, self._handle_exit)
        self._running: dict[int, RunningTask] = {}
        self._report = RunnerReport(self._id)
        # Outcomes of stopped tasks whose child processes are still alive.
        self._withheld: dict[int, Raw] = {}
        self._kill_deadline, self._report_deadline = inf, 0.0
        self._exit_reason: tuple[str | None, str] = Ending.CRASHED, CRASH_CAUSE
        self._accepts_tasks = True
        self._exclusive: set[int] = set()
        # Tasks whose threads are still running, though their bodies have returned.
        self._with_threads: set[int] = set()
        self._exit_grace = EXIT_GRACE_SECONDS
        self._output_bytes = 0
        self._next_sample_at = 0.0
        #: The last sampled resident size of the process, in bytes.
        self.memory = 0

    @property
    def is_busy(self) -> bool:
        """Whether the runner has tasks, unreported outcomes or a scheduled kill."""
        has_tasks = self._channel.unstarted or self._running or self._report.finished
        return bool(has_tasks) or self._kill_deadline < inf

    def send_dispatch(self, dispatch: protocol.Dispatch, *, has_lease: bool) -> None:
        """Forward `dispatch` to the runner, and report as returned what it cannot start soon."""
        is_blocked = not self._is_shared and any(
            task.slow_at == inf or task.stop_reason for task in self._running.values()
        )
        may_start = has_lease and self._accepts_tasks and not is_blocked
        self._exclusive.update(dispatch.exclusive)
        self._output_bytes = 0
        if (
            rejected := self._channel.send_dispatch(dispatch)
            if may_start
            else dispatch.sequence_numbers
        ):
            self._report.returned += rejected
            self.poll()

    def stop_task(self, request: protocol.StopTask) -> None:
        """Stop the task that `request` names, or revoke it if it has not started."""
        if not self._is_shared or request.sequence_number in self._channel.unstarted:
            self._revoke_unstarted()
        self._process_events()
        if task := self._running.get(request.sequence_number):
            self._request_stop(request.sequence_number, task, request.reason, request.grace)
        self.poll()

    def stop_exclusive_tasks(self) -> None:
        """Stop exclusive tasks: the worker's lease has expired, so peers may run them again."""
        self._revoke_unstarted()
        self._process_events()
        for sequence_number, task in self._running.items():
            if sequence_number in self._exclusive:
                self._exclusive.discard(sequence_number)
                self._request_stop(
                    sequence_number, task, StopReason.SHUTDOWN, INTERRUPT_GRACE_SECONDS
                )

    def return_unstarted(self) -> None:
        """Revoke the tasks that have not started, and report them to the worker."""
        self._revoke_unstarted()
        self.poll()

    def drain(self) -> None:
        """Revoke unstarted tasks, accept no more, and notify running tasks of the shutdown."""
        self._accepts_tasks = False
        self._revoke_unstarted()
        self._channel.send_command(protocol.DRAIN)
        self.poll()

    def stop(self) -> None:
        """Kill the runner if it is busy; otherwise give it a grace period to exit."""
        if self.is_busy:
            self.kill()
        elif not self._channel.is_start_pipe_closed:
            self._accepts_tasks, self._exit_reason = False, (None, "")
            self._kill_deadline = time.monotonic() + self._exit_grace
            self._channel.close_start_pipe()

    def kill(self, ending: str | None = None, cause: str = "") -> None:
        """Kill the runner's process tree. `ending` and `cause` go in its exit report."""
        self._accepts_tasks, self._exit_reason, self._kill_deadline = False, (ending, cause), inf
        self._revoke_unstarted()
        self._process.kill_process_tree()

    def poll(self, *, is_routine: bool = False) -> None:
        """Read new events, enforce the deadlines that have passed, and send a report if needed."""
        self._process_events()
        now = time.monotonic()
        for sequence_number, task in list(self._running.items()):
            if min(task.slow_at, task.soft_timeout_at, task.timeout_at) <= now or task.stop_reason:
                self._enforce_deadlines(sequence_number, task, now)
        if self._kill_deadline < inf and not self._channel.is_start_pipe_closed:
            has_other_tasks = any(task.kill_at > now for task in self._running.values())
            self._kill_deadline = self._kill_deadline if has_other_tasks else now
        if self._kill_deadline <= now:
            self.kill()
        if self._output_bytes > MAX_DISPATCH_OUTPUT_BYTES:
            self._revoke_unstarted()
        if now >= self._next_sample_at:
            self._next_sample_at = now + MEMORY_SAMPLE_SECONDS
            self.memory = self._process.get_resident_size() or self.memory
        report = self._report
        is_urgent = (
            report.returned or report.slow or report.overdue or report.is_exiting or report.waiting
        )
        # Outcomes wait for the notification that ends their dispatch, because each report costs the
        # worker an SQL statement.
        if is_urgent or (report.finished and (not is_routine or now > self._report_deadline)):
            self._send_report()

    def _enforce_deadlines(self, sequence_number: int, task: RunningTask, now: float) -> None:
        if not self._is_shared and min(task.slow_at, task.timeout_at) <= now:
            # With the start pipe empty no other task can start, so a kill affects only this one.
            self._revoke_unstarted()
            self._process_events()
        if sequence_number not in self._running:
            return
        if task.slow_at <= now:
            task.slow_at = inf
            self._report.slow.append((sequence_number, task.started))
        if task.soft_timeout_at <= now:
            task.soft_timeout_at = inf
            self._channel.send_command(protocol.SOFT_TIMEOUT, sequence_number)
        if task.timeout_at <= now:
            task.timeout_at = inf
            self._report.overdue.append(sequence_number)
            self._request_stop(sequence_number, task, StopReason.TIMEOUT, 0)
        if task.interrupt_at <= now:
            task.interrupt_at = inf
            self._channel.send_command(protocol.INTERRUPT, sequence_number, task.stop_reason)
        if task.kill_at <= time.monotonic():
            self._schedule_kill(self._get_kill_delay(task))

    def _get_kill_delay(self, task: RunningTask) -> float:
        """Return how long the runner's other tasks get to finish."""
        return 0 if task.stop_reason == StopReason.SHUTDOWN else self._cancel_grace

    def _request_stop(
        self, sequence_number: int, task: RunningTask, reason: str, grace: float | None
    ) -> None:
        task.stop_reason = max(reason, task.stop_reason or reason, key=STOP_REASONS.index)
        self._channel.send_command(protocol.REQUEST_STOP, sequence_number, task.stop_reason)
        if grace is None:
            return
        now = time.monotonic()
        if reason == StopReason.SHUTDOWN:
            interrupt_at, kill_at = now, now + grace
        elif self._is_shared:
            interrupt_at, kill_at = now + grace, now + grace + INTERRUPT_GRACE_SECONDS
        else:
            interrupt_at, kill_at = inf, now + grace
        task.interrupt_at = min(task.interrupt_at, interrupt_at)
        task.kill_at = min(task.kill_at, kill_at)

    def _schedule_kill(self, grace: float) -> None:
        """Kill the runner once its other tasks have finished, or after `grace` seconds."""
        self._stop_accepting_tasks()
        self._kill_deadline = min(self._kill_deadline, time.monotonic() + grace)

    def _stop_accepting_tasks(self) -> None:
        self._report.is_exiting |= self._accepts_tasks
        self._accepts_tasks = False
        self._revoke_unstarted()

    def _revoke_unstarted(self) -> None:
        self._report.returned += self._channel.revoke_unstarted()

    def _process_events(self) -> None:
        started, events = self._channel.read_events()
        report = self._report
        for kind, sequence_number, body in events:
            if kind == protocol.OUTCOME:
                started.discard(sequence_number)
                task = self._running.pop(sequence_number, None)
                self._output_bytes += len(body)
                if (
                    task
                    and task.stop_reason
                    and (sequence_number in self._with_threads or self._process.list_process_tree())
                ):
                    self._withheld[sequence_number] = Raw(body)
                    self._schedule_kill(self._get_kill_delay(task))
                else:
                    report.finished.append(sequence_number)
                    report.outcomes.append(Raw(body))
            elif kind == protocol.START:
                self._handle_start(sequence_number, *protocol.START_BODY.unpack(body))
            elif kind == protocol.BODY_ENDED:
                task = self._track_task(sequence_number)
                task.timeout_at = task.soft_timeout_at = inf
            elif kind == protocol.RETIRE:
                self._handle_retirement(sequence_number, has_threads=body == protocol.TRUE)
            elif kind == protocol.WAITING:
                report.waiting[sequence_number] = body == protocol.TRUE
            else:
                self._emit(protocol.RunnerOutput(sequence_number, body))
        for sequence_number in started:
            self._track_task(sequence_number)

    def _handle_retirement(self, sequence_number: int, *, has_threads: bool) -> None:
        """Handle a runner that cannot undo a task's side effects: it finishes up and exits."""
        self._stop_accepting_tasks()
        if has_threads:
            self._with_threads.add(sequence_number)
            # The runner limits its own wait for them to SHUTDOWN_TIMEOUT.
            self._exit_grace = MAX_THREAD_GRACE_SECONDS

    def _track_task(self, sequence_number: int) -> RunningTask:
        if sequence_number not in self._running:
            self._running[sequence_number] = RunningTask(
                time.time(), time.monotonic() + SLOW_TASK_SECONDS
            )
        return self._running[sequence_number]

    def _handle_start(
        self, sequence_number: int, started: float, timeout: float, soft_timeout: float
    ) -> None:
        task, monotonic_start = (
            self._track_task(sequence_number),
            time.monotonic() - max(0, time.time() - started),
        )
        task.started, task.slow_at = started, monotonic_start + SLOW_TASK_SECONDS
        task.timeout_at, task.soft_timeout_at = (
            monotonic_start + (timeout or inf),
            monotonic_start + (soft_timeout or inf),
        )

    def _send_report(self) -> None:
        report, self._report = self._report, RunnerReport(self._id)
        self._report_deadline = time.monotonic() + MAX_REPORT_DELAY_SECONDS
        if self._exclusive:
            self._exclusive.difference_update(report.finished, report.returned)
        report.cpu_seconds, report.cpu_wait_seconds = self._process.sample_cpu_times()
        if self._measures_memory:
            report.memory = self._process.get_resident_size()
        self._emit(report)

    def _handle_exit(self) -> None:
        self._process.kill_process_tree()
        self._revoke_unstarted()
        self._process_events()
        self._send_report()
        self._channel.close()
        running = [
            (sequence_number, task.started, task.stop_reason)
            for sequence_number, task in self._running.items()
        ]
        self._on_exit(
            protocol.ExitReport(self._id, running, *self._exit_reason, self._withheld, self.memory)
        )
