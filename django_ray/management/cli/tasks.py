"""The `tasks` subcommands."""

import time
from typing import Annotated, Any

from django_typer.management import Typer
from rich.console import Group
from typer import Argument, Option

from django_ray import operations
from django_ray.management.cli import flags, output, workers
from django_ray.operations import OperationError
from django_ray.operations.base import TaskId
from django_ray.operations.task_details import TaskEvent
from django_ray.operations.task_queries import TaskFilters, append_task_suggestion
from django_ray.operations.workers import find_workers
from django_ray.states import CLAIMED_STATES

app: Typer[..., None] = Typer(help="Find, inspect, retry, cancel and enqueue tasks.")

TOP_ROW_COUNT = 5
ACTIVITY_WINDOW = "5m"
COLUMNS: output.Columns = {
    "ID": "id",
    "TASK": "task",
    "QUEUE": "queue",
    "STATE": lambda row: f"{row['state']} ({row['hold']})" if row["hold"] else row["state"],
    "ATTEMPT": lambda row: (
        f"{row['attempts'] + (row['state'] in CLAIMED_STATES)}/{row['max_attempts']}"
    ),
    "ENQUEUED": "enqueued_at",
    "ERROR": "error",
}
OptionalId = Annotated[
    Any, flags.build_id_argument("[ID]", "The id of one task. Omit it to use filters.")
]


@app.command("list")
def list_tasks(
    task: flags.Task = None,
    queue: flags.Queue = None,
    state: flags.State = None,
    key: flags.Key = None,
    since: flags.Since = None,
    limit: flags.Limit = 50,
    cursor: flags.Cursor = None,
    format: flags.FormatOption = None,
) -> None:
    """List tasks, newest first."""
    filters = TaskFilters(task=task, queue=queue, state=state, key=key, since=since)
    page = operations.list_tasks(limit=limit, cursor=cursor, **filters)
    rows = [operations.summarize_task(row) for row in page.items]
    output.print_rows(
        format, rows, COLUMNS, "" if rows else append_task_suggestion("No tasks.", filters)
    )
    output.print_next_cursor(format, page.cursor)


@app.command("inflight")
def show_inflight(
    worker: Annotated[
        str | None, Option(help="Filter by worker: its id, host:pid or host.")
    ] = None,
    follow: flags.Follow = False,
    interval: flags.Interval = 2,
    format: flags.FormatOption = None,
) -> None:
    """Show each worker's claimed tasks, with the queue depth and p95 run time."""
    worker_pks = worker and {row.pk for row in find_workers(worker)}

    def fetch() -> tuple[Any, Group]:
        rows = [row for row in workers.build_rows() if not worker_pks or row["id"] in worker_pks]
        totals = workers.sum_counts(rows) | _get_throughput()
        columns = {**workers.COUNT_COLUMNS, "RUNNING": _format_running_tasks}
        table = output.build_table(rows, columns, "No workers.")
        return {"workers": rows, **totals}, Group(table, output.build_line(_format_footer(totals)))

    output.print_live_view(format, fetch, interval if follow else None)


@app.command("top")
def show_top(
    follow: flags.Follow = False, interval: flags.Interval = 2, format: flags.FormatOption = None
) -> None:
    """Show the last five minutes' throughput, and the five busiest workers and tasks."""

    def fetch() -> tuple[Any, Group]:
        rows = workers.build_rows()
        totals = workers.sum_counts(rows) | _get_throughput()
        rows.sort(key=lambda row: (row["inflight"], row["succeeded"] + row["failed"]), reverse=True)
        busiest = [
            {
                "task": name,
                "per_second": activity.per_second,
                "failed": activity.failed,
                "p95": activity.p95,
            }
            for name, activity in list(operations.activity_by_task(ACTIVITY_WINDOW).items())[
                :TOP_ROW_COUNT
            ]
        ]
        columns: output.Columns = {
            "TASK": "task",
            "PER SECOND": lambda row: f"{row['per_second']:.2f}",
            "FAILED": "failed",
            "P95": lambda row: output.format_duration(row["p95"]),
        }
        return {**totals, "workers": rows[:TOP_ROW_COUNT], "tasks": busiest}, Group(
            output.build_line(
                f"{totals['per_second']:.2f} attempts a second; {_format_footer(totals)}"
            ),
            output.build_table(rows[:TOP_ROW_COUNT], workers.COUNT_COLUMNS, "No workers."),
            output.build_line(""),
            output.build_table(busiest, columns, "Nothing has run in the last five minutes."),
        )

    output.print_live_view(format, fetch, interval if follow else None)


@app.command("inspect")
def inspect_task(task_id: flags.Id, format: flags.FormatOption = None) -> None:
    """Show a task as JSON: its arguments, result and attempts, and why it is waiting."""
    output.print_json(operations.inspect_task(task_id))


