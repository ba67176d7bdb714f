import pytest

from django_ray.models import TaskExecution
from django_ray.testing import drain
from tests.tasks import tasks


@pytest.fixture(autouse=True)
def nothing_seen():
    tasks.seen.clear()


@pytest.fixture
def run_until_finished(db):
    """Runs all that is due, and returns the result, refreshed."""

    def run(result, advance=None):
        drain(advance=advance, raise_errors=False)
        result.refresh()
        return result

    return run


@pytest.fixture
def get_task_row(db):
    return lambda result: TaskExecution.objects.get(pk=result.id.partition("-")[0])
