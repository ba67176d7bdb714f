"""Workers die, freeze and lose the database."""

import signal
import subprocess
import time
from datetime import timedelta

import psycopg
import pytest
from django.db import connection
from django.db.models import F

from django_ray import call, enqueue_many, operations, with_options
from django_ray.executors.sync import SyncExecutor
from django_ray.models import TaskAttempt, TaskExecution, Worker
from django_ray.queue import claim, workers
from django_ray.testing import drain
from django_ray.worker import recovery
from django_ray.worker.worker_config import WorkerConfig
from tests.app.tasks import add, echo, held, write_note
from tests.support.processes import is_running
from tests.support.rows import get_endings, get_row, wait_for_all, wait_for_finish, wait_for_value
from tests.support.waiting import wait_until
from tests.worker import tasks

NEVER = 3600


def wait_for_heartbeats(count):
    """Wait until the newest worker has sent this many more heartbeats."""
    newest = Worker.objects.order_by("-pk").values_list("heartbeat_at", flat=True)
    seen = set()
    wait_until(lambda: seen.add(newest.first()) or len(seen) > count)


def create_dead_worker(count):
    pk = workers.register_worker(hostname="gone", pid=1, mode="local", concurrency=10, lease=20)
    claim.claim_tasks(pk, ["default"], "", claim.ClaimCapacity(count, count))
    Worker.objects.filter(pk=pk).update(state="DEAD", stopped_at=F("started_at") - timedelta(1))
    return workers.Peer(pk, "DEAD", "local", "", True, False)


@pytest.mark.postgres
def test_task_of_killed_worker_is_reclaimed_before_lease_expires(start_worker, create_latch):
    first, running = start_worker("--local", LEASE=NEVER), create_latch()
    result = tasks.holds_the_gil.enqueue(running.path)
    ((runner, _),) = running.wait_for_starts()
    start_worker("--sync").ready()
    first.send(signal.SIGKILL)
    running.wait_for_starts(2)
    assert not is_running(runner)
    row = get_row(result)
    assert (get_endings(result), row.attempts, row.reclaims) == (["worker_lost"], 0, 0)


def test_paused_worker_keeps_its_task_for_a_lease(start_worker, create_latch):
    first, running = start_worker("--sync", LEASE=NEVER), create_latch()
    result = held.enqueue(running.path)
    running.wait_for_starts()
    start_worker("--sync").ready()
    wait_until(lambda: Worker.objects.earliest("pk").status)
    first.send(signal.SIGSTOP)
    if connection.vendor == "postgresql":
        wait_for_heartbeats(4)
    first.send(signal.SIGCONT)
    running.open()
    assert (wait_for_value(result), len(running.starts())) == ("released", 1)


@pytest.mark.postgres
def test_worker_suspended_past_lease_overwrites_nothing_and_registers_again(
    start_worker, create_latch
):
    first, running = start_worker("--local", LEASE=3), create_latch()
    result = tasks.thread_of.enqueue(running.path)
    ((runner, _),) = running.wait_for_starts()
    second = start_worker("--sync").ready()
    first.send(signal.SIGSTOP)
    running.wait_for_starts(2)
    wait_until(lambda: not is_running(runner))
    running.open()
    assert wait_for_value(result)[0] == second.pid
    second.stop()

    first.send(signal.SIGCONT)
    first.wait_for_output("was declared dead")
    assert wait_for_value(add.enqueue(1, 2)) == 3
    assert (wait_for_value(result)[0], get_endings(result)) == (
        second.pid,
        ["worker_lost", "succeeded"],
    )
    states = Worker.objects.filter(pid=first.pid).order_by("pk").values_list("state", flat=True)
    assert list(states) == ["DEAD", "RUNNING"]


@pytest.mark.sqlite
def test_on_sqlite_the_lease_recovers_a_killed_workers_task(start_worker, create_latch):
    first, running = start_worker("--sync", LEASE=2), create_latch()
    result = held.enqueue(running.path)
    running.wait_for_starts()
    first.kill()
    running.open()
    start_worker("--sync")
    assert (wait_for_value(result), get_endings(result)) == (
        "released",
        ["worker_lost", "succeeded"],
    )


@pytest.mark.sqlite
def test_worker_on_sqlite_waits_for_long_write_lock(start_worker, create_latch):
    both = [start_worker("--local", LEASE=4), start_worker("--sync", LEASE=4)]
    for worker in both:
        worker.ready()
    other, locking = create_latch(), create_latch()
    results = [held.enqueue(other.path)]
    other.wait_for_starts()
    results += [tasks.holds_a_write_lock.enqueue(locking.path)]
    locking.wait_for_starts()
    other.open()
    # Twice SQLite's busy timeout. The enqueue below waits through it, as a view's would.
    subprocess.Popen(["sh", "-c", 'sleep 10; touch "$0"', locking.path])
    results += enqueue_many(call(write_note, str(n)) for n in range(50))
    assert set(wait_for_all(results).values_list("state", "attempts")) == {("SUCCEEDED", 1)}
    assert TaskAttempt.objects.count() == len(results)
    assert [worker.state for worker in Worker.objects.all()] == ["RUNNING", "RUNNING"]