@app.command("logs")
def show_logs(
    task_id: flags.Id,
    follow: flags.Follow = False,
    interval: flags.Interval = 2,
    format: flags.FormatOption = None,
) -> None:
    """Show a task's state transitions and tracebacks. Its output is in its worker's log."""
    if output.is_json(format) and not follow:
        return output.print_json(
            [
                event._asdict()
                for event in operations.list_task_events(operations.find_task(task_id))
            ]
        )
    seen: set[TaskEvent] = set()
    while not print_new_events(task_id, seen, format) and follow:
        time.sleep(interval)


@app.command("retry")
def retry_tasks(
    task_id: OptionalId = None,
    task: flags.Task = None,
    queue: flags.Queue = None,
    state: Annotated[
        str | None,
        flags.build_filter_option(help="Filter by state: failed (default), cancelled or expired."),
    ] = None,
    key: flags.Key = None,
    since: flags.Since = None,
    attempts: flags.Attempts = 1,
    note: flags.Note = "",
) -> None:
    """Retry one failed, cancelled or expired task, or all tasks that match the filters."""
    filters = TaskFilters(task=task, queue=queue, state=state, key=key, since=since)
    if single_id := _get_single_id(task_id, filters):
        return output.print_line(operations.retry_task(single_id, attempts=attempts, note=note))
    with output.show_progress_bar("Retrying") as progress:
        result = operations.retry_tasks(attempts=attempts, note=note, progress=progress, **filters)
    output.print_line(result)


@app.command("cancel")
def cancel_tasks(
    task_id: OptionalId = None,
    task: flags.Task = None,
    queue: flags.Queue = None,
    state: flags.State = None,
    key: flags.Key = None,
    since: flags.Since = None,
    terminate: flags.Terminate = True,
    note: flags.Note = "",
) -> None:
    """Cancel one unfinished task, or all tasks that match the filters."""
    filters = TaskFilters(task=task, queue=queue, state=state, key=key, since=since)
    if single_id := _get_single_id(task_id, filters):
        return output.print_line(operations.cancel(single_id, terminate=terminate, note=note))
    with output.show_progress_bar("Cancelling") as progress:
        result = operations.cancel_tasks(
            terminate=terminate, note=note, progress=progress, **filters
        )
    output.print_line(result)


@app.command("enqueue")
def enqueue_task(
    name: Annotated[str, Argument(help="The name of a task or workflow.")],
    args_json: Annotated[
        str, Option("--args", help="Positional arguments, as a JSON list.")
    ] = "[]",
    kwargs_json: Annotated[
        str, Option("--kwargs", help="Keyword arguments, as a JSON object.")
    ] = "{}",
    queue: Annotated[
        str | None, flags.build_filter_option(help="The queue to enqueue on. Default: the task's.")
    ] = None,
    priority: Annotated[
        int | None, Option(help="From -100 to 100; higher runs first. Default: the task's.")
    ] = None,
    note: flags.Note = "",
) -> None:
    """Enqueue a task or start a workflow, and print its id."""
    args = flags.parse_json(args_json, list, "--args")
    kwargs = flags.parse_json(kwargs_json, dict, "--kwargs")
    output.print_line(
        operations.enqueue_task(name, args, kwargs, queue=queue, priority=priority, note=note).id
    )


def print_new_events(
    task_id: TaskId, seen: set[TaskEvent], format: flags.Format | None, prefix: str = ""
) -> bool:
    """Print the task's events that are not in `seen`, add them, and return whether it finished."""
    row = operations.find_task(task_id)
    for event in operations.list_task_events(row):
        if event in seen:
            continue
        seen.add(event)
        if output.is_json(format):
            output.print_json(event._asdict(), indent=None)
            continue
        output.print_line(
            f"{output.format_cell(event.at)}  {prefix}{event.event:<11} {event.detail}".rstrip()
        )
        for text in (event.traceback or "").splitlines():
            output.print_line(f"    {text}", "dim")
    return row.finished_at is not None


def _get_single_id(task_id: TaskId | None, filters: TaskFilters) -> TaskId | None:
    """Return `task_id`, or None if `filters` select the tasks. Exactly one must be given."""
    if task_id == "" or bool(task_id) == any(filters.values()):
        raise OperationError(
            "Give a task's id, or else some of --task, --queue, --state, --key and --since."
        )
    return task_id


def _format_running_tasks(row: output.Row) -> list[str]:
    return [name if count == 1 else f"{name} x{count}" for name, count in row["running"].items()]


def _get_throughput() -> dict[str, Any]:
    activity = operations.activity(ACTIVITY_WINDOW)
    depth = sum(queue.ready for queue in operations.list_queues())
    return {"queue_depth": depth, "per_second": activity.per_second, "p95_seconds": activity.p95}


def _format_footer(totals: output.Row) -> str:
    p95 = output.format_duration(totals["p95_seconds"]) or "-"
    return (
        f"{workers.format_footer(totals)}; queue depth {totals['queue_depth']:,}; "
        f"p95 run time {p95}"
    )
