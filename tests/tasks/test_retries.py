from datetime import timedelta

import pytest
from django.utils import timezone

from django_ray import Retry, TaskExpired, with_options
from django_ray.conf import task_options
from django_ray.testing import advance_clock, drain
from tests.app.tasks import echo, fail, succeed_on
from tests.tasks import tasks
from tests.tasks.tasks import record, seen, throw

pytestmark = pytest.mark.django_db


def test_by_default_a_failure_is_not_repeated(run_until_finished, get_task_row):
    result = run_until_finished(throw.enqueue("value"))
    assert drain(advance="1d") == 0
    assert (seen, result.status, get_task_row(result).reason) == (["value"], "FAILED", "retryable")


def test_each_attempt_keeps_its_error(run_until_finished, get_task_row):
    result = run_until_finished(succeed_on.enqueue(3))
    assert (result.return_value, result.attempts) == (3, 3)
    assert [error.traceback.split()[-1] for error in result.errors] == ["1", "2"]
    assert result.started_at < result.last_attempted_at
    attempts = get_task_row(result).attempt_set.order_by("number").values_list("number", "ending")
    assert list(attempts) == [(1, "failed"), (2, "failed"), (3, "succeeded")]
    assert get_task_row(result).error is None


def test_task_fails_after_max_attempts(run_until_finished):
    result = run_until_finished(succeed_on.enqueue(4))
    assert (result.status, result.attempts, len(result.errors)) == ("FAILED", 3, 3)


@pytest.mark.parametrize("given", [{"backoff": 0}, {"retry_on": ValueError}])
def test_retry_options_imply_three_attempts(run_until_finished, given):
    result = with_options(fail, **given).enqueue()
    for _ in range(5):
        run_until_finished(result, advance="1h")
    assert (result.status, result.attempts) == ("FAILED", 3)


def test_default_backoff_doubles_from_two_seconds(run_until_finished, get_task_row):
    result = with_options(fail, max_attempts=4).enqueue()
    for nominal in (2, 4, 8):
        advance_clock(11)
        assert run_until_finished(result).status == "READY"
        row = get_task_row(result)
        wait = row.due_at - row.attempt_set.latest("number").finished_at
        assert nominal - 0.5 <= wait.total_seconds() <= nominal * 1.25 + 0.5


def test_default_backoff_is_jittered_and_at_most_an_hour():
    delays = {task_options.get_default_retry_delay(attempt) for attempt in (12, 13, 100, 10**6)}
    assert len(delays) == 4
    assert all(1800 < delay <= 3600 for delay in delays)


@pytest.mark.parametrize("backoff", [5400, 5400.0, "1h30m", " 90 min ", timedelta(minutes=90)])
def test_fixed_backoff(run_until_finished, backoff):
    result = run_until_finished(with_options(fail, backoff=backoff).enqueue())
    assert run_until_finished(result, advance="89m").attempts == 1
    assert run_until_finished(result, advance="61s").attempts == 2


def test_backoff_function_gets_the_attempt_and_the_exception(run_until_finished):
    result = run_until_finished(tasks.with_backoff_function.enqueue())
    assert run_until_finished(result, advance="1h").attempts == 2
    assert run_until_finished(result, advance="1h").attempts == 2
    assert run_until_finished(result, advance="1h").status == "FAILED"
    assert seen == [(1, "KeyError"), (2, "KeyError")]


def test_broken_backoff_function_loses_no_retry(run_until_finished, caplog):
    result = run_until_finished(tasks.with_broken_backoff.enqueue())
    assert run_until_finished(result, advance=3).attempts == 2
    assert "backoff function" in caplog.text


