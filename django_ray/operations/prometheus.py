"""Prometheus metrics. They are read from the database, so any process can serve them."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from django_ray import states
from django_ray.monitoring import rollups
from django_ray.operations import metrics, slo
from django_ray.operations.queues import TASK_COUNT_FIELDS, list_queues
from django_ray.operations.workers import list_workers
from django_ray.states import Ending, State

# Every second bucket of the attempt counts: 1 ms, 4 ms ... 70 minutes.
BUCKETS = range(0, 24, 2)
TASK_LABELS = ["queue", "task"]
WORKER_STATUSES = ("idle", "busy", "draining", "disconnected", "silent")


class TaskCollector(Collector):
    """A collector of all django_ray metrics, which a project can add to its own registry."""

    def describe(self) -> list[Metric]:
        """Return no metrics, so that registering the collector does not query the database."""
        return []

    def collect(self) -> Iterator[Metric]:
        yield from _collect_attempt_metrics()
        yield from _collect_state_metrics()
        yield from _collect_slo_metrics()


def _collect_attempt_metrics() -> Iterator[Metric]:
    by_task = rollups.group_totals(
        rollups.get_lifetime_totals(), lambda entry: tuple(map(str, entry.key))
    )
    attempts = CounterMetricFamily(
        "django_ray_attempts", "Attempts, by how they ended.", labels=[*TASK_LABELS, "ending"]
    )
    dead_letters = CounterMetricFamily(
        "django_ray_dead_letters", "Attempts that left their task FAILED.", labels=TASK_LABELS
    )
    wait_seconds = CounterMetricFamily(
        "django_ray_wait_seconds", "Time from due to started, of all attempts.", labels=TASK_LABELS
    )
    run_seconds = HistogramMetricFamily(
        "django_ray_run_seconds", "Attempts' run time.", labels=TASK_LABELS
    )
    for labels, attempt_totals in sorted(by_task.items()):
        # A series that first appears at 1 shows no increase, so an alert would miss that failure.
        endings = Counter(dict.fromkeys((Ending.SUCCEEDED, *rollups.FAILURE_ENDINGS), 0))
        for entry in attempt_totals:
            endings[entry.ending] += entry.attempts
        for ending, count in endings.items():
            attempts.add_metric([*labels, ending], count)
        dead_letters.add_metric(
            labels, sum(item.attempts for item in attempt_totals if item.state == State.FAILED)
        )
        wait_seconds.add_metric(labels, sum(item.wait_seconds for item in attempt_totals))
        buckets = [
            (
                str(2**bound / 1000),
                sum(item.attempts for item in attempt_totals if item.bucket <= bound),
            )
            for bound in BUCKETS
        ]
        run_seconds.add_metric(
            labels,
            [*buckets, ("+Inf", endings.total())],
            sum(item.run_seconds for item in attempt_totals),
        )
    yield from (attempts, dead_letters, wait_seconds, run_seconds)


def _collect_state_metrics() -> Iterator[Metric]:
    workers = list_workers()
    queues = list_queues(workers)
    yield _build_gauge("tasks", "Stored tasks.", "state", metrics.totals().states)
    tasks = GaugeMetricFamily(
        "django_ray_queue_tasks", "Unfinished tasks and dead letters.", labels=["queue", "status"]
    )
    for queue in queues:
        for status in TASK_COUNT_FIELDS:
            tasks.add_metric([queue.name, status], getattr(queue, status))
    yield tasks
    for name, description, values in (
        (
            "oldest_ready_seconds",
            "The longest wait.",
            {info.name: info.oldest_wait or 0 for info in queues},
        ),
        ("paused", "1 if it is paused.", {info.name: info.paused for info in queues}),
        (
            "workers",
            "Live workers that take from it.",
            {info.name: info.workers for info in queues},
        ),
    ):
        yield _build_gauge(f"queue_{name}", description, "queue", values)
    statuses = Counter(dict.fromkeys(WORKER_STATUSES, 0))
    statuses.update(
        worker.status for worker in workers if worker.row.state in states.LIVE_WORKER_STATES
    )
    yield _build_gauge("workers", "Workers that have not ended.", "status", statuses)


def _collect_slo_metrics() -> Iterator[Metric]:
    status = slo.slo_status()
    yield GaugeMetricFamily("django_ray_slo_target", "SLO_TARGET.", status.target)
    rates = {window: burn.burn_rate for window, burn in status.windows.items()}
    yield _build_gauge(
        "slo_burn_rate", "The error rate over what the target allows.", "window", rates
    )


def _build_gauge(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"django_ray_{name}", description, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
