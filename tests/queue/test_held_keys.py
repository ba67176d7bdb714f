"""A user's open transaction that holds a unique key blocks no worker."""

import pytest
from django.db import connection, transaction

from django_ray import with_options
from django_ray.db import lock_timeout
from django_ray.models import TaskExecution
from django_ray.testing import drain
from tests.app.tasks import fail
from tests.queue.support import get_return_value, get_row, run_on_other_connection
from tests.queue.tasks import alert_once, alert_when_quiet, alerting

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


def drain_on_other_connection():
    return run_on_other_connection(lambda: drain(raise_errors=False))


def get_calls(handler):
    return TaskExecution.objects.filter(name=handler.module_path).order_by("pk")


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("inline_bytes", [10, 10_000])
def test_failure_is_recorded_and_its_handler_runs(settings, commits, inline_bytes):
    settings.DJANGO_RAY = {"MAX_INLINE_BYTES": inline_bytes}
    failing = with_options(fail, on_failure=alert_once).enqueue()
    with transaction.atomic():
        alert_once.enqueue({"id": "by hand"})
        assert drain_on_other_connection() == 2
        transaction.set_rollback(not commits)
    assert get_row(failing).state == "FAILED"
    drain()
    told = [alert_once.get_result(row.public_id).return_value for row in get_calls(alert_once)]
    assert told == ["by hand"] * commits + [failing.id]


def test_debounced_handler_follows_the_task_that_is_being_updated():
    first = alert_when_quiet.enqueue({"id": "first"})
    failing = with_options(fail, on_failure=alert_when_quiet).enqueue()
    with transaction.atomic():
        alert_when_quiet.enqueue({"id": "second"})
        assert drain_on_other_connection() == 1
    assert drain(advance="5m") == 2
    assert get_return_value(first) == "second"
    earlier, later = get_calls(alert_when_quiet)
    assert alert_when_quiet.get_result(later.public_id).return_value == failing.id
    assert later.started_at >= earlier.finished_at


def test_handler_is_still_a_duplicate_of_a_committed_task():
    with_options(fail, on_failure=alert_once).enqueue()
    alert_once.enqueue({"id": "by hand"})
    assert drain(raise_errors=False) == 2
    assert get_calls(alert_once).count() == 1


def test_step_is_deferred_and_leaves_its_run_unlocked():
    run = alerting.start()
    with transaction.atomic():
        alert_once.enqueue({"id": "by hand"})
        drain_on_other_connection()
        transaction.set_rollback(True)
    drain(advance="5s")
    assert get_return_value(run) == "step"


def test_lock_timeout_is_restored_for_later_statements():
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL lock_timeout = '7s'")
        with lock_timeout.limit_lock_wait(1):
            pass
        cursor.execute("SHOW lock_timeout")
        assert cursor.fetchone() == ("7s",)
