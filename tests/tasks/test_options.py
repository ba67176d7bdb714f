import re

import pytest

from django_ray import InvalidOption, options, with_options
from tests.app.tasks import echo, fail, succeed_on
from tests.tasks import tasks


def test_call_overrides_the_task_which_overrides_the_defaults(settings, get_task_row):
    settings.DJANGO_RAY = {"TASK_DEFAULTS": {"max_attempts": 9, "max_reclaims": 1}}
    calls = [echo, succeed_on, with_options(succeed_on, max_attempts=4)]
    rows = [get_task_row(each.enqueue(1)) for each in calls]
    assert [(row.max_attempts, row.max_reclaims) for row in rows] == [(9, 1), (3, 1), (4, 1)]


def test_with_options_composes_with_using_and_does_not_modify_the_task(get_task_row):
    first = with_options(echo.using(priority=3), max_attempts=4).using(queue_name="other")
    row = get_task_row(with_options(first, max_reclaims=0).enqueue())
    assert (row.priority, row.queue_name, row.max_attempts, row.max_reclaims) == (3, "other", 4, 0)
    assert get_task_row(first.enqueue()).max_reclaims == 5
    assert get_task_row(echo.enqueue()).max_attempts == 1


def test_none_disables_a_default(settings, get_task_row):
    settings.DJANGO_RAY = {"TASK_DEFAULTS": {"expires": "1m"}}
    assert get_task_row(echo.enqueue()).expires_at is not None
    assert get_task_row(with_options(echo, expires=None).enqueue()).expires_at is None


@pytest.mark.once
def test_options_are_ignored_by_another_backend(settings):
    settings.TASKS = {"default": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}}
    result = with_options(tasks.declared, max_attempts=5).enqueue("value")
    assert (result.status, result.attempts, tasks.seen) == ("FAILED", 1, [])


@pytest.mark.once
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_atempts": 2}, "unknown option 'max_atempts'. Did you mean 'max_attempts'?"),
        ({"max_attempts": 0}, "max_attempts: 0 is not a whole number"),
        ({"max_attempts": True}, "max_attempts: True is not a whole number"),
        ({"max_attempts": 2.5}, "max_attempts: 2.5 is not a whole number"),
        ({"max_reclaims": -1}, "max_reclaims: -1 is not a whole number"),
        ({"timeout": "soon"}, "timeout: 'soon' is not a duration"),
        ({"timeout": ""}, "timeout: '' is not a duration"),
        ({"timeout": 0}, "timeout: it must be longer than zero"),
        ({"timeout": 10**400}, "is not a duration"),
        ({"backoff": -1}, "backoff: -1 is not a duration"),
        ({"backoff": "-5s"}, "backoff: '-5s' is not a duration"),
        ({"expires": float("nan")}, "expires: nan is not a duration"),
        ({"retry_on": "ValueError"}, "retry_on: 'ValueError' is not an exception class"),
        ({"retry_on": [ValueError()]}, "is not an exception class"),
        ({"on_failure": tasks.not_a_task}, "is not a task"),
        ({"rate_limit": "fast"}, "rate_limit: 'fast' is not a rate"),
        ({"num_gpus": 1.5}, "num_gpus: Ray gives a fraction of one GPU"),
        ({"memory": "lots"}, "memory: 'lots' is not a size"),
        ({"prefetch": "maybe"}, "prefetch: 'maybe' is neither true nor false"),
    ],
)
def test_invalid_option_is_rejected_where_it_is_written(given, message):
    with pytest.raises(InvalidOption, match=f"tests.app.tasks.echo.*{re.escape(message)}"):
        with_options(echo, **given)
    with pytest.raises(InvalidOption, match=f"tests.tasks.tasks.not_a_task.*{re.escape(message)}"):
        options(**given)(tasks.not_a_task)


@pytest.mark.once
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"timeout": 5, "soft_timeout": 5}, r"soft_timeout \(5 s\) must be less than"),
        ({"debounce": 5}, "need a unique_key"),
        ({"limit_key": "a"}, "need a concurrency_limit or a rate_limit"),
        ({"runtime_env": "gpu"}, "'gpu' is not in RUNTIME_ENVS"),
        ({"name": "other"}, "cannot differ between calls"),
        ({"backoff": max}, "a backoff function cannot be stored"),
    ],
)
def test_options_that_cannot_work_are_rejected_without_a_database(given, message):
    with pytest.raises(InvalidOption, match=message):
        with_options(fail, **given).enqueue()


@pytest.mark.once
def test_options_above_task_are_rejected():
    with pytest.raises(InvalidOption, match="under @task"):
        options(max_attempts=2)(echo)


@pytest.mark.once
def test_with_options_needs_a_task():
    with pytest.raises(InvalidOption, match="decorate it with @task"):
        with_options(tasks.not_a_task, max_attempts=2)


@pytest.mark.once
@pytest.mark.parametrize("option", ["unique_key", "limit_key"])
@pytest.mark.parametrize("key", ["user_id", "user-{user_id}", "{user_id:>5}", "u-%(user_id)s"])
def test_key_that_only_looks_like_a_template_is_rejected(option, key):
    def greet(user_id, language="en"): ...

    with pytest.raises(InvalidOption, match=r"same text for every call.*lambda user_id, language"):
        options(**{option: key})(greet)
    assert options(**{option: "greeting {all}"})(greet) is greet


@pytest.mark.once
def test_key_function_that_does_not_fit_the_call_is_named():
    with pytest.raises(InvalidOption, match="unique_key function must take the task's arguments"):
        with_options(echo, unique_key=lambda: 1).enqueue("one")
    with pytest.raises(TypeError, match="can only concatenate"):
        with_options(echo, unique_key=lambda value: value + 1).enqueue("one")
