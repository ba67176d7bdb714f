from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import connection, transaction
from django.tasks import task_backends
from django.test.utils import CaptureQueriesContext

from django_ray import InvalidOption, schedule, with_options
from django_ray.models import Schedule, TaskExecution
from django_ray.operations import NotFound, OperationError, pause_queue, resume_queue, stats
from django_ray.operations.deletion import reencrypt
from django_ray.operations.schedules import (
    delete_schedule,
    get_schedule_arguments,
    list_schedules,
    next_times,
    pause_schedule,
    resume_schedule,
    save_schedule,
    trigger_schedule,
)
from django_ray.schedules import scheduler
from django_ray.testing import advance_clock, assert_enqueued, drain
from django_ray.utils import clock
from tests.app.tasks import add, echo
from tests.queue.support import run_on_other_connection, set_clock
from tests.queue.tasks import bad_key, slot, sync_user
from tests.workflows.tasks import doubled

pytestmark = pytest.mark.django_db
BERLIN = ZoneInfo("Europe/Berlin")


@pytest.fixture(autouse=True)
def just_after_midnight():
    set_clock("2031-06-01T00:00:20Z")


@pytest.fixture(params=[True, False], ids=["USE_TZ", "naive"])
def in_berlin(request, settings):
    settings.TIME_ZONE, settings.USE_TZ = "Europe/Berlin", request.param


def get_scheduled_times(name="s"):
    tasks = TaskExecution.objects.filter(schedule_name=name).order_by("pk")
    return [clock.to_seconds(task.scheduled_for) for task in tasks]


def format_scheduled_times(name="s", zone="UTC", pattern="%H:%M"):
    return [
        datetime.fromtimestamp(at, ZoneInfo(zone)).strftime(pattern)
        for at in get_scheduled_times(name)
    ]


def test_declared_schedule_enqueues_its_call_at_each_scheduled_time():
    routed = with_options(add, timeout=5).using(queue_name="mail", priority=3)
    schedule("s", routed, cron="*/20 * * * *", args=[1], kwargs={"b": 2})
    assert drain(advance="1h", schedules=True) == 3
    assert format_scheduled_times() == ["00:20", "00:40", "01:00"]
    stored = TaskExecution.objects.values_list("result", "queue_name", "priority", "options")
    assert set(stored) == {("3", "mail", 3, '{"timeout": 5.0}')}


def test_saved_schedule_keeps_its_options():
    limited = with_options(add, rate_limit="5/m", retry_on=OSError, on_failure=echo)
    save_schedule("s", limited, every=10, args=[1, 2], queue_name="mail", priority=4)
    drain(advance=11)
    task = TaskExecution.objects.get()
    assert (task.result, task.rate_limit, task.max_attempts) == ("3", "5/60s", 3)
    assert (task.queue_name, task.priority) == ("mail", 4) and "echo" in task.on_failure


def test_interval_starts_after_one_period_and_does_not_drift():
    save_schedule("s", echo, every=1.1)
    start = clock.to_seconds(Schedule.objects.get().starts_at)
    drain(advance=20)
    assert get_scheduled_times()[:18] == pytest.approx(
        [start + 1.1 * n for n in range(1, 19)], abs=1e-4
    )


@pytest.mark.parametrize(
    ("eve", "hours", "half_past_two"),
    [("2031-03-29", 23, "03:00+0200"), ("2031-10-25", 25, "02:30+0200")],
)
def test_clock_changes(in_berlin, eve, hours, half_past_two):
    set_clock(datetime.fromisoformat(f"{eve}T23:59:30").replace(tzinfo=BERLIN).isoformat())
    for name, cron in (("hourly", "0 * * * *"), ("night", "30 2 * * *"), ("noon", "0 12 * * *")):
        save_schedule(name, slot, cron=cron)
    drain(advance=hours * 3600 - 60)
    hourly = get_scheduled_times("hourly")
    assert hourly == [hourly[0] + 3600 * hour for hour in range(hours)]
    assert format_scheduled_times("night", "Europe/Berlin", "%H:%M%z") == [half_past_two]
    assert format_scheduled_times("noon", "Europe/Berlin") == ["12:00"]
    seen_by_task = TaskExecution.objects.get(schedule_name="noon").result.strip('"')
    assert [clock.to_seconds(datetime.fromisoformat(seen_by_task))] == get_scheduled_times("noon")


