"""The number of statements that workflow steps take, and the cost of those statements."""

from unittest.mock import Mock

import pytest

from django_ray import child, db, fan_out, first_of, send_signal, step, wait_for_signal
from django_ray.operations import find_task, runs
from django_ray.queue import complete, transitions
from django_ray.testing import advance_clock, drain
from django_ray.workflows.progress.publishing import publish_progress
from tests.app.tasks import echo
from tests.queue.test_costs import get_finished_columns, insert_rows, measure_cost
from tests.workflows import tasks
from tests.workflows.helpers import claim_tasks, run_attempts, run_tasks, start_graph

pytestmark = pytest.mark.django_db


@pytest.fixture
def statements(monkeypatch):
    seen = []
    for name in ("run_query", "execute_with_index_scans", "execute_prepared"):
        monkeypatch.setattr(db, name, Mock(wraps=getattr(db, name)))
        seen.append(getattr(db, name))
    return seen


@pytest.mark.postgres
def test_callers_transaction_keeps_its_planner_settings():
    before = db.run_query("SHOW ALL")
    send_signal(tasks.approved.start("order").id, "approval")
    assert db.run_query("SHOW ALL") == before


def count_completion_statements(count, mocks):
    claims = claim_tasks(count)
    before = sum(mock.call_count for mock in mocks)
    complete.complete_claims(run_attempts(claims))
    return len(claims), sum(mock.call_count for mock in mocks) - before


@pytest.mark.postgres
def test_completing_many_items_takes_three_statements(statements):
    start_graph(lambda: fan_out(echo, range(301)))
    run_tasks()
    assert count_completion_statements(300, statements) == (300, 3)


def test_small_values_pass_between_steps_without_system_task():
    run = start_graph(lambda: step(echo, step(echo, 1)))
    assert drain() == 2
    assert find_task(run.id).result == "1"


@pytest.mark.postgres
@pytest.mark.parametrize("chains", [1, 20])
def test_advancing_any_number_of_chains_takes_six_statements(chains, statements):
    for _ in range(chains):
        start_graph(lambda: step(echo, step(echo, 1)))
    assert count_completion_statements(chains, statements) == (chains, 6)


def test_long_branch_is_skipped_in_few_statements(statements):
    def build_graph():
        node = step(echo).when(step(echo, False))
        for _ in range(200):
            node = first_of(step(echo, node), step(echo).after(node))
        return first_of(node, step(echo, "other"))

    run = start_graph(build_graph)
    assert count_completion_statements(2, statements)[1] < 100
    assert find_task(run.id).result == '"other"'


def measure_costs():
    def build_graph():
        items = fan_out(echo, step(tasks.numbers, 3).compensate(echo), limit=2)
        return [child(tasks.doubled, items[0]), wait_for_signal("go")]

    started = []
    steps = {
        "start": lambda: started.append(start_graph(build_graph)),
        "first snapshot": publish_progress,
        "work": lambda: [run_tasks(9) for _ in range(5)],
        "next snapshot": publish_progress,
        "pause": lambda: (runs.pause(started[0].id), runs.resume(started[0].id)),
        "cancel": lambda: (runs.cancel_run(started[0].id), run_tasks()),
        "retry": lambda: runs.retry_run(started[0].id),
        "signal": lambda: runs.signal_run(started[0].id, "go"),
        "end": lambda: [run_tasks(9) for _ in range(9)],
        "expire": transitions.expire_overdue_tasks,
        "stranded": runs.count_stranded,
    }
    costs = {}
    for name, action in steps.items():
        with measure_cost() as measured:
            action()
        costs[name] = measured[0]
    assert runs.inspect_run(started[0].id).state == "completed"
    return costs


@pytest.mark.parametrize("statistics", ["of the empty table", "fresh"])
def test_work_does_not_grow_with_the_rows_of_other_runs(statistics):
    insert_rows(**get_finished_columns())
    db.run_query("DELETE FROM django_ray_task")
    db.run_query("ANALYZE")
    empty = measure_costs()
    insert_rows(**get_finished_columns(), kind="'item'", parent_id="-1", root_id="-1", position="n")
    insert_rows(state="'WAITING'", kind="'run'", parent_id="-2", root_id="-2", position="n")
    series = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 10000)"
    now = db.get_dialect().to_timestamp("1e9")
    for table, values in {
        'detail (run_id, step_id, "key", state, payload, digest, stamp, topology_version, '
        "detail_revision)": "'other', n, '', '', '', '', '', 1, 1",
        "run (run_id, task_id, attempt_number, execution_generation, created_at)": (
            f"'other' || n, -n, 1, 1, {now}"
        ),
        "event (run_id, at, event)": f"-n, {now}, ''",
    }.items():
        db.run_query(f"INSERT INTO django_ray_workflow_{table} {series} SELECT {values} FROM s")
    if statistics == "fresh":
        db.run_query("ANALYZE")
    full = measure_costs()
    assert {name: cost for name, cost in full.items() if cost > 3 * empty[name] + 200} == {}, empty


@pytest.mark.once
def test_recently_started_run_is_not_published():
    start_graph(lambda: wait_for_signal("go"))
    assert publish_progress(spare=60) == 0
    advance_clock(61)
    assert publish_progress(spare=60) == 1


@pytest.mark.postgres
def test_start_takes_three_statements(statements):
    start_graph(lambda: step(echo, step(echo, 1)))
    assert sum(each.call_count for each in statements) == 3
