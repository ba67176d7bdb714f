import pytest

from django_ray.testing import drain
from tests.payloads.conftest import configure, files, s3, s3_url, small_rows, use_storage  # noqa: F401
from tests.values import tasks


@pytest.fixture(autouse=True)
def clear_received():
    tasks.received.clear()


@pytest.fixture
def run_task(db):
    """Return a function that runs all due tasks, and returns its argument, refreshed."""

    def run(result, raise_errors=True):
        drain(raise_errors=raise_errors)
        result.refresh()
        return result

    return run
