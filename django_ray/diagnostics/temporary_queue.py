"""A temporary queue for a benchmark, and the statistics that benchmarks share."""

import secrets
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django_ray import db
from django_ray.diagnostics import cleanup
from django_ray.diagnostics.probes import empty_probe
from django_ray.models import TaskExecution
from django_ray.monitoring import task_search
from django_ray.operations.base import OperationError
from django_ray.operations.workers import list_workers
from django_ray.queue import records
from django_ray.queue.enqueue import enqueue_rows
from django_ray.states import State
from django_ray.tasks import row_factory
from django_ray.utils import clock
from django_ray.utils.task_types import AnyTask

# A benchmark fails if its workers complete no task for this long.
STALL_TIMEOUT_SECONDS = 120.0
TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class TemporaryQueue:
    """Enqueues empty tasks on a benchmark's own queue, and reads their timestamps."""

    def __init__(self, task: AnyTask) -> None:
        self.task, self.queue = task, task.queue_name

    def build_row(self) -> records.TaskRow:
        """Build the row of one empty task, without inserting it."""
        return row_factory.get_factory(self.task).build_row((), {}, clock.now())

    def enqueue_tasks(self, count: int = 1) -> list[int]:
        """Enqueue `count` tasks in one transaction, bypassing ADMISSION, and return their pks."""
        return [stored.pk for stored in enqueue_rows([self.build_row() for _ in range(count)])]

    def wait_until_empty(self, check_workers: Callable[[], None]) -> None:
        """Wait until no task is queued or running. `check_workers` raises if a worker died."""
        newest, progressed_at = None, time.monotonic()
        while self._get_newest_ids(State.QUEUED) or self._get_newest_ids(State.RUNNING):
            check_workers()
            if time.monotonic() - progressed_at > STALL_TIMEOUT_SECONDS:
                if (latest := self._get_newest_ids(State.SUCCEEDED)) == newest:
                    raise OperationError(
                        f"No benchmark task completed for {STALL_TIMEOUT_SECONDS:g} s."
                    )
                newest, progressed_at = latest, time.monotonic()
            time.sleep(0.01)

    def get_timestamps(self, ids: Sequence[int], column: str) -> list[tuple[float, float]]:
        """Return (`enqueued_at`, `column`) as timestamps. Raise unless every task succeeded."""
        rows = db.get_queryset(TaskExecution).filter(
            pk__range=(min(ids), max(ids)), queue_name=self.queue
        )
        times = list(rows.filter(state=State.SUCCEEDED).values_list("enqueued_at", column))
        if len(times) < len(ids):
            raise OperationError(
                f"{len(ids) - len(times):,} of the benchmark's tasks did not succeed."
            )
        return [
            (clock.to_seconds(enqueued_at), clock.to_seconds(other_time))
            for enqueued_at, other_time in times
        ]

    def _get_newest_ids(self, state: str) -> list[int]:
        return task_search.search_task_ids(
            task_search.SearchCriteria(queue=self.queue, state=state), None, 1
        )


@contextmanager
def create_temporary_queue() -> Iterator[TemporaryQueue]:
    """Yield a new queue, and delete its rows on exit, including after Ctrl-C or SIGTERM."""
    for info in list_workers():
        if info.takes_work and info.row.queues is None:
            raise OperationError(
                f"Worker {info.row} serves all queues, and would take the benchmark's tasks."
            )
    queue = f"django-ray-bench-{secrets.token_hex(4)}"
    backend = empty_probe.get_backend()
    allowed_queues = backend.queues
    backend.queues = allowed_queues and {*allowed_queues, queue}
    with handle_termination_signals(lambda signal_number, frame: sys.exit(128 + signal_number)):
        try:
            yield TemporaryQueue(empty_probe.using(queue_name=queue))
        finally:
            backend.queues = allowed_queues
            with handle_termination_signals(signal.SIG_IGN):
                if not db.get_connection().in_atomic_block:
                    # A signal may have interrupted a statement, leaving the connection unusable.
                    db.disconnect()
                cleanup.delete_queue_rows(queue)


@contextmanager
def handle_termination_signals(handler: Any) -> Iterator[None]:
    """Install `handler` for TERMINATION_SIGNALS in the block. Off the main thread, do nothing."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        signal_number: signal.signal(signal_number, handler)
        for signal_number in TERMINATION_SIGNALS
        if is_main_thread
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous.items():
            signal.signal(signal_number, previous_handler)


def summarize_durations(seconds: Sequence[float]) -> dict[str, float]:
    """Return the p50, p95, p99 and mean of `seconds`, in milliseconds.

    The mean excludes the slowest 1%, so that a single stall does not distort it.
    """
    ordered = sorted(value * 1000 for value in seconds)
    percentiles = (
        statistics.quantiles(ordered, n=100, method="inclusive") if ordered[1:] else ordered * 99
    )
    mean = statistics.fmean(ordered[: len(ordered) - len(ordered) // 100])
    summary = {"p50": percentiles[49], "p95": percentiles[94], "p99": percentiles[98], "mean": mean}
    return {name: round(value, 3) for name, value in summary.items()}
