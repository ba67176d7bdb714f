"""The measurements and the queues that each compares, in the order that they run."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.comparison import entrants as e
from benchmarks.comparison import footprint, rates
from benchmarks.comparison.rates import build_rate_measurement

DRAIN_COUNT = 60_000


class Measurement(NamedTuple):
    measure: Callable
    # The first is ours, and ratios compare it with each of the rest.
    entrants: list[e.QueueSetup]
    # False if it needs a session in which no worker runs.
    has_workers: bool = True
    once: bool = False


_drain = build_rate_measurement(
    "Drain, empty tasks",
    "empty",
    2000,
    ours=DRAIN_COUNT,
    graphile_worker=DRAIN_COUNT,
    pgqueuer=40_000,
    awa=20_000,
    streaq=6000,
    celery=3000,
)
_cpu_bound_setups = [e.OURS, e.CELERY, e.PROCESS_POOL]

SCENARIOS = {
    # These two come first, while the worker has only the runner that it started with.
    "startup": [Measurement(footprint.measure_startup, [e.OURS, e.BARE_RAY])],
    "idle": [Measurement(footprint.measure_idle, [e.OURS])],
    "drain": [
        Measurement(
            _drain,
            [
                e.OURS,
                e.GRAPHILE_WORKER,
                e.PGQUEUER,
                e.AWA,
                e.STREAQ,
                e.CELERY,
                e.DBOS,
                e.PROCRASTINATE,
                e.OX,
                e.TASKS_DB,
            ],
        )
    ],
    "backlog": [
        Measurement(
            build_rate_measurement(
                "Drain in a full table, and in an empty one", "empty", DRAIN_COUNT
            ),
            [e.OURS_BACKLOG, e.OURS],
        )
    ],
    "latency": [
        Measurement(
            rates.measure_latency,
            [e.OURS, e.CELERY, e.PGQUEUER, e.GRAPHILE_WORKER, e.AWA, e.STREAQ],
        )
    ],
    "cost": [Measurement(footprint.measure_cost, [e.OURS])],
    "straggler": [Measurement(rates.measure_straggler, [e.OURS])],
    "cpu": [
        Measurement(
            build_rate_measurement("1 ms of CPU", "cpu_1ms", 4000, celery=2000), _cpu_bound_setups
        ),
        Measurement(
            build_rate_measurement("10 ms of CPU", "cpu_10ms", 500, celery=300), _cpu_bound_setups
        ),
    ],
    "mixed": [
        Measurement(
            build_rate_measurement("Mixed, 0 to 100 ms of CPU", "mixed", 4000, celery=1000),
            _cpu_bound_setups,
        )
    ],
    "orm": [
        Measurement(
            build_rate_measurement("One ORM query", "query", 8000, celery=2000),
            [e.OURS, e.CELERY_IO, e.PROCESS_POOL_IO],
        ),
        Measurement(
            build_rate_measurement("An ORM write and read", "orm", 4000, celery=2000),
            [e.OURS, e.CELERY_IO, e.PROCESS_POOL_IO],
        ),
    ],
    "waiting": [
        Measurement(
            build_rate_measurement(
                f"Async, waiting 100 ms, {e.ASYNC_CONCURRENCY} at once", "wait_100ms", 5000
            ),
            [e.OURS, e.PGQUEUER_WAITING, e.EVENT_LOOP],
        ),
        Measurement(
            build_rate_measurement(
                f"Threads, waiting 100 ms, {e.THREADS} at once", "sleep_100ms", 2000
            ),
            [e.OURS_THREADS, e.CELERY_THREADS, e.THREAD_POOL],
        ),
    ],
    "crowd": [Measurement(rates.measure_concurrency, [e.OURS_CONCURRENT], once=True)],
    "sqlite": [
        Measurement(
            build_rate_measurement("Drain on SQLite", "empty", 1500, ours=30_000),
            [e.OURS_SQLITE, e.TASKS_DB_SQLITE],
        )
    ],
    "enqueue": [
        Measurement(rates.measure_enqueue, [e.OURS, e.TASKS_DB, e.BARE_SQL], has_workers=False)
    ],
    "bulk": [
        Measurement(
            rates.measure_bulk_enqueue, [e.OURS, e.OX, e.PGQUEUER, e.BARE_SQL], has_workers=False
        )
    ],
    "web-start": [Measurement(footprint.measure_web_start, [e.OURS], has_workers=False)],
    "old-transaction": [Measurement(rates.measure_old_transaction, [e.OURS], once=True)],
}
# It alone takes five minutes, so it runs only when asked for.
DEFAULT_SCENARIOS = [name for name in SCENARIOS if name != "old-transaction"]
