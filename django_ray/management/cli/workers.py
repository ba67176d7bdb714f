"""The `workers` subcommands, and the worker rows that `tasks inflight` and `tasks top` share."""

import socket
from collections.abc import Sequence
from typing import Annotated, Any

from django_typer.management import Typer
from typer import Argument, Option

from django_ray import operations
from django_ray.management.cli import flags, output
from django_ray.operations.base import format_count

app: Typer[..., None] = Typer(help="List, check, drain and restart workers.")

WorkerName = Annotated[
    str,
    Argument(metavar="WORKER", help="A worker's id or host:pid, or a host for all its workers."),
]
COUNT_COLUMNS: output.Columns = {
    "ID": "id",
    "WORKER": lambda row: f"{row['host']}:{row['pid']}",
    "STATUS": "status",
    "IN-FLIGHT": "inflight",
    "SUCCEEDED": "succeeded",
    "FAILED": "failed",
    "SUCCESS RATE": lambda row: output.format_percent(row["success_rate"]),
}


@app.command("list")
def list_workers(
    ended: Annotated[
        bool, Option("--all", help="Include the last 100 workers that ended.")
    ] = False,
    format: flags.FormatOption = None,
) -> None:
    """List workers, with their status and attempt counts."""
    worker_rows = build_rows(ended)
    columns: output.Columns = {
        **COUNT_COLUMNS,
        "QUEUES": lambda row: row["queues"] or "(all)",
        "MODE": "mode",
        "SILENT FOR": lambda row: output.format_duration(row["silence_seconds"]),
    }
    table = output.build_table(worker_rows, columns, "No workers.")
    output.print_result(
        format, worker_rows, table, output.build_line(format_footer(sum_counts(worker_rows)))
    )


@app.command("check")
def check_worker(
    name: Annotated[
        str | None,
        Argument(metavar="[WORKER]", help="An id, host:pid or host. Default: this host."),
    ] = None,
) -> None:
    """Exit 1 unless the worker's heartbeat is current. Fast enough for a liveness probe."""
    output.print_line(operations.check_worker(socket.gethostname() if name is None else name))


@app.command("drain")
def drain_worker(name: WorkerName, note: flags.Note = "") -> None:
    """Tell a worker to stop claiming, finish or release its tasks, and exit."""
    output.print_line(operations.drain_worker(name, note=note))


@app.command("restart")
def restart_worker(name: WorkerName, note: flags.Note = "") -> None:
    """Tell a worker to drain, then restart with the current code and settings."""
    output.print_line(operations.restart_worker(name, note=note))


@app.command("reset")
def reset_worker(name: WorkerName, note: flags.Note = "") -> None:
    """Reset a worker's attempt counts to zero. Metrics and the SLO are not affected."""
    output.print_line(operations.reset_worker(name, note=note))


def build_rows(ended: bool = False) -> list[dict[str, Any]]:
    """Return one output row for each worker, including recently ended ones if `ended`."""
    workers = operations.list_workers(ended=ended)
    counts = operations.get_worker_counts([info.row.pk for info in workers])
    return [
        {
            "id": info.row.pk,
            "host": info.row.hostname,
            "pid": info.row.pid,
            "status": info.status,
            "live": info.is_live,
            "mode": info.row.mode,
            "queues": info.row.queues,
            "concurrency": info.row.concurrency,
            "inflight": info.inflight,
            "running": dict(info.running.most_common()),
            "succeeded": counts[info.row.pk].succeeded,
            "failed": counts[info.row.pk].failed,
            "success_rate": counts[info.row.pk].success_rate,
            "started_at": info.row.started_at,
            "silence_seconds": round(info.silence, 3),
            "versions": info.row.versions,
        }
        for info in workers
    ]


def sum_counts(worker_rows: Sequence[output.Row]) -> dict[str, Any]:
    """Sum the counts of `worker_rows`."""
    names = ("live", "inflight", "succeeded", "failed")
    return {name: sum(row[name] for row in worker_rows) for name in names}


def format_footer(total_counts: output.Row) -> str:
    """Format the result of `sum_counts` as one line."""
    return (
        f"{format_count(total_counts['live'], 'live worker')}: "
        f"{total_counts['inflight']:,} in flight, "
        f"{total_counts['succeeded']:,} succeeded, {total_counts['failed']:,} failed"
    )
