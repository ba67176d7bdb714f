"""Workers that cannot reach the database, and a database that has lost their claims."""

import time
from contextlib import closing

import pytest
from django.db import connection

from django_ray import with_options
from django_ray.models import TaskExecution, Worker
from django_ray.queue import claim, complete, task_updates
from tests.app.tasks import add, echo, held
from tests.support.faults import DatabaseRole, Failover
from tests.support.processes import is_running
from tests.support.rows import get_endings, get_row, wait_for_value
from tests.support.waiting import wait_until

LEASE = 3
exclusive = with_options(held, concurrency_limit=1)


@pytest.mark.postgres
def test_exclusive_task_of_a_refused_worker_stops_before_its_rerun(start_worker, create_latch):
    login, started = DatabaseRole("refused_worker"), create_latch()
    start_worker("--local", LEASE=LEASE, env={"DATABASE_URL": login.url})
    result = exclusive.enqueue(started.path)
    ((first_pid, _),) = started.wait_for_starts()
    start_worker("--sync", LEASE=LEASE).ready()
    login.refuse()
    started.wait_for_starts(2)
    assert not is_running(first_pid) or started.finished_pids() == [first_pid]
    started.open()
    assert (wait_for_value(result), get_endings(result)) == (
        "released",
        ["worker_lost", "succeeded"],
    )


@pytest.mark.postgres
def test_paused_pooler_stops_only_exclusive_tasks(pgbouncer, start_worker, create_latch):
    options = {"LEASE": LEASE, "env": {"DATABASE_URL": pgbouncer.url}}
    start_worker("--local", **options)
    plain, limited = create_latch(), create_latch()
    results = held.enqueue(plain.path), exclusive.enqueue(limited.path)
    plain.wait_for_starts(), limited.wait_for_starts()
    start_worker("--sync", "--queue=other", **options).ready()
    pgbouncer.pause()
    resume_at = time.monotonic() + LEASE + 3
    wait_until(lambda: limited.finished_pids() and time.monotonic() > resume_at)
    pgbouncer.resume()
    limited.wait_for_starts(2)
    plain.open(), limited.open()
    assert [(wait_for_value(each), get_endings(each)) for each in results] == [
        ("released", ["succeeded"]),
        ("released", ["interrupted", "succeeded"]),
    ]


@pytest.mark.postgres
def test_failover_neither_misattributes_nor_overlaps(postgres_server, start_worker, create_latch):
    with closing(Failover(postgres_server)) as failover:
        worker = start_worker("--local", LEASE=LEASE).ready()
        claimed_late, lost = create_latch(), create_latch()
        kept = with_options(exclusive, limit_key="kept").using(queue_name="other")
        kept = kept.enqueue(claimed_late.path)
        failover.start_replica()
        TaskExecution.objects.update(queue_name="default")
        lost_result = held.enqueue(lost.path)
        ((first_pid, _),), _ = claimed_late.wait_for_starts(), lost.wait_for_starts()
        lost_id = get_row(lost_result).pk
        failover.promote_replica()

        with connection.cursor() as cursor:
            cursor.execute("SELECT setval('django_ray_task_id_seq', %s, false)", [lost_id])
        successor = add.enqueue(1, 2)
        TaskExecution.objects.update(queue_name="default")
        lost.open()
        assert (wait_for_value(successor), get_row(successor).pk) == (3, lost_id)
        claimed_late.wait_for_starts(2)
        assert not is_running(first_pid)
        claimed_late.open()
        assert (wait_for_value(kept), Worker.objects.get().state) == ("released", "RUNNING")
        worker.kill()


def test_no_write_reaches_another_task_with_the_same_id(db):
    result = echo.enqueue()
    (stale,) = claim.claim_tasks(7, ["default"], "", claim.ClaimCapacity(1, 1))
    stale.token += 1
    before = TaskExecution.objects.values().get()
    assert not task_updates.save_checkpoint(stale, "1", is_new=True)
    assert not task_updates.save_reports([(stale, "{}", "{}")])
    task_updates.mark_stopping([stale], "timeout")
    complete.complete_claims(
        [(stale, stale.build_outcome("SUCCEEDED", ending="succeeded", result="1"))]
    )
    assert (TaskExecution.objects.values().get(), get_endings(result)) == (before, [])
