"""Wait for a task's result. Django imports this before models load, hence the local imports."""

import asyncio
import time
from collections.abc import Generator
from contextlib import closing
from math import inf

from asgiref.sync import sync_to_async

from django_ray.utils import parsing
from django_ray.utils.task_types import AnyResult

MIN_POLL_INTERVAL, MAX_POLL_INTERVAL = 0.002, 0.25


def wait_result[Result: AnyResult](
    result: Result, timeout: parsing.Duration | None = None
) -> Result:
    """Refresh `result` until it has finished, successfully or not, and return it.

    Raise TimeoutError after `timeout`, or earlier inside a task if the wait is a deadlock.
    """
    with closing(_iter_poll_intervals(result, timeout)) as intervals:
        while not _has_finished(result):
            time.sleep(next(intervals))
    return result


async def await_result[Result: AnyResult](
    result: Result, timeout: parsing.Duration | None = None
) -> Result:
    """Asynchronous version of `wait_result`."""
    intervals = _iter_poll_intervals(result, timeout)
    try:
        while not await sync_to_async(_has_finished)(result):
            await asyncio.sleep(await sync_to_async(next)(intervals))
    finally:
        # After a cancellation, the generator may still be running in its thread.
        if not intervals.gi_running:  # type: ignore[attr-defined]
            intervals.close()
    return result


def _has_finished(result: AnyResult) -> bool:
    from django_ray.queue import queries

    # `refresh()` loads the whole input, so call it only once the task has finished.
    if not result.is_finished and not queries.is_unfinished(result.id):
        result.refresh()
    return result.is_finished


def _iter_poll_intervals(result: AnyResult, timeout: parsing.Duration | None) -> Generator[float]:
    from django_ray.operations.deadlocks import DeadlockDetector, explain_wait

    timeout_seconds = inf if timeout is None else parsing.parse_duration(timeout)
    start, subject = time.monotonic(), f"Task {result.id} ({result.task.module_path})"
    with closing(DeadlockDetector(result.id)) as detector:
        while (elapsed := time.monotonic() - start) < timeout_seconds:
            if cause := detector.find_deadlock():
                raise TimeoutError(f"{subject} can never finish: {cause}")
            yield min(
                max(MIN_POLL_INTERVAL, elapsed / 10), MAX_POLL_INTERVAL, timeout_seconds - elapsed
            )
    message = f"{subject} did not finish within {timeout_seconds:g} s. {explain_wait(result.id)}"
    raise TimeoutError(message.strip())
