"""Stopping a run in bounded transactions, and without waiting for locked rows."""

import pytest
from django.db import connection

from django_ray import child, fan_out, sleep, step
from django_ray.models import CancelRequest, TaskExecution
from django_ray.operations import cancel, find_task, runs
from django_ray.queue import complete, task_updates, transitions
from django_ray.testing import advance_clock, drain
from tests.app.tasks import echo, fail
from tests.payloads.support import open_transaction
from tests.workflows import tasks
from tests.workflows.helpers import (
    claim_step,
    claim_tasks,
    drain_and_get_row,
    drain_and_get_value,
    get_node_states,
    get_notes,
    get_step_row,
    register_graph,
    run_attempts,
    run_tasks,
    start_graph,
)
from tests.workflows.tasks import flexible, note, undo

pytestmark = pytest.mark.django_db

ROW_LIMIT = 30


@pytest.fixture
def small_transactions(monkeypatch):
    monkeypatch.setattr("django_ray.workflows.engine.stop_requests.ROWS_PER_TRANSACTION", ROW_LIMIT)


def count_unfinished():
    return TaskExecution.objects.filter(finished_at=None).count()


def start_children(child_count, item_count):
    """Return a run whose children have all queued their items, none of which has run."""
    inner = register_graph(lambda: fan_out(note, range(item_count)))
    run = start_graph(lambda: [step(fail), fan_out(flexible, [inner] * child_count)], tasks.hurried)
    failing = claim_step("fail")
    while TaskExecution.objects.filter(name=note.module_path).count() < child_count * item_count:
        assert run_tasks()
    return run, failing


def stop_run(run, failing, cause):
    if cause == "cancel":
        assert "cancelling" in runs.cancel_run(run.id).message
    elif cause == "deadline":
        advance_clock("61m")
        transitions.expire_overdue_tasks()
    complete.complete_claims(run_attempts(failing))


def test_cancel_of_a_large_run_returns_before_its_items_are_cancelled():
    run = start_graph(lambda: fan_out(note, range(2500)))
    run_tasks()
    runs.cancel_run(run.id)
    assert count_unfinished() >= 1500
    while transitions.expire_overdue_tasks():
        pass
    assert (find_task(run.id).state, count_unfinished()) == ("CANCELLED", 0)


@pytest.mark.parametrize("cause", ["cancel", "deadline", "failure"])
def test_each_transaction_ends_a_bounded_number_of_rows(small_transactions, cause):
    run, failing = start_children(4, 40)
    stop_run(run, failing, cause)
    assert runs.inspect_run(run.id).deadline_at is None
    assert (before := count_unfinished()) > 100
    while transitions.expire_overdue_tasks():
        assert before - (before := count_unfinished()) <= ROW_LIMIT + 4
        assert runs.count_stranded() == 0
    assert (before, find_task(run.id).state) == (0, "CANCELLED" if cause == "cancel" else "FAILED")
    items = TaskExecution.objects.filter(name=note.module_path)
    assert {item.reason for item in items} == {"deadline" if cause == "deadline" else None}


@pytest.mark.parametrize("cause", ["cancel", "deadline", "failure"])
def test_no_step_starts_while_a_stop_is_pending(small_transactions, cause):
    run, failing = start_children(4, 40)
    stop_run(run, failing, cause)
    unrelated = echo.enqueue(1)
    assert [claim.public_id for claim in run_tasks(9)] == [unrelated.id]
    assert (bool(drain_and_get_row(run).finished_at), get_notes()) == (True, [])


def test_run_can_be_retried_after_a_stop_in_many_transactions(small_transactions):
    run = start_graph(lambda: fan_out(echo, range(70)))
    run_tasks()
    runs.cancel_run(run.id)
    while transitions.expire_overdue_tasks():
        pass
    runs.retry_run(run.id)
    assert drain_and_get_value(run) == list(range(70))


