"""The runner's main loop: take a task, run it, write its outcome, and handle stop commands."""

import ctypes
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from typing import Any

from django_ray import conf
from django_ray.conf.task_options import TaskOptions
from django_ray.exceptions import Interrupted, SoftTimeout
from django_ray.queue.records import Outcome
from django_ray.runtime import runner_signals
from django_ray.runtime.attempt import Attempt
from django_ray.runtime.environment import ExecutionEnvironment
from django_ray.runtime.isolation.context import build_context_factory
from django_ray.runtime.isolation.threads import THREAD_PREFIX
from django_ray.states import StopReason
from django_ray.supervision import protocol
from django_ray.supervision.protocol import COMMAND, OUTCOME, STOP_REASONS, encode
from django_ray.supervision.runner_channel import ChannelClosed, RunnerChannel
from django_ray.utils import clock, shared_streams

logger = logging.getLogger("django_ray")

IDLE_DELAY_SECONDS = 1.0
# After `Retry(pause_key=True)`, prefetched tasks of the key are returned unstarted for this long.
LOCAL_PAUSE_SECONDS = 1.0
SOFT_TIMEOUT_MESSAGE = "The task has reached its soft_timeout."


class Runner(ExecutionEnvironment):
    """A process that runs the tasks that its supervisor sends."""

    is_inline = False
    #: The context variables as `django.setup()` left them.
    setup_context: Context | None = None

    def __init__(
        self, channel: RunnerChannel, slots: int, connection_limit: int | None = None
    ) -> None:
        super().__init__(connection_limit)
        self.channel, self.slots, self.is_shared = channel, slots, slots > 1
        self.running: dict[int, Attempt] = {}
        # Held from reading a sequence number until its attempt is in `running`, so that no
        # command misses it.
        self._running_lock = threading.RLock()
        self._is_draining = self._is_retiring = False
        self._paused_keys: dict[str | None, float] = {}

    def serve(self) -> None:
        """Run tasks until the supervisor closes the channel."""
        self.check_signal_receivers()
        threading.Thread(
            target=self._read_commands, name=THREAD_PREFIX + "commands", daemon=True
        ).start()
        with suppress(ChannelClosed), self.isolate_tasks():
            self.run_tasks()
        if self._is_retiring:
            self.wait_for_task_threads(conf.get_config().shutdown_timeout)
        runner_signals.runner_idle.send_robust(None, exiting=True)

    def run_tasks(self) -> None:
        """Take and run tasks on the current thread. Raises when the channel is closed."""
        create_context, scope = build_context_factory(self.setup_context), self.get_scope()
        channel, has_worked = self.channel, False
        while True:
            while attempt := self.take_attempt():
                attempt.scope = scope
                try:
                    outcome = create_context().run(self.run_attempt, attempt)
                except BaseException as error:
                    outcome = attempt.build_error_outcome(error)
                    self.clean_up(attempt)
                self.send_outcome(attempt, outcome)
                if self.is_shared or attempt.sequence_number in channel.dispatch_ends:
                    channel.dispatch_ends.discard(attempt.sequence_number)
                    channel.notify()
                    self.check_signal_receivers()
                has_worked = True
            if not channel.wait_for_task(IDLE_DELAY_SECONDS if has_worked else None):
                has_worked = False
                self.release_idle_resources()

    def run_attempt(self, attempt: Attempt) -> Outcome:
        """Run `attempt`, and flush what it printed."""
        claim = attempt.claim
        if self._paused_keys and attempt.started < self._paused_keys.get(claim.limit_key, 0):
            return claim.build_unstarted_outcome()
        try:
            outcome = attempt.run()
        finally:
            flush_output()
        if outcome.paused_until:
            until = min(outcome.paused_until, clock.now() + LOCAL_PAUSE_SECONDS)
            self._paused_keys[claim.limit_key] = until
        return outcome

    def release_idle_resources(self) -> None:
        """Release what an idle runner need not hold."""
        self.pool.close_idle(expired_only=True)
        self._paused_keys.clear()
        gc.collect()
        runner_signals.runner_idle.send_robust(None, exiting=False)

    def interrupt(self, attempt: Attempt, error: BaseException) -> None:
        """Raise `error` in the task's body. Called from the command thread."""

    def take_attempt(self) -> Attempt | None:
        """Return the next attempt to start, if there is one."""
        with self._running_lock:
            if self._is_retiring:
                self.channel.refuse_tasks()
                return None
            if not (entry := self.channel.read_next_task()):
                return None
            attempt = self.running[entry[0]] = Attempt(entry[1], self)
            attempt.sequence_number = entry[0]
            if self._is_draining:
                attempt.stop_reason = StopReason.SHUTDOWN
            return attempt

    def send_outcome(self, attempt: Attempt, outcome: Outcome) -> None:
        """Send the outcome of `attempt` to the supervisor."""
        del self.running[attempt.sequence_number]
        self.channel.write_event(OUTCOME, attempt.sequence_number, encode(outcome))
        if self._is_retiring:
            self.channel.notify()

    @contextmanager
    def lock_running(self) -> Iterator[Collection[Attempt]]:
        with self._running_lock:
            yield [*self.running.values()]

    def retire(self, attempt: Attempt, cause: str, *, has_threads: bool = False) -> None:
        if not self._is_retiring and not attempt.stop_reason:
            logger.warning("Replacing this runner: after task %s, %s.", attempt.claim.name, cause)
        self._is_retiring = True
        self.channel.write_event(
            protocol.RETIRE, attempt.sequence_number, _encode_flag(has_threads)
        )
        self.channel.notify()

    def set_waiting(self, attempt: Attempt, is_waiting: bool) -> None:
        self.channel.write_event(
            protocol.WAITING, attempt.sequence_number, _encode_flag(is_waiting)
        )

    def note_body_start(self, attempt: Attempt, options: TaskOptions) -> None:
        limits = options.timeout or 0, options.soft_timeout or 0
        body = protocol.START_BODY.pack(attempt.started, *limits)
        self.channel.write_event(protocol.START, attempt.sequence_number, body)

    def note_body_end(self, attempt: Attempt) -> None:
        self.channel.write_event(protocol.BODY_ENDED, attempt.sequence_number, b"")

    def _read_commands(self) -> None:
        while data := os.read(self.channel.control_pipe, COMMAND.size):
            command, reason_index, sequence_number = COMMAND.unpack(data)
            with self._running_lock:
                self._is_draining |= command == protocol.DRAIN
                attempts = list(self.running.values())
            for attempt in attempts:
                if command == protocol.DRAIN or attempt.sequence_number == sequence_number:
                    self._apply_command(command, reason_index, attempt)

    def _apply_command(self, command: int, reason_index: int, attempt: Attempt) -> None:
        if command == protocol.SOFT_TIMEOUT:
            self.interrupt(attempt, SoftTimeout(SOFT_TIMEOUT_MESSAGE))
            return
        attempt.stop_reason = STOP_REASONS[
            max(reason_index, STOP_REASONS.index(attempt.stop_reason or STOP_REASONS[0]))
        ]
        if command == protocol.INTERRUPT:
            self.interrupt(attempt, Interrupted(f"The task must stop: {attempt.stop_reason}."))


