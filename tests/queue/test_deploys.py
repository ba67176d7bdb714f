"""Workers with different code, side by side."""

from unittest import mock

import pytest

from django_ray import schedules
from django_ray.models import Schedule, TaskExecution
from django_ray.operations.schedules import delete_schedule, list_schedules, pause_schedule
from django_ray.testing import advance_clock
from django_ray.worker.periodic_jobs.schedules import ScheduleJob
from tests.app.tasks import echo
from tests.queue.support import set_clock

pytestmark = pytest.mark.django_db


class Worker:
    def __init__(self, version=None, cron="* * * * *"):
        self.scheduler = ScheduleJob()
        with mock.patch.object(schedules, "_declared", {}) as self.declared:
            if version:
                schedules.schedule("s", echo, cron=cron, args=[version], overlap=True)

    def step(self):
        with mock.patch.object(schedules, "_declared", self.declared):
            self.scheduler.run()


@pytest.fixture(autouse=True)
def between_slots():
    set_clock("2031-06-01T00:00:05Z")


def run_workers(*workers, minutes):
    """The minute and version of each task that was enqueued meanwhile."""
    TaskExecution.objects.all().delete()
    for _ in range(minutes * 4):
        for worker in workers:
            worker.step()
        advance_clock(15)
    for worker in workers:
        worker.step()
    tasks = TaskExecution.objects.order_by("pk")
    return [(task.scheduled_for.minute, task.input.split('"')[1]) for task in tasks]


def test_changed_schedule_replaces_the_row_and_old_workers_do_not_revert_it():
    old, new = Worker("old"), Worker("new", "*/2 * * * *")
    assert run_workers(old, minutes=1) == [(1, "old")]
    assert run_workers(old, new, Worker("old"), minutes=3) == [(2, "new"), (4, "new")]


def test_rolled_back_definition_applies_once_the_newer_workers_have_stopped():
    run_workers(Worker("old"), Worker("new"), minutes=1)
    assert run_workers(Worker("old"), minutes=2) == [(2, "old"), (3, "old")]


def test_removed_schedule_fires_until_its_last_worker_stops_and_is_then_deactivated():
    old, new = Worker("old"), Worker()
    assert run_workers(new, old, minutes=6) == [(minute, "old") for minute in range(1, 7)]
    assert list_schedules()[0].status == "active"
    assert run_workers(new, minutes=10) == []
    assert (list_schedules()[0].status, Schedule.objects.get().next_run_at) == ("retired", None)
    assert run_workers(Worker("old"), minutes=1) == [(17, "old")]
    advance_clock("1m")
    assert delete_schedule("s")


def test_outage_deactivates_no_schedule():
    declaring, other = Worker("v1"), Worker()
    run_workers(other, declaring, minutes=1)
    advance_clock("30m")
    assert run_workers(other, declaring, minutes=0) == [(31, "v1")]


def test_pause_persists_across_a_deploy():
    run_workers(Worker("old"), minutes=0)
    pause_schedule("s")
    assert run_workers(Worker("new", "*/2 * * * *"), minutes=3) == []


def test_idle_worker_rarely_queries_schedules(django_assert_max_num_queries):
    worker = Worker("v1", "@yearly")
    worker.step()
    with django_assert_max_num_queries(2):
        for _ in range(110):
            advance_clock(0.1)
            worker.step()
