"""Transactions, routers and time zones."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_ray import call, enqueue_many, with_options
from django_ray.models import TaskExecution
from django_ray.testing import drain
from django_ray.utils import clock
from tests.app.models import Note
from tests.app.tasks import echo, succeed_on
from tests.support.processes import run_manage_command


@pytest.mark.django_db(transaction=True)
@pytest.mark.urls("tests.tasks.urls")
def test_task_commits_or_rolls_back_with_its_row_under_atomic_requests(client, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    with pytest.raises(RuntimeError):
        client.post("/raise/")
    assert (Note.objects.count(), TaskExecution.objects.count()) == (0, 0)
    result = echo.get_result(client.post("/commit/").text)
    assert result.args == [Note.objects.get().pk]


@pytest.mark.django_db
def test_savepoint_rolls_back_only_its_own_tasks():
    kept = echo.enqueue()
    with transaction.atomic():
        enqueue_many([call(echo, 1), call(echo, "x" * 300_000)])
        transaction.set_rollback(True)
    assert [row.public_id for row in TaskExecution.objects.all()] == [kept.id]


def test_with_a_router_everything_uses_the_write_alias(start_worker):
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    keys = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")
    queue = {key: connection.settings_dict[key] for key in keys}
    routed = {
        "DATABASES": {"default": empty, "replica": empty, "queue": queue},
        "DATABASE_ROUTERS": ["tests.tasks.routed.Router"],
    }
    script = "from tests.tasks.routed import exercise_all_queries; exercise_all_queries()"
    done = run_manage_command("shell", "--verbosity=0", "-c", script, settings=routed)
    assert done.returncode == 0, done.stderr

    worker = start_worker("--sync", "--burst", settings=routed)
    assert worker.wait() == 0
    assert succeed_on.get_result(done.stdout).return_value == 3
    assert "django_ray.W001" in worker.output
    assert "no such table" not in worker.output


@pytest.fixture(params=["America/New_York", "Asia/Kolkata"])
def naive_zone(request, settings, db):
    settings.USE_TZ, settings.TIME_ZONE = False, request.param
    return ZoneInfo(request.param)


def test_without_use_tz_times_are_local_and_deferral_is_on_time(naive_zone, run_until_finished):
    now = datetime.now(naive_zone).replace(tzinfo=None)
    when = (datetime.now(UTC) + timedelta(hours=1)).astimezone(naive_zone).replace(tzinfo=None)
    result = echo.using(run_after=when).enqueue()
    stored = echo.get_result(result.id)
    assert stored.task.run_after == when
    assert now <= result.enqueued_at < now + timedelta(minutes=1)
    assert abs(stored.enqueued_at - result.enqueued_at) <= timedelta(microseconds=1)
    assert run_until_finished(result, advance="59m").status == "READY"
    run_until_finished(result, advance="61s")
    assert when <= result.started_at <= result.finished_at < when + timedelta(minutes=1)


def test_without_use_tz_a_retry_waits_real_time_across_a_clock_change(
    naive_zone, run_until_finished
):
    # In New York, 01:30 comes twice on this night.
    first_half_past_one = datetime(2037, 11, 1, 5, 30, tzinfo=UTC)
    clock.offset = first_half_past_one.timestamp() - clock.now()
    result = run_until_finished(with_options(succeed_on, backoff="1h").enqueue(2))
    assert run_until_finished(result, advance="59m").attempts == 1
    assert run_until_finished(result, advance="61s").return_value == 2


def test_without_use_tz_an_aware_run_after_keeps_its_instant(naive_zone):
    when = datetime(2040, 7, 1, 12, tzinfo=ZoneInfo("Asia/Tokyo"))
    stored = echo.get_result(echo.using(run_after=when).enqueue().id)
    assert stored.task.run_after.replace(tzinfo=naive_zone) == when


@pytest.mark.django_db
def test_indexed_columns_of_a_plain_task_come_first_in_its_row():
    with connection.cursor() as cursor:
        columns = connection.introspection.get_table_description(cursor, "django_ray_task")
    leading = {column.name for column in columns[:10]}
    assert {"state", "hold", "queue_name", "pool", "priority", "name", "finished_at"} <= leading


@pytest.mark.django_db
def test_results_cost_two_queries_however_many_there_are(django_assert_num_queries):
    once = with_options(echo, unique_key=True, unique_for="1h")
    first = enqueue_many(call(once, number) for number in range(20))
    drain()
    with django_assert_num_queries(2):
        assert echo.get_result(first[3].id).return_value == 3
    with CaptureQueriesContext(connection) as queries:
        again = enqueue_many(call(once, number) for number in range(20))
    assert [(each.return_value, each.attempts) for each in again] == [(n, 1) for n in range(20)]
    assert sum("django_ray_attempt" in query["sql"] for query in queries) == 1
