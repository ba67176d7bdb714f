"""Mistakes at enqueue, in options and in settings, and the errors that name them."""

import functools
import gc
import re
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest
from django.db import transaction
from django.tasks import task
from django.tasks.backends.dummy import DummyBackend
from django.tasks.exceptions import InvalidTask

from django_ray import (
    InvalidOption,
    PayloadTooLarge,
    call,
    conf,
    enqueue_many,
    options,
    with_options,
)
from django_ray.models import TaskExecution
from django_ray.schedules import timing
from django_ray.utils import parsing
from tests.app.tasks import echo
from tests.queue.support import run_on_other_connection
from tests.tasks.tasks import not_a_task

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def inject_client(func):
    @functools.wraps(func)
    def wrapper(*args):
        return func("client", *args)

    return wrapper


@task
def multiply(left, right):
    return left * right


@task
@transaction.atomic
def multiply_atomically(left, right):
    return left * right


@task
@inject_client
def fetch(client, path):
    return f"{client} {path}"


class RefusingBackend(DummyBackend):
    def enqueue(self, task, args, kwargs):
        raise ConnectionError("the broker is down")


@pytest.mark.parametrize("target", [multiply, multiply_atomically])
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([1], {}, "missing a required argument: 'right'"),
        ([1, 2, 3], {}, "too many positional arguments"),
        ([1, 2], {"left": 1}, "multiple values for argument 'left'"),
        ([1, 2], {"countdown": 5}, "'countdown'. Use .using(run_after="),
    ],
)
def test_arguments_that_do_not_fit_raise_in_the_caller(target, args, kwargs, message):
    with pytest.raises(TypeError, match=f"{target.name}.*{re.escape(message)}"):
        enqueue_many([call(target, 1, 2), call(target, *args, **kwargs)])
    assert not TaskExecution.objects.exists()


def test_decorator_may_supply_arguments(run_until_finished):
    assert run_until_finished(fetch.enqueue("/home")).return_value == "client /home"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_retries": 3}, "Use max_attempts=4"),
        ({"retries": None}, "Use max_attempts"),
        ({"countdown": 5}, "run_after"),
        ({"time_limit": 5}, "Use timeout"),
        ({"autoretry_for": [OSError]}, "Use retry_on"),
        ({"priority": 5}, "@task(priority="),
        ({"max_attempts": 2**31}, "at most 2,147,483,647"),
        ({"retention": 30}, "needs a unit, such as '30d'"),
        ({"name": "n" * 3200}, "at most 1,000 bytes"),
        ({"limit_group": "é" * 600}, "at most 1,000 bytes"),
    ],
)
def test_option_error_names_the_fix(given, message):
    with pytest.raises(InvalidOption, match=re.escape(message)):
        options(**given)(not_a_task)


def test_placement_too_long_for_an_index_is_rejected():
    labels = {f"label-{number}": "value" for number in range(200)}
    with pytest.raises(InvalidOption, match=r"placement options.*at most 1,000 bytes"):
        with_options(echo, label_selector=labels).enqueue()


@pytest.mark.parametrize(
    ("run_after", "message"),
    [
        (timedelta(seconds=5), r"timezone.now\(\) \+"),
        ("2030-01-01", "must be a datetime"),
        (datetime.max.replace(tzinfo=UTC), "must be from 0001-01-02 to 9999-12-31"),
    ],
)
def test_invalid_run_after_is_rejected(run_after, message):
    with pytest.raises(InvalidTask, match=message):
        echo.using(run_after=run_after).enqueue()


def test_latest_run_after_can_be_read_back(get_task_row):
    latest = datetime(9999, 12, 31, tzinfo=UTC)
    result = with_options(echo, expires="30d").using(run_after=latest).enqueue()
    assert echo.get_result(result.id).task.run_after == get_task_row(result).expires_at == latest


@pytest.mark.parametrize(
    "value",
    [
        range(10**7),
        range(10**30),
        ["x" * 2**20] * 200,
        {"text": ["é" * 2**20] * 15},
        [[0] * 10**4] * 10**4,
        functools.reduce(lambda nested, _: [nested, nested], range(25), 0),
    ],
    ids=["range", "endless range", "strings", "escapes", "shared rows", "doubling"],
)
def test_oversized_input_is_rejected_before_it_is_encoded(settings, value):
    settings.DJANGO_RAY = {"MAX_PAYLOAD_BYTES": "1MB"}
    tracemalloc.start()
    try:
        with pytest.raises(PayloadTooLarge, match="MAX_PAYLOAD_BYTES"):
            echo.enqueue(value)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 30 * 2**20