@pytest.mark.postgres
def test_outage_longer_than_the_lease_repeats_nothing(start_worker, postgres_server, create_latch):
    pooled = {"default": {**connection.settings_dict, "OPTIONS": {"pool": True}}}
    both = [start_worker("--local", LEASE=3, settings={"DATABASES": pooled}).ready()]
    ends_during, ends_after = create_latch(), create_latch()
    results = [held.enqueue(ends_during.path), held.enqueue(ends_after.path)]
    ends_during.wait_for_starts(), ends_after.wait_for_starts()
    both.append(
        start_worker("--sync", LEASE=3, POLL_INTERVAL=NEVER, POLL_MAX_INTERVAL=NEVER).ready()
    )

    postgres_server.stop("immediate")
    recovered_at = time.monotonic() + 5
    ends_during.open()
    wait_until(lambda: time.monotonic() > recovered_at)
    postgres_server.start()
    connection.close()

    for worker in both:
        worker.wait_for_output("The database is back")
    wait_for_heartbeats(6)
    ends_after.open()
    assert [get_endings(result) for result in results if wait_for_value(result)] == [
        ["succeeded"]
    ] * 2
    assert [worker.state for worker in Worker.objects.all()] == ["RUNNING", "RUNNING"]
    assert [worker.output.count("The database is unavailable") for worker in both] == [1, 1]
    both[0].stop()
    # This worker does not poll, so it must be listening again.
    assert wait_for_value(add.enqueue(1, 2)) == 3


@pytest.mark.postgres
def test_everything_works_through_pgbouncer(pgbouncer, start_worker, create_latch):
    options = {"env": {"DATABASE_URL": pgbouncer.url}, "LEASE": 4, "CANCEL_GRACE": 0}
    first = start_worker("--local", **options)
    limited = with_options(write_note, concurrency_limit=2)
    results = enqueue_many(call(limited if n % 20 == 0 else write_note, "x") for n in range(600))
    assert set(wait_for_all(results).values_list("state", "attempts")) == {("SUCCEEDED", 1)}

    cancelled, lost = create_latch(), create_latch()
    results = held.enqueue(cancelled.path), held.enqueue(lost.path)
    cancelled.wait_for_starts(), lost.wait_for_starts()
    operations.cancel(results[0].id)
    assert wait_for_finish(results[0]).state == "CANCELLED"
    assert Worker.objects.get().session_pid is None
    with psycopg.connect(pgbouncer.url, autocommit=True, prepare_threshold=None) as client:
        for _ in range(6):
            assert not client.execute("SELECT pg_listening_channels()").fetchall()

    start_worker("--sync", **options).ready()
    first.kill()
    lost.open()
    assert (wait_for_value(results[1]), get_endings(results[1])[0]) == ("released", "worker_lost")


def test_many_dead_workers_are_recovered_in_bounded_batches(db, monkeypatch):
    monkeypatch.setattr(recovery, "RECLAIM_BATCH_SIZE", 120)
    enqueue_many(call(echo) for _ in range(500))
    dead = [create_dead_worker(5) for _ in range(100)]
    counts = [recovery.recover_tasks(dead, 0, WorkerConfig(), SyncExecutor()) for _ in range(6)]
    assert counts == [120, 120, 120, 120, 20, 0]
    assert set(TaskExecution.objects.values_list("state", "attempts", "reclaims")) == {
        ("QUEUED", 0, 0)
    }
    assert TaskExecution.objects.values("due_at").distinct().count() > 100
    assert not Worker.objects.filter(reclaimed=False).exists()


def test_only_the_task_that_kills_whole_workers_is_quarantined(db):
    poison = with_options(echo, max_reclaims=1).enqueue("poison")
    other_results = [with_options(echo, max_reclaims=1).enqueue(n) for n in range(3)]
    while get_row(poison).state != "FAILED":
        TaskExecution.objects.filter(hold="deferred").update(hold="")
        recovery.recover_tasks([create_dead_worker(10)], 0, WorkerConfig(), SyncExecutor())
    drain(advance=1)
    assert (get_row(poison).reason, len(get_endings(poison))) == ("reclaim_limit", 4)
    assert [(get_row(each).state, get_row(each).reclaims) for each in other_results] == [
        ("SUCCEEDED", 0)
    ] * 3


def test_input_larger_than_claim_budget_is_claimed_alone(db, settings):
    settings.DJANGO_RAY = {"MAX_INLINE_BYTES": "10MiB"}
    large, _ = echo.enqueue("x" * 5_000_000), echo.enqueue()
    (claims,) = claim.claim_tasks(
        7, ["default"], "", claim.ClaimCapacity(1, 9, {echo.module_path: 0.01})
    )
    assert claims.public_id == large.id


def test_claim_whose_reply_was_lost_is_released(db):
    kept, orphaned = echo.enqueue(), echo.enqueue()
    claim.claim_tasks(7, ["default"], "", claim.ClaimCapacity(2, 2))
    recovery.release_orphaned_claims(7, [get_row(kept).pk], SyncExecutor())
    assert (get_row(kept).state, get_row(orphaned).state, get_endings(orphaned)) == (
        "RUNNING",
        "QUEUED",
        [],
    )