def test_daily_that_resumes_within_the_repeated_hour_does_not_fire_again(in_berlin):
    set_clock("2031-10-26T02:20:00+02:00")
    save_schedule("s", echo, cron="30 2 * * *")
    drain(advance="15m")
    pause_schedule("s")
    advance_clock("40m")
    resume_schedule("s")
    drain(advance="1h")
    assert format_scheduled_times(zone="Europe/Berlin", pattern="%H:%M%z") == ["02:30+0200"]


def test_schedule_time_zone_overrides_the_project_time_zone(in_berlin):
    save_schedule("s", echo, cron="0 9 * * *", timezone=ZoneInfo("Asia/Kolkata"))
    assert clock.to_seconds(next_times("s", 1)[0]) == clock.to_seconds(
        list_schedules()[0].next_run_at
    )
    drain(advance="1d")
    assert format_scheduled_times() == ["03:30"]


def test_paused_schedule_resumes_at_its_next_scheduled_time():
    save_schedule("s", echo, cron="@hourly", catch_up=50)
    assert pause_schedule("s") and not pause_schedule("s")
    save_schedule("s", echo, cron="@hourly", catch_up=40)
    assert drain(advance="1d") == 0
    assert resume_schedule("s") and not resume_schedule("s")
    assert drain() == 0
    drain(advance="1h")
    assert format_scheduled_times(pattern="%d %H:%M") == ["02 01:00"]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("catch_up", "fired"), [(0, []), (1, ["05:00"]), (3, ["03:00", "04:00", "05:00"])]
)
def test_catch_up_is_bounded(overlap, catch_up, fired):
    save_schedule("s", echo, cron="0 * * * *", catch_up=catch_up, overlap=overlap)
    advance_clock("5h30m")
    drain(advance="1h")
    assert format_scheduled_times() == [*fired, "06:00"]


def test_catch_up_adds_no_times_and_does_not_iterate_over_a_long_outage():
    save_schedule("s", echo, cron="0 * * * *", catch_up=100)
    advance_clock("2h")
    assert drain() == 2
    save_schedule("s", echo, cron="* * * * *", catch_up=2)
    advance_clock(timedelta(days=365 * 50))
    assert drain() == 2


def test_missed_times_run_sequentially_but_later_ones_are_skipped():
    save_schedule("s", echo, cron="0 * * * *", catch_up=2)
    pause_queue("default")
    advance_clock("2h")
    drain()
    assert format_scheduled_times() == ["01:00"]
    resume_queue("default")
    drain()
    pause_queue("default")
    drain(advance="3h")
    assert format_scheduled_times() == ["01:00", "02:00", "03:00"]
    assert list_schedules()[0].skipped == 2

    save_schedule("s", echo, cron="0 * * * *", overlap=True)
    drain(advance="2h")
    assert format_scheduled_times()[3:] == ["06:00", "07:00"]


def test_trigger_is_an_extra_run_and_the_pending_time_fires_once():
    save_schedule("s", add, cron="0 * * * *", args=[1, 2])
    assert trigger_schedule("s")
    assert_enqueued(add, 1, 2)
    assert "overlap is off" in trigger_schedule("s").message
    advance_clock("1h")
    drain()
    assert format_scheduled_times() == ["00:00", "01:00"]
    advance_clock("1h")
    trigger_schedule("s")
    drain()
    assert format_scheduled_times()[2:] == ["02:00"]


def test_paused_schedule_can_be_triggered_and_stays_paused():
    schedule("s", echo, every="1m")
    pause_schedule(" s ")
    trigger_schedule("s")
    assert drain(advance="5m", schedules=True) == 1