@pytest.mark.parametrize("cause", ["cancel", "deadline"])
def test_child_that_the_stop_has_not_reached_does_not_succeed(small_transactions, cause):
    inner = register_graph(lambda: step(note, "paid").named("charge").compensate(undo))
    run = start_graph(
        lambda: [[sleep("2h") for _ in range(70)], child(flexible, inner)], tasks.hurried
    )
    charging = claim_step("charge")
    stop_run(run, [], cause)
    assert (get_step_row("flexible").phase, get_step_row("charge").state) == ("open", "CANCELLING")
    complete.complete_claims(run_attempts(charging))
    assert drain_and_get_row(run).finished_at
    assert get_notes() == ["paid", "undo paid"]
    assert get_step_row("charge").reason == ("deadline" if cause == "deadline" else None)


def test_child_of_a_failing_run_does_not_succeed_before_the_stop_reaches_it(small_transactions):
    inner = register_graph(lambda: step(note, "paid").named("charge").compensate(undo))
    run = start_graph(
        lambda: [step(fail), [sleep("2h") for _ in range(70)], child(flexible, inner)]
    )
    failing, charging = claim_step("fail"), claim_step("charge")
    complete.complete_claims(run_attempts(failing))
    complete.complete_claims(run_attempts(charging))
    assert (drain_and_get_row(run).state, get_notes()) == ("FAILED", ["paid", "undo paid"])


def lock_task(pk):
    return lambda: TaskExecution.objects.select_for_update().get(pk=pk)


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
class TestLockedRows:
    @pytest.fixture(autouse=True)
    def fail_on_long_wait(self, transactional_db):
        with connection.cursor() as cursor:
            cursor.execute("SET lock_timeout = '5s'")
        yield
        connection.close()

    def test_step_that_holds_its_checkpoint_is_asked_to_stop(self):
        run = start_graph(lambda: [step(note, "paid").compensate(undo), sleep("1h")])
        (claim,) = claim_tasks()
        with open_transaction(lambda: task_updates.save_checkpoint(claim, "1", is_new=True)):
            assert "cancelling" in runs.cancel_run(run.id).message
            assert get_node_states(run) == {"note": "RUNNING", "sleep": "CANCELLED"}
            assert CancelRequest.objects.filter(task=claim.id).exists()
        complete.complete_claims(run_attempts([claim]))
        assert (drain_and_get_row(run).state, get_notes()) == ("CANCELLED", ["paid", "undo paid"])
        runs.retry_run(run.id)
        assert drain_and_get_value(run, advance="61m") == ["paid", None]

    def test_locked_queued_step_is_cancelled_once_it_is_free(self):
        run = start_graph(lambda: [step(note, 1), step(note, 2)])
        with open_transaction(lock_task(get_step_row("note").pk)):
            assert "cancelling" in runs.cancel_run(run.id).message
            drain(advance=1)
            assert get_node_states(run) == {"note": "QUEUED", "note_2": "CANCELLED"}
        advance_clock(1)
        assert (drain_and_get_row(run).state, get_notes()) == ("CANCELLED", [])

    @pytest.mark.parametrize("operation", [cancel, runs.cancel_run])
    def test_locked_run_gets_a_cancel_request(self, operation):
        run = start_graph(lambda: step(note, 1))
        with open_transaction(lock_task(find_task(run.id).pk)):
            assert "cancelling" in operation(run.id).message
            assert claim_tasks() == []
        assert (drain_and_get_row(run).state, get_notes()) == ("CANCELLED", [])

    def test_run_with_a_cancel_request_does_not_succeed(self):
        run = start_graph(lambda: step(note, "paid").compensate(undo))
        charging = claim_tasks()
        with open_transaction(lambda: runs.pause(run.id)):
            runs.cancel_run(run.id)
        complete.complete_claims(run_attempts(charging))
        assert (drain_and_get_row(run).state, get_notes()) == ("CANCELLED", ["paid", "undo paid"])

    def test_locked_run_does_not_delay_the_timers_of_others(self):
        locked, other = start_graph(lambda: sleep(5)), start_graph(lambda: sleep(5))
        with open_transaction(lambda: runs.pause(locked.id), commit=False):
            drain(advance=6)
            assert (find_task(locked.id).state, find_task(other.id).state) == (
                "WAITING",
                "SUCCEEDED",
            )
        assert drain_and_get_row(locked).state == "SUCCEEDED"
