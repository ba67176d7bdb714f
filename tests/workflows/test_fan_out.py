import pytest

from django_ray import fan_out, step
from django_ray.models import TaskExecution
from django_ray.operations import cancel, list_dead_letters, runs
from django_ray.queue import complete
from tests.app.tasks import add, echo, succeed_on
from tests.workflows import tasks
from tests.workflows.helpers import (
    claim_tasks,
    drain_and_get_row,
    drain_and_get_value,
    get_node_states,
    get_notes,
    get_step_row,
    run_attempts,
    run_graph,
    run_tasks,
    start_graph,
)
from tests.workflows.tasks import fragile, square, total

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("items", [[], [0], [0, 1, 4]])
def test_join_runs_once_and_always_gets_a_list(items, limit):
    assert drain_and_get_value(tasks.squares.start(len(items), limit)) == sum(items)
    assert get_notes() == [f"total {items}"]


def test_result_order_is_independent_of_completion_order():
    run = start_graph(lambda: fan_out(add, range(5), kwargs={"b": step(echo, 10)}))
    run_tasks(), run_tasks()
    for completed in reversed(run_attempts(claim_tasks(5))):
        complete.complete_claims([completed])
    assert drain_and_get_value(run) == [10, 11, 12, 13, 14]
    assert list(get_node_states(run))[1:4] == ["add", "add[0]", "add[1]"]


def test_batch_size_passes_lists_to_task():
    assert run_graph(lambda: fan_out(total, range(5), batch_size=2)) == [1, 5, 4]


def test_limit_is_enforced_as_items_end_or_are_cancelled():
    run = start_graph(lambda: fan_out(square, range(7), limit=3, max_failures=1))
    run_tasks()
    first = claim_tasks(9)
    cancel(get_step_row("square[6]").pk)
    assert (len(first), claim_tasks(9)) == (3, [])
    complete.complete_claims(run_attempts(first[:2]))
    second = claim_tasks(9)
    assert len(second) == 2
    complete.complete_claims(run_attempts(first[2:] + second))
    assert drain_and_get_value(run) == [0, 1, 4, 9, 16, 25, None]


def test_items_retry_independently():
    assert run_graph(lambda: fan_out(succeed_on, [1, 3, 1])) == [1, 3, 1]
    items = TaskExecution.objects.filter(kind="item").order_by("position")
    assert [item.attempts for item in items] == [1, 3, 1]


@pytest.mark.parametrize("allowed", [1, "25%", " 25.0 % "])
def test_tolerated_failures_give_none_and_stay_dead_letters(allowed):
    def build_graph():
        squared = fan_out(square, [1, -1, 2, 3], max_failures=allowed)
        return [squared, step(echo, squared.failures)]

    results, (failure,) = run_graph(build_graph, raise_errors=False)
    assert results == [1, None, 4, 9]
    (dead_letter,) = list_dead_letters().items
    assert failure == {
        "index": 1,
        "id": dead_letter.public_id,
        "reason": "permanent",
        "error": "PermanentError: negative",
    }


def test_exceeding_max_failures_stops_fan_out_and_retry_keeps_results():
    tasks.failing_values |= {1, 2}
    run = start_graph(lambda: step(total, fan_out(fragile, range(5), max_failures="20%", limit=1)))
    assert drain_and_get_row(run).error == "fragile[1] failed: ValueError: 1 is broken"
    assert get_notes() == ["0", "1", "2"]
    tasks.failing_values.clear()
    runs.retry_run(run.id)
    assert drain_and_get_value(run) == 10
    assert get_notes()[3:] == ["1", "2", "3", "4", "total [0, 1, 2, 3, 4]"]


def test_one_item_can_be_retried():
    tasks.failing_values |= {0, 1}
    run = start_graph(lambda: fan_out(fragile, range(3)))
    run_tasks(), run_tasks(2)
    tasks.failing_values.clear()
    runs.retry_run(run.id, "fragile[1]")
    assert drain_and_get_row(run).error == "fragile[0] failed: ValueError: 0 is broken"
    runs.retry_run(run.id, "fragile[0]")
    assert drain_and_get_value(run) == [0, 1, 2]
    assert get_notes() == ["0", "1", "1", "2", "0"]


def test_completed_items_of_a_failed_fan_out_are_compensated():
    tasks.failing_values.add(2)
    run = start_graph(lambda: fan_out(fragile, [1, 2, 3]).compensate(tasks.undo))
    drain_and_get_row(run)
    tasks.failing_values.clear()
    runs.retry_run(run.id)
    assert drain_and_get_value(run) == [1, 2, 3]
    assert get_notes() == ["1", "2", "undo [1, None, None]", "1", "2", "3"]


def test_results_that_are_too_large_together_fail_the_node(settings):
    settings.DJANGO_RAY = {"MAX_PAYLOAD_BYTES": 1000, "MAX_INLINE_BYTES": 1000}
    run = start_graph(lambda: fan_out(tasks.numbers, [200, 200]))
    assert "MAX_PAYLOAD_BYTES is 1,000" in drain_and_get_row(run).error
