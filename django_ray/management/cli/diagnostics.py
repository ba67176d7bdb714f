"""The `chaos`, `bench` and `maintain` subcommands. They import their slow dependencies lazily."""

import time
from typing import TYPE_CHECKING, Annotated

from django.conf import settings
from django_typer.management import Typer
from typer import Exit, Option

from django_ray import conf, operations
from django_ray.management.cli import flags, output, tasks
from django_ray.operations import OperationError
from django_ray.operations.task_details import TaskEvent
from django_ray.utils import clock

if TYPE_CHECKING:
    from django_ray.diagnostics.chaos import InjectedFault

app: Typer[..., None] = Typer(
    help="Inject real faults into this deployment's workers, to test recovery."
)

WATCH_INTERVAL_SECONDS = 0.25
TargetWorker = Annotated[
    str | None, flags.build_filter_option(help="The target worker: its id, host or host:pid.")
]
Watch = Annotated[bool, Option("--watch", help="Print events of affected workers and tasks.")]
WatchDuration = Annotated[
    float, flags.build_duration_option(help="Maximum time to watch after the fault ends.")
]
NotProduction = Annotated[bool, Option("--not-production", help="Required unless DEBUG is on.")]


@app.command("worker-kill")
def kill_worker(
    worker: TargetWorker = None,
    seed: Annotated[bool, Option("--seed", help="First give the worker a long task.")] = False,
    seed_duration: Annotated[
        float, flags.build_duration_option(help="Run time of the --seed task.")
    ] = 30,
    watch: Watch = False,
    watch_duration: WatchDuration = 30,
    not_production: NotProduction = False,
) -> None:
    """SIGKILL one worker, by default a random one."""
    _require_non_production(not_production)
    from django_ray.diagnostics import chaos

    fault = chaos.kill_worker(worker, seed_duration if seed else None)
    _report_fault(fault, watch_duration if watch else None)


@app.command("network-partition")
def partition_network(
    seconds: Annotated[
        float, flags.build_duration_option("--secs", "--duration", help="Time disconnected.")
    ] = 15,
    worker: TargetWorker = None,
    watch: Watch = False,
    watch_duration: WatchDuration = 30,
    not_production: NotProduction = False,
) -> None:
    """Disconnect all workers, or one, from the database for a time."""
    _require_non_production(not_production)
    from django_ray.diagnostics import chaos

    fault = chaos.partition_workers(worker, seconds)
    _report_fault(fault, seconds + watch_duration if watch else None, fault_seconds=seconds)


@app.command("load-spike")
def run_load_spike(
    rps: Annotated[int, Option(min=1, help="Enqueues per second.")] = 100,
    duration: Annotated[
        float, flags.build_duration_option("--duration", help="Time to enqueue for.")
    ] = 10,
    watch: Watch = False,
    watch_duration: WatchDuration = 30,
    not_production: NotProduction = False,
) -> None:
    """Enqueue empty tasks at a fixed rate, and count how many ADMISSION accepts."""
    _require_non_production(not_production)
    from django_ray.diagnostics import chaos

    with output.show_progress_bar("Enqueuing", round(rps * duration)) as progress:
        fault = chaos.run_load_spike(rps, duration, progress)
    _report_fault(fault, watch_duration if watch else None)


@app.command("task-corrupt")
def enqueue_corrupt_task(
    watch: Watch = False, watch_duration: WatchDuration = 30, not_production: NotProduction = False
) -> None:
    """Enqueue a task with corrupt input. It should fail immediately with reason `integrity`."""
    _require_non_production(not_production)
    from django_ray.diagnostics import chaos

    _report_fault(chaos.enqueue_corrupt_task(), watch_duration if watch else None)


@app.command("slow-task")
def enqueue_slow_task(
    duration: Annotated[
        float, flags.build_duration_option("--duration", help="Time that the task sleeps.")
    ] = 35,
    timeout: Annotated[
        float | None,
        flags.build_duration_option(help="The task's timeout. Default: 6/7 of --duration."),
    ] = None,
    watch: Watch = False,
    watch_duration: WatchDuration = 30,
    not_production: NotProduction = False,
) -> None:
    """Enqueue a task that sleeps past its timeout. It should fail with reason `timeout`."""
    _require_non_production(not_production)
    from django_ray.diagnostics import chaos

    fault = chaos.enqueue_slow_task(duration, timeout or duration * 6 / 7)
    _report_fault(fault, duration + watch_duration if watch else None)


