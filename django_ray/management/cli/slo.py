"""The `slo` subcommands."""

from dataclasses import asdict
from typing import Annotated, Literal

from django_typer.management import Typer
from typer import Option

from django_ray import operations
from django_ray.management.cli import flags, output
from django_ray.operations import OperationError
from django_ray.operations.slo import SloStatus

app: Typer[..., None] = Typer(help="Show how fast failed attempts consume the error budget.")

Target = Annotated[
    float | None,
    Option("--target", "-t", help="Fraction of attempts that should succeed. Default: SLO_TARGET."),
]
Period = Annotated[Literal["1h", "6h", "3d"], Option(help="The window to project from.")]
COLUMNS: output.Columns = {
    "WINDOW": "window",
    "BURN RATE": lambda row: f"{row['burn_rate']:.2f}x",
    "STATUS": "status",
    "SUCCEEDED": "succeeded",
    "FAILED": "failed",
}


@app.command("status")
def show_status(
    target: Target = None, queue: flags.Queue = None, format: flags.FormatOption = None
) -> None:
    """Show the burn rates over 1 hour, 6 hours and 3 days."""
    slo = _get_slo_status(target, queue)
    budget_used = slo.windows["3d"].budget_used
    used_minutes = budget_used * slo.budget_minutes
    verdict = "is being met" if slo.status == "HEALTHY" else "is being missed"
    output.print_result(
        format,
        slo,
        output.build_table([asdict(burn) for burn in slo.windows.values()], COLUMNS),
        output.build_line(f"Budget used: {used_minutes:.1f} min ({budget_used:.1%} of monthly)"),
        output.build_line(f"The target of {slo.target * 100:g}% {verdict}."),
    )


@app.command("report")
def show_report(
    period: Period = "3d",
    target: Target = None,
    queue: flags.Queue = None,
    format: flags.ShortFormatOption = None,
) -> None:
    """Project the monthly budget use from one window. JSON gives every burn rate."""
    slo = _get_slo_status(target, queue)
    burn = slo.windows[period]
    fields = {
        "Period": period,
        "Target": f"{slo.target * 100:g}%",
        "Attempts": f"{burn.succeeded:,} succeeded, {burn.failed:,} failed",
        "Burn rate": f"{burn.burn_rate:.2f}x",
        "Status": burn.status,
        "Budget used": f"{burn.budget_used:.1%} of monthly",
        "Projected": f"{burn.projected_monthly:.1%} of monthly",
        "Full budget lasts": output.format_duration(burn.exhausted_in) or None,
    }
    rates = {name: round(window.burn_rate, 4) for name, window in slo.windows.items()}
    output.print_result(format, rates, output.build_field_grid(fields))


def _get_slo_status(target: float | None, queue: str | None) -> SloStatus:
    try:
        return operations.slo_status(target, queue=queue)
    except ValueError as error:
        raise OperationError(str(error)) from None
