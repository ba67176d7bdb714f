"""enqueue_many and wait_result."""

import pytest
from asgiref.sync import async_to_sync
from django.db import DatabaseError, connection
from django.tasks import signals
from django.tasks.exceptions import TaskResultDoesNotExist

from django_ray import (
    InvalidValue,
    aenqueue_many,
    await_result,
    call,
    enqueue_many,
    wait_result,
    with_options,
)
from django_ray.models import TaskExecution
from django_ray.queue.insert import CHUNK_ROWS
from django_ray.testing import drain
from django_ray.utils.public_ids import format_public_id
from tests.app.tasks import add, echo, fail
from tests.tasks import tasks

pytestmark = pytest.mark.django_db


def test_results_come_in_order_each_with_its_own_task(run_until_finished, get_task_row):
    calls = [
        call(add, 1, b=2),
        call(tasks.send_mail, "ada"),
        call(with_options(echo, max_attempts=4).using(priority=5), "x"),
        call(tasks.record, task="a keyword"),
    ]
    results = enqueue_many(calls)
    rows = [get_task_row(result) for result in results]
    assert [(row.backend, row.queue_name, row.priority, row.max_attempts) for row in rows] == [
        ("default", "default", 0, 1),
        ("narrow", "mail", 7, 1),
        ("default", "default", 5, 4),
        ("default", "default", 0, 1),
    ]
    expected = [3, "sent to ada", "x", [[], {"task": "a keyword"}]]
    assert [run_until_finished(result).return_value for result in results] == expected


def test_calls_run_in_the_order_given():
    async_to_sync(aenqueue_many)(call(tasks.record, n) for n in range(10))
    drain()
    assert tasks.seen == list(range(10))


def test_thousands_of_calls_take_few_statements_and_keep_their_order(django_assert_max_num_queries):
    with django_assert_max_num_queries(5):
        results = enqueue_many(call(echo, n) for n in range(CHUNK_ROWS + 1))
    stored = TaskExecution.objects.order_by("pk").values_list("pk", "token", "input")
    assert [(format_public_id(pk, token), text) for pk, token, text in stored] == [
        (result.id, f"[[{n}],{{}}]") for n, result in enumerate(results)
    ]


def test_empty_call_list_needs_no_database(django_assert_num_queries):
    with django_assert_num_queries(0):
        assert enqueue_many(iter([])) == []


def test_one_invalid_call_rejects_all_before_any_sql(django_assert_num_queries):
    with django_assert_num_queries(0), pytest.raises(InvalidValue, match=r"args\[0\] is a set"):
        enqueue_many([call(echo, 1), call(echo, {2})])


def test_database_error_midway_stores_none():
    inserts = []

    def fail_the_second(execute, sql, *rest):
        inserts.extend([sql] if sql.startswith("INSERT") else [])
        if len(inserts) == 2 and sql.startswith("INSERT"):
            raise DatabaseError("disk full")
        return execute(sql, *rest)

    with connection.execute_wrapper(fail_the_second), pytest.raises(DatabaseError):
        enqueue_many(call(echo, n) for n in range(CHUNK_ROWS + 1))
    assert not TaskExecution.objects.exists()


def test_malformed_call_error_shows_the_correct_form():
    with pytest.raises(TypeError, match=r"Item 1 is .* write call\("):
        enqueue_many([call(echo), echo])
    with pytest.raises(TypeError, match="decorate it with @task"):
        call(tasks.not_a_task)


def test_task_enqueued_fires_for_each_call():
    heard = []

    def receive(task_result, **kwargs):
        heard.append(task_result)

    signals.task_enqueued.connect(receive)
    try:
        assert enqueue_many(call(echo, n) for n in range(3)) == heard
    finally:
        signals.task_enqueued.disconnect(receive)


def test_enqueue_many_and_wait_result_work_on_the_immediate_backend(settings):
    settings.TASKS = {"default": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}}
    results = enqueue_many(call(add, n, 1) for n in range(2))
    assert [wait_result(result, timeout=0).return_value for result in results] == [1, 2]


@pytest.mark.parametrize("wait", [wait_result, async_to_sync(await_result)], ids=["def", "async"])
def test_wait_result(wait):
    good, bad = add.enqueue(1, 2), fail.enqueue()
    with pytest.raises(TimeoutError, match=rf"{good.id} .* within 0.02 s.*transaction commits"):
        wait(good, timeout=0.02)
    drain(raise_errors=False)
    assert wait(good, timeout=0).return_value == 3
    assert wait(bad, timeout="1m").status == "FAILED"


def test_waiting_for_a_deleted_task_ends():
    result = echo.enqueue()
    TaskExecution.objects.all().delete()
    with pytest.raises(TaskResultDoesNotExist):
        wait_result(result)


def test_invalid_timeout_is_rejected():
    with pytest.raises(ValueError, match="'later' is not a duration"):
        wait_result(echo.enqueue(), timeout="later")
