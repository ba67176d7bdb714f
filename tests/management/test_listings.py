import itertools
import random
from datetime import timedelta

import pytest

from django_ray import call, db, enqueue_many, operations, states
from django_ray.models import TaskExecution
from django_ray.monitoring import queue_stats, task_search
from django_ray.states import State
from django_ray.utils import clock
from tests.app.tasks import echo

pytestmark = pytest.mark.django_db


def generate_tasks(count):
    rng = random.Random(6)
    now = clock.now_datetime()
    for number in range(count):
        state = rng.choice(states.get_values(State))
        at = now - timedelta(minutes=count - number)
        yield TaskExecution(
            token=number,
            name=rng.choice(["a.one", "a.one", "a.One", "b.two"]),
            queue_name=rng.choice(["default", "default", "mail"]),
            state=state,
            hold=rng.choice(["", "", "deferred", "paused"]) if state == State.QUEUED else "",
            reason=rng.choice(["timeout", "permanent"]) if state == State.FAILED else None,
            worker_id=rng.choice([1, 2]),
            unique_key=rng.choice([None, None, "k"]),
            schedule_name=rng.choice([None, None, "nightly"]),
            enqueued_at=at,
            due_at=at,
            finished_at=at if state in states.FINAL_STATES else None,
        )


def list_all_pages(**filters):
    found, cursor = [], None
    while True:
        page = operations.list_tasks(limit=9, cursor=cursor, **filters)
        found += [row.pk for row in page.items]
        if (cursor := page.cursor) is None:
            return found


@pytest.mark.parametrize("window", [0, 50])
def test_every_filter_pages_through_exactly_its_tasks(monkeypatch, window):
    monkeypatch.setattr(task_search, "SCAN_WINDOW_FACTOR", window)
    rows = TaskExecution.objects.bulk_create(generate_tasks(120))[::-1]
    recent = clock.now_datetime() - timedelta(seconds=1830)
    predicates = {
        ("task", "a.One"): lambda row: row.name == "a.One",
        ("queue", "mail"): lambda row: row.queue_name == "mail",
        ("key", "k"): lambda row: row.unique_key == "k",
        ("schedule", "nightly"): lambda row: row.schedule_name == "nightly",
        ("reason", "timeout"): lambda row: row.reason == "timeout",
        ("worker", 2): lambda row: row.worker_id == 2 and row.state in states.CLAIMED_STATES,
        ("since", 1830): lambda row: row.enqueued_at > recent,
        **{
            ("state", state): lambda row, state=state: row.state == state
            for state in ("QUEUED", "WAITING", "RUNNING", "SUCCEEDED", "FAILED")
        },
    }
    for pair in itertools.combinations_with_replacement(predicates, 2):
        filters = dict(pair)
        expected = [
            row.pk for row in rows if all(predicates[item](row) for item in filters.items())
        ]
        assert list_all_pages(**filters) == expected, filters


def test_counts_agree_with_the_rows():
    rows = TaskExecution.objects.bulk_create(generate_tasks(120))
    stats = operations.stats()
    ready = [row for row in rows if (row.state, row.hold) == ("QUEUED", "")]
    assert stats["ready"] == len(ready)
    assert stats["oldest_wait_seconds"] == pytest.approx(
        clock.now() - ready[0].due_at.timestamp(), abs=30
    )
    assert stats["running"] == sum(row.state in states.CLAIMED_STATES for row in rows)
    assert stats["deferred"] == sum(row.hold == "deferred" for row in rows)
    assert stats["dead_letters"] == sum(row.state == "FAILED" for row in rows)
    assert stats["dead_letters"] == sum(group.count for group in operations.dead_letter_groups())
    names, queues = operations.list_task_and_queue_names()
    assert {"a.one", "a.One", "b.two"} <= set(names)
    assert {"default", "mail"} <= set(queues)
    assert "No worker serves queue mail" in " ".join(
        f.message for f in operations.run_health_checks()
    )


@pytest.mark.postgres
def test_listing_restores_planner_settings():
    (row,) = TaskExecution.objects.bulk_create(generate_tasks(1))
    assert operations.list_tasks().items == [row]
    assert db.run_query("SHOW enable_seqscan") == [("on",)]


def test_large_backlog_is_estimated_and_small_backlog_is_counted(monkeypatch):
    for name, value in {"EXACT_BELOW": 100, "STRETCHES": 20, "STRETCH": 10}.items():
        monkeypatch.setattr(queue_stats, name, value)
    mail, urgent = echo.using(queue_name="mail"), echo.using(queue_name="rare", priority=5)
    enqueue_many(call(mail if number % 2 else echo) for number in range(1000))
    enqueue_many([call(urgent), call(urgent.using(priority=-5))])
    ready = {queue.name: queue.ready for queue in operations.list_queues()}
    assert ready == {
        "default": pytest.approx(500, rel=0.05),
        "mail": pytest.approx(500, rel=0.05),
        "rare": 2,
    }
