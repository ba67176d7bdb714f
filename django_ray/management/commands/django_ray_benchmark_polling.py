"""`manage.py django_ray_benchmark_polling`: compares the ways that workers poll for tasks."""

from typing import Annotated

from django_typer.management import TyperCommand
from typer import Option

from django_ray.management.cli import flags, output
from django_ray.management.cli.base import OneLineErrorsMixin

METRIC_LABELS = {
    "idle_queries_per_second": "Idle claim queries a second",
    "idle_overlap_ratio": "Idle polls that overlap",
    "latency_p50_ms": "Enqueue to claim, p50 ms",
    "latency_p95_ms": "Enqueue to claim, p95 ms",
    "latency_p99_ms": "Enqueue to claim, p99 ms",
    "burst_claims_per_second": "Burst claims a second",
}


class Command(OneLineErrorsMixin, TyperCommand):
    help = "Compare fixed polling, adaptive polling and notifications on this PostgreSQL database."

    def handle(
        self,
        workers: Annotated[
            int, Option(min=1, max=256, help="Number of workers. Each uses three connections.")
        ] = 4,
        tasks: Annotated[
            int, Option(min=1, max=10**6, help="Tasks in each of the spaced and burst phases.")
        ] = 100,
        idle_seconds: Annotated[
            float, flags.build_duration_option(help="Length of the idle phase.")
        ] = 2,
        enqueue_interval_seconds: Annotated[
            float, flags.build_duration_option(help="Time between enqueues in the spaced phase.")
        ] = 0.05,
        base_interval_seconds: Annotated[
            float, flags.build_duration_option(help="Minimum poll interval.")
        ] = 0.1,
        max_interval_seconds: Annotated[
            float, flags.build_duration_option(help="Maximum poll interval, when adaptive.")
        ] = 0.5,
        overlap_window_ms: Annotated[
            int, Option(min=0, help="Polls by two workers within this time count as overlapping.")
        ] = 25,
        seed: Annotated[int, Option(help="Random seed for poll jitter.")] = 53,
        barrier_timeout_seconds: Annotated[
            float, flags.build_duration_option(help="Maximum time for all workers to start.")
        ] = 10,
        json: Annotated[
            bool, Option("--json", help="Print JSON, including versions, timings and the seed.")
        ] = False,
    ) -> None:
        from django_ray.diagnostics import polling

        config = polling.BenchmarkConfig(
            workers,
            tasks,
            idle_seconds,
            enqueue_interval_seconds,
            base_interval_seconds,
            max_interval_seconds,
            overlap_window_ms,
            seed,
            barrier_timeout_seconds,
        )
        with output.show_progress_bar("Measuring", len(polling.POLICIES)) as progress:
            report = polling.compare_policies(config, progress)
        results = report["results"]
        rows = [
            {
                "measure": label,
                **{policy: result and result[key] for policy, result in results.items()},
            }
            for key, label in METRIC_LABELS.items()
        ]
        columns = {name.upper(): name for name in rows[0]}
        output.print_result(
            flags.Format.JSON if json else None, report, output.build_table(rows, columns)
        )
