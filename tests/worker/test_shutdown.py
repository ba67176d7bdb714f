"""A drain requeues work: nothing is cancelled, counted as an attempt, or stored incomplete."""

import signal
import time

import pytest

from django_ray import with_options
from django_ray.models import Worker
from django_ray.testing import drain
from django_ray.worker.shutdown import FLUSH_TIMEOUT_SECONDS
from tests.app.tasks import add, held
from tests.support.processes import is_running
from tests.support.rows import get_endings, get_row, wait_for_finish, wait_for_value
from tests.support.waiting import wait_until
from tests.worker import tasks


def is_requeued_without_penalty(result):
    row = get_row(result)
    return (row.state, row.attempts, row.reclaims, row.stop_reason) == ("QUEUED", 0, 0, None)


@pytest.mark.once
def test_sigterm_to_process_group_drains_and_requeues(start_worker, create_latch):
    worker = start_worker("--local", "--shutdown-timeout=4s", CANCEL_GRACE=2)
    work = {
        "finishes": held,
        "stuck in C": tasks.holds_the_gil,
        "async": tasks.async_held,
        "checkpoints": tasks.checkpoints_for_deploys,
        "returns early": tasks.returns_half_done,
        "swallows": tasks.swallows_interrupts,
        "at most once": with_options(held, max_reclaims=0),
    }
    latches = {name: create_latch() for name in work}
    results = {name: task.enqueue(latches[name].path) for name, task in work.items()}
    pids = [each.wait_for_starts()[0][0] for each in latches.values()]
    descendants = worker.descendants()

    worker.send(signal.SIGTERM, group=True)
    worker.wait_for_output("Shutting down")
    late = add.enqueue(1, 2)
    latches["finishes"].open()
    assert wait_for_value(results.pop("finishes")) == "released"
    wait_until(lambda: get_row(results["stuck in C"]).state == "CANCELLING")
    assert get_row(results["stuck in C"]).stop_reason == "shutdown"
    assert worker.wait() == 143

    assert not any(map(is_running, [*pids, *(process.pid for process in descendants)]))
    assert get_row(late).execution_generation == 0
    assert wait_for_finish(results.pop("at most once")).reason == "reclaim_limit"
    assert {
        name: is_requeued_without_penalty(result) for name, result in results.items()
    } == dict.fromkeys(results, True)
    assert get_endings(results["checkpoints"]) == ["snoozed"]
    assert get_row(results["checkpoints"]).checkpoint == '"halfway"'
    assert (
        get_endings(results["returns early"]) == get_endings(results["swallows"]) == ["interrupted"]
    )
    assert Worker.objects.get().state == "STOPPED"


@pytest.mark.parametrize("mode", [pytest.param("--local", marks=pytest.mark.once), "--sync"])
def test_second_signal_ends_drain_immediately(start_worker, create_latch, mode):
    worker = start_worker(mode, "--shutdown-timeout=1h")
    running = create_latch()
    result = held.enqueue(running.path)
    running.wait_for_starts()
    wait_until(lambda: worker.send(signal.SIGINT) or is_requeued_without_penalty(result))
    assert worker.wait() in (130, -signal.SIGINT)
    running.open()
    drain()
    assert (wait_for_value(result), result.attempts) == ("released", 1)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_under_sync_running_work_finishes(start_worker, create_latch, number, code):
    worker = start_worker("--sync", "--shutdown-timeout=0")
    running = create_latch()
    result = held.enqueue(running.path)
    running.wait_for_starts()
    late = add.enqueue(1, 2)
    worker.send(number)
    # Past the deadline, and past the time that is then left for storing outcomes.
    late_enough = time.monotonic() + (FLUSH_TIMEOUT_SECONDS + 0.5) * (number == signal.SIGTERM)
    wait_until(lambda: time.monotonic() > late_enough)
    running.open()
    assert worker.wait() == code
    assert (get_row(result).state, get_row(late).execution_generation) == ("SUCCEEDED", 0)
