import pytest

from tests.soak import checker, tasks
from tests.soak.harness import SoakHarness
from tests.support.rows import get_pk

pytestmark = [pytest.mark.postgres, pytest.mark.soak]


@pytest.mark.timeout(900)
def test_short_soak_meets_every_guarantee(transactional_db, tmp_path, postgres_server):
    with SoakHarness(tmp_path, postgres_server, seed=7, report=print) as harness:
        result = harness.run(5200, rounds=1)
    assert result.problems == []
    assert result.tasks >= 5200


def test_checker_fails_without_fencing(transactional_db, tmp_path):
    with SoakHarness(tmp_path, None, seed=7, on_ray=False, env={"SOAK_UNFENCED": "1"}) as harness:
        harness.occupy_workers(tasks.sleeps, 1.0)
        harness.inject_fault("suspend_past_lease")
        result = harness.check_results(timeout=20)
    assert any(
        "has the result of" in text or "attempts counted" in text for text in result.problems
    )


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("soak_task", "arguments", "problem"),
    [
        (tasks.limited, (), "7 tasks of"),
        (tasks.metered, (2,), "a cost of 14.0"),
        (tasks.ordered, ("a",), "started after task"),
    ],
)
def test_checker_detects_a_broken_limit(soak_task, arguments, problem):
    ids = [get_pk(soak_task.enqueue(*arguments)) for _ in range(7)]
    starts = {(pk, 1): [(0, index / 10)] for index, pk in enumerate(reversed(ids))}
    problems = checker.check_limits(starts, dict.fromkeys(starts, 1), [])
    assert any(problem in text for text in problems)
