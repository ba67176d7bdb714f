"""Unique keys, limits and schedules apply to a workflow as they do to a task."""

import pytest

from django_ray import AdmissionRejected, call, enqueue_many, schedule, send_signal, with_options
from django_ray.models import TaskExecution
from django_ray.operations.schedules import list_schedules, save_schedule
from django_ray.testing import assert_enqueued, drain
from tests.queue.support import get_return_value, get_row
from tests.queue.tasks import approval, export_all, slow_echo

pytestmark = pytest.mark.django_db


def test_timers_and_signal_timeouts_need_no_waiting():
    slept, ignored, answered = slow_echo.start("late"), approval.start(), approval.start()
    assert_enqueued(slow_echo, "late")
    drain(advance="59m")
    assert get_row(slept).state == "WAITING"
    send_signal(answered.id, "approval", "yes")
    drain(advance="2d")
    assert [get_return_value(run) for run in (slept, ignored, answered)] == ["late", "no", "yes"]


def test_scheduled_workflow_does_not_overlap_its_own_run():
    schedule("code", slow_echo, every="25m", args=[1])
    save_schedule("saved", slow_echo.module_path, every="25m", args=[1])
    drain(advance="101m", schedules=True)
    assert TaskExecution.objects.filter(schedule_name__isnull=False).count() == 4
    assert [(each.skipped, each.error) for each in list_schedules()] == [(2, None)] * 2


def test_waiting_run_holds_its_key_and_its_slot():
    once = with_options(slow_echo, unique_key=True, concurrency_limit=1)
    first, second = enqueue_many([call(once, 1), call(once, 2)])
    drain(advance="30m")
    assert once.enqueue(1).id == first.id
    drain(advance="31m")
    assert (get_row(first).state, get_row(second).state) == ("SUCCEEDED", "WAITING")
    drain(advance="1h")
    assert get_return_value(second) == 2


def test_admission_counts_the_run_and_limits_apply_to_its_items(settings):
    settings.DJANGO_RAY = {"ADMISSION": {"rate_limit": "1/h", "max_backlog": 1}}
    run = export_all.start(["a"] * 5)
    drain()
    with pytest.raises(AdmissionRejected):
        export_all.start([])
    assert get_row(run).state == "WAITING"
    drain(advance="3m")
    assert get_return_value(run) == ["a"] * 5
