"""Enqueuing, keys, limits, admission and schedules, each at two sizes."""

import statistics
import time

from django.db import connection, transaction
from django.tasks import task
from django.test import override_settings

from benchmarks import harness
from benchmarks.harness import time_call
from django_ray import call, enqueue_many, operations, options, wait_result, with_options
from django_ray.queue import claim
from django_ray.queue.snapshot import read_snapshot
from django_ray.schedules.scheduler import Scheduler
from django_ray.utils import clock

PER_SECOND = "tasks/s"


@task
def started(number=0):
    return time.time()


@task
@options(limit_key=lambda tenant: tenant, concurrency_limit=20)
def export(tenant):
    return time.time()


def measure_bulk_rate(task_object, count):
    return count / time_call(enqueue_many, (call(task_object, number) for number in range(count)))


def measure_single_rate(task_object, count=300):
    return 1 / statistics.median(
        time_call(task_object.enqueue, -number) for number in range(1, count)
    )


def bare_insert(number):
    connection.connection.execute(
        "INSERT INTO bare (input) VALUES (%s) RETURNING id", [str(number)]
    )


def bare_copy(count):
    with connection.connection.cursor().copy("COPY bare (input) FROM STDIN") as copy:
        for number in range(count):
            copy.write_row([str(number)])


def measure_enqueue():
    harness.execute_sql("CREATE TABLE bare (id bigserial PRIMARY KEY, input text)")
    bare = statistics.median(time_call(bare_insert, number) for number in range(300))
    yield "One bare INSERT", 1 / bare, "rows/s"
    yield "One enqueue", measure_single_rate(started), PER_SECOND
    for count in (10_000, 100_000):
        yield f"Bare COPY of {count:,}", count / time_call(bare_copy, count), "rows/s"
        yield f"enqueue_many of {count:,}", measure_bulk_rate(started, count), PER_SECOND
    harness.execute_sql("DROP TABLE bare")


def measure_keys():
    for count in (1000, 20_000):
        for name, extra in (("unique", {}), ("debounced", {"debounce": "1h"})):
            harness.truncate_tables()
            keyed = with_options(started, unique_key=True, **extra)
            yield f"{count:,} {name} tasks at once", measure_bulk_rate(keyed, count), PER_SECOND
            yield (
                f"{count:,} {name} duplicates at once",
                measure_bulk_rate(keyed, count),
                PER_SECOND,
            )
            yield f"One {name} task beside {count:,}", measure_single_rate(keyed), PER_SECOND


def measure_admission():
    admission_limits = {"rate_limit": "1000000/h", "max_backlog": 1_000_000}
    for count in (1000, 100_000):
        harness.truncate_tables()
        with override_settings(DJANGO_RAY={"ADMISSION": admission_limits}):
            measure_bulk_rate(started, count)
            yield f"One admitted enqueue after {count:,}", measure_single_rate(started), PER_SECOND


def measure_schedules():
    for count in (1000, 10_000):
        harness.truncate_tables()
        with transaction.atomic():
            for number in range(count):
                operations.save_schedule(f"tenant {number}", started, cron="@daily", args=[number])
        scheduler = Scheduler({}, str)
        yield f"A look at {count:,} schedules, none due", 1000 * time_call(scheduler.fire_due), "ms"
        clock.offset = 86400
        start = time.perf_counter()
        while scheduler.fire_due():
            pass
        clock.offset = 0
        yield f"Firing {count:,} due schedules", count / (time.perf_counter() - start), PER_SECOND


def measure_claims():
    def poll_and_claim():
        read_snapshot()
        claim.claim_tasks(0, ["default"], "", claim.ClaimCapacity(10, 10))

    add = """INSERT INTO django_ray_task (token, name, state, hold, enqueued_at, due_at,
        finished_at) SELECT 1, 'old', %s, %s, now(), now() + '1 day', %s
        FROM generate_series(1, %s)"""
    for finished in (0, 1_000_000):
        harness.truncate_tables()
        harness.execute_sql(add, "SUCCEEDED", "", clock.now_datetime(), finished)
        harness.execute_sql(add, "QUEUED", "deferred", None, finished // 10)
        measure_bulk_rate(started, 2000)
        cost = statistics.median(time_call(poll_and_claim) for _ in range(200))
        label = f"Look and claim beside {finished:,} finished and {finished // 10:,} future"
        yield label, 1000 * cost, "ms"


def measure_delay(tenant):
    result = export.enqueue(tenant)
    return wait_result(result, 60).return_value - result.enqueued_at.timestamp()


def measure_limits():
    harness.truncate_tables()
    with harness.run_worker("--local", "--concurrency=2"):
        for tenants in (1, 500):
            calls = [call(export, f"tenant {number % tenants}") for number in range(1000)]
            start = time.time()
            enqueue_many(calls)
            rate = len(calls) / (harness.wait_until_finished() - start)
            yield f"Drain of limited tasks, keys: {tenants:,}", rate, PER_SECOND
        # A limit of 1 leaves a runner free. One of 20 lets a tenant keep both busy.
        for backlog_size, limit in ((0, 1), (1000, 1), (100_000, 1), (1, 20)):
            enqueue_many(
                [call(with_options(export, concurrency_limit=limit), "big")] * backlog_size
            )
            delay = statistics.median(measure_delay(f"small {number}") for number in range(15))
            beside = (
                "100,000 that fill the worker" if limit > 1 else f"{backlog_size:,} limited tasks"
            )
            yield f"Another tenant's wait beside {beside}", 1000 * delay, "ms"


def run():
    for part in (
        measure_enqueue,
        measure_keys,
        measure_admission,
        measure_schedules,
        measure_claims,
        measure_limits,
    ):
        yield from part()