def test_failing_schedule_is_recorded_and_keeps_its_time_while_others_fire(caplog):
    save_schedule("bad", bad_key, every="1h", args=[0])
    save_schedule("gone", echo, every="1h")
    save_schedule("good", echo, every="1h")
    Schedule.objects.filter(name="gone").update(task_name="tests.app.tasks.removed")
    assert drain(advance="61m") == 1
    drain()
    bad, gone, good = list_schedules()
    assert (bad.status, gone.status, good.status) == ("failing", "failing", "active")
    assert "ZeroDivisionError" in bad.error and "No task is named" in gone.error
    assert caplog.text.count("Schedule bad cannot fire") == 1
    Schedule.objects.filter(name="gone").update(task_name=echo.module_path)
    assert drain() == 1
    assert list_schedules()[1].error is None


def test_schedules_that_are_due_together_each_follow_their_own_rules():
    for name in ("free", "busy", "owed"):
        save_schedule(name, echo, cron="@hourly", args=[name])
    save_schedule("overlapping", echo, cron="@hourly", overlap=True, catch_up=2)
    save_schedule("run", doubled, cron="@hourly", args=[1])
    pause_queue("default")
    trigger_schedule("busy"), trigger_schedule("owed")
    Schedule.objects.filter(name="busy").update(owed_until=None)
    advance_clock("2h")
    assert scheduler.Scheduler({}, str).fire_due() == 4
    assert {
        each.name: (format_scheduled_times(each.name), each.skipped) for each in list_schedules()
    } == {
        "free": (["02:00"], 0),
        "busy": (["00:00"], 1),
        "owed": (["00:00"], 0),
        "overlapping": (["01:00", "02:00"], 0),
        "run": (["02:00"], 0),
    }
    assert all(row.last_task.schedule_name == row.name for row in Schedule.objects.all())


def test_more_due_schedules_take_no_more_statements():
    counts = []
    for size in (2, 30):
        for number in range(size):
            save_schedule(f"tenant {number}", echo, cron="@hourly", args=[number])
        advance_clock("1h")
        with CaptureQueriesContext(connection) as queries:
            assert scheduler.Scheduler({}, str).fire_due() == size
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_task_of_another_backend_is_not_repeated_when_another_schedule_fails(settings):
    dummy = {"BACKEND": "django.tasks.backends.dummy.DummyBackend"}
    settings.TASKS = {**settings.TASKS, "other": dummy}
    save_schedule("another backend", echo.using(backend="other"), cron="@hourly")
    save_schedule("bad", bad_key, cron="@hourly", args=[0])
    drain(advance="1h")
    assert len(task_backends["other"].results) == 1


def test_paused_failing_schedule_is_not_reported():
    save_schedule("bad", bad_key, every="1h", args=[0])
    drain(advance="61m")
    assert stats()["failing_schedules"] == 1
    pause_schedule("bad")
    assert stats()["failing_schedules"] == 0


def test_saving_again_keeps_next_run_at_unless_the_timing_changes():
    assert save_schedule("s", " tests.app.tasks.echo ", every="1h", cron="", timezone="")
    advance_clock("30m")
    assert not save_schedule("s", echo, every=3600)
    assert save_schedule("s", echo, every="1h", args=["new"])
    assert drain(advance="31m") == 1
    save_schedule("s", echo, cron=" 15  3 * * * ")
    assert [f"{at:%d %H:%M}" for at in next_times("s", 2)] == ["01 03:15", "02 03:15"]
    assert delete_schedule("s") and list_schedules() == []


