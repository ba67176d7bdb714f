"""Real processes racing each other, and dying."""

import os
import signal
import threading
from pathlib import Path

import pytest
from django.db import connection, transaction

from django_ray import call, db, enqueue_many, with_options
from django_ray.models import LimitWakeup, Schedule, TaskExecution
from django_ray.testing import drain
from django_ray.utils import clock
from tests.app.tasks import echo
from tests.queue.support import get_row, run_in_processes
from tests.queue.tasks import logged, sync_user
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def read_events(path):
    """Kind, process id and time of each line that `logged` wrote, in order of time."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    parsed = [(kind, int(pid), float(at)) for kind, pid, at in map(str.split, lines)]
    return sorted(parsed, key=lambda event: event[2])


def read_start_times(path):
    return [event for event in read_events(path) if event[0] == "start"]


def has_drained():
    return not TaskExecution.objects.filter(finished_at=None).exists()


def test_eight_processes_enqueue_one_key_1000_times_and_it_runs_once(tmp_path):
    code = """
import random
for number in range(125):
    if number % 3 == 0:
        with transaction.atomic():
            print(sync_user.enqueue(1).id)
    elif number % 3 == 1:
        print(sync_user.enqueue(1).id)
    else:
        others = random.sample(range(2, 9), 7) if number < 20 else []
        print(enqueue_many(call(sync_user, user) for user in [*others, 1])[-1].id)
"""
    ids = [each for output in run_in_processes(code, 8, tmp_path) for each in output]
    assert (len(ids), len(set(ids))) == (1000, 1)
    assert drain() == 8
    assert sync_user.get_result(ids[0]).attempts == 1


def test_three_workers_keep_every_limit_while_one_is_killed(start_worker, tmp_path):
    paths = {name: str(tmp_path / name) for name in ("pair", "rate", "queue")}
    queue_limits = {"narrow": {"concurrency_limit": 2, "rate_limit": "20/s"}}
    flags = ("--sync", "--all-queues")
    workers = [start_worker(*flags, LEASE=2, QUEUE_LIMITS=queue_limits) for _ in range(3)]
    for worker in workers:
        worker.ready()
    pair = with_options(logged, concurrency_limit=2, limit_group="pair")
    rate = with_options(logged, rate_limit="20/s", limit_group="rate")
    enqueue_many(
        [call(rate, paths["rate"])] * 70
        + [call(logged.using(queue_name="narrow"), paths["queue"], 0.01)] * 50
        + [call(pair, paths["pair"], 0.03)] * 30
    )
    wait_until(lambda: read_start_times(paths["rate"]))
    pair.using(priority=9).enqueue(paths["pair"], 0.03, hang_once=str(tmp_path / "victim"))
    victim = int(wait_until(lambda: read_events(tmp_path / "victim"))[0][1])
    os.kill(victim, signal.SIGKILL)
    killed_at = clock.now()
    wait_until(has_drained)

    assert set(TaskExecution.objects.values_list("state", flat=True)) == {"SUCCEEDED"}
    for name in ("pair", "queue"):
        running, peak = set(), 0
        for kind, pid, at in read_events(paths[name]):
            running = running | {pid} if kind == "start" else running - {pid}
            peak = max(peak, len(running - {victim} if at > killed_at else running))
        assert 1 <= peak <= 2, name
    for name in ("rate", "queue"):
        times = [at for _, _, at in read_start_times(paths[name])]
        assert min(later - at for at, later in zip(times, times[20:], strict=False)) >= 1, name
    assert len(read_start_times(paths["pair"])) == 32


def test_three_workers_race_for_a_schedule_and_one_dies_while_firing(start_worker, tmp_path):
    options = {"TASK_MODULES": ["tests.queue.fatal_schedule"]}
    marker = tmp_path / "died"
    for _ in range(3):
        start_worker("--sync", env={"DIE_ONCE": str(marker)}, **options)
    wait_until(marker.exists)
    tasks = TaskExecution.objects.filter(schedule_name="tick").order_by("scheduled_for")
    wait_until(lambda: tasks.count() >= 3)

    start = Schedule.objects.get().starts_at.timestamp()
    slots = [task.scheduled_for.timestamp() - start for task in tasks.all()]
    assert slots == pytest.approx(range(1, len(slots) + 1), abs=1e-3)


@pytest.mark.sqlite
@pytest.mark.parametrize(
    "config", [{}, {"ADMISSION": {"max_backlog": 9}}], ids=["key", "admission"]
)
def test_enqueue_that_reads_first_still_waits_for_another_writer(settings, config):
    settings.DJANGO_RAY = config
    is_writing, is_wanted = threading.Event(), threading.Event()

    def write():
        with db.atomic():
            is_writing.set()
            is_wanted.wait(30)
            for _ in range(200):
                db.run_query("UPDATE django_ray_task SET priority = 1")
        connection.close()

    def before_each(execute, sql, *args):
        if "django_ray" in sql:
            is_wanted.set()
        return execute(sql, *args)

    (writer := threading.Thread(target=write)).start()
    is_writing.wait(30)
    with connection.execute_wrapper(before_each), transaction.atomic():
        (echo if config else sync_user).enqueue(1)
    writer.join()
    assert TaskExecution.objects.count() == 1


def test_burst_admits_keys_that_nothing_woke(start_worker):
    """Release 0.1 stored no wake-ups. Here the only free key is beyond the sweep's first pages."""
    hourly = with_options(echo, rate_limit="1/h", limit_key=str)
    enqueue_many(call(hourly, f"blocked {number}") for number in range(450))
    TaskExecution.objects.update(queue_name="unserved")
    result = hourly.enqueue("free")
    LimitWakeup.objects.all().delete()
    assert start_worker("--sync", "--burst").wait() == 0
    assert get_row(result).state == "SUCCEEDED"
