"""Fan-outs and chains, beside Celery's canvas and DBOS. BENCHMARK_WORKFLOW_PEERS picks which."""

import json
import os
import statistics
import threading
import time
from contextlib import contextmanager, suppress

import psutil
from django.tasks import task

from benchmarks import harness
from django_ray import call, enqueue_many, fan_out, step, wait_result, workflow

ITEMS, CHAINS, LENGTH, LONG = 10_000, 200, 10, 100
PROGRAM = "benchmarks.peers.workflows"
# One probe of a partial index, so that polling barely slows the worker.
UNFINISHED = """SELECT id FROM django_ray_task WHERE state = 'WAITING' AND phase IS NOT NULL
    ORDER BY id DESC LIMIT 1"""
PROCESSES = str(os.cpu_count())


@task
def increment(number):
    return number + 1


@task
def total(numbers):
    return sum(numbers)


@task
def moment():
    return time.time()


@workflow
def spread(items):
    return step(total, fan_out(increment, range(items)))


@workflow
def chained(length):
    number = 0
    for _ in range(length):
        number = step(increment, number)
    return number


def time_runs(start_runs, expected):
    """Return the seconds from before the first start until the caller sees every run finished."""
    started_at = time.perf_counter()
    runs = start_runs()
    while harness.execute_sql(UNFINISHED):
        time.sleep(0.005)
    duration = time.perf_counter() - started_at
    assert [wait_result(run, timeout=0.1).return_value for run in runs] == [expected] * len(runs)
    return duration


def time_fan_out(items):
    return time_runs(lambda: [spread.start(items)], items * (items + 1) // 2)


def time_chains(count, length):
    return time_runs(lambda: [chained.start(length) for _ in range(count)], length)


def time_bulk_chains(count, length):
    return time_runs(lambda: enqueue_many([call(chained, length)] * count), length)


def measure_idle_latency():
    time.sleep(0.05)
    sent = time.time()
    return wait_result(moment.enqueue(), timeout=60).return_value - sent


@contextmanager
def track_peak_memory(process):
    """Yields a list that ends up holding the most megabytes that any one process of ours took."""
    peak, done = [0], threading.Event()
    ours = [psutil.Process(process.pid), *process.descendants()]

    def watch():
        while not done.wait(0.2 if peak[0] else 0):
            with suppress(psutil.NoSuchProcess):
                peak[0] = max(peak[0], *(each.memory_info().rss / 1e6 for each in ours))

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


def run_on_celery(*sizes):
    worker = ("-m", "celery", "-A", PROGRAM, "worker", "--concurrency", PROCESSES)
    with harness.run_redis() as url, harness.start_peer(*worker, REDIS_URL=url) as process:
        process.wait_for_output("[queues]")
        return harness.run_peer("-m", PROGRAM, "celery", *sizes, REDIS_URL=url)


def run_on_dbos(*sizes):
    return harness.run_peer(
        "-m", PROGRAM, "dbos", *sizes, DATABASE_URL=harness.create_database("dbos")
    )


def run():
    with harness.run_worker("--local", f"--concurrency={PROCESSES}") as process:
        time_fan_out(10), time_chains(4, 3)
        latency = statistics.median(measure_idle_latency() for _ in range(21))
        yield "idle enqueue to start", latency * 1e3, "ms"
        step_seconds = statistics.median(time_chains(1, LONG) for _ in range(3)) / LONG
        yield f"one chain of {LONG} steps, a step", step_seconds * 1e3, "ms"
        yield "  as a multiple of enqueue to start", step_seconds / latency, "times"
        ours = {
            key: statistics.median(measure(CHAINS, LENGTH) for _ in range(3))
            for key, measure in (("chains", time_chains), ("bulk", time_bulk_chains))
        }
        yield f"{CHAINS} chains of {LENGTH} steps, each with start()", ours["chains"], "s"
        yield f"{CHAINS} chains of {LENGTH} steps, with enqueue_many", ours["bulk"], "s"
        duration = {}
        for items in (ITEMS, 10 * ITEMS):
            with track_peak_memory(process) as peak:
                duration[items] = time_fan_out(items)
            yield f"a fan-out of {items:,} with a join", duration[items], "s"
            yield "  the largest process meanwhile", peak[0], "MB"
        yield "  ten times the items take", duration[10 * ITEMS] / duration[ITEMS], "times as long"
        ours["fan_out"] = duration[ITEMS]

    chosen = os.environ.get("BENCHMARK_WORKFLOW_PEERS", "celery,dbos").lower().split(",")
    labels = {"fan_out": f"a fan-out of {ITEMS:,}", "chains": f"{CHAINS} chains of {LENGTH}"}
    for peer, measure in (("DBOS", run_on_dbos), ("Celery", run_on_celery)):
        if peer.lower() in chosen:
            theirs = json.loads(measure(*map(str, (ITEMS, CHAINS, LENGTH))).splitlines()[-1])
            for key, label in labels.items():
                yield f"{peer}: {label}", theirs[key], "s"
                yield "  our time as a share of that", ours[key] / theirs[key], "times"
            yield "  the same, with enqueue_many", ours["bulk"] / theirs["chains"], "times"
