"""Statements read few rows of a large table, whatever its statistics say."""

import pytest
from django.db import connection

from django_ray import db, operations, send_signal, with_options
from django_ray.models import TaskExecution
from django_ray.queue import task_updates
from django_ray.retention import task_retention
from django_ray.testing import advance_clock, drain
from django_ray.worker.periodic_jobs.retention import JOBS
from tests.app.tasks import echo
from tests.payloads import flows
from tests.payloads.support import LARGE, add_finished, claim_one, get_pk

pytestmark = pytest.mark.django_db

ROWS = 10_000


def count_rows_read(work):
    """Of the task table. SQLite only counts instructions, and takes at least four for a row."""
    if connection.vendor == "sqlite":
        ticks = []
        connection.connection.set_progress_handler(lambda: ticks.append(1), 4)
        work()
        connection.connection.set_progress_handler(None, 0)
        return len(ticks)
    counter = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
        WHERE relname = 'django_ray_task'"""
    before = db.run_query(counter)[0][0]
    work()
    return db.run_query(counter)[0][0] - before


@pytest.mark.parametrize("analyzed", ["empty", "full"])
def test_cleanup_deletions_and_reports_do_not_scan(small_rows, configure, monkeypatch, analyzed):
    configure(RETENTION="30d")
    monkeypatch.setattr(task_retention, "SCAN_WINDOW_ROWS", 50)
    add_finished(100)
    operations.purge(0)
    db.run_query("ANALYZE django_ray_task")
    add_finished(ROWS)
    TaskExecution.objects.update(retention=86400)
    run, large = flows.approved.start(LARGE), with_options(echo, retention="1h").enqueue(LARGE)
    send_signal(run.id, "approval", None)
    drain()
    echo.enqueue()
    claim = claim_one()
    if analyzed == "full":
        db.run_query("ANALYZE django_ray_task")
    advance_clock("2h")
    work = {
        "reports": lambda: task_updates.save_reports([(claim, "{}", None)]),
        "stopping": lambda: task_updates.mark_stopping([claim], "timeout"),
        "retry": lambda: operations.find_purged_inputs([get_pk(run), get_pk(large)]),
        "inputs": lambda: operations.purge_inputs(0, delete=True),
        "sweeps": lambda: [each.run() for each in JOBS],
        "run": lambda: operations.delete_tasks([get_pk(run)]),
    }
    counts = {name: count_rows_read(each) for name, each in work.items()}
    assert {name: count for name, count in counts.items() if count > ROWS / 2} == {}
    assert TaskExecution.objects.count() == ROWS + 1
