"""Burn rates, series and a scrape, with two million tasks stored."""

import statistics
import time

from django.test import Client, override_settings

from benchmarks import harness
from django_ray.monitoring import rollups
from django_ray.operations import metrics, slo

TASKS, BACKLOG, DAYS = 2_000_000, 100_000, 4
# Every minute, 20 tasks on 4 queues each end in 5 ways.
KINDS = 100
UNAGGREGATED_ROWS = 5000


def store_tasks():
    harness.execute_sql(
        """INSERT INTO django_ray_task (token, name, queue_name, state, input, enqueued_at, due_at,
            finished_at)
        SELECT n, 'shop.tasks.job' || n %% 20, 'queue' || n %% 4, state, '[[1],{}]', now(), now(),
            CASE WHEN state <> 'QUEUED' THEN now() END
        FROM generate_series(1, %s) AS n, LATERAL (SELECT CASE WHEN n > %s THEN 'QUEUED'
            WHEN n %% 199 = 0 THEN 'FAILED' ELSE 'SUCCEEDED' END AS state) AS chosen""",
        TASKS,
        TASKS - BACKLOG,
    )


def add_attempt_counts(minutes):
    harness.execute_sql(
        """INSERT INTO django_ray_tally (at, queue_name, name, worker_id, ending, state, bucket,
            count, run_seconds, wait_seconds)
        SELECT now() - ago * interval '1 minute', 'queue' || n %% 4, 'shop.tasks.job' || n %% 20,
            n %% 8, lower(state), state, n / 20 + n %% 5, 4, 0.1, 0.1
        FROM generate_series(%s, 0, -1) AS ago, generate_series(0, %s) AS n,
            LATERAL (SELECT CASE WHEN n < 20 THEN 'FAILED'
                ELSE 'SUCCEEDED' END AS state) AS chosen""",
        minutes - 1,
        KINDS - 1,
    )


def measure_median_ms(function):
    """Return the median of five runs of `function`, including its Python code."""
    times = []
    for _ in range(5):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def scrape_metrics():
    with override_settings(DJANGO_RAY={"METRICS_TOKEN": "token"}):
        response = Client().get("/ray/metrics/", headers={"Authorization": "Bearer token"})
    assert response.status_code == 200


def run():
    store_tasks()
    add_attempt_counts(DAYS * 24 * 60)
    started, aggregated_count = time.perf_counter(), 0
    while count := rollups.aggregate_attempt_counts():
        aggregated_count += count
    yield "tallies folded", aggregated_count / (time.perf_counter() - started), "rows/s"
    while rollups.delete_expired_rollups():
        pass
    harness.execute_sql("VACUUM ANALYZE")
    add_attempt_counts(UNAGGREGATED_ROWS // KINDS)
    yield "slo status", measure_median_ms(slo.slo_status), "ms"
    yield "metrics scrape", measure_median_ms(scrape_metrics), "ms"
    yield "totals by state", measure_median_ms(metrics.totals), "ms"
    yield "series of 24 hours", measure_median_ms(lambda: metrics.series("24h")), "ms"
    yield (
        "activity of each task, 3 days",
        measure_median_ms(lambda: metrics.activity_by_task("3d")),
        "ms",
    )
    error = metrics.totals().states["SUCCEEDED"] / (TASKS - BACKLOG - (TASKS - BACKLOG) // 199) - 1
    yield "error of the sampled total", abs(error) * 100, "%"
