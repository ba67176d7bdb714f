"""The `limits` subcommands."""

from typing import Annotated

from django_typer.management import Typer
from typer import Argument, Option

from django_ray import operations
from django_ray.management.cli import flags, output

limits: Typer[..., None] = Typer(help="List limit keys, and override or pause their limits.")

TaskName = Annotated[str | None, Argument(metavar="[TASK]", help="The limited task's name.")]
Group = Annotated[str | None, Option("--group", help="A limit_group, in place of a task.")]
Key = Annotated[str | None, Option("--key", help="Only this value of limit_key.")]
Concurrency = Annotated[int | None, Option("--concurrency", help="At most this many at once.")]
Rate = Annotated[str | None, Option("--rate", help="A rate limit, such as 100/m.")]
Pause = Annotated[bool, Option("--pause", help="Start none of its tasks.")]
ExpiresIn = Annotated[str | None, Option("--for", help="Undo it after this long, such as 2h.")]
COLUMNS: output.Columns = {
    "KEY": "key",
    "LIMITS": lambda row: row["limits"] + " (override)" * row["is_overridden"],
    "SLOTS USED": "used_slots",
    "RATE USED": lambda row: None if row["used_rate"] is None else f"{row['used_rate']:g}",
    "WAITING": "waiting",
    "REASON": "reason",
}


@limits.command("list")
def list_limits(
    task: TaskName = None,
    group: Group = None,
    limit: flags.Limit = 100,
    format: flags.FormatOption = None,
) -> None:
    """List overrides and limit keys, with their usage, backlog and reason for waiting."""
    rows = operations.list_limits(task=task, group=group, limit=limit)
    output.print_rows(format, rows, COLUMNS, "No limit is in use.")


@limits.command("set")
def override_limit(
    task: TaskName = None,
    group: Group = None,
    key: Key = None,
    concurrency: Concurrency = None,
    rate: Rate = None,
    pause: Pause = False,
    expires_in: ExpiresIn = None,
    note: flags.Note = "",
) -> None:
    """Change or pause the limits of a task, a group or one key, without a deploy."""
    result = operations.override_limit(
        task,
        group=group,
        key=key,
        concurrency_limit=concurrency,
        rate_limit=rate,
        paused=pause,
        expires_in=expires_in,
        note=note,
    )
    output.print_line(result)


@limits.command("clear")
def clear_limit_override(
    task: TaskName = None, group: Group = None, key: Key = None, note: flags.Note = ""
) -> None:
    """Remove an override, and end the pauses that tasks asked for."""
    output.print_line(operations.clear_limit_override(task, group=group, key=key, note=note))
