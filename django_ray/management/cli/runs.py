"""The `runs` subcommands."""

from dataclasses import asdict
from typing import Annotated

from django_typer.management import Typer
from typer import Argument, Option

from django_ray import operations
from django_ray.management.cli import flags, output
from django_ray.operations import OperationError
from django_ray.operations.base import MAX_PAGE_SIZE, format_count, parse_cursor

app: Typer[..., None] = Typer(help="List, inspect and control workflow runs.")

RUN_COLUMNS: output.Columns = {
    "ID": "id",
    "WORKFLOW": "workflow",
    "STATE": "state",
    "STEPS": lambda run: f"{run['steps_completed']}/{run['steps_total']} completed",
    "PARENT": lambda run: run["parent_run_id"] and f"{run['parent_run_id']}/{run['parent_node']}",
    "CREATED": "created_at",
    "FINISHED": "finished_at",
}
STEP_COLUMNS: output.Columns = {
    "NODE": "node",
    "KIND": "kind",
    "STATE": "state",
    "ITEMS": lambda step: step["items"] and "{completed}/{total}".format(**step["items"]),
    "CHILD": "child_run_id",
    "ATTEMPT": lambda step: f"{step['attempt']}/{step['max_attempts']}",
    "RECLAIMS": "reclaims",
    "LEASE_EXPIRED": "lease_expired",
    "ID": "id",
    "WAITING FOR": "waiting_for",
    "ERROR": "error",
}


@app.command("list")
def list_runs(
    state: Annotated[
        str | None, Option(help="Filter by state: running, paused, completed, failed or cancelled.")
    ] = None,
    workflow: Annotated[str | None, Option(help="Filter by workflow name.")] = None,
    limit: flags.Limit = 50,
    cursor: flags.Cursor = None,
    format: flags.FormatOption = None,
) -> None:
    """List runs, newest first."""
    page = operations.list_runs(
        state=state, workflow=workflow, limit=limit, cursor=parse_cursor(cursor)
    )
    output.print_rows(format, page.items, RUN_COLUMNS, "No runs.")
    output.print_next_cursor(format, page.cursor)


@app.command("inspect")
def inspect_run(run_id: flags.Id, format: flags.FormatOption = None) -> None:
    """Show a run as JSON: its identity, counts and events, and why it is waiting."""
    detail = asdict(operations.inspect_run(run_id))
    output.print_json(
        {**detail, "waiting": operations.get_wait_reason(operations.find_task(run_id))}
    )


@app.command("steps")
def list_steps(
    run_id: flags.Id,
    limit: Annotated[
        int | None, Option(min=1, help="Maximum number of rows. Default: 1000, or all in JSON.")
    ] = None,
    cursor: Annotated[
        int | None,
        Option(min=0, max=2**50, help="Start after this row, as printed by the previous page."),
    ] = None,
    format: flags.FormatOption = None,
) -> None:
    """List a run's steps in graph order. Each fan-out is followed by its items."""
    limit = limit or (None if output.is_json(format) else MAX_PAGE_SIZE)
    page = operations.run_steps(run_id, limit=limit, cursor=cursor)
    output.print_rows(format, page.items, STEP_COLUMNS, "No steps.")
    output.print_next_cursor(format, page.cursor)


@app.command("pause")
def pause_run(run_id: flags.Id, note: flags.Note = "") -> None:
    """Stop a run from starting more steps. Running steps continue."""
    output.print_line(operations.pause(run_id, note=note))


@app.command("resume")
def resume_run(run_id: flags.Id, note: flags.Note = "") -> None:
    """Resume a paused run."""
    output.print_line(operations.resume(run_id, note=note))


@app.command("cancel")
def cancel_run(run_id: flags.Id, terminate: flags.Terminate = True, note: flags.Note = "") -> None:
    """Cancel a run and its unfinished steps, and compensate the completed steps."""
    output.print_line(operations.cancel_run(run_id, terminate=terminate, note=note))


@app.command("signal")
def signal_run(
    run_id: flags.Id,
    name: Annotated[str, Argument(help="The signal's name.")],
    value: Annotated[str, Argument(help="The signal's value, as JSON.")] = "null",
    idempotency_key: Annotated[
        str | None, Option(help="A repeat of this key, for the same run and name, is ignored.")
    ] = None,
    note: flags.Note = "",
) -> None:
    """Send a signal to a run. It is stored if the run is not waiting for it yet."""
    parsed = flags.parse_json(value, object, "VALUE")
    output.print_line(operations.signal_run(run_id, name, parsed, idempotency_key, note=note))


@app.command("retry")
def retry_run(
    run_id: flags.Id,
    node: Annotated[str | None, Argument(help="The node name of one failed step to retry.")] = None,
    retry_all: Annotated[
        bool, Option("--all", help="Retry every failed step of the whole run.")
    ] = False,
    attempts: flags.Attempts = 1,
    note: Annotated[
        str, Option("--note", "--reason", help="The reason, stored in the run's events.")
    ] = "",
) -> None:
    """Reopen a failed or cancelled run. Completed steps keep their results."""
    if node == "" or (node and retry_all):
        raise OperationError("Give a node's name or --all.")
    row = operations.find_task(run_id)
    target = row.root_id if retry_all and row.root_id else row.pk
    output.print_line(operations.retry_run(target, node, attempts=attempts, note=note))


@app.command("repair")
def repair_runs(
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count stranded runs without repairing them.")
    ] = False,
    batch: Annotated[int, Option(min=1, help="Maximum number of runs to repair.")] = 100,
    note: flags.Note = "",
) -> None:
    """Advance stranded runs: those that are unfinished but have nothing left to wait for."""
    result = operations.repair_runs(batch=batch, dry_run=dry_run, note=note)
    summary = f"found {format_count(result.stranded, 'stranded run')}"
    output.print_line(summary if dry_run else f"{summary}; repaired {result.repaired:,}")