@pytest.mark.parametrize(
    ("kind", "rules", "attempts"),
    [
        ("connection", {"retry_on": OSError}, 3),
        ("key", {"retry_on": [OSError, LookupError]}, 3),
        ("value", {"retry_on": (OSError,)}, 1),
        ("value", {"never_retry_on": ValueError}, 1),
        ("key", {"never_retry_on": ValueError}, 3),
        ("connection", {"retry_on": OSError, "never_retry_on": ConnectionError}, 1),
        ("permanent", {"retry_on": Exception}, 1),
        ("keywords", {"retry_on": tasks.NeedsKeywords}, 3),
        ("lock", {"retry_on": tasks.HoldsALock}, 3),
        ("lock", {"never_retry_on": tasks.HoldsALock}, 1),
    ],
)
def test_which_exceptions_are_retried(run_until_finished, get_task_row, kind, rules, attempts):
    result = run_until_finished(with_options(throw, backoff=0, **rules).enqueue(kind))
    assert (result.status, len(seen)) == ("FAILED", attempts)
    assert get_task_row(result).reason == ("permanent" if attempts == 1 else "retryable")


def test_snooze_does_not_count_as_an_attempt(run_until_finished, get_task_row):
    result = run_until_finished(tasks.snooze.enqueue(3, "10m"))
    assert run_until_finished(result, advance="9m").status == "READY"
    assert seen == [1]
    for _ in range(3):
        run_until_finished(result, advance="10m")
    assert seen == [1, 1, 1, 1]
    assert (result.return_value, result.attempts, result.errors) == ("awake", 1, [])
    assert get_task_row(result).attempt_set.filter(ending="snoozed").count() == 3


def test_retry_with_an_invalid_duration_reports_it():
    with pytest.raises(ValueError, match="'soon' is not a duration"):
        Retry(after="soon")


def test_on_failure_runs_once_after_the_last_attempt(run_until_finished):
    result = run_until_finished(tasks.declared.enqueue(kind="value"))
    assert seen == []
    run_until_finished(result, advance="1m")
    drain(advance="1d")
    assert seen == [
        {
            "id": result.id,
            "task": "tests.tasks.tasks.declared",
            "args": [],
            "kwargs": {"kind": "value"},
            "reason": "retryable",
            "error": "ValueError: bad value",
            "run_id": None,
            "node": None,
        }
    ]


def test_on_failure_does_not_run_after_success_and_can_be_disabled(run_until_finished):
    run_until_finished(with_options(succeed_on, on_failure=record).enqueue(2))
    result = run_until_finished(with_options(tasks.declared, on_failure=None).enqueue("permanent"))
    assert (result.status, seen) == ("FAILED", [])


def test_on_failure_keeps_the_handlers_queue_and_priority(get_task_row):
    handler = record.using(queue_name="alerts", priority=9)
    result = with_options(fail, on_failure=handler).enqueue()
    drain(raise_errors=False)
    others = type(get_task_row(result)).objects.exclude(pk=get_task_row(result).pk)
    assert list(others.values_list("queue_name", "priority")) == [("alerts", 9)]


def test_default_handler_does_not_handle_its_own_failure(settings):
    settings.DJANGO_RAY = {"TASK_DEFAULTS": {"on_failure": "tests.app.tasks.fail"}}
    throw.enqueue("value")
    assert drain(raise_errors=False) == 2


def test_task_that_waits_too_long_expires_without_running(run_until_finished, get_task_row):
    result = with_options(record, expires="1m").enqueue()
    advance_clock("61s")
    run_until_finished(result)
    assert (seen, result.status, get_task_row(result).state) == ([], "FAILED", "EXPIRED")
    assert [error.exception_class for error in result.errors] == [TaskExpired]
    assert result.attempts == 0


def test_expiry_counts_from_when_the_task_was_due(run_until_finished):
    later = with_options(echo.using(run_after=timezone.now() + timedelta(hours=1)), expires="1m")
    result = later.enqueue()
    advance_clock("1h30s")
    assert run_until_finished(result).status == "SUCCESSFUL"


def test_task_that_has_started_does_not_expire_between_attempts(run_until_finished):
    result = run_until_finished(with_options(succeed_on, expires="1m", backoff="1h").enqueue(2))
    assert run_until_finished(result, advance="1h").return_value == 2
