"""The runner for `async def` tasks."""

import asyncio
import types
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

from asgiref.sync import ThreadSensitiveContext

from django_ray import conf
from django_ray.exceptions import SoftTimeout
from django_ray.runtime.attempt import Attempt
from django_ray.runtime.context import active_attempt
from django_ray.runtime.isolation.context import build_context_factory
from django_ray.supervision.runner import (
    IDLE_DELAY_SECONDS,
    MainRunner,
    Runner,
    ThreadRunner,
    flush_output,
    is_interruptible,
)
from django_ray.supervision.runner_channel import ChannelClosed, RunnerChannel
from django_ray.supervision.task_threads import TaskThreads

# The lower bound on threads for `asyncio.to_thread`, for a runner with few slots.
MIN_SHARED_THREADS = 32


class LoopRunner(Runner):
    """Runs `async def` tasks concurrently on one long-lived event loop."""

    def __init__(self, channel: RunnerChannel, slots: int) -> None:
        super().__init__(channel, slots, conf.get_config().async_connections)
        self._threads = TaskThreads(self, max(slots, MIN_SHARED_THREADS))
        self._tasks: dict[Attempt, asyncio.Task[None]] = {}
        self._soft_timeouts: dict[Attempt, BaseException] = {}
        self._interrupted: set[Attempt] = set()
        self._is_notify_scheduled = self._is_closed = False
        self._idle_timer: asyncio.TimerHandle | None = None

    def run_tasks(self) -> None:
        self._loop = loop = asyncio.new_event_loop()
        loop.set_default_executor(self._threads.default_executor)
        # Entered once and inherited by every task: the executor distinguishes the attempts.
        self._thread_sensitive_context = ThreadSensitiveContext(
            executor=self._threads.thread_sensitive_executor
        )
        self._create_context = build_context_factory(
            self.setup_context,
            prepare=lambda base: loop.run_until_complete(
                loop.create_task(self._thread_sensitive_context.__aenter__(), context=base)  # type: ignore[no-untyped-call]
            ),
        )
        self._context = self._create_context()
        loop.add_reader(self.channel.start_pipe, self._start_tasks)
        while not self._is_closed:
            # asyncio lets these escape the loop when a task's own subtask raises them.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    def interrupt(self, attempt: Attempt, error: BaseException) -> None:
        def cancel_task() -> None:
            if is_interruptible(attempt, error):
                if isinstance(error, SoftTimeout):
                    self._soft_timeouts[attempt] = error
                self._interrupted.add(attempt)
                self._tasks[attempt].cancel()
                # After the task has seen the cancellation, or it could see the query's own error.
                self._loop.call_soon(self._threads.cancel_queries, attempt)

        self._loop.call_soon_threadsafe(cancel_task)

    async def wait_for_async_work(self, attempt: Attempt) -> bool:
        if attempt.stop_reason or attempt in self._interrupted:
            await self._cancel_subtasks(attempt)
        return self._threads.is_used_by(attempt) and await self._threads.release(attempt)

    async def _cancel_subtasks(self, attempt: Attempt) -> None:
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        subtasks = {
            task for task in other_tasks if task.get_context().get(active_attempt) is attempt
        }
        for subtask in subtasks:
            subtask.cancel()
        if subtasks:
            # One of them may have served a client that later tasks share.
            self.retire(attempt, "the asyncio tasks that it left running were cancelled")
        while not all(subtask.done() for subtask in subtasks):
            with suppress(asyncio.CancelledError):
                await asyncio.wait(subtasks)

    def _start_tasks(self) -> None:
        self.check_signal_receivers()
        try:
            while attempt := self.take_attempt():
                coroutine = self._run_attempt(attempt)
                self._tasks[attempt] = self._loop.create_task(
                    coroutine, context=self._create_context()
                )
        except ChannelClosed:
            self._is_closed = True
            self._loop.stop()

    async def _run_attempt(self, attempt: Attempt) -> None:
        def wrap_body(body: Any) -> Any:
            soft_timeout = attempt.code.options.soft_timeout
            return (
                _replace_cancellation(body, partial(self._soft_timeouts.pop, attempt, None))
                if soft_timeout
                else body
            )

        try:
            outcome = await attempt.arun(wrap_body)
        except BaseException as error:
            outcome = attempt.build_error_outcome(error)
        attempt.is_released = True
        if self._threads.is_used_by(attempt):
            await self._threads.release(attempt)
        flush_output()
        del self._tasks[attempt]
        self._interrupted.discard(attempt)
        self._soft_timeouts.pop(attempt, None)
        self.send_outcome(attempt, outcome)
        if not self._is_notify_scheduled:
            self._is_notify_scheduled = True
            self._loop.call_soon(self._notify_supervisor, context=self._context)

    def _notify_supervisor(self) -> None:
        self._is_notify_scheduled = False
        self.channel.dispatch_ends.clear()
        self.channel.notify()
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = self._loop.call_later(IDLE_DELAY_SECONDS, self._clean_up_when_idle)

    def _clean_up_when_idle(self) -> None:
        if not self.running:
            self._threads.stop_idle_threads()
            self._loop.run_in_executor(None, self.release_idle_resources)


RUNNER_CLASSES: dict[str, type[Runner]] = {
    "main": MainRunner,
    "threads": ThreadRunner,
    "loop": LoopRunner,
}


@types.coroutine
def _replace_cancellation(
    body: Any, get_replacement: Callable[[], BaseException | None]
) -> Generator[Any, Any, Any]:
    """Await `body`, replacing CancelledError with the result of `get_replacement`, if any.

    Cancellation is the only way to wake a coroutine, so SoftTimeout is delivered as one.
    """
    resume, value = body.send, None
    while True:
        try:
            awaited = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = body.send, (yield awaited)
        except BaseException as error:
            resume, value = body.throw, error
            if isinstance(error, asyncio.CancelledError) and (soft_timeout := get_replacement()):
                value = soft_timeout
                if task := asyncio.current_task():
                    task.uncancel()
