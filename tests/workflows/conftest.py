import pytest

from tests.workflows import tasks


@pytest.fixture(autouse=True)
def reset_task_state():
    yield
    tasks.graph_builders.clear()
    tasks.failing_values.clear()
