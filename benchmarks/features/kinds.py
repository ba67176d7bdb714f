"""The drain rate of tasks that are not plain, and of workers that are not on local Ray."""

import asyncio
import os
import time
from contextlib import closing
from datetime import timedelta

from django.tasks import task
from django.utils import timezone

from benchmarks import harness
from django_ray import call, current_task, enqueue_many, with_options
from tests.support.ray_cluster import Cluster, build_worker_options

PER_SECOND = "tasks/s"
LOG_ALL = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "INFO"},
}
ORDER = {"customer": "Zoë", "lines": [{"sku": f"A-{n}", "price": n * 1.5} for n in range(30)]}


@task
def echo(value):
    return value


@task
async def echo_async(value):
    return value


@task
async def calls_api(value):
    await asyncio.sleep(0.02)
    return {"status": 200}


@task(takes_context=True)
def with_context(context, value):
    return context.attempt


@task
def prints(value):
    print(value)


@task
def reports(value):
    current_task().report_progress(1, 1)


@task
def fails(value):
    raise ValueError(value)


@task
def fails_once(value):
    if current_task().attempt == 1:
        raise ValueError(value)


def build_call_factory(task_object, **options):
    task_object = with_options(task_object, **options) if options else task_object
    return lambda number: call(task_object, number)


def build_deferred_call(number):
    return call(echo.using(run_after=timezone.now() + timedelta(milliseconds=1)), number)


def build_scattered_call(number):
    return call(echo.using(queue_name=f"queue {number % 10}", priority=number % 21), number)


KINDS = {
    "Plain": (build_call_factory(echo), 30_000),
    "1 kB of JSON in and out": (lambda number: call(echo, ORDER), 10_000),
    "Async, returning 1 kB": (lambda number: call(echo_async, ORDER), 5000),
    "With a timeout": (build_call_factory(echo, timeout="1m"), 20_000),
    "With a context": (build_call_factory(with_context), 20_000),
    "With a unique key": (build_call_factory(echo, unique_key=True), 20_000),
    "Deferred": (build_deferred_call, 20_000),
    "On 10 queues, at 21 priorities": (build_scattered_call, 20_000),
    "Printing a line": (build_call_factory(prints), 10_000),
    "Reporting progress": (build_call_factory(reports), 5000),
    "Failing": (build_call_factory(fails), 3000),
    "Failing once, then retried": (build_call_factory(fails_once, max_attempts=2, backoff=0), 3000),
    "prefetch=False": (build_call_factory(echo, prefetch=False), 2000),
    "Async, waiting 20 ms, with a concurrency limit of 100": (
        build_call_factory(calls_api, concurrency_limit=100),
        3000,
    ),
}


def measure_drain(kind):
    make, count = KINDS[kind]
    for size in (count // 5, count):
        enqueue_many(map(make, range(size)))
        start = time.time()
        duration = harness.wait_until_finished() - start
    return count / duration


def measure_drain_on(label, *flags, **options):
    with harness.run_worker(*flags, **options):
        yield f"Plain, {label}", measure_drain("Plain"), PER_SECOND


def run():
    with harness.run_worker("--local", "--all-queues"):
        for kind in KINDS:
            yield kind, measure_drain(kind), PER_SECOND
    yield from measure_drain_on("logging each start and end", settings={"LOGGING": LOG_ALL})
    with harness.run_worker():
        yield from measure_drain_on("two workers")
    yield from measure_drain_on("--threads", "--local", "--threads")
    yield from measure_drain_on("--sync", "--sync")
    with closing(Cluster()) as cluster:
        cluster.start_head(num_cpus=os.cpu_count())
        options = build_worker_options(cluster, TASK_MODULES=[__name__])
        yield from measure_drain_on("on a cluster", f"--cluster={cluster.address}", **options)
        yield from measure_drain_on("over ray://", f"--cluster={cluster.client_address}", **options)