def run_bench(
    iterations: Annotated[int, Option(min=1, help="Number of enqueues to time.")] = 1000,
    warmup: Annotated[int, Option(min=0, help="Number of untimed enqueues to run first.")] = 100,
    tasks: Annotated[
        int, Option(min=1, max=10**6, help="Number of tasks in the backlog to drain.")
    ] = 20_000,
    concurrency: Annotated[
        int | None, Option(min=1, help="Tasks run at once. Default: CONCURRENCY.")
    ] = None,
    sync: Annotated[bool, Option("--sync", help="Run the tasks without Ray.")] = False,
    format: flags.FormatOption = None,
) -> None:
    """Measure enqueue time, latency and drain rate, on a temporary queue with its own worker."""
    from django_ray.diagnostics.bench import STAGE_COUNT, run_benchmark

    with output.show_progress_bar("Measuring", STAGE_COUNT) as progress:
        report = run_benchmark(
            iterations=iterations,
            warmup=warmup,
            task_count=tasks,
            concurrency=concurrency or conf.get_config().concurrency,
            sync=sync,
            progress=progress,
        )
    labels = {
        "insert_ms": "bare INSERT",
        "enqueue_ms": "enqueue()",
        "latency_ms": "enqueue to start",
    }
    rows = [{"path": label, **report[key]} for key, label in labels.items()]
    columns = {"MILLISECONDS": "path", **{name.upper(): name for name in report["latency_ms"]}}
    fields = {
        "Overhead": f"{report['overhead_ms']} ms over a bare INSERT",
        "Drain": f"{report['drain_per_second']:,.0f} tasks a second, of {tasks:,} empty ones",
        **{
            name.capitalize(): report[name] for name in ("worker", "database", "python", "platform")
        },
    }
    output.print_result(
        format,
        report,
        output.build_table(rows, columns),
        output.build_line(""),
        output.build_field_grid(fields),
    )


def run_maintenance(
    once: Annotated[
        bool, Option("--once", "--burst", help="Run maintenance once, then exit.")
    ] = False,
) -> None:
    """Recover lost tasks, fire schedules and clean up, without running tasks.

    Every worker does this too.
    """
    from django_ray.worker import loop

    raise Exit(loop.run_maintenance_worker(burst=once))


def _require_non_production(not_production: bool) -> None:
    if not (not_production or settings.DEBUG):
        raise OperationError(
            "DEBUG is off, so this may be production; if not, add --not-production."
        )


def _report_fault(
    fault: InjectedFault, watch_timeout: float | None, fault_seconds: float = 0
) -> None:
    """Print the fault, then its effects for up to `watch_timeout` seconds, if that is given.

    Watching ends once its tasks have finished and its workers have exited or reconnected.
    """
    output.print_line(fault.message)
    if watch_timeout is None:
        return
    start = time.monotonic()
    seen_events: dict[str, set[TaskEvent]] = {task_id: set() for task_id in fault.tasks}
    statuses: dict[int, str] = {}
    while time.monotonic() - start < watch_timeout:
        is_recovered = True
        for info in operations.list_workers(ended=True):
            if info.row.pk in fault.workers:
                # A worker sends several heartbeats per lease, so this gap indicates a fault.
                is_quiet = info.is_live and info.silence > min(2, info.row.lease / 2)
                status = "quiet" if is_quiet else info.status
                if statuses.get(info.row.pk) != status:
                    statuses[info.row.pk] = status
                    output.print_line(
                        f"{output.format_cell(clock.now_datetime())}  worker {info.row} is {status}"
                    )
                has_reconnected = 0 < fault_seconds < time.monotonic() - start - info.silence
                is_recovered &= info.row.reclaimed or has_reconnected
        for task_id, seen in seen_events.items():
            is_recovered &= tasks.print_new_events(task_id, seen, None, prefix=f"task {task_id} ")
        if is_recovered:
            return output.print_line(
                f"recovered after {output.format_duration(time.monotonic() - start)}"
            )
        time.sleep(WATCH_INTERVAL_SECONDS)
    advice = "its tasks may need longer, or `django_ray doctor` may say why"
    output.print_line(f"not recovered after {output.format_duration(watch_timeout)}; {advice}")
