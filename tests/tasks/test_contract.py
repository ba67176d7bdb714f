"""What django.tasks promises of every backend."""

import pickle
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.tasks import signals, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.utils import timezone

from django_ray import TaskCancelled, with_options
from django_ray.backends import RayTaskBackend
from django_ray.queue import transitions
from django_ray.testing import drain
from tests.app.tasks import add, echo, fail, succeed_on
from tests.tasks import tasks

pytestmark = pytest.mark.django_db


def test_new_result_is_ready_and_equals_the_stored_one():
    before = timezone.now()
    result = add.enqueue(2, b=(3, 4))
    for each in (result, add.get_result(result.id)):
        assert (each.status, each.task, each.backend) == ("READY", add, "default")
        assert (each.args, each.kwargs) == ([2], {"b": [3, 4]})
        assert before <= each.enqueued_at <= timezone.now()
        assert each.started_at is each.finished_at is each.last_attempted_at is None
        assert (each.attempts, each.errors, each.is_finished) == (0, [], False)
        with pytest.raises(ValueError, match="not finished"):
            _ = each.return_value
    assert len(result.id) < 64


def test_successful_result(run_until_finished):
    result = run_until_finished(add.enqueue(2, 3))
    assert (result.status, result.return_value, result.errors) == ("SUCCESSFUL", 5, [])
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert result.attempts == len(result.worker_ids) == 1


def test_failed_result(run_until_finished):
    result = run_until_finished(fail.enqueue("no luck"))
    assert (result.status, result.is_finished, result.attempts) == ("FAILED", True, 1)
    (error,) = result.errors
    assert error.exception_class is ValueError
    assert "raise ValueError(message)" in error.traceback
    assert error.traceback.endswith("ValueError: no luck\n")
    with pytest.raises(ValueError, match="failed"):
        _ = result.return_value


def test_running_result(run_until_finished):
    assert run_until_finished(tasks.look_at_self.enqueue()).return_value == [
        "RUNNING",
        1,
        True,
        None,
    ]


def test_cancelled_result_is_failed_with_task_cancelled(get_task_row):
    result = echo.enqueue()
    transitions.cancel_tasks([get_task_row(result).pk])
    result.refresh()
    assert (result.status, result.attempts) == ("FAILED", 0)
    assert [error.exception_class for error in result.errors] == [TaskCancelled]


def test_async_interface():
    result = async_to_sync(tasks.async_note.aenqueue)("hello")
    drain()
    async_to_sync(result.arefresh)()
    assert result.return_value == ["hello", result.id]
    assert async_to_sync(tasks.async_note.aget_result)(result.id) == result


def test_arguments_are_copied_at_enqueue(run_until_finished):
    items = [1]
    result = echo.enqueue(items)
    items.append(2)
    assert result.args == [[1]]
    assert run_until_finished(result).return_value == [1]


def test_task_keywords_may_match_our_parameter_names(run_until_finished):
    kwargs = {"task": 1, "args": 2, "kwargs": 3, "func": 4, "context": 5}
    assert run_until_finished(tasks.record.enqueue(**kwargs)).return_value == [[], kwargs]


def test_higher_priority_runs_first_and_equals_run_in_order():
    for label, priority in [("d", -100), ("b", 0), ("a", 100), ("c", 0)]:
        tasks.record.using(priority=priority).enqueue(label)
    drain()
    assert tasks.seen == ["a", "b", "c", "d"]


def test_run_after(run_until_finished):
    when = (timezone.now() + timedelta(hours=1)).replace(microsecond=123456)
    result = echo.using(run_after=when).enqueue(1)
    assert echo.get_result(result.id).task.run_after == when
    assert run_until_finished(result, advance="59m").status == "READY"
    assert run_until_finished(result, advance="61s").started_at >= when


@pytest.mark.parametrize("year", [1, 1969, 1970, 9999])
def test_run_after_at_the_ends_of_the_calendar(run_until_finished, year):
    when = timezone.now().replace(year, 1, 1, 0, 0, 0, 0) + timedelta(days=year == 1)
    result = run_until_finished(echo.using(run_after=when).enqueue())
    assert result.status == ("READY" if year == 9999 else "SUCCESSFUL")
    assert echo.get_result(result.id).task.run_after == when