def test_enqueue_many_stores_nothing_if_another_backend_raises(settings):
    settings.TASKS = {**settings.TASKS, "other": {"BACKEND": f"{__name__}.RefusingBackend"}}
    with pytest.raises(ConnectionError):
        enqueue_many([call(echo, 1), call(echo.using(backend="other"), 2)])
    assert not TaskExecution.objects.exists()


def test_enqueue_many_checks_all_calls_before_another_backend_gets_any(settings):
    backend = {"BACKEND": "django.tasks.backends.dummy.DummyBackend"}
    settings.TASKS = {**settings.TASKS, "other": backend}
    other = echo.using(backend="other")
    for invalid in (call(echo, {1}), call(other, {1})):
        with pytest.raises(TypeError):
            enqueue_many([call(other, 1), call(echo, 2), invalid])
    assert (other.get_backend().results, TaskExecution.objects.count()) == ([], 0)
    results = enqueue_many([call(other, 1), call(echo, 2), call(other, 3)])
    assert [(each.backend, *each.args) for each in results] == [
        ("other", 1),
        ("default", 2),
        ("other", 3),
    ]


@pytest.mark.django_db(transaction=True)
def test_enqueue_many_leaves_garbage_collection_on_for_other_threads():
    observed = []
    observing = with_options(echo, unique_key=lambda value: observed.append(gc.isenabled()) or 1)
    run_on_other_connection(lambda: enqueue_many([call(observing, 1)]))
    assert observed == [True]


@pytest.mark.parametrize("key", ["RETENTION", "PROGRESS_RETENTION"])
@pytest.mark.parametrize("value", [30, 30.0, "30", "+30", "3e1"])
def test_retention_setting_needs_a_unit(settings, key, value):
    settings.DJANGO_RAY = {key: value}
    (problem,) = conf.load_config()[1]
    assert f"{value!r} needs a unit" in problem


@pytest.mark.parametrize("limit", [None, {}, {"rate_limit": None}])
def test_queue_limit_of_none_is_no_limit(settings, run_until_finished, limit):
    settings.DJANGO_RAY = {"QUEUE_LIMITS": {"default": limit}}
    assert run_until_finished(echo.enqueue(1)).return_value == 1
    assert conf.get_config().queue_limits == {}


def test_none_in_runtime_envs_is_not_set(settings):
    settings.DJANGO_RAY = {"RUNTIME_ENVS": {"gpu": None}, "RUNTIME_ENV": {"env_vars": None}}
    assert conf.get_config().runtime_envs == conf.get_config().runtime_env == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"RUNTIME_ENV": {"env_vars": ["A=1"]}}, "env_vars: it must be a dict"),
        ({"QUEUE_LIMITS": {"q" * 3200: {"rate_limit": "1/s"}}}, "at most 1,000 bytes"),
    ],
)
def test_setting_that_would_stop_a_worker_is_rejected(settings, given, message):
    settings.DJANGO_RAY = given
    assert message in conf.load_config()[1][0]


@pytest.mark.parametrize(
    "text", ["1.2.3s", ".s", "1h..5s", "1 month", "2mo 3d", "1y 6M 30s", "1:30"]
)
def test_malformed_or_ambiguous_duration_is_rejected(text):
    with pytest.raises(ValueError, match=re.escape(repr(text))):
        parsing.parse_duration(text)


@pytest.mark.parametrize(
    ("weekdays", "expected"),
    [
        ("sat-sun", "Sat Sun Sat"),
        ("FRI-0", "Fri Sat Sun"),
        ("tue,sat-sun", "Tue Sat Sun"),
        ("sun-sun", "Sun Sun Sun"),
    ],
)
def test_cron_weekday_range_may_end_on_sunday(weekdays, expected):
    monday = datetime(2024, 1, 1, tzinfo=UTC).timestamp()
    slots = timing.parse_timing(f"0 9 * * {weekdays}", None, "UTC").iterate_times(monday, monday)
    assert " ".join(f"{datetime.fromtimestamp(next(slots), UTC):%a}" for _ in range(3)) == expected
