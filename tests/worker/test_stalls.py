"""The worker's components when the database or the log stream blocks."""

import os
import threading
import time
from types import SimpleNamespace

import pytest
from django.db import OperationalError, connection

from django_ray.db import notifications
from django_ray.executors.ray_core import log_writer
from django_ray.executors.sync import SyncExecutor
from django_ray.queue import workers
from django_ray.supervision.protocol import RunnerOutput
from django_ray.worker import poller
from django_ray.worker.loop import WorkerLoop
from django_ray.worker.worker_config import WorkerConfig
from tests.app.tasks import add
from tests.support.rows import get_row, wait_for_value
from tests.support.waiting import wait_until


@pytest.mark.postgres
@pytest.mark.parametrize(("failure_seconds", "expected_times"), [(0, [0, 1, 2]), (5, [0, 50, 100])])
def test_listener_reconnects_use_at_most_a_tenth_of_the_time(
    db, monkeypatch, failure_seconds, expected_times
):
    now, attempt_times, connect = 0, [], notifications.Listener.__init__

    def connect_on_third_attempt(listener):
        nonlocal now
        attempt_times.append(now)
        if len(attempt_times) < 3:
            now += failure_seconds
            raise OperationalError
        connect(listener)

    monkeypatch.setattr(poller, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(notifications.Listener, "__init__", connect_on_third_attempt)
    queue_poller = poller.Poller(WorkerConfig())
    while now < 200:
        descriptor = queue_poller.fileno()
        now += 0.25
    queue_poller.close()
    assert (attempt_times, descriptor is not None) == (expected_times, True)


@pytest.mark.once
def test_unread_log_does_not_block_and_marks_dropped_output(monkeypatch):
    monkeypatch.setattr(log_writer, "MAX_QUEUED_CHUNKS", 10)
    lines = [b"%04d" % number * 1000 + b"\n" for number in range(1000)]
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb") as log, open(write_fd, "w") as stream:
        monkeypatch.setattr(log_writer, "sys", SimpleNamespace(stdout=stream, stderr=stream))
        writer = log_writer.LogWriter()
        for line in lines:
            writer.write(RunnerOutput(1, line))
        received = []
        threading.Thread(target=received.extend, args=(log,), daemon=True).start()
        wait_until(lambda: writer.write(RunnerOutput(1, b"later\n")) or b"later\n" in received)
        writer.close(timeout=60)
    kept = [line for line in received if line in lines]
    assert kept == sorted(kept) and kept[0] == lines[0] and len(kept) < len(lines)
    assert received[received.index(b"later\n") - 1] == log_writer.DROPPED_NOTICE


@pytest.mark.once
def test_worker_with_blocked_heartbeat_claims_nothing(transactional_db, settings, monkeypatch):
    settings.DJANGO_RAY = {"LEASE": 1}
    unblocked, send_heartbeat, polls = threading.Event(), workers.send_heartbeat, []
    monkeypatch.setattr(
        workers, "send_heartbeat", lambda *a, **k: unblocked.wait(60) and send_heartbeat(*a, **k)
    )
    config = WorkerConfig(
        maintains=False, poll_max_interval=0.1, on_poll=lambda: polls.append(None)
    )
    loop = WorkerLoop(config, SyncExecutor())
    thread = threading.Thread(target=lambda: loop.run() or connection.close())
    thread.start()
    try:
        wait_until(lambda: polls)
        unhealthy_at = time.monotonic() + 0.5
        wait_until(lambda: time.monotonic() > unhealthy_at)
        result = add.enqueue(1, 2)
        polls.clear()
        wait_until(lambda: len(polls) > 2)
        assert get_row(result).execution_generation == 0
        unblocked.set()
        assert wait_for_value(result) == 3
    finally:
        unblocked.set()
        loop.request_stop()
        thread.join()
