"""Quick tasks of one limit key run one after another in a single concurrency slot."""

import random
from collections import defaultdict

import pytest

from django_ray import call, enqueue_many, with_options
from django_ray.executors.ray_core.duration_estimator import DurationEstimator
from django_ray.executors.ray_core.pool import Pool, RunnerHandle
from django_ray.models import TaskExecution
from django_ray.queue import claim, complete, limits, transitions
from django_ray.testing import advance_clock, drain
from tests.app.tasks import add, echo
from tests.queue.support import complete_claims, recover_worker
from tests.queue.tasks import export, reindex, slow_echo

pytestmark = pytest.mark.django_db
WEIGHTS = {each.module_path: 0.1 for each in (add, echo, export, reindex, slow_echo)}


def claim_quick_tasks(budget=1, worker=1):
    transitions.promote_due_tasks()
    limits.admit_woken_tasks()
    capacity = claim.ClaimCapacity(budget, 100, WEIGHTS, runs_in_sequence=True)
    return claim.claim_tasks(worker, ["default"], "", capacity)


def test_slot_is_used_until_its_last_task_ends():
    enqueue_many([call(with_options(echo, concurrency_limit=1))] * 30)
    *earlier, last = claim_quick_tasks(2)
    assert earlier and {each.slot for each in earlier} == {last.slot}
    complete_claims(*earlier)
    assert claim_quick_tasks(worker=2) == []
    complete_claims(last)
    assert claim_quick_tasks(worker=2)[0].slot not in (None, last.slot)


@pytest.mark.parametrize(
    "limit", [{"rate_limit": "1000/s"}, {"ordered": True}, {"prefetch": False}, {"max_reclaims": 0}]
)
def test_task_that_needs_its_own_admission_shares_no_slot(limit):
    enqueue_many([call(with_options(echo, concurrency_limit=1, **limit))] * 5)
    assert len(claim_quick_tasks(2)) == 1


def test_only_tasks_like_the_first_share_its_slot():
    grouped = {"concurrency_limit": 1, "limit_group": "api"}
    like = with_options(echo, **grouped)
    unlike = [
        call(with_options(add, **grouped), 1, 2),
        call(like.using(queue_name="mail")),
        call(with_options(like, num_gpus=1)),
        call(like, "x" * 5000),
    ]
    first, *_, last = enqueue_many([call(like), *unlike, call(like)])
    assert [each.public_id for each in claim_quick_tasks()] == [first.id, last.id]


@pytest.mark.once
@pytest.mark.parametrize("remaining_tasks", [3, 100])
@pytest.mark.parametrize("is_slow", [False, True])
def test_pool_never_gives_one_slot_to_two_runners(remaining_tasks, is_slow):
    enqueue_many([call(with_options(echo, concurrency_limit=1))] * 8)
    claims, estimator = claim_quick_tasks(2), DurationEstimator()
    estimator.add_samples(echo.module_path, [1 if is_slow else 0.03] * 10)
    pool = Pool("", estimator, 1, 1)
    pool.runners += [RunnerHandle(n, pool, remaining_tasks, name="ready") for n in range(3)]
    pool.add_claims(claims)
    ((runner, assigned),) = pool.assign_tasks(3)
    runner.assign_claims(1, assigned)
    runner.requeue_claims(list(runner.claims)[1:])
    assert (list(runner.claims.values()), list(pool.pending_claims)) == (claims[:1], [])
    assert sorted(each.id for each in pool.released_claims) == [each.id for each in claims[1:]]


def test_no_order_of_events_uses_more_slots_than_the_limit():
    chance, running, largest_claim = random.Random(3), [], 0
    enqueue_many(call(export, chance.choice("ab")) for _ in range(300))
    for _ in range(100):
        running += (claims := claim_quick_tasks(chance.randint(1, 3)))
        largest_claim, slots = max(largest_claim, len(claims)), defaultdict(set)
        for each in running:
            slots[each.limit_key].add(each.slot)
        assert all(len(used) <= 2 for used in slots.values())
        chance.shuffle(running)
        ended, running = running[:5], running[5:]
        if chance.random() < 0.3:
            complete.complete_claims([(each, each.build_unstarted_outcome()) for each in ended])
        else:
            complete_claims(*ended)
    assert largest_claim > 4
    recover_worker()
    advance_clock(1)
    drain()
    assert not TaskExecution.objects.filter(finished_at=None).exists()


def test_workflow_runs_share_no_slot():
    enqueue_many([call(with_options(slow_echo, concurrency_limit=1), 1)] * 5)
    assert len(claim_quick_tasks(2)) == 1


def test_admitted_task_that_loses_its_limit_is_claimed():
    with_options(reindex, concurrency_limit=1).enqueue("doc", "v1")
    advance_clock("1d")
    transitions.promote_due_tasks()
    assert limits.admit_woken_tasks().task_count == 1
    reindex.enqueue("doc", "v2")
    assert [each.limit_key for each in claim_quick_tasks()] == [None]
