"""Compares fixed polling, adaptive polling and notifications on the production claim loop."""

import logging
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import django
from django.db import connections
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from django_ray import __version__, db
from django_ray.db import notifications
from django_ray.diagnostics.temporary_queue import (
    create_temporary_queue,
    handle_termination_signals,
    summarize_durations,
)
from django_ray.executors.sync import SyncExecutor
from django_ray.operations.base import OperationError
from django_ray.utils import clock
from django_ray.worker.loop import WorkerLoop
from django_ray.worker.worker_config import WorkerConfig

POLICIES = ("fixed", "adaptive", "notify")


@dataclass(frozen=True)
class BenchmarkConfig:
    """The options of `django_ray_benchmark_polling`. The field names are keys of its JSON."""

    workers: int
    tasks: int
    idle_seconds: float
    enqueue_interval_seconds: float
    base_interval_seconds: float
    max_interval_seconds: float
    overlap_window_ms: float
    seed: int
    barrier_timeout_seconds: float


def compare_policies(config: BenchmarkConfig, progress: Callable[[int], None]) -> dict[str, Any]:
    """Measure each of POLICIES, and return the report. An unavailable policy's result is None."""
    if not db.is_postgresql():
        name = db.get_connection().display_name
        raise OperationError(f"This needs PostgreSQL: the locking of {name} is not representative.")
    if config.max_interval_seconds < config.base_interval_seconds:
        raise OperationError(
            f"--max-interval-seconds ({config.max_interval_seconds:g}) must be at least "
            f"--base-interval-seconds ({config.base_interval_seconds:g})."
        )
    started_at, start = timezone.now(), time.monotonic()
    results: dict[str, Any] = {}
    for policy in POLICIES:
        is_possible = policy != "notify" or notifications.Listener.is_supported()
        results[policy] = _measure_policy(config, policy) if is_possible else None
        progress(len(results))
    applied = MigrationRecorder(db.get_connection()).applied_migrations()
    metadata = {
        "django_ray": __version__,
        "django": django.get_version(),
        "python": platform.python_version(),
        "postgresql": ".".join(map(str, db.get_connection().get_database_version())),
        "migration": max((name for app, name in applied if app == "django_ray"), default=None),
        "started_at": started_at.isoformat(),
        "duration_seconds": round(time.monotonic() - start, 3),
        **asdict(config),
    }
    return {"metadata": metadata, "results": results}


def compute_overlap_ratio(polls: Sequence[tuple[float, int]], window: float) -> float:
    """Return the fraction of `polls` within `window` seconds of another worker's poll.

    Each poll is a (time, worker) pair.
    """
    ordered, overlapping = sorted(polls), set()
    for sequence in (ordered, ordered[::-1]):
        latest: dict[int, float] = {}
        for poll_time, worker in sequence:
            if any(
                other != worker and abs(poll_time - other_time) <= window
                for other, other_time in latest.items()
            ):
                overlapping.add((poll_time, worker))
            latest[worker] = poll_time
    return len(overlapping) / len(polls) if polls else 0.0


def _measure_policy(config: BenchmarkConfig, policy: str) -> dict[str, Any]:
    polls: list[tuple[float, int]] = []
    with (
        create_temporary_queue() as temp_queue,
        _start_workers(config, policy, temp_queue.queue, polls) as check_workers,
    ):
        time.sleep(config.idle_seconds)
        idle_polls = list(polls)
        spaced_ids = []
        for _ in range(config.tasks):
            spaced_ids += temp_queue.enqueue_tasks()
            time.sleep(config.enqueue_interval_seconds)
        temp_queue.wait_until_empty(check_workers)
        burst_ids = temp_queue.enqueue_tasks(config.tasks)
        loaded_at = clock.now()
        temp_queue.wait_until_empty(check_workers)
        latencies = [
            claimed - enqueued
            for enqueued, claimed in temp_queue.get_timestamps(spaced_ids, "claimed_at")
        ]
        claim_times = [claimed for _, claimed in temp_queue.get_timestamps(burst_ids, "claimed_at")]
        # Timed from the first claim, because the wait for that claim is reported as latency.
        burst_seconds = (
            max(claim_times) - min(claim_times) if len(claim_times) > 1 else clock.now() - loaded_at
        )
    return {
        "idle_queries_per_second": round(len(idle_polls) / config.idle_seconds, 2),
        "idle_overlap_ratio": round(
            compute_overlap_ratio(idle_polls, config.overlap_window_ms / 1000), 3
        ),
        **{f"latency_{name}_ms": value for name, value in summarize_durations(latencies).items()},
        "burst_claims_per_second": round(config.tasks / burst_seconds, 1),
    }


@contextmanager
def _start_workers(
    config: BenchmarkConfig, policy: str, queue: str, polls: list[tuple[float, int]]
) -> Iterator[Callable[[], None]]:
    """Run workers in threads, and yield a function that raises if one has exited.

    A barrier makes them start polling together, as workers do after a deploy.
    """
    barrier, started = threading.Barrier(config.workers + 1), set[int]()
    futures: list[Future[None]] = []

    def on_poll(worker_index: int) -> None:
        if worker_index in started:
            polls.append((time.monotonic(), worker_index))
        else:
            started.add(worker_index)
            with suppress(threading.BrokenBarrierError):
                barrier.wait()

    def check_workers() -> None:
        for future in futures:
            if future.done():
                raise OperationError(f"A benchmark worker ended early: {future.exception()}")

    max_interval = (
        config.base_interval_seconds if policy == "fixed" else config.max_interval_seconds
    )
    loops = [
        WorkerLoop(
            WorkerConfig(
                queues=(queue,),
                concurrency=1,
                notify=policy == "notify",
                poll_interval=config.base_interval_seconds,
                poll_max_interval=max_interval,
                maintains=False,
                seed=config.seed + worker_index,
                on_poll=partial(on_poll, worker_index),
            ),
            SyncExecutor(),
        )
        for worker_index in range(config.workers)
    ]
    pool = ThreadPoolExecutor(config.workers)
    # Under DEBUG, Django logs two lines per task, which would skew timings and hide the report.
    logging.disable(logging.INFO)
    try:
        futures += [pool.submit(_run_loop, loop) for loop in loops]
        try:
            barrier.wait(config.barrier_timeout_seconds)
        except threading.BrokenBarrierError:
            check_workers()
            timeout = config.barrier_timeout_seconds
            raise OperationError(f"The workers were not all ready within {timeout:g} s.") from None
        yield check_workers
    finally:
        with handle_termination_signals(signal.SIG_IGN):
            barrier.abort()
            for loop in loops:
                loop.request_stop()
            pool.shutdown()
        logging.disable(logging.NOTSET)


def _run_loop(loop: WorkerLoop) -> None:
    try:
        loop.run()
    finally:
        connections.close_all()
