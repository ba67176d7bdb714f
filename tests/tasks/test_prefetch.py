"""What a worker prefetches for a shared runner that has no free slot."""

import pytest

from django_ray import call, enqueue_many, with_options
from django_ray.executors.ray_core.duration_estimator import MAX_SAMPLE_SECONDS, DurationEstimator
from django_ray.executors.ray_core.pool import Pool, RunnerHandle
from django_ray.queue import claim
from tests.app.tasks import add, echo

pytestmark = pytest.mark.django_db
SLOTS = 10


def claim_for_pool(pool, capacity):
    if claims := claim.claim_tasks(1, ["default"], "", capacity):
        pool.add_claims(claims)
    return claims


def build_full_pool(seconds):
    estimator = DurationEstimator()
    estimator.add_samples(echo.module_path, [seconds])
    pool = Pool("", estimator, threads=SLOTS, async_slots=1)
    pool.runners.append(RunnerHandle(1, pool, name="ready"))
    enqueue_many(call(echo) for _ in range(SLOTS))
    claim_for_pool(pool, pool.get_claim_capacity(SLOTS, may_top_up=True))
    for runner, claims in pool.assign_tasks(SLOTS):
        runner.assign_claims(1, claims)
    assert not pool.has_free_slot
    return pool


def test_short_tasks_are_prefetched_and_fill_the_next_free_slot():
    pool = build_full_pool(0.1)
    enqueue_many(call(echo) for _ in range(50))
    assert pool.get_claim_capacity(0, may_top_up=False) is None
    prefetched = claim_for_pool(pool, pool.get_claim_capacity(0, may_top_up=True))
    assert len(prefetched) == SLOTS / 2
    assert pool.get_claim_capacity(0, may_top_up=True) is None
    assert not list(pool.assign_tasks(0))
    pool.runners[0].remove_claims([1])
    assert [claims for _, claims in pool.assign_tasks(1)] == [prefetched[:1]]


def test_prefetched_task_that_found_no_slot_is_not_claimed_again():
    pool = build_full_pool(0.1)
    enqueue_many(call(echo) for _ in range(50))
    prefetched = claim_for_pool(pool, pool.get_claim_capacity(0, may_top_up=True))
    assert pool.release_pending_claims() == prefetched != []
    assert pool.get_claim_capacity(0, may_top_up=True) is None


def test_slow_tasks_are_not_prefetched():
    assert build_full_pool(MAX_SAMPLE_SECONDS).get_claim_capacity(0, may_top_up=True) is None


@pytest.mark.parametrize("other", [call(with_options(echo, prefetch=False)), call(add, 1, 2)])
def test_no_prefetch_or_different_task_is_left_in_the_queue(other):
    pool = build_full_pool(0.1)
    enqueue_many([other, call(echo)])
    assert claim_for_pool(pool, pool.get_claim_capacity(0, may_top_up=True)) == []
    assert pool.get_claim_capacity(0, may_top_up=True) is None
