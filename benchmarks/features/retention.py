"""Purging finished tasks, some with megabyte results, and what a cleanup costs with none due."""

import time
from itertools import pairwise

import psutil
from django.test import override_settings

from benchmarks import harness
from django_ray.operations.deletion import purge
from django_ray.worker.periodic_jobs.retention import JOBS


def run():
    for count in (200_000, 2_000_000):
        harness.truncate_tables()
        add_finished(count)
        with override_settings(DJANGO_RAY={"RETENTION": "30d"}):
            started = time.perf_counter()
            assert not any(each.run() for each in JOBS)
            yield f"sweeps of {count:,} rows, none due", (time.perf_counter() - started) * 1e3, "ms"
        yield from time_purge(count)


def time_purge(count):
    process = psutil.Process()
    times, memory = [time.perf_counter()], [process.memory_info().rss]

    def note(_):
        times.append(time.perf_counter())
        memory.append(process.memory_info().rss)

    assert purge("1h", progress=note).count == count
    yield f"purge {count:,} rows", count / (times[-1] - times[0]), "rows/s"
    yield "  its longest batch", max(b - a for a, b in pairwise(times)) * 1e3, "ms"
    yield "  its growth in memory", (max(memory) - memory[0]) / 1e6, "MB"


def add_finished(count):
    harness.execute_sql(
        """WITH added AS (
            INSERT INTO django_ray_task (token, name, state, input, result, attempts, enqueued_at,
                due_at, finished_at)
            SELECT n, 'old', 'SUCCEEDED', '[[],{}]',
                CASE WHEN mod(n, 10000) = 0 THEN repeat('1', 1000000) ELSE 'null' END, 1, at, at, at
            FROM generate_series(1, %s) AS n, (SELECT now() - interval '1 day' AS at) AS yesterday
            RETURNING id, finished_at)
        INSERT INTO django_ray_attempt (task_id, execution_generation, number, ending, started_at,
            finished_at)
        SELECT id, 1, 1, 'succeeded', finished_at, finished_at FROM added""",
        count,
    )
