"""Fairness keys share the runners by weight."""

import heapq
from collections import Counter

import pytest
from django.db import transaction

from django_ray import call, enqueue_many, fan_out, operations, step, with_options, workflow
from django_ray.models import TaskExecution
from django_ray.queue import claim, fairness, limits
from django_ray.queue.fair_claim import FairClaimer
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.app.tasks import echo
from tests.queue.support import (
    get_first_arguments,
    get_row,
    list_started_arguments,
    run_on_other_connection,
)
from tests.queue.tasks import apply_event, prompt_model, render

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def reset_limit_shares():
    limits.keys._get_shares.cache_clear()


def claim_fairly(claimer, count=1, queues=("default",), weights=None):
    capacity = claim.ClaimCapacity(count, 1000, weights or {})
    return claimer.claim_tasks(1, queues, capacity)


def simulate_runners(durations, runner_count, seconds):
    """Run on the test clock for `seconds`, and return the runner time that each tenant got."""
    claimer, running, used, now = FairClaimer(""), [], Counter(), 0
    while now < seconds:
        for claimed in claim_fairly(claimer, runner_count - len(running)):
            (tenant,) = get_first_arguments([claimed])
            heapq.heappush(running, (now + durations[tenant], claimed.id, claimed))
            used[tenant] += min(durations[tenant], seconds - now)
        end, _, claimed = heapq.heappop(running)
        advance_clock(end - now)
        started, now = clock.now() - durations[claimed.fairness_key], end
        outcome = claimed.build_outcome("SUCCEEDED", started=started, finished=clock.now())
        claimer.record_outcomes([(claimed, outcome)])
    return used


@pytest.mark.parametrize(
    "durations", [{"a": 1000, "b": 1000}, {"a": 3000, "b": 1000}, {"a": 1000, "b": 4000}]
)
def test_run_time_divides_by_weight(durations):
    enqueue_many([call(render, "a", 3)] * 300 + [call(render, "b")] * 300)
    used = simulate_runners(durations, 4, 60_000)
    assert used["a"] / used["b"] == pytest.approx(3, rel=0.1)


def test_lone_tenant_uses_every_runner_and_a_new_one_goes_next():
    claimer = FairClaimer("", measures_time=False)
    enqueue_many([call(render, "big")] * 100)
    assert len(claim_fairly(claimer, 20)) == 20
    enqueue_many([call(render, "new")] * 100)
    assert get_first_arguments(claim_fairly(claimer)) == ["new"]
    # A tenant that was idle has saved up nothing.
    assert 20 <= get_first_arguments(claim_fairly(claimer, 60)).count("big") <= 30


def test_quick_tasks_are_claimed_in_bulk_and_by_weight():
    enqueue_many([call(render, "a", 3)] * 500 + [call(render, "b")] * 500)
    claims = claim_fairly(FairClaimer("", measures_time=False), weights={render.module_path: 0.001})
    counts = Counter(get_first_arguments(claims))
    assert counts.total() > 300
    assert counts["a"] / counts["b"] == pytest.approx(3, rel=0.15)


def test_priority_outranks_fairness_and_unkeyed_tasks_count_as_one_key():
    enqueue_many([call(render, "a")] * 3 + [call(echo, "plain")] * 2)
    enqueue_many([call(render.using(priority=1), "a")] * 2)
    echo.using(priority=2).enqueue("urgent")
    drain()
    order = [tenant for (tenant,) in list_started_arguments()]
    assert order[:3] == ["urgent", "a", "a"]
    assert order[3:7].count("plain") == 2


def test_every_key_is_served_when_there_are_more_than_one_window(monkeypatch):
    monkeypatch.setattr(fairness, "WINDOW_KEYS", 4)
    enqueue_many(call(render, tenant) for tenant in ["", *"abcdefgh"] for _ in range(20))
    claimer = FairClaimer("", measures_time=False)
    counts = Counter(get_first_arguments(claim_fairly(claimer))[0] for _ in range(90))
    assert len(counts) == 9 and min(counts.values()) >= 6


@pytest.mark.parametrize("limit", [{"rate_limit": "8/m"}, {"concurrency_limit": 1}])
def test_tenants_share_a_common_limit_by_weight(limit):
    limited = with_options(render, **limit)
    enqueue_many([call(limited, "a", 3)] * 12 + [call(limited, "b")] * 12)
    drain()
    assert Counter(tenant for tenant, *_ in list_started_arguments()[:8]) == {"a": 6, "b": 2}


def test_queue_limit_and_pause_apply(settings):
    settings.DJANGO_RAY = {"QUEUE_LIMITS": {"mail": {"concurrency_limit": 2}}}
    for queue in ("mail", "paused", "default"):
        enqueue_many(call(render.using(queue_name=queue), queue + key) for key in "abc")
    operations.pause_queue("paused")
    claimer, queues = FairClaimer("", measures_time=False), ["mail", "paused", "default"]
    claims = [each for _ in range(9) for each in claim_fairly(claimer, 1, queues)]
    assert Counter(each.queue_name for each in claims) == {"mail": 2, "default": 3}


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("priority", [0, 10])
@pytest.mark.parametrize("limit", [{}, {"concurrency_limit": 1}])
def test_locked_task_does_not_delay_other_tenants(priority, limit):
    def claim_next():
        limits.admit_tasks()
        return claim_fairly(FairClaimer(""))

    fair = with_options(render, **limit)
    locked, _ = fair.using(priority=priority).enqueue("a"), fair.enqueue("b")
    with transaction.atomic():
        TaskExecution.objects.select_for_update().get(pk=get_row(locked).pk)
        claims = run_on_other_connection(claim_next)
    assert get_first_arguments(claims) == ["b"]


def test_operators_see_fair_tasks_in_their_runners_pool():
    result = with_options(render, num_gpus=1).enqueue("a")
    details = operations.inspect_task(result.id)
    assert (details["fairness_key"], details["placement"]) == ("a", {"num_gpus": 1})
    assert operations.list_queues()[0].pools == {'{"num_gpus":1.0}': 1}
    assert claim.count_ready(["default"], '{"num_gpus":1.0}', 9) == 1


@workflow
def use_computed_options():
    step(render, step(echo, "later"), 2)
    fan_out(render, ["a", "b"])
    fan_out(prompt_model, [70, 40])
    step(prompt_model, step(echo, 61))
    return [step(apply_event, "key", number, 1) for number in range(2)]


def test_steps_and_items_get_computed_options():
    run = use_computed_options.start()
    drain(advance="3m")
    run.refresh()
    assert run.status == "SUCCESSFUL"
    rows = TaskExecution.objects.order_by("pk")
    fair = rows.exclude(fairness_key=None).values_list("fairness_key", "fairness_weight")
    assert sorted(fair) == [("a", 1), ("b", 1), ("later", 2)]
    assert sorted(rows.exclude(rate_cost=None).values_list("rate_cost", flat=True)) == [40, 61, 70]
    events = [args[1] for args in list_started_arguments() if args[:1] == ["key"]]
    assert events == [0, 0, 1, 1]


def test_row_that_lost_its_fairness_key_still_runs():
    render.enqueue("a")
    TaskExecution.objects.update(fairness_key=None)
    assert drain() == 1
