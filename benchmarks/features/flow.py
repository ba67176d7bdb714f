"""Limited, fair and ordered work, as ratios to plain work on the same worker."""

import statistics
import time
from collections import Counter

from django.tasks import task

from benchmarks import harness
from django_ray import call, enqueue_many, wait_result, with_options
from django_ray.models import TaskAttempt
from tests.support.waiting import wait_until

BACKLOG, ROUNDS, RUNNERS = 100_000, 3, 4
TASK_SECONDS = 0.02


@task
def get_start_time(tenant=0, seconds=0):
    started_at = time.time()
    if seconds:
        time.sleep(seconds)
    return started_at


def get_tenant(tenant, seconds=0):
    return tenant


def build_variant(**options):
    return with_options(get_start_time, **options)


# The task, the number of keys and the number of calls.
KINDS = {
    "Plain": (get_start_time, 1, 30_000),
    "100 keys, concurrency_limit=5": (
        build_variant(concurrency_limit=5, limit_key=get_tenant),
        100,
        20_000,
    ),
    "One key, concurrency_limit=1": (build_variant(concurrency_limit=1), 1, 10_000),
    "5,000 keys, concurrency_limit=1": (
        build_variant(concurrency_limit=1, limit_key=get_tenant),
        5000,
        10_000,
    ),
    "10 fairness keys": (build_variant(fairness_key=get_tenant), 10, 20_000),
    "5,000 fairness keys": (build_variant(fairness_key=get_tenant), 5000, 20_000),
    "100 ordered keys": (build_variant(ordered=True, limit_key=get_tenant), 100, 4000),
    "A rate limit that is not reached": (build_variant(rate_limit="100000/s"), 1, 5000),
}


def measure_rate(variant, key_count, count):
    enqueue_many(call(variant, number % key_count) for number in range(count))
    started_at = time.time()
    return count / (harness.wait_until_finished() - started_at)


def measure_drains():
    measure_rate(get_start_time, 1, 10_000)
    rounds = [{label: measure_rate(*kind) for label, kind in KINDS.items()} for _ in range(ROUNDS)]
    yield "Plain", statistics.median(rates["Plain"] for rates in rounds), "tasks/s"
    for label in list(KINDS)[1:]:
        yield label, statistics.median(100 * rates[label] / rates["Plain"] for rates in rounds), "%"


def measure_waits(variant, label, count=40, interval=0.05):
    waits = []
    for number in range(count):
        time.sleep(interval)
        enqueued_at = time.time()
        waits.append(wait_result(variant.enqueue(f"{label} {number}")).return_value - enqueued_at)
    yield f"{label}: enqueue to start, median", 1000 * statistics.median(waits), "ms"
    yield f"{label}: enqueue to start, slowest", 1000 * max(waits), "ms"


def measure_blocked_keys():
    yield from measure_waits(get_start_time, "Idle")
    hourly = build_variant(rate_limit="1/h", limit_key=get_tenant)
    enqueue_many(call(hourly, tenant) for tenant in range(BACKLOG))
    yield from measure_waits(hourly.using(priority=10), f"Priority 10 while {BACKLOG:,} keys start")
    harness.wait_until_finished()
    enqueue_many(call(hourly, tenant) for tenant in range(BACKLOG))
    wait_until(lambda: not harness.execute_sql("SELECT 1 FROM django_ray_limit_wakeup LIMIT 1"))
    yield from measure_waits(hourly, f"A new key beside {BACKLOG:,} blocked")


def get_run_seconds(since):
    rows = harness.execute_sql(
        """SELECT fairness_key, sum(date_part('epoch', a.finished_at - a.started_at))
        FROM django_ray_attempt a JOIN django_ray_task t ON t.id = task_id
        WHERE a.started_at > to_timestamp(%s) GROUP BY 1""",
        since,
    )
    return Counter(dict(rows))


def measure_fair_shares():
    fair = build_variant(fairness_key=get_tenant)
    enqueue_many([call(with_options(fair, fairness_weight=3), "big", TASK_SECONDS)] * BACKLOG)
    wait_until(lambda: len(TaskAttempt.objects.values("runner").distinct()) == RUNNERS)
    started_at = time.time()
    time.sleep(3)
    yield (
        "A lone tenant's use of the runners",
        100 * get_run_seconds(started_at)["big"] / RUNNERS / (time.time() - started_at),
        "%",
    )
    yield from measure_waits(fair, f"A new tenant behind {BACKLOG:,} tasks of 20 ms")
    enqueue_many([call(fair, "other", 3 * TASK_SECONDS)] * 1000)
    started_at = time.time()
    time.sleep(8)
    seconds = get_run_seconds(started_at)
    yield (
        "Run time at weights 3 and 1, with tasks of 20 and 60 ms",
        seconds["big"] / seconds["other"],
        "to 1",
    )


def run():
    with harness.run_worker():
        yield from measure_drains()
    harness.truncate_tables()
    with harness.run_worker():
        yield from measure_blocked_keys()
    harness.truncate_tables()
    with harness.run_worker("--local", f"--concurrency={RUNNERS}"):
        yield from measure_fair_shares()