def test_declared_schedules_are_listed_at_once_and_changed_only_in_code(django_assert_num_queries):
    schedule("code", echo, cron="0 2 * * *", timezone="Europe/Berlin")
    save_schedule("saved", echo, every=90)
    trigger_schedule("saved")
    with django_assert_num_queries(1):
        listed = [(s.name, s.source, s.timing, s.last_state) for s in list_schedules()]
    assert listed == [
        ("code", "code", "0 2 * * * (Europe/Berlin)", None),
        ("saved", "saved", "every 90s", "QUEUED"),
    ]
    with pytest.raises(OperationError, match="declared in code"):
        save_schedule("code", echo, every=5)
    with pytest.raises(OperationError, match="declared in code"):
        delete_schedule("code")
    with pytest.raises(NotFound, match="Did you mean 'saved'"):
        pause_schedule("savde")
    with pytest.raises(NotFound):
        pause_schedule("a\0")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "either cron or every"),
        ({"cron": "* * * * *", "every": 5}, "either cron or every"),
        ({"cron": "* * * *"}, "five fields"),
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 0 */31 * MON#2"}, "matches no date"),
        ({"every": 0}, "at least one second"),
        ({"every": "often"}, "not a duration"),
        ({"every": 5, "timezone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ({"every": 5, "timezone": "Europe"}, "not a time zone"),
        ({"every": 5, "args": "abc"}, "args must be a list"),
        ({"every": 5, "kwargs": {"nope": 1}}, "do not fit echo"),
        ({"every": 5, "args": [{1}]}, "is a set, which cannot be stored"),
        ({"every": 5, "args": ["x" * 70_000]}, "limited to 65,536 bytes"),
        ({"every": 5, "catch_up": -1}, "catch_up"),
        ({"every": 5, "overlap": "maybe"}, "overlap"),
    ],
)
def test_bad_definition_names_its_cause(given, cause):
    with pytest.raises(InvalidOption, match=f"Schedule 's': .*{cause}"):
        schedule("s", echo, **given)
    with pytest.raises(OperationError, match=cause):
        save_schedule("s", echo, **given)


def test_schedule_that_could_never_fire_is_rejected():
    schedule("s", echo, every=5)
    schedule("s", echo, every="5s")
    with pytest.raises(InvalidOption, match="Two schedules are named 's'"):
        schedule("s", echo, every=6)
    for task, cause in (
        ("no.such.task", "No task is named"),
        (echo.func, "not a task"),
        (with_options(echo, unique_key=str), "function cannot be stored"),
        (with_options(echo, debounce=5), "need a unique_key"),
    ):
        with pytest.raises(OperationError, match=cause):
            save_schedule("t", task, every=5, queue_name="mail")


def test_arguments_are_encrypted_and_follow_a_new_key(settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["a" * 32]}
    schedule("code", echo, every=60, args=["swordfish"])
    save_schedule("saved", with_options(echo, unique_key=True), every=60, args=["swordfish"])
    assert drain(advance=61, schedules=True) == 2
    assert "swordfish" not in str([*Schedule.objects.values(), *TaskExecution.objects.values()])
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["b" * 32, "a" * 32]}
    reencrypt()
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["b" * 32]}
    assert get_schedule_arguments(Schedule.objects.get(name="saved")) == (["swordfish"], {})


def test_many_failing_schedules_do_not_block_a_valid_one(monkeypatch):
    monkeypatch.setattr(scheduler, "SCHEDULES_PER_PASS", 2)
    for number in range(5):
        save_schedule(f"bad {number}", bad_key, every="1h", args=[0])
    save_schedule("s", echo, every="1h")
    advance_clock("1h")
    assert drain(advance=1) == 1
    delete_schedule("s")
    monkeypatch.setattr(scheduler, "SCHEDULES_PER_PASS", 100)
    assert drain(advance="1d") == 0


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_open_transaction_that_holds_its_key_does_not_stall_the_others():
    save_schedule("held", sync_user, every="1h", args=[1])
    save_schedule("s", echo, every="1h")
    advance_clock("61m")
    with transaction.atomic():
        sync_user.enqueue(1)
        assert run_on_other_connection(drain) == 1
    assert [each.status for each in list_schedules()] == ["failing", "active"]
    assert drain() == 1
    assert list_schedules()[0].status == "active"
