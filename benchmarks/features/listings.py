"""Time in the database of each listing on two million tasks, and a purge beside live work."""

import io
import statistics
import time
import tracemalloc
from functools import partial
from unittest import mock

from django.core.management import call_command
from django.test import Client, override_settings

from benchmarks import harness, history
from django_ray import operations, wait_result
from tests.app.tasks import echo

ROWS = 2_000_000
COMMANDS = [
    "tasks list",
    f"tasks list --task {history.RARE_TASK}",
    "tasks list --queue unused",
    "tasks list --state succeeded",
    "tasks list --state succeeded --task shop.tasks.task_3 --queue mail --cursor 1000000",
    "tasks list --state queued --cursor 1000000",
    "tasks list --state running",
    "tasks list --state cancelled",
    "tasks list --key unused",
    "tasks list --since 1m",
    "tasks inflight",
    "tasks top",
    "dlq list",
    "dlq list --reason timeout",
    "dlq list --group",
    "workers list",
    "queues list",
    "schedules list",
    "locks list",
    "stats",
    "slo status",
    "doctor",
]
RUNS = 500_000
RUN_COMMANDS = [
    "runs list",
    "runs list --state failed",
    "runs list --state running",
    "runs list --state paused",
    "runs list --state cancelled",
    "runs list --workflow flow_3",
    "runs list --workflow flow_3 --state failed",
    "runs list --workflow rare",
]
# One in a hundred failed. The oldest are still waiting, and one of them is paused.
_RUNS = """
    INSERT INTO django_ray_task (token, name, queue_name, kind, state, phase, paused, members,
        remaining, input, enqueued_at, due_at, finished_at)
    SELECT n, 'shop.tasks.' || CASE WHEN n = 30 THEN 'rare' ELSE 'flow_' || n / 7 %% 10 END,
        'default', 'run',
        CASE WHEN open THEN 'WAITING' WHEN n %% 100 = 0 THEN 'FAILED' ELSE 'SUCCEEDED' END,
        'open', nullif(n = 1, false), 5, open::int, '[[],{}]', now(), now(),
        CASE WHEN NOT open THEN now() END
    FROM generate_series(1, %s) AS n, LATERAL (SELECT n <= 20 AS open) AS age"""


def measure_database_ms(function):
    """Return the median of three runs, including the driver's time to send and receive."""
    import psycopg

    durations, execute = [], psycopg.Cursor.execute

    def timed(*args, **kwargs):
        started_at = time.perf_counter()
        try:
            return execute(*args, **kwargs)
        finally:
            durations[-1] += time.perf_counter() - started_at

    with mock.patch.object(psycopg.Cursor, "execute", timed):
        for _ in range(3):
            durations.append(0.0)
            function()
    return statistics.median(durations) * 1000


def run():
    history.insert_history(ROWS)
    for queue in ("default", "mail", "reports"):
        # These tasks have no code, and doctor would rightly exit 1 because no worker serves them.
        operations.pause_queue(queue)
    yield from measure_commands(COMMANDS)
    with override_settings(DJANGO_RAY={"METRICS_TOKEN": "benchmark"}):
        yield "metrics scrape", measure_database_ms(scrape_metrics), "ms"
    with harness.run_worker("--sync", "--queue=live"):
        for older_than in ("717h", "687h"):
            yield from purge_beside_live_work(older_than)
    yield from measure_run_commands()


def measure_commands(lines, remark=""):
    for arguments in lines:
        command = partial(call_command, "django_ray", *arguments.split(), stdout=io.StringIO())
        yield arguments + remark, measure_database_ms(command), "ms"


def measure_run_commands():
    harness.execute_sql(_RUNS, RUNS)
    harness.execute_sql("VACUUM ANALYZE django_ray_task")
    yield from measure_commands(RUN_COMMANDS, f" ({RUNS:,} runs)")


def scrape_metrics():
    response = Client().get("/ray/metrics/", headers={"Authorization": "Bearer benchmark"})
    assert response.status_code == 200


def purge_beside_live_work(older_than):
    """One task is enqueued after each batch."""
    live = []
    tracemalloc.start()
    started_at = time.perf_counter()
    task = echo.using(queue_name="live")
    count = operations.purge(older_than, progress=lambda _: live.append(task.enqueue())).count
    duration, peak = time.perf_counter() - started_at, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    done = [wait_result(result, timeout=60) for result in live]
    waits = [(each.started_at - each.enqueued_at).total_seconds() for each in done]
    yield f"purge of {count:,}: rate", count / duration, "tasks/s"
    yield f"purge of {count:,}: peak of Python's memory", peak / 2**20, "MiB"
    yield f"purge of {count:,}: median wait of live tasks", statistics.median(waits) * 1000, "ms"
