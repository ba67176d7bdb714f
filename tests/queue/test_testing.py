import unittest
from datetime import timedelta
from unittest import mock

import pytest
from django.db import IntegrityError
from django.tasks.exceptions import InvalidTask
from django.test import TestCase, TransactionTestCase
from django.utils import timezone

from django_ray import schedule, with_options
from django_ray import testing as helpers
from django_ray.testing import adrain, advance_clock, assert_enqueued, assert_not_enqueued, drain
from django_ray.utils import clock
from tests.app.tasks import add, async_nap, echo, fail
from tests.queue import tasks
from tests.queue.support import get_return_value, get_row


class InAPlainTestCase(TestCase):
    def test_chain_of_retries_needs_no_waiting(self):
        result = tasks.fail_until.enqueue(4)
        assert drain() == 1
        assert drain(advance="1m") == 3
        assert get_return_value(result) == 4

    def test_deferred_tasks_run_in_the_order_of_their_times(self):
        late, soon = (
            echo.using(run_after=timezone.now() + timedelta(days=days)).enqueue() for days in (2, 1)
        )
        assert drain(advance="23h") == 0
        assert drain(advance="2d") == 2
        assert get_row(late).started_at - get_row(soon).started_at > timedelta(hours=23)
        assert clock.offset == pytest.approx(71 * 3600)

    def test_time_can_pass_with_no_worker(self):
        result = with_options(echo, expires="1m").enqueue()
        advance_clock("2m")
        assert drain() == 0
        assert get_row(result).state == "EXPIRED"

    def test_final_error_is_raised_and_the_next_drain_continues(self):
        failed, other = fail.enqueue("why"), echo.enqueue(1)
        with pytest.raises(ValueError, match="why"):
            drain()
        assert get_row(failed).state == "FAILED"
        drain()
        assert get_return_value(other) == 1

    def test_failure_handler_runs(self):
        result = tasks.doomed.enqueue()
        assert drain(advance="1m", raise_errors=False) == 3
        assert get_row(result).reason == "retryable"
        assert_not_enqueued(tasks.report)

    def test_tasks_commit_hooks_run_once(self):
        with self.captureOnCommitCallbacks(execute=True):
            tasks.enqueue_on_commit.enqueue(1)
            assert drain() == 2
        assert drain() == 0

    def test_tasks_database_error_leaves_the_test_usable(self):
        result = tasks.break_the_transaction.enqueue()
        with pytest.raises(IntegrityError):
            drain()
        assert get_row(result).state == "FAILED"

    def test_task_that_never_ends_does_not_hang_the_test(self):
        tasks.restless.enqueue()
        with (
            mock.patch.object(helpers, "MAX_IMMEDIATE_RUNS", 5),
            pytest.raises(AssertionError, match="again"),
        ):
            drain()

    def test_declared_schedules_fire_only_when_asked(self):
        schedule("s", echo, every="1h")
        assert drain(advance="2h") == 0
        assert drain(advance="121m", schedules=True) == 2

    def test_placed_and_async_tasks_run_without_ray(self):
        with_options(echo, num_gpus=8).using(queue_name="ml").enqueue()
        async_nap.enqueue(0)
        assert drain() == 2

    async def test_from_an_async_test(self):
        result = await async_nap.aenqueue(0)
        assert await adrain(advance=1) == 1
        await result.arefresh()
        assert result.status == "SUCCESSFUL"

    def test_assertions_match_equivalent_calls(self):
        assert_not_enqueued(add)
        add.using(priority=1).enqueue((1,), b=[2])
        assert_enqueued(add)
        assert_enqueued(add, a=[1], b=(2,))
        assert_not_enqueued(add, 1, 2)
        with pytest.raises(AssertionError) as caught:
            assert_enqueued(add, 1, b=3)
        assert str(caught.value) == "add(1, b=3) is not enqueued. Enqueued: add([1], b=[2])"
        with pytest.raises(AssertionError, match=r"add is enqueued: add\(\[1\], b=\[2\]\)"):
            assert_not_enqueued(add)
        drain()
        with pytest.raises(AssertionError, match="add is not enqueued"):
            assert_enqueued(add)


@pytest.mark.parametrize("base", [TestCase, TransactionTestCase])
def test_clock_is_restored_with_the_database(base, transactional_db):
    offsets = []

    class Users(base):
        @classmethod
        def setUpTestData(cls):
            advance_clock(7)

        def test_a(self):
            drain(advance="1h")
            advance_clock("1h")

        def test_b(self):
            offsets.append(clock.offset)
            self.test_a()

    result = unittest.TestResult()
    unittest.TestSuite([Users("test_a"), Users("test_b"), Users("test_b")]).run(result)
    assert result.wasSuccessful(), result.errors
    assert offsets == ([7, 7] if base is TestCase else [0, 0])
    assert clock.offset == 0


@pytest.mark.once
def test_task_that_defers_its_successor_by_the_real_clock_cannot_hang_drain(db, monkeypatch):
    monkeypatch.setattr(helpers, "MAX_IMMEDIATE_RUNS", 5)
    tasks.poll.enqueue()
    assert drain(advance=30) == 1
    with pytest.raises(AssertionError, match=r"timezone.now\(\) does not move"):
        drain(advance="5m")


@pytest.mark.once
def test_assertion_rejects_a_plain_function_or_another_backend(db, settings):
    with pytest.raises(TypeError, match="got function"):
        assert_not_enqueued(echo.func)
    settings.TASKS = {"default": {"BACKEND": "django.tasks.backends.dummy.DummyBackend"}}
    echo.enqueue()
    with pytest.raises(InvalidTask, match="Keep RayTaskBackend"):
        assert_not_enqueued(echo)
