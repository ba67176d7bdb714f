import random

import pytest

from django_ray import call, enqueue_many, operations, with_options
from django_ray.models import LimitLock, RateLimitPermit, TaskAttempt, TaskExecution
from django_ray.queue import limits
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.app.tasks import add, echo
from tests.queue.support import claim_tasks, complete_claims, get_first_arguments, recover_worker
from tests.queue.tasks import export, fail_until, reindex

pytestmark = pytest.mark.django_db


def enqueue_repeated(task, count, *args):
    return enqueue_many([call(task, *args)] * count)


def count_max_starts_within(seconds):
    starts = [at.timestamp() for at in TaskAttempt.objects.values_list("started_at", flat=True)]
    return max(sum(start <= other < start + seconds for other in starts) for start in starts)


def test_concurrency_limit_is_shared_by_workers_and_kept_per_key():
    enqueue_repeated(export, 5, "a")
    enqueue_repeated(export, 5, "b")
    running = claim_tasks(3) + claim_tasks(worker=2)
    assert get_first_arguments(running) == ["a", "a", "b", "b"]
    assert claim_tasks() == []
    complete_claims(running[2])
    assert get_first_arguments(claim_tasks()) == ["b"]


def test_group_shares_one_limit():
    with_options(echo, concurrency_limit=1, limit_group="api").enqueue()
    with_options(add, concurrency_limit=1, limit_group="api").enqueue(1, 2)
    with_options(add, concurrency_limit=1).enqueue(1, 2)
    assert len(claim_tasks()) == 2


def test_crash_cancel_and_backoff_each_free_a_slot():
    results = enqueue_repeated(with_options(fail_until, concurrency_limit=1), 3, 2)
    assert len(claim_tasks()) == 1
    recover_worker()
    advance_clock(1)
    limits.admit_tasks()
    operations.cancel(results[1].id)
    assert drain() == 2


def test_cancelling_task_keeps_its_slot():
    first, _ = enqueue_repeated(with_options(echo, concurrency_limit=1), 2)
    (running,) = claim_tasks()
    operations.cancel(first.id)
    assert claim_tasks() == []
    complete_claims(running)
    assert len(claim_tasks()) == 1


def test_newest_value_wins_even_after_its_task_has_finished():
    enqueue_repeated(with_options(echo, concurrency_limit=1), 10)
    with_options(echo, concurrency_limit=3).using(priority=5).enqueue()
    running = claim_tasks()
    assert [claim.priority for claim in running] == [5, 0, 0]
    complete_claims(*running)
    running = claim_tasks()
    assert len(running) == 3
    with_options(echo, concurrency_limit=2).enqueue()
    complete_claims(running[0])
    assert claim_tasks() == []


def test_rate_holds_in_every_window_and_is_used_in_full():
    enqueue_repeated(with_options(echo, rate_limit="5/m"), 12)
    assert drain(advance=59) == 5
    assert drain(advance=63) == 7
    assert count_max_starts_within(60) == 5


def test_rate_counts_from_the_start_however_long_the_task_was_ready():
    enqueue_repeated(with_options(echo, rate_limit="2/m"), 4)
    limits.admit_tasks()
    advance_clock("1h")
    assert drain() == 2


def test_retries_count_against_a_rate():
    with_options(fail_until, rate_limit="1/h").enqueue(2)
    assert drain(advance="59m") == 1
    assert drain(advance="2m") == 1


def test_permit_is_not_lost_when_its_task_is_postponed():
    debounced = with_options(reindex, rate_limit="1/m")
    debounced.enqueue("doc", "v1")
    advance_clock(11)
    claim_tasks(0)
    debounced.enqueue("doc", "v2")
    assert drain(advance=90) == 1


@pytest.mark.parametrize("limit", [{"concurrency_limit": 50}, {"rate_limit": "100000/s"}])
def test_large_backlog_does_not_starve_other_keys(limit):
    tenanted = with_options(echo, limit_key=lambda tenant: tenant, **limit)
    enqueue_repeated(tenanted, 2000, "big")
    order = []
    for step in range(24):
        if step == 2:
            enqueue_repeated(tenanted, 1, "small")
        if step >= 4:
            enqueue_repeated(tenanted, 1, f"new{step}")
        complete_claims(*(running := claim_tasks(10)))
        order += get_first_arguments(running)
    assert order.index("small") <= 2 * limits.MAX_READY_PER_KEY + 20
    assert order.count("big") > 150


