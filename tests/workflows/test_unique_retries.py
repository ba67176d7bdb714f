"""Retrying a task or a run whose unique key a later call has held."""

import pytest

from django_ray import step, with_options
from django_ray.operations import OperationError, find_task, retry_task
from django_ray.testing import advance_clock, drain
from tests.workflows import tasks
from tests.workflows.helpers import drain_and_get_row, register_graph

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("kind", ["task", "run"])
def test_retry_is_rejected_only_within_unique_for(kind):
    callee, argument = tasks.fragile, "x"
    if kind == "run":
        callee, argument = tasks.flexible, register_graph(lambda: step(tasks.fragile, "x"))
    unique = with_options(callee, unique_key=True, unique_for="1h")
    tasks.failing_values.add("x")
    failed = unique.enqueue(argument)
    drain(raise_errors=False)
    tasks.failing_values.clear()
    assert drain_and_get_row(unique.enqueue(argument)).state == "SUCCEEDED"
    with pytest.raises(OperationError, match="holds its unique key"):
        retry_task(failed.id)
    advance_clock("3h")
    assert retry_task(failed.id)
    drain()
    assert find_task(failed.id).state == "SUCCEEDED"
    assert unique.enqueue(argument).id == failed.id
