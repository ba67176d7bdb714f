"""What one call costs the code that makes it, through each of the ways to enqueue and to read."""

import statistics
import time
from datetime import timedelta

from asgiref.sync import async_to_sync
from django.db import transaction
from django.tasks import task
from django.utils import timezone

from benchmarks import harness
from django_ray import testing, wait_result, with_options

REPEATS = 300
DOCUMENT = [{"sku": f"A-{number}", "price": number * 1.5} for number in range(3000)]


@task
def echo(value):
    return value


def measure_median_ms(function):
    return 1000 * statistics.median(harness.time_call(function) for _ in range(REPEATS))


async def measure_aenqueue_ms():
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        await echo.aenqueue(1)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def get_deferred_task():
    return echo.using(run_after=timezone.now() + timedelta(days=1))


def run():
    small, large = echo.enqueue(1), echo.enqueue(DOCUMENT)
    testing.drain()
    waiting = get_deferred_task().enqueue(1)
    calls = {
        "enqueue": lambda: echo.enqueue(1),
        "enqueue, in a transaction of its own": transaction.atomic(lambda: echo.enqueue(1)),
        "enqueue of 100 kB": lambda: echo.enqueue(DOCUMENT),
        "using(run_after=...).enqueue": lambda: get_deferred_task().enqueue(1),
        "with_options(...).enqueue": lambda: with_options(echo, max_attempts=3).enqueue(1),
        "get_result, waiting": lambda: echo.get_result(waiting.id),
        "get_result, finished": lambda: echo.get_result(small.id),
        "get_result, with 100 kB in and out": lambda: echo.get_result(large.id),
    }
    for label, function in calls.items():
        yield label, measure_median_ms(function), "ms"
    yield "aenqueue", async_to_sync(measure_aenqueue_ms)(), "ms"
    harness.truncate_tables()
    with harness.run_worker():
        yield (
            "enqueue, then wait_result",
            measure_median_ms(lambda: wait_result(echo.enqueue(1), 60)),
            "ms",
        )
