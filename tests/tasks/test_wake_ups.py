"""Which enqueues wake the workers."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_ray.db import notifications
from django_ray.utils import clock
from tests.app.tasks import echo

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


@pytest.mark.parametrize(
    ("milliseconds", "woken_at"),
    [
        ([0, 3, 6, 9], [0, 3, 6, 9]),
        ([0.75 * step for step in range(16)], [0, 10.5]),
        ([0, 0.5, 4, 4.5], [0, 4]),
        # The clock moves backwards.
        ([0, -5000], [0, -5000]),
    ],
)
def test_only_a_burst_shares_a_wake_up(monkeypatch, milliseconds, woken_at):
    monkeypatch.setattr(notifications, "_topic_times", {})
    seen = []
    for at in milliseconds:
        monkeypatch.setattr(clock, "now", lambda at=at: 1e9 + at / 1000)
        with CaptureQueriesContext(connection) as queries:
            echo.enqueue()
        seen += [at for query in queries if "pg_notify" in query["sql"]]
    assert seen == woken_at
