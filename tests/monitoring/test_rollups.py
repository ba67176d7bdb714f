import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from django_ray.models import AttemptCount, Rollup, WorkerRollup
from django_ray.monitoring import rollups
from django_ray.operations import metrics
from django_ray.operations.metrics import Activity, OutcomeCounts
from django_ray.operations.slo import slo_status
from django_ray.testing import drain
from django_ray.utils import clock
from django_ray.worker.periodic_jobs.rollups import JOBS
from tests.app import tasks
from tests.monitoring.support import DAY, HOUR, MINUTE, add_attempt_count, add_worker, set_clock

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def fixed_clock():
    set_clock(20 * MINUTE + 10)


@pytest.fixture(params=["unaggregated", "partly aggregated", "aggregated"])
def aggregate(request):
    """Metrics must be equal whether attempts are in attempt count rows or in rollups."""
    batch = {"unaggregated": 0, "partly aggregated": 2, "aggregated": 1000}[request.param]
    return lambda: batch and rollups.aggregate_attempt_counts(batch)


def test_each_executed_attempt_is_counted_once(aggregate):
    tasks.echo.enqueue()
    tasks.fail.enqueue()
    tasks.succeed_on.using(queue_name="other").enqueue(3)
    drain(raise_errors=False)
    aggregate()
    activity = metrics.activity()
    assert (activity.succeeded, activity.failed, activity.dead_letters, activity.attempts) == (
        2,
        3,
        1,
        5,
    )
    assert metrics.activity(queue="other").failed == 2
    assert metrics.activity(task="tests.app.tasks.fail").success_rate == 0
    assert [
        (name, task_activity.attempts) for name, task_activity in metrics.activity_by_task().items()
    ] == [
        ("tests.app.tasks.succeed_on", 3),
        ("tests.app.tasks.echo", 1),
        ("tests.app.tasks.fail", 1),
    ]


def test_crashes_are_failures_but_cancels_snoozes_and_deploys_are_not(aggregate):
    for ending in ("failed", "timed_out", "crashed", "out_of_memory", "worker_lost", "node_lost"):
        add_attempt_count(1, ending, worker_id=7)
    for ending in ("succeeded", "cancelled", "snoozed", "interrupted"):
        add_attempt_count(100, ending, worker_id=7)
    aggregate()
    activity, burn = metrics.activity(), slo_status().windows["1h"]
    assert (activity.succeeded, activity.failed, activity.crashed, activity.attempts) == (
        100,
        6,
        4,
        406,
    )
    assert (burn.succeeded, burn.failed) == (100, 6)
    assert metrics.get_worker_counts([7]) == {7: OutcomeCounts(100, 6)}


