"""The `bench` command: enqueue overhead, latency and drain rate on the project's database."""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django_ray import db
from django_ray.diagnostics.temporary_queue import (
    TemporaryQueue,
    create_temporary_queue,
    handle_termination_signals,
    summarize_durations,
)
from django_ray.exceptions import AdmissionRejected
from django_ray.executors.address import resolve_cluster_address
from django_ray.executors.ray_core.autoscaler import RunnerConfig
from django_ray.executors.ray_core.executor import CoreExecutor
from django_ray.executors.sync import SyncExecutor
from django_ray.operations.base import OperationError
from django_ray.queue.insert import insert_rows
from django_ray.worker import process
from django_ray.worker.loop import WorkerLoop
from django_ray.worker.worker_config import WorkerConfig

STAGE_COUNT = 4
MAX_LATENCY_SAMPLES = 50
# Long enough for the worker to become idle again, and for the next notification to be sent.
LATENCY_INTERVAL_SECONDS = 0.025
_WORKER_SCRIPT = (
    f"import django; django.setup(); from {__name__} import run_worker; run_worker(%r, %r, %r)"
)


def run_benchmark(
    *,
    iterations: int,
    warmup: int,
    task_count: int,
    concurrency: int,
    sync: bool,
    progress: Callable[[int], None],
) -> dict[str, Any]:
    """Run the benchmark on a temporary queue, and return its report.

    `progress` is called with the number of completed stages, out of STAGE_COUNT.
    """
    with create_temporary_queue() as temp_queue:
        try:
            insert_times, enqueue_times = _time_enqueues(temp_queue, warmup + iterations)
        except AdmissionRejected as error:
            raise OperationError(f"{error} Reduce --iterations from {iterations:,}.") from None
        progress(1)
        with _start_worker(temp_queue.queue, concurrency, sync) as check_worker:
            temp_queue.wait_until_empty(check_worker)
            progress(2)
            sample_ids = []
            for _ in range(min(iterations, MAX_LATENCY_SAMPLES)):
                sample_ids += temp_queue.enqueue_tasks()
                time.sleep(LATENCY_INTERVAL_SECONDS)
            temp_queue.wait_until_empty(check_worker)
            progress(3)
            temp_queue.enqueue_tasks(task_count)
            start = time.perf_counter()
            temp_queue.wait_until_empty(check_worker)
            drain_seconds = time.perf_counter() - start
        latencies = [
            started - enqueued
            for enqueued, started in temp_queue.get_timestamps(sample_ids, "started_at")
        ]
    insert_ms, enqueue_ms = (
        summarize_durations(insert_times[warmup:]),
        summarize_durations(enqueue_times[warmup:]),
    )
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "database": db.get_connection().display_name,
        "worker": "sync" if sync else f"Ray, concurrency {concurrency}",
        "insert_ms": insert_ms,
        "enqueue_ms": enqueue_ms,
        "overhead_ms": round(enqueue_ms["p50"] - insert_ms["p50"], 3),
        "latency_ms": summarize_durations(latencies),
        "drain_tasks": task_count,
        "drain_per_second": round(task_count / drain_seconds, 1),
    }


def run_worker(queue: str, concurrency: int, sync: bool) -> None:
    """Run the benchmark's worker. It fires no schedules, and stops when its parent exits."""
    runner_config = RunnerConfig(concurrency, 1, None, None)
    executor = SyncExecutor() if sync else CoreExecutor(resolve_cluster_address(), runner_config)
    loop = WorkerLoop(
        WorkerConfig(queues=(queue,), concurrency=concurrency, maintains=False), executor
    )

    def stop_on_parent_exit() -> None:
        os.read(sys.stdin.fileno(), 1)
        loop.request_stop()

    threading.Thread(target=stop_on_parent_exit, daemon=True).start()
    sys.exit(process.run_worker(loop))


def _time_enqueues(temp_queue: TemporaryQueue, count: int) -> tuple[list[float], list[float]]:
    """Time a bare INSERT and `enqueue()` alternately, so that noise affects both equally."""
    insert_times, enqueue_times = [], []
    for _ in range(count):
        row = temp_queue.build_row()
        start = time.perf_counter()
        insert_rows([row])
        inserted_at = time.perf_counter()
        temp_queue.task.enqueue()
        enqueue_times.append(time.perf_counter() - inserted_at)
        insert_times.append(inserted_at - start)
    return insert_times, enqueue_times


@contextmanager
def _start_worker(queue: str, concurrency: int, sync: bool) -> Iterator[Callable[[], None]]:
    """Start the worker process, and yield a function that raises if it has exited."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            [sys.executable, "-c", _WORKER_SCRIPT % (queue, concurrency, sync)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def check_worker() -> None:
            if child.poll() is not None:
                log.seek(0)
                last_line = log.read().strip().rpartition("\n")[2]
                raise OperationError(f"The benchmark's worker exited: {last_line}")

        try:
            yield check_worker
        finally:
            with handle_termination_signals(signal.SIG_IGN):
                child.communicate()
