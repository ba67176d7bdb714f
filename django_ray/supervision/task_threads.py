"""The threads in which `async def` tasks run their synchronous code."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from django_ray.runtime.attempt import Attempt
from django_ray.runtime.context import active_attempt
from django_ray.runtime.environment import ExecutionEnvironment, ThreadScope
from django_ray.runtime.isolation.threads import THREAD_PREFIX


class TaskThreads:
    """Tracks each attempt's calls to threads, so that none outlives it. Use it on the loop only."""

    def __init__(self, environment: ExecutionEnvironment, max_threads: int) -> None:
        self._environment = environment
        #: For `sync_to_async`: each attempt gets a thread, and so a session, of its own.
        self.thread_sensitive_executor: Executor = _ExecutorAdapter(self._submit_sensitive)
        #: For `asyncio.to_thread` and `thread_sensitive=False`.
        self.default_executor = _ExecutorAdapter(self._submit_shared)
        self._shared = ThreadPoolExecutor(max_threads, THREAD_PREFIX + "shared")
        self._idle: list[ThreadPoolExecutor] = []
        self._leased: dict[Attempt, ThreadPoolExecutor] = {}
        self._futures: dict[Attempt | None, set[Future[Any]]] = defaultdict(set)
        self._active_scopes: dict[ThreadScope, Attempt | None] = {}

    def cancel_queries(self, attempt: Attempt) -> None:
        """Cancel the SQL statements that `attempt` is running. Any thread may call this."""
        for scope, owner in self._active_scopes.copy().items():
            if owner is attempt:
                scope.cancel_queries()

    def is_used_by(self, attempt: Attempt) -> bool:
        """Return whether `attempt` has submitted calls since it was last released."""
        return attempt in self._futures

    async def release(self, attempt: Attempt) -> bool:
        """Wait for the calls of `attempt`, and return whether it left a transaction open."""
        was_in_transaction = False
        while attempt in self._futures:
            futures = self._futures.pop(attempt)
            if executor := self._leased.pop(attempt, None):
                futures.add(reset := executor.submit(self._reset_scope))
            await _wait_for_futures([*futures])
            if executor:
                was_in_transaction |= reset.result()
                attempt.scope = None
                self._idle.append(executor)
        return was_in_transaction

    def stop_idle_threads(self) -> None:
        """Discard all idle `sync_to_async` threads but one."""
        del self._idle[1:]

    def _submit_sensitive(self, function: Callable[[], Any]) -> Future[Any]:
        if (attempt := active_attempt.get()) is None or attempt.is_released:
            return self._submit_shared(function)
        if attempt not in self._leased:
            new_executor = partial(ThreadPoolExecutor, 1, THREAD_PREFIX + "sync")
            self._leased[attempt] = self._idle.pop() if self._idle else new_executor()
        future = self._leased[attempt].submit(
            self._call_in_scope, function, attempt, is_leased=True
        )
        return self._track_future(future, attempt)

    def _submit_shared(self, function: Callable[[], Any]) -> Future[Any]:
        attempt = active_attempt.get()
        future = self._shared.submit(self._call_in_scope, function, attempt, is_leased=False)
        return (
            self._track_future(future, attempt) if attempt and not attempt.is_released else future
        )

    def _track_future(self, future: Future[Any], attempt: Attempt) -> Future[Any]:
        futures = self._futures[attempt]
        futures.add(future)
        future.add_done_callback(futures.discard)
        return future

    def _call_in_scope(
        self, function: Callable[[], Any], attempt: Attempt | None, is_leased: bool
    ) -> Any:
        scope = self._environment.get_scope()
        if attempt and is_leased:
            attempt.scope = scope
        self._active_scopes[scope] = attempt
        try:
            return function()
        finally:
            del self._active_scopes[scope]
            if is_leased:
                scope.release_stateless()
            else:
                scope.reset()

    def _reset_scope(self) -> bool:
        return self._environment.get_scope().reset()


class _ExecutorAdapter(ThreadPoolExecutor):
    """Adapts a function to ThreadPoolExecutor, the only default executor that asyncio accepts."""

    def __init__(self, submit: Callable[[Callable[[], Any]], Future[Any]]) -> None:
        super().__init__()
        self._submit = submit

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._submit(partial(function, *args, **kwargs))


async def _wait_for_futures(futures: list[Future[Any]]) -> None:
    """Wait for `futures`, ignoring cancellation, since a thread cannot be cancelled.

    The supervisor enforces timeouts.
    """
    loop, all_done = asyncio.get_running_loop(), asyncio.Event()

    def check_futures() -> None:
        if all(future.done() for future in futures):
            all_done.set()

    for future in futures:
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(check_futures))
    while futures and not all_done.is_set():
        with suppress(asyncio.CancelledError):
            await all_done.wait()
