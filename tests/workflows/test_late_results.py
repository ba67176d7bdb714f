"""Steps that return normally after a cancel or a deadline has asked them to stop."""

import pytest

from django_ray import child, fan_out, step, wait_result
from django_ray.models import TaskExecution
from django_ray.operations import cancel, runs
from django_ray.queue import complete, transitions
from django_ray.runtime import outcomes
from django_ray.states import StopReason
from django_ray.testing import advance_clock
from tests.app.tasks import echo, fail
from tests.workflows import tasks
from tests.workflows.helpers import (
    claim_step,
    drain_and_get_row,
    drain_and_get_value,
    get_notes,
    get_step_row,
    register_graph,
    run_attempts,
    run_tasks,
    start_graph,
)
from tests.workflows.tasks import flexible, note, undo

pytestmark = pytest.mark.django_db


def charge():
    return step(note, "paid").named("charge")


def charge_with_refund():
    return charge().compensate(undo)


def pass_deadline(run):
    advance_clock("61m")
    transitions.expire_overdue_tasks()


@pytest.fixture(params=["cancel", "deadline"])
def stop_during(request):
    """Start a run, and stop it while the named step runs. That step then returns normally."""

    def start_and_stop(build_graph, name="charge"):
        run = start_graph(build_graph, tasks.hurried)
        running = claim_step(name)
        runs.cancel_run(run.id) if request.param == "cancel" else pass_deadline(run)
        complete.complete_claims(run_attempts(running))
        assert (
            drain_and_get_row(run).state
            == {"cancel": "CANCELLED", "deadline": "FAILED"}[request.param]
        )
        return run

    return start_and_stop


def test_step_is_compensated_and_runs_again_on_retry(stop_during):
    run = stop_during(charge_with_refund)
    assert get_notes() == ["paid", "undo paid"]
    runs.retry_run(run.id)
    assert (drain_and_get_value(run), get_notes()) == ("paid", ["paid", "undo paid", "paid"])


def test_step_without_compensation_keeps_its_result_on_retry(stop_during):
    run = stop_during(lambda: step(note, [charge()]))
    runs.retry_run(run.id)
    assert (drain_and_get_value(run), get_notes()) == (["paid"], ["paid", "['paid']"])


def test_step_whose_compensation_failed_does_not_run_again(stop_during):
    tasks.failing_values.add("undo paid")
    run = stop_during(charge_with_refund)
    runs.retry_run(run.id)
    assert (drain_and_get_value(run), get_notes()) == ("paid", ["paid", "undo paid"])


def test_fan_out_compensation_receives_the_item(stop_during):
    stop_during(lambda: fan_out(note, ["a", "b"]).compensate(undo), "note[0]")
    assert get_notes() == ["a", "undo ['a', None]"]


def test_step_of_a_child_is_compensated(stop_during):
    stop_during(lambda: child(flexible, register_graph(charge_with_refund)))
    assert get_notes() == ["paid", "undo paid"]


@pytest.mark.parametrize("last_step", [charge, charge_with_refund])
def test_child_whose_last_step_returns_is_compensated_once_as_a_whole(stop_during, last_step):
    inner = register_graph(lambda: {"receipt": last_step()})
    run = stop_during(lambda: child(flexible, inner).compensate(undo))
    assert get_notes() == ["paid", "undo {'receipt': 'paid'}"]
    runs.retry_run(run.id)
    assert (drain_and_get_value(run), get_notes()[2:]) == ({"receipt": "paid"}, ["paid"])


def test_incomplete_child_compensates_only_its_own_steps(stop_during):
    inner = register_graph(lambda: step(note, charge_with_refund()))
    stop_during(lambda: child(flexible, inner).compensate(echo))
    assert get_notes() == ["paid", "undo paid"]
    assert not TaskExecution.objects.filter(node="flexible[compensate]").exists()


def test_nested_results_reach_the_outermost_compensation(stop_during):
    inner = register_graph(lambda: fan_out(note, ["a"]))
    stop_during(lambda: fan_out(flexible, [inner]).compensate(undo), "note[0]")
    assert get_notes() == ["a", "undo [['a']]"]


def test_tolerated_item_that_was_cancelled_is_compensated():
    def build_graph():
        items = fan_out(note, ["a", "b"], max_failures=1).compensate(undo)
        return step(fail, items)

    run = start_graph(build_graph)
    running = claim_step("note[0]")
    cancel(get_step_row("note[0]").pk)
    complete.complete_claims(run_attempts(running))
    assert drain_and_get_row(run).error == "fail failed: ValueError: [None, 'b']"
    assert get_notes() == ["a", "b", "undo ['a', 'b']"]


def test_child_that_is_building_its_result_is_compensated():
    inner = register_graph(lambda: [charge(), step(echo, "x" * 20_000)])
    run = start_graph(lambda: child(flexible, inner).named("inner").compensate(echo))
    run_tasks(), run_tasks(2)
    assert get_step_row("inner").phase == "closing"
    runs.cancel_run(run.id)
    drain_and_get_row(run)
    assert get_step_row("inner[compensate]").result.startswith('["paid","xxx')


def test_killed_step_is_not_compensated_and_runs_again():
    run = start_graph(charge_with_refund)
    (running,) = claim_step("charge")
    runs.cancel_run(run.id)
    complete.complete_claims(
        [(running, outcomes.build_stopped_outcome(running, StopReason.USER)[0])]
    )
    assert (drain_and_get_row(run).state, get_notes()) == ("CANCELLED", [])
    runs.retry_run(run.id)
    assert (drain_and_get_value(run), get_notes()) == ("paid", ["paid"])


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("mode", ["--sync", pytest.param("--local", marks=pytest.mark.ray)])
def test_worker_compensates_a_step_that_saw_the_cancel_and_returned(
    start_worker, create_latch, mode
):
    start_worker(mode, TASK_MODULES=[tasks.__name__])
    charging = create_latch()
    run = tasks.refundable.start(charging.path)
    charging.wait_for_starts()
    runs.cancel_run(run.id)
    wait_result(run, timeout=60)
    assert get_notes() == ["paid", "undo paid"]
