"""A worker that was declared dead starts none of its remaining claims."""

import signal
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from django.db import OperationalError, connections

from django_ray import call, db, enqueue_many
from django_ray.executors.ray_core.autoscaler import RunnerConfig
from django_ray.executors.ray_core.executor import CoreExecutor
from django_ray.executors.ray_core.pool import RunnerHandle
from django_ray.queue import claim, workers
from django_ray.supervision import protocol
from django_ray.worker import heartbeat
from django_ray.worker.worker_config import WorkerConfig
from tests.app.tasks import add, echo, held
from tests.support.rows import get_endings, get_row, wait_for_value
from tests.support.waiting import wait_until

LEASE, ALIVE = 20, workers.HeartbeatResponse(None, {}, [], set(), 0, 0)
# The tables that a claim and a heartbeat write.
CLAIM_TABLE, HEARTBEAT_TABLE = "django_ray_task", "django_ray_worker"


def list_blocked_tables():
    rows = db.run_query(
        """SELECT relation::regclass::text FROM pg_locks
        WHERE mode = 'RowExclusiveLock' AND pg_blocking_pids(pid) <> '{}'"""
    )
    return {table for (table,) in rows}


def count_active_claims():
    return db.run_query(
        """SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE state = 'active'
        AND mode = 'RowExclusiveLock' AND relation = 'django_ray_task'::regclass"""
    )[0][0]


@pytest.mark.postgres
@pytest.mark.parametrize("blocked_tables", [{CLAIM_TABLE}, {CLAIM_TABLE, HEARTBEAT_TABLE}])
def test_claim_read_after_lease_expiry_starts_no_task(start_worker, create_latch, blocked_tables):
    def suspend_during_claim():
        """Return a task that the suspended worker has claimed without reading the reply."""
        latch = create_latch()
        latch.open()
        with closing(connections.create_connection("default")) as other, other.cursor() as cursor:
            cursor.execute("BEGIN; LOCK TABLE django_ray_worker")
            result = held.enqueue(latch.path)
            wait_until(lambda: blocked_tables <= list_blocked_tables())
            first.send(signal.SIGSTOP)
        wait_until(lambda: not count_active_claims())
        if get_row(result).state == "RUNNING":
            return result, latch
        # The claim reached its lock timeout first, or began before the enqueue.
        first.send(signal.SIGCONT)
        wait_for_value(result)
        return None

    first = start_worker("--local", LEASE=3)
    # Now the claim is prepared, so the server needs nothing more from the worker to finish one.
    assert wait_for_value(add.enqueue(1, 1)) == 2
    result, latch = wait_until(suspend_during_claim)
    second = start_worker("--sync")
    assert wait_for_value(result) == "released"
    assert get_endings(result) == ["worker_lost", "succeeded"]
    second.stop()

    first.send(signal.SIGCONT)
    first.wait_for_output("was declared dead")
    assert wait_for_value(add.enqueue(1, 2)) == 3
    assert [pid for pid, _ in latch.starts()] == [second.pid]


@pytest.mark.once
@pytest.mark.django_db
@pytest.mark.parametrize("is_declared_dead", [False, True])
@pytest.mark.parametrize(
    "message", [protocol.RunnerReport(1, returned=[1, 2]), protocol.ExitReport(1, [])]
)
def test_unstarted_claims_are_requeued_unless_worker_was_declared_dead(message, is_declared_dead):
    enqueue_many([call(echo), call(echo)])
    claims = claim.claim_tasks(7, ["default"], "", claim.ClaimCapacity(2, 2))
    executor = CoreExecutor(None, RunnerConfig(concurrency=2))
    pool = executor._autoscaler.get_pool("")
    runner = executor._autoscaler.runners[1] = RunnerHandle(1, pool, name="ready")
    pool.runners.append(runner)
    runner.assign_claims(1, claims)
    if is_declared_dead:
        executor.abandon_claims()
    executor._handle_message(message)
    assert list(pool.pending_claims) == ([] if is_declared_dead else claims)


@pytest.mark.once
@pytest.mark.parametrize(
    ("idle_seconds", "reply", "reply_seconds", "is_healthy"),
    [
        (LEASE + 1, ALIVE, 0, True),
        (LEASE + 1, OperationalError(), 0, False),
        (LEASE + 1, None, 0, False),
        (1, ALIVE, LEASE + 1, False),
    ],
)
def test_lease_counts_from_the_start_of_the_last_successful_heartbeat(
    settings, monkeypatch, idle_seconds, reply, reply_seconds, is_healthy
):
    settings.DJANGO_RAY = {"LEASE": LEASE}
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(heartbeat, "time", clock)

    def send_heartbeat(*args, **kwargs):
        clock.now += reply_seconds
        if isinstance(reply, Exception):
            raise reply
        return reply

    monkeypatch.setattr(workers, "send_heartbeat", send_heartbeat)
    monkeypatch.setattr(db, "shorten_busy_timeout", Mock())
    worker_heartbeat = heartbeat.Heartbeat(WorkerConfig(), Mock(), Mock(), wake=Mock())
    worker_heartbeat._thread = Mock()
    clock.now += idle_seconds
    worker_heartbeat._try_send_heartbeat()
    assert worker_heartbeat.is_healthy() == is_healthy
