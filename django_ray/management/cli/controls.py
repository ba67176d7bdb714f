"""The `queues`, `schedules`, `locks` and `admission` subcommands."""

from dataclasses import asdict
from typing import Annotated

from django_typer.management import Typer
from typer import Argument

from django_ray import operations
from django_ray.management.cli import flags, output
from django_ray.operations import OperationError

queues: Typer[..., None] = Typer(help="List, pause and resume queues.")
schedules: Typer[..., None] = Typer(help="List, pause, resume and trigger schedules.")
locks: Typer[..., None] = Typer(help="List held unique keys and limits in use, and release keys.")
admission: Typer[..., None] = Typer(help="Show and reset the ADMISSION limits on enqueuing.")

QueueName = Annotated[str, Argument(metavar="NAME", help="The queue's name.")]
ScheduleName = Annotated[str, Argument(metavar="NAME", help="The schedule's name.")]
QUEUE_COLUMNS: output.Columns = {
    "QUEUE": "name",
    "STATUS": lambda row: "paused" if row["paused"] else "active",
    "READY": "ready",
    "OLDEST WAIT": lambda row: output.format_duration(row["oldest_wait"]),
    "DEFERRED": "deferred",
    "LIMITED": "limited",
    "WAITING": "waiting",
    "RUNNING": "running",
    "DEAD": "dead_letters",
    "WORKERS": "workers",
}
SCHEDULE_COLUMNS: output.Columns = {
    "NAME": "name",
    "TASK": "task",
    "TIMING": "timing",
    "STATUS": "status",
    "NEXT": "next_run_at",
    "LAST": "last_run_at",
    "OUTCOME": "last_state",
    "ERROR": "error",
}
LOCK_COLUMNS: output.Columns = {
    "KIND": "kind",
    "TASK": "task",
    "KEY": "key",
    "HOLDER": lambda row: row["holder_id"] or f"{row['holding']} holding",
    "WAITING": "waiting",
    "DETAIL": "detail",
}


@queues.command("list")
def list_queues(format: flags.FormatOption = None) -> None:
    """List queues, with their backlogs and workers."""
    output.print_rows(format, operations.list_queues(), QUEUE_COLUMNS, "No queue is in use.")


@queues.command("pause")
def pause_queue(name: QueueName, note: flags.Note = "") -> None:
    """Stop workers from claiming a queue's tasks. Enqueuing and claimed tasks continue."""
    output.print_line(operations.pause_queue(name, note=note))


@queues.command("resume")
def resume_queue(name: QueueName, note: flags.Note = "") -> None:
    """Let workers claim tasks from a paused queue again."""
    output.print_line(operations.resume_queue(name, note=note))


@schedules.command("list")
def list_schedules(format: flags.FormatOption = None) -> None:
    """List schedules, with their next and last runs."""
    output.print_rows(format, operations.list_schedules(), SCHEDULE_COLUMNS, "No schedules.")


@schedules.command("pause")
def pause_schedule(name: ScheduleName, note: flags.Note = "") -> None:
    """Stop a schedule from firing."""
    output.print_line(operations.pause_schedule(name, note=note))


@schedules.command("resume")
def resume_schedule(name: ScheduleName, note: flags.Note = "") -> None:
    """Resume a paused schedule, starting at its next scheduled time."""
    output.print_line(operations.resume_schedule(name, note=note))


@schedules.command("trigger")
def trigger_schedule(name: ScheduleName, note: flags.Note = "") -> None:
    """Enqueue a schedule's task once, now. Its scheduled times do not change."""
    output.print_line(operations.trigger_schedule(name, note=note))


@locks.command("list")
def list_locks(
    task: flags.Task = None,
    key: flags.Key = None,
    limit: flags.Limit = 100,
    format: flags.FormatOption = None,
) -> None:
    """List limits that tasks hold or wait for, then unique keys that are held."""
    rows = operations.list_locks(task=task, key=key, limit=limit)
    output.print_rows(format, rows, LOCK_COLUMNS, "No locks.")


@locks.command("purge")
def purge_locks(
    task: flags.Task = None,
    key: flags.Key = None,
    confirm: flags.Confirm = False,
    note: flags.Note = "",
) -> None:
    """Release all unique keys, or those that match, so that duplicates can be enqueued."""
    if not confirm:
        raise OperationError("Freed keys let duplicates run beside their holders; add --confirm.")
    output.print_line(operations.purge_locks(task=task, key=key, note=note))


@admission.command("status")
def show_admission_status(format: flags.FormatOption = None) -> None:
    """Show whether enqueues are allowed or rejected, and the current window's count."""
    status = operations.admission_status()
    fields = {"Status": status.status}
    if status.limit and status.admitted is not None:
        fields["Admitted"] = (
            f"{status.admitted}/{status.limit}, {status.admitted / status.limit:.1%}"
        )
        fields["Window"] = f"{status.window:g}s"
    if status.max_backlog:
        fields["Backlog"] = f"{status.backlog}/{status.max_backlog}"
    if status.retry_after:
        fields["Retry after"] = output.format_duration(status.retry_after)
    output.print_result(format, asdict(status), output.build_field_grid(fields))


@admission.command("reset")
def reset_admission(note: flags.Note = "") -> None:
    """Reset the rate limit's count of enqueues in the current window."""
    output.print_line(operations.reset_admission(note=note))