def test_windows_match_direct_count(aggregate):
    rng = random.Random(5)
    rows = [
        (rng.randrange(4 * DAY // 10 ** rng.randrange(3)), rng.choice("ab"), count)
        for count in range(1, 120)
    ]
    for ago, name, count in rows:
        add_attempt_count(count, ago=ago, name=name)
    aggregate()
    rollups.delete_expired_rollups()

    def count_expected(seconds, unit, names="ab"):
        since = (clock.now() - seconds) // unit * unit
        return sum(n for ago, name, n in rows if clock.now() - ago >= since and name in names)

    for window, seconds in (("1h", HOUR), ("6h", 6 * HOUR), ("3d", 3 * DAY)):
        assert slo_status().windows[window].succeeded == count_expected(seconds, MINUTE)
        assert metrics.activity(window).succeeded == count_expected(seconds, MINUTE)
    assert metrics.activity("5m", task="a").succeeded == count_expected(300, MINUTE, "a")
    assert metrics.activity("2d", task="a").succeeded == count_expected(2 * DAY, HOUR, "a")
    assert metrics.activity("30d").succeeded == count_expected(30 * DAY, HOUR)
    for window in ("15m", "1h", "6h", "24h", "3d", "7d", "35d"):
        for task, names in ((None, "ab"), ("b", "b")):
            points = metrics.series(window, task=task)
            expected = count_expected(
                clock.now() - clock.to_seconds(points[0].start) - 1, MINUTE, names
            )
            assert sum(point.activity.succeeded for point in points) == expected
            assert 15 <= len(points) <= 60


def test_series_has_point_for_every_interval(aggregate):
    add_attempt_count(120, ago=2 * MINUTE, run=0.5, wait=3, bucket=9)
    add_attempt_count(20, "failed")
    add_attempt_count(1, ago=5 * MINUTE)
    aggregate()
    points = metrics.series("5m")
    assert [(p.activity.succeeded, p.activity.failed) for p in points] == [
        *[(0, 0), (0, 0), (120, 0), (0, 0), (0, 20)]
    ]
    assert [point.start.minute for point in points] == [16, 17, 18, 19, 20]
    busy = points[2].activity
    assert (busy.per_second, busy.mean_run, busy.mean_wait, busy.p95) == (2, 0.5, 3, 0.5)
    assert points[0].activity == Activity()
    assert points[-1].activity.per_second > 20 / MINUTE


def test_percentiles(aggregate):
    add_attempt_count(90, run=0.003, bucket=2)
    add_attempt_count(8, run=0.1, bucket=7)
    add_attempt_count(2, "failed", run=30, bucket=15)
    aggregate()
    activity = metrics.activity()
    assert (activity.p50, activity.p95, activity.p99) == pytest.approx((0.003, 0.1, 30), rel=1e-4)


@pytest.mark.parametrize(
    ("failed", "rate", "status"),
    [(0, 0, "HEALTHY"), (10, 1, "HEALTHY"), (11, 1.1, "WARNING"), (144, 14.4, "CRITICAL")],
)
def test_burn_rates(failed, rate, status):
    add_attempt_count(10_000 - failed)
    add_attempt_count(failed, "failed")
    result = slo_status()
    assert (result.windows["1h"].burn_rate, result.status) == (rate, status)


def test_budget_depends_on_target(settings):
    add_attempt_count(9856)
    add_attempt_count(144, "crashed")
    result = slo_status()
    assert result.budget_minutes == pytest.approx(43.2)
    assert result.windows["1h"].exhausted_in == pytest.approx(50 * HOUR)
    assert result.windows["1h"].budget_used == pytest.approx(0.02)
    assert slo_status(0.99).windows["3d"].projected_monthly == 1.44
    assert slo_status(queue="other").status == "HEALTHY"
    settings.DJANGO_RAY = {"SLO_TARGET": 0.9}
    assert slo_status().windows["6h"].burn_rate == 0.144


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: slo_status(99.9), "between 0 and 1"),
        (lambda: slo_status(1), "between 0 and 1"),
        (lambda: slo_status(float("nan")), "between 0 and 1"),
        (lambda: metrics.activity("36d"), "35 days"),
        (lambda: metrics.activity("soon"), "not a duration"),
        (lambda: metrics.series(points=0), "at least 1"),
        (lambda: metrics.series(points=10**6), "5,000 points"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_reset_changes_only_that_workers_counts(aggregate):
    for worker_id in (1, 2):
        add_attempt_count(5, worker_id=worker_id)
        add_attempt_count(2, "failed", worker_id=worker_id)
    aggregate()
    assert metrics.reset_worker_counts(1) == OutcomeCounts(5, 2)
    assert metrics.get_worker_counts([1, 2, 3]) == {
        1: OutcomeCounts(),
        2: OutcomeCounts(5, 2),
        3: OutcomeCounts(),
    }
    add_attempt_count(1, worker_id=1)
    rollups.aggregate_attempt_counts()
    assert metrics.reset_worker_counts(1) == OutcomeCounts(1, 0)
    assert metrics.get_worker_counts([1])[1].success_rate is None
    assert metrics.activity().succeeded == 11


def test_expired_rollups_are_deleted_except_lifetime_totals():
    worker = add_worker()
    add_attempt_count(3, worker_id=worker.pk)
    add_attempt_count(4, worker_id=worker.pk + 1)
    rollups.aggregate_attempt_counts()
    clock.offset += 37 * DAY
    assert (rollups.delete_expired_rollups(batch=3), rollups.delete_expired_rollups()) == (3, 1)
    assert list(Rollup.objects.values_list("tier", "count")) == [(rollups.LIFETIME.id, 7)]
    assert [row.worker_id for row in WorkerRollup.objects.all()] == [worker.pk]


def test_delete_queue_metrics_keeps_other_queues(aggregate):
    for queue in ("bench", "default", "bench"):
        add_attempt_count(1, queue_name=queue)
    aggregate()
    rollups.delete_queue_metrics(["bench"])
    assert [entry.key for entry in rollups.get_lifetime_totals()] == [("default", "job")]
    assert metrics.activity().attempts == 1


def test_very_long_name_is_aggregated_and_queryable():
    name = "".join(random.Random(1).choices([chr(n) for n in range(0x20000, 0x21000)], k=3000))
    add_attempt_count(name=name)
    assert rollups.aggregate_attempt_counts() == 1
    assert metrics.activity(task=name).succeeded == 1


def test_periodic_job_does_not_rerun_after_partial_batch():
    add_attempt_count()
    assert [job.run() for job in JOBS] == [0, 0]
    assert not AttemptCount.objects.exists()


def test_concurrent_aggregations_keep_totals_constant(transactional_db):
    for number in range(90):
        add_attempt_count(number, name=f"job{number % 7}", worker_id=number % 3, ago=number)
    total = sum(range(90))

    def aggregate_and_read(_):
        observed_totals = set()
        try:
            while rollups.aggregate_attempt_counts(batch=4):
                observed_totals.add(sum(entry.attempts for entry in rollups.get_lifetime_totals()))
                observed_totals.add(slo_status().windows["1h"].succeeded)
                observed_totals.add(
                    sum(c.succeeded for c in metrics.get_worker_counts([0, 1, 2]).values())
                )
        finally:
            connection.close()
        return observed_totals

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(aggregate_and_read, range(4))) == {total}
    assert not AttemptCount.objects.exists()
    assert metrics.activity().succeeded == total
