import itertools
import os
from collections import Counter
from contextlib import closing

import pytest
from django.db import connection, transaction
from django.test import TransactionTestCase

from django_ray.utils import clock
from tests.support import postgres
from tests.support.pgbouncer import PgBouncer
from tests.support.processes import WorkerProcess
from tests.support.waiting import FileLatch

#: A test that uses one of these fixtures gets the marker.
FIXTURE_MARKERS = {
    "start_worker": "process",
    "cluster": "ray",
    "own_cluster": "ray",
    "page": "browser",
    "s3_url": "process",
}
SLOW_MARKERS = ("soak", "ray", "process", "browser")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Mark tests by their fixtures, and start slow files first so that processes end together."""
    for item in items:
        for fixture in FIXTURE_MARKERS.keys() & item.fixturenames:
            item.add_marker(FIXTURE_MARKERS[fixture])
        # A cluster is slow to start, so one process runs all the tests that share it.
        group = "cluster" if "cluster" in item.fixturenames else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))
    yield
    slow_counts = Counter(
        item.path for item in items if any(map(item.get_closest_marker, SLOW_MARKERS))
    )
    if os.environ.get("PYTEST_XDIST_WORKER"):
        items.sort(
            key=lambda item: (
                not (item.get_closest_marker("soak") or "cluster" in item.fixturenames),
                -slow_counts[item.path],
                item.path,
            )
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape lone surrogates in captured output, which pytest-xdist cannot transmit."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


def pytest_runtest_setup(item):
    for marker, vendor in (("postgres", "postgresql"), ("sqlite", "sqlite")):
        if item.get_closest_marker(marker) and connection.vendor != vendor:
            pytest.skip(f"needs {vendor}")


@pytest.fixture(scope="session", autouse=True)
def flush_by_deleting():
    """Django truncates every table and recreates all permissions, which takes ten times as long."""

    def delete_rows(test_case):
        kept = {"auth_permission", "django_content_type"}
        tables = {*connection.introspection.django_table_names(True, include_views=False)} - kept
        with transaction.atomic(), connection.cursor() as cursor:
            for table in tables:
                cursor.execute(f"DELETE FROM {table}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransactionTestCase, "_fixture_teardown", delete_rows)
        yield


@pytest.fixture(autouse=True)
def real_time():
    yield
    clock.offset = 0.0


@pytest.fixture
def create_latch(tmp_path):
    """Creates latches for `tests.app.tasks.held` and its like."""
    numbers = itertools.count()
    return lambda: FileLatch(tmp_path / f"latch{next(numbers)}")


@pytest.fixture
def start_worker(transactional_db):
    """Starts `django_ray_worker` with flags, and DJANGO_RAY keys as keywords."""
    started = []

    def start(*flags, **options):
        started.append(WorkerProcess(*flags, **options))
        return started[-1]

    yield start
    for worker in started:
        print(worker.describe())
        worker.kill()


@pytest.fixture
def postgres_server():
    if "TEST_POSTGRES" not in os.environ:
        pytest.skip("needs a PostgreSQL server of the tests' own, which it may stop")
    server = postgres.Server(os.environ["TEST_POSTGRES"])
    yield server
    if not (server.directory / "data/postmaster.pid").exists():
        server.start()


@pytest.fixture
def pgbouncer(transactional_db):
    with closing(PgBouncer()) as pooler:
        yield pooler