def test_queue_priority_and_alias_are_kept(run_until_finished):
    result = run_until_finished(tasks.send_mail.enqueue("ada"))
    stored = task_backends["narrow"].get_result(result.id)
    assert (stored.backend, stored.task.queue_name, stored.task.priority) == ("narrow", "mail", 7)
    assert stored.return_value == "sent to ada"
    moved = tasks.send_mail.using(backend="default", queue_name="other", priority=-1).enqueue("bo")
    assert tasks.send_mail.get_result(moved.id).task == moved.task


def test_alias_rejects_other_queues():
    with pytest.raises(InvalidTask, match="'other' is not valid"):
        tasks.send_mail.using(queue_name="other")


def test_enqueue_validates_against_current_settings(settings):
    settings.TASKS = {"default": {"BACKEND": "django_ray.backends.RayTaskBackend", "QUEUES": ["a"]}}
    with pytest.raises(InvalidTask, match="'default' is not valid"):
        echo.enqueue()


def test_result_is_readable_after_its_queue_is_removed_from_settings(settings):
    result = echo.using(queue_name="old").enqueue()
    settings.TASKS = {"default": {"BACKEND": "django_ray.backends.RayTaskBackend"}}
    assert echo.get_result(result.id).task.queue_name == "old"


def test_takes_context(run_until_finished):
    result = run_until_finished(tasks.describe.enqueue("word"))
    assert result.return_value == ["word", 2, result.id, "RUNNING", ["word"], 1]


@pytest.mark.parametrize("wrong", ["", "1", "x", None, 7, "9" * 30 + "-" + "f" * 16, "1-\0", "١-0"])  # noqa: RUF001
def test_malformed_id_does_not_exist(wrong):
    with pytest.raises(TaskResultDoesNotExist):
        echo.get_result(wrong)


def test_id_cannot_be_guessed_from_an_adjacent_id():
    mine, theirs = echo.enqueue(), echo.enqueue()
    with pytest.raises(TaskResultDoesNotExist):
        echo.get_result(f"{theirs.id.partition('-')[0]}-{mine.id.partition('-')[2]}")


def test_id_may_be_pasted_with_space_or_capitals():
    result = echo.enqueue()
    assert echo.get_result(f" {result.id.upper()}\n").id == result.id


def test_result_of_another_task_is_a_mismatch():
    with pytest.raises(TaskResultMismatch):
        add.get_result(echo.enqueue().id)


def test_result_can_be_pickled_for_a_cache(run_until_finished):
    result = run_until_finished(with_options(add, max_attempts=2).enqueue(1, 2))
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.fixture
def received_signals():
    """The name and sender of each signal, and the result as it then was."""
    log = []
    names = {getattr(signals, f"task_{n}"): n for n in ("enqueued", "started", "finished")}

    def receive(signal, sender, task_result, **kwargs):
        assert sender is RayTaskBackend
        log.append((names[signal], task_result.status, task_result.attempts))

    for signal in names:
        signal.connect(receive)
    yield log
    for signal in names:
        signal.disconnect(receive)


def test_signals_fire_for_each_attempt(received_signals):
    succeed_on.enqueue(2)
    drain()
    assert received_signals == [
        ("enqueued", "READY", 0),
        ("started", "RUNNING", 1),
        ("finished", "READY", 1),
        ("started", "RUNNING", 2),
        ("finished", "SUCCESSFUL", 2),
    ]


def test_broken_receiver_changes_no_result(run_until_finished):
    def broken(**kwargs):
        raise RuntimeError("receiver")

    for signal in (signals.task_started, signals.task_finished):
        signal.connect(broken)
        try:
            assert run_until_finished(add.enqueue(1, 1)).return_value == 2
        finally:
            signal.disconnect(broken)


def test_failure_is_logged_once_with_its_id_and_traceback(run_until_finished, caplog):
    result = run_until_finished(fail.enqueue("logged"))
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert result.id in record.getMessage()
    assert record.exc_info[1].args == ("logged",)


def test_one_enqueue_is_one_statement(django_assert_num_queries):
    with django_assert_num_queries(1):
        add.enqueue(1, 2)