class MainRunner(Runner):
    """Runs one task at a time on the main thread, where a signal interrupts a system call."""

    _pending: tuple[Attempt, BaseException] | None = None

    def serve(self) -> None:
        signal.signal(signal.SIGUSR1, self._raise_pending)
        super().serve()

    def interrupt(self, attempt: Attempt, error: BaseException) -> None:
        self._pending = attempt, error
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _raise_pending(self, number: int, frame: Any) -> None:
        pending, self._pending = self._pending, None
        if pending and is_interruptible(*pending):
            # psycopg cancels a query only for KeyboardInterrupt and SystemExit.
            self.get_scope().cancel_queries()
            raise pending[1]


class ThreadRunner(Runner):
    """Runs several tasks at once. An exception reaches a thread only in Python code."""

    def run_tasks(self) -> None:
        self._threads: dict[Attempt, int] = {}
        names = (f"{THREAD_PREFIX}task-{index}" for index in range(self.slots))
        threads = [
            threading.Thread(target=self._run_thread, name=name, daemon=True) for name in names
        ]
        for thread in threads:
            thread.start()
        threads[0].join()

    def run_attempt(self, attempt: Attempt) -> Outcome:
        self._threads[attempt] = threading.get_ident()
        try:
            return super().run_attempt(attempt)
        finally:
            del self._threads[attempt]

    def interrupt(self, attempt: Attempt, error: BaseException) -> None:
        if (
            (thread := self._threads.get(attempt))
            and attempt.scope
            and is_interruptible(attempt, error)
        ):
            arguments = ctypes.c_ulong(thread), ctypes.py_object(type(error))
            # The exception comes first, so that the task does not see the query's own error.
            set_exception = partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, *arguments)
            attempt.scope.cancel_queries(before=set_exception)

    def _run_thread(self) -> None:
        with suppress(ChannelClosed):
            super().run_tasks()


def is_interruptible(attempt: Attempt, error: BaseException) -> bool:
    """Return whether the task's function is running, and so will see `error`."""
    if attempt.in_body and isinstance(error, Interrupted):
        attempt.stop_acknowledged = True
    return attempt.in_body


def flush_output() -> None:
    """Flush the standard streams if anything was written to them."""
    if not shared_streams.may_have_output:
        return
    shared_streams.may_have_output = False
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError, ValueError, AttributeError:
        # The task closed or replaced a stream.
        pass


def _encode_flag(value: bool) -> bytes:
    return protocol.TRUE if value else protocol.FALSE