def test_two_large_backlogs_share_the_workers():
    tenanted = with_options(export, concurrency_limit=10)
    enqueue_repeated(tenanted, 200, "a")
    enqueue_repeated(tenanted, 200, "b")
    order = []
    for _ in range(20):
        complete_claims(*(running := claim_tasks(5)))
        order += get_first_arguments(running)
    assert len(order) == 100
    assert 30 <= order.count("a") <= 70


def test_key_does_not_yield_to_a_queue_that_nobody_serves():
    enqueue_repeated(export, 6, "a")
    export.using(queue_name="unserved").enqueue("b")
    for _ in range(3):
        running = claim_tasks()
        assert len(running) == 2
        complete_claims(*running)


def test_more_keys_than_one_pass_takes(monkeypatch):
    monkeypatch.setattr(limits.keys, "KEYS_PER_PASS", 4)
    monkeypatch.setattr(limits.keys, "WAKEUPS_PER_PASS", 3)
    limited = with_options(export, rate_limit="1/m")
    enqueue_many(call(limited, tenant % 10) for tenant in range(20))
    assert drain() == 10
    assert drain(advance=61) == 10


def test_no_order_of_events_exceeds_a_limit_or_strands_a_task():
    chance, running = random.Random(7), []
    limited = with_options(export, rate_limit="3/10s")
    results = enqueue_many(call(limited, chance.choice("abc")) for _ in range(40))
    for _ in range(80):
        running += claim_tasks(chance.randint(1, 3))
        assert max(map(get_first_arguments(running).count, "abc")) <= 2
        event = chance.random()
        if event < 0.1:
            recover_worker()
            running = []
        elif event < 0.2:
            operations.cancel(chance.choice(results).id)
        elif running:
            complete_claims(running.pop(chance.randrange(len(running))))
        advance_clock(chance.random())
    recover_worker()
    drain(advance="5m")
    assert not TaskExecution.objects.filter(finished_at=None).exists()


def test_cleanup_keeps_records_that_still_count():
    enqueue_repeated(with_options(echo, rate_limit="1/m"), 2)
    drain()
    limits.delete_expired_records()
    assert drain() == 0
    drain(advance=125)
    limits.delete_expired_records()
    assert not RateLimitPermit.objects.exists() and not LimitLock.objects.exists()


def test_queue_concurrency_limit_does_not_affect_other_queues(settings):
    settings.DJANGO_RAY = {"QUEUE_LIMITS": {"mail": {"concurrency_limit": 2}}}
    enqueue_repeated(echo.using(queue_name="mail"), 5, "mail")
    enqueue_repeated(echo, 3, "other")
    running = claim_tasks(queues=["mail", "default"])
    assert get_first_arguments(running) == ["mail"] * 2 + ["other"] * 3
    assert claim_tasks(queues=["mail"], worker=2) == []
    complete_claims(running[0])
    assert len(claim_tasks(queues=["mail"], worker=2)) == 1


def test_queues_rate_limit(settings):
    settings.DJANGO_RAY = {"QUEUE_LIMITS": {"default": {"rate_limit": "3/m"}}}
    enqueue_repeated(echo, 8)
    assert drain(advance=125) == 8
    assert count_max_starts_within(60) == 3


def test_queue_permit_counts_and_is_released_after_a_crash(settings):
    settings.DJANGO_RAY = {"QUEUE_LIMITS": {"default": {"rate_limit": "1/m"}}}
    echo.enqueue()
    assert len(claim_tasks()) == 1
    recover_worker()
    assert drain(advance=50) == 0
    assert drain(advance=20) == 1


def test_long_task_frees_its_rate_once_its_start_is_known():
    enqueue_repeated(with_options(echo, rate_limit="1/m"), 2)
    (running,) = claim_tasks()
    limits.spend_permits({running.id: clock.now()})
    advance_clock(61)
    assert len(claim_tasks()) == 1


def test_paused_queue_starts_nothing_and_resumes_within_its_limits():
    enqueue_repeated(with_options(echo, rate_limit="2/m").using(queue_name="mail"), 5)
    echo.using(queue_name="mail").enqueue()
    operations.pause_queue("mail")
    echo.enqueue()
    assert drain(advance="1h") == 1
    assert claim_tasks(queues=["mail"]) == []
    operations.resume_queue("mail")
    assert drain() == 3
