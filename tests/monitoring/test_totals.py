import pytest
from django.db import connection

from django_ray import states
from django_ray.monitoring import task_counts
from django_ray.operations.metrics import TaskTotals, totals
from tests.monitoring.support import store_tasks

pytestmark = pytest.mark.django_db

STATES = states.get_values(states.State)


def test_empty_table_has_zero_counts():
    assert totals() == TaskTotals(dict.fromkeys(STATES, 0), frozenset())


def test_every_task_is_counted_once():
    expected = {state: count for count, state in enumerate(STATES, 1)}
    for state, count in expected.items():
        store_tasks(count, state)
    for hold in ("deferred", "limited", "paused"):
        store_tasks(10, hold=hold)
    assert totals() == TaskTotals(expected | {"QUEUED": 31}, frozenset())


def test_large_counts_are_estimated_and_small_counts_are_exact(monkeypatch):
    monkeypatch.setattr(task_counts, "EXACT_BELOW", 20)
    monkeypatch.setattr(task_counts, "SAMPLED_ROWS", 100)
    if connection.vendor == "postgresql":
        # A sample would miss these few rows among the empty pages that other tests leave.
        connection.cursor().execute("TRUNCATE django_ray_task")
    store_tasks(400, "SUCCEEDED")
    store_tasks(1, "CANCELLED")
    result = totals()
    assert result.states["SUCCEEDED"] == pytest.approx(400, rel=0.05)
    assert (result.states["CANCELLED"], result.estimated) == (1, {"SUCCEEDED"})
