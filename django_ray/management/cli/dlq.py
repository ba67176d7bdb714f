"""The `dlq` subcommands."""

from collections.abc import Sequence
from typing import Annotated, Any

from django_typer.management import Typer
from typer import Option

from django_ray import operations
from django_ray.management.cli import flags, output
from django_ray.operations import OperationError
from django_ray.operations.base import MAX_PAGE_SIZE, format_count
from django_ray.operations.task_queries import TaskFilters, append_task_suggestion

app: Typer[..., None] = Typer(
    help="List, retry and delete dead letters: tasks in the FAILED state."
)

Reason = Annotated[
    str | None,
    flags.build_filter_option(
        help="Filter by reason, such as permanent, timeout or reclaim_limit."
    ),
]
COLUMNS: output.Columns = {
    "ID": "id",
    "TASK": "task",
    "RUN": lambda row: row["node"] and f"{row['run']}/{row['node']}",
    "REASON": "reason",
    "ATTEMPTS": lambda row: f"{row['attempts']}/{row['max_attempts']}",
    "RECLAIMS": "reclaims",
    "FAILED": "finished_at",
    "ERROR": "error",
}
GROUP_COLUMNS: output.Columns = {
    "COUNT": "count",
    "TASK": "task",
    "REASON": "reason",
    "LAST FAILED": "last_failed_at",
    "ID": "latest_id",
    "ERROR": "error",
}


@app.command("list")
def list_dead_letters(
    task: flags.Task = None,
    reason: Reason = None,
    since: flags.Since = None,
    queue: flags.Queue = None,
    group: Annotated[bool, Option("--group", help="Show counts by task and error.")] = False,
    limit: flags.Limit = 100,
    cursor: flags.Cursor = None,
    format: flags.FormatOption = None,
) -> None:
    """List dead letters, newest first."""
    filters = TaskFilters(task=task, reason=reason, since=since, queue=queue)

    def print_rows(rows: Sequence[Any], columns: output.Columns) -> None:
        empty_message = "" if rows else append_task_suggestion("No dead letters.", filters)
        output.print_rows(format, rows, columns, empty_message)

    if group:
        return print_rows(operations.dead_letter_groups(limit=limit, **filters), GROUP_COLUMNS)
    page = operations.list_dead_letters(limit=limit, cursor=cursor, **filters)
    print_rows([operations.summarize_task(row) for row in page.items], COLUMNS)
    output.print_next_cursor(format, page.cursor)


@app.command("inspect")
def inspect_dead_letter(task_id: flags.Id, format: flags.FormatOption = None) -> None:
    """Show a dead letter as JSON: its arguments, checkpoint and tracebacks."""
    output.print_json(operations.inspect_task(operations.find_dead_letter(task_id).pk))


@app.command("release")
def release_dead_letter(
    task_id: flags.Id, attempts: flags.Attempts = 1, note: flags.Note = ""
) -> None:
    """Retry one dead letter. Exit 1 if the task is not a dead letter."""
    row = operations.find_dead_letter(task_id)
    output.print_line(operations.retry_task(row.pk, attempts=attempts, note=note))


@app.command("retry")
def retry_dead_letters(
    task: flags.Task = None,
    reason: Reason = None,
    since: flags.Since = None,
    queue: flags.Queue = None,
    retry_all: Annotated[bool, Option("--all", help="Retry every dead letter.")] = False,
    attempts: flags.Attempts = 1,
    note: flags.Note = "",
) -> None:
    """Retry the matching dead letters. A workflow step reopens its run, with all failed steps."""
    filters = TaskFilters(task=task, reason=reason, since=since, queue=queue)
    if not retry_all and not any(filters.values()):
        raise OperationError("Give --all, or some of --task, --reason, --since and --queue.")
    with output.show_progress_bar("Retrying", _count_dead_letters(filters)) as progress:
        result = operations.retry_tasks(attempts=attempts, note=note, progress=progress, **filters)
    output.print_line(result)


@app.command("purge")
def purge_dead_letters(
    task: flags.Task = None,
    reason: Reason = None,
    since: flags.Since = None,
    queue: flags.Queue = None,
    confirm: flags.Confirm = False,
    note: flags.Note = "",
) -> None:
    """Delete all dead letters, or those that match. A step is deleted with its whole failed run."""
    filters = TaskFilters(task=task, reason=reason, since=since, queue=queue)
    count = _count_dead_letters(filters)
    if not confirm:
        raise OperationError(f"This deletes {format_count(count, 'dead letter')}; add --confirm.")
    with output.show_progress_bar("Deleting", count) as progress:
        result = operations.purge_dead_letters(note=note, progress=progress, **filters)
    output.print_line(result)


def _count_dead_letters(filters: TaskFilters) -> int:
    return sum(
        group.count for group in operations.dead_letter_groups(limit=MAX_PAGE_SIZE, **filters)
    )
