"""The `config` and `cluster` subcommands, and those that belong to no group."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from django_typer.management import Typer
from typer import Argument, Option

from django_ray import operations
from django_ray.management.cli import flags, output
from django_ray.operations import CheckResult, OperationError
from django_ray.operations.base import format_count, parse_cursor

config: Typer[..., None] = Typer(help="Show, validate and change settings.")
cluster: Typer[..., None] = Typer(help="Show the Ray clusters that live workers report.")

NODE_COLUMNS: output.Columns = {
    "NODE": lambda node: node["id"][:12],
    "ADDRESS": "address",
    "ALIVE": "alive",
    "RESOURCES": lambda node: [
        f"{name} {_format_resource(name, amount)}"
        for name, amount in _exclude_node_resources(node["resources"]).items()
    ],
}


@config.command("show")
def show_config(format: flags.FormatOption = None) -> None:
    """Show each setting's value and source. Secrets are masked."""
    columns: output.Columns = {"KEY": "key", "VALUE": "value", "SOURCE": "source"}
    output.print_rows(format, operations.list_settings(), columns, "")


@config.command("validate")
def validate_config(format: flags.FormatOption = None) -> None:
    """Check the settings and the database. Exit 1 if a check reports an error."""
    _print_check_results(format, operations.validate_settings())


@config.command("set")
def set_value(
    key: Annotated[str, Argument(help="The setting's name, such as LEASE.")],
    value: Annotated[str, Argument(help="The value, as in an environment variable.")],
    file: Annotated[
        Path | None, Option(help="The file to write. Default: the project's .env.")
    ] = None,
) -> None:
    """Validate a setting's value, and write it to the project's .env file."""
    output.print_line(operations.set_setting(key, value, file=file))


@cluster.command("status")
def show_cluster_status(format: flags.FormatOption = None) -> None:
    """Show Ray's nodes and resources, as live workers last reported them."""
    clusters = operations.list_clusters()
    if output.is_json(format):
        return output.print_json(clusters)
    if not clusters:
        output.print_line("No live worker reports a Ray cluster.")
    for ray in clusters:
        total, available = _exclude_node_resources(ray["total"]), ray["available"]
        fields = {
            "Ray": f"{ray['version']} ({ray['address'] or ray['mode']})",
            "Dashboard": ray["dashboard_url"],
            "Workers": ray["workers"],
        }
        for name, capacity in total.items():
            used = _format_resource(name, capacity - available.get(name, 0))
            fields[name] = f"{used} of {_format_resource(name, capacity)} in use"
        output.print_result(
            format,
            ray,
            output.build_field_grid(fields),
            output.build_table(ray["nodes"], NODE_COLUMNS),
        )


def show_stats(format: flags.FormatOption = None) -> None:
    """Show the counts to alert on: backlog, running tasks, dead letters and workers."""
    stats = operations.stats()
    output.print_result(format, stats, output.build_field_grid(stats))


def run_doctor(format: flags.FormatOption = None) -> None:
    """Run health checks and print advice. Exit 1 if a problem stops tasks from running."""
    _print_check_results(format, operations.run_health_checks())


def list_actions(
    limit: flags.Limit = 50, cursor: flags.Cursor = None, format: flags.FormatOption = None
) -> None:
    """List the audit log of operator actions, newest first."""
    page = operations.list_actions(limit=limit, cursor=parse_cursor(cursor))
    names = ("id", "at", "by", "verb", "target", "count", "note")
    rows = [{name: getattr(action, name) for name in names} for action in page.items]
    output.print_rows(format, rows, {name.upper(): name for name in names}, "No actions.")
    output.print_next_cursor(format, page.cursor)


def purge_tasks(
    older_than: Annotated[
        str, Option(metavar="DURATION", help="Minimum age, with a unit, such as 720h or 30d.")
    ],
    batch_size: Annotated[int, Option(min=1, help="Tasks deleted per transaction.")] = 1000,
    note: flags.Note = "",
) -> None:
    """Delete tasks and runs that finished more than --older-than ago, ignoring their retention."""
    with output.show_progress_bar("Deleting") as progress:
        result = operations.purge(older_than, batch_size, progress, note=note)
    output.print_line(result)


def reencrypt_values(note: flags.Note = "") -> None:
    """Re-encrypt every stored value with the first of ENCRYPTION_KEYS."""
    with output.show_progress_bar("Encrypting"):
        result = operations.reencrypt(note=note)
    output.print_line(result)


def adopt_payloads(
    directory: Annotated[
        str, Argument(help="The directory in PAYLOAD_STORAGE, as `doctor` prints it.")
    ],
    confirm: flags.Confirm = False,
    note: flags.Note = "",
) -> None:
    """After a restore or failover, let purges delete payload files of the previous database."""
    if not confirm:
        raise OperationError(
            f"Purges would then delete files in {directory}. "
            "Add --confirm if the database that wrote them is no longer in use."
        )
    output.print_line(operations.adopt_payloads(directory, note=note))


def _print_check_results(format: flags.Format | None, results: Sequence[CheckResult]) -> None:
    if output.is_json(format):
        output.print_json(results)
    else:
        # Not a table, which would wrap the commands in the advice and break copying them.
        for result in results:
            text = f"{result.level:<8} {result.check:<13} {result.message}"
            output.print_line(text, output.STYLES[result.level])
            if result.advice:
                output.print_line(f"{'':<20}-> {result.advice}")
    if error_count := sum(result.level == "error" for result in results):
        raise OperationError(f"Found {format_count(error_count, 'error')}.")


def _exclude_node_resources(resources: dict[str, float]) -> dict[str, float]:
    """Omit the `node:<address>` resources that Ray adds to identify each node."""
    return {name: amount for name, amount in resources.items() if not name.startswith("node:")}


def _format_resource(name: str, amount: float) -> str:
    return f"{amount / 2**30:.1f} GiB" if name.endswith("memory") else f"{amount:g}"
