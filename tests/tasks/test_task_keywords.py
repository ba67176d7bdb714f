"""Options given to Django's @task decorator."""

import pickle

import pytest
from django.tasks import Task, task

from django_ray import InvalidOption, current_task, options, step, with_options, workflow

pytestmark = pytest.mark.once


@task(priority=7, max_attempts=3, backoff=0, unique_key=lambda number: f"key-{number}")
def succeed_on_attempt(number):
    if current_task().attempt < number:
        raise ValueError("too early")
    return number


@task(max_attempts=4, name="keywords.renamed")
@options(max_attempts=2, max_reclaims=1)
def use_both_decorators():
    pass


@workflow
def run_as_step():
    return step(succeed_on_attempt, 3)


def declare_with_options_first():
    pass


def declare_without_options_first():
    pass


def declare_with_invalid_option():
    pass


def test_options_apply_at_enqueue_and_at_run_time(run_until_finished, get_task_row):
    result = run_until_finished(succeed_on_attempt.enqueue(3))
    row = get_task_row(result)
    assert (result.return_value, result.attempts) == (3, 3)
    assert (row.priority, row.unique_key) == (7, "key-3")
    assert run_until_finished(run_as_step.start()).return_value == 3


def test_task_keywords_override_the_options_decorator(get_task_row):
    row = get_task_row(use_both_decorators.enqueue())
    assert (row.name, row.max_attempts, row.max_reclaims) == ("keywords.renamed", 4, 1)


def test_copies_keep_the_options(get_task_row):
    copies = [
        succeed_on_attempt.using(queue_name="other"),
        pickle.loads(pickle.dumps(succeed_on_attempt)),
        with_options(succeed_on_attempt, timeout=5),
    ]
    assert all(isinstance(copy, Task) for copy in copies)
    assert [get_task_row(copy.enqueue(n)).max_attempts for n, copy in enumerate(copies)] == [
        3,
        3,
        3,
    ]
    assert copies[1] == succeed_on_attempt


def test_invalid_option_names_the_decorator_and_the_function():
    expected = r"@task of .*declare_with_invalid_option: .* Did you mean 'max_attempts'"
    with pytest.raises(InvalidOption, match=expected):
        task(max_atempts=3)(declare_with_invalid_option)


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (declare_with_options_first, {"max_attempts": 3}, {}),
        (declare_without_options_first, {}, {"max_attempts": 3}),
    ],
)
def test_second_declaration_with_different_options_is_rejected(
    function, first, second, get_task_row
):
    declared = task(**first)(function)
    with pytest.raises(InvalidOption, match="declared twice with different options"):
        task(**second)(function)
    assert get_task_row(declared.enqueue()).max_attempts == first.get("max_attempts", 1)
    assert task(priority=5, **first)(function).priority == 5
