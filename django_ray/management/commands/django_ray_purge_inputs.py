"""`manage.py django_ray_purge_inputs`: deletes the input payloads of old tasks."""

from datetime import timedelta
from typing import Annotated

from django_typer.management import TyperCommand
from typer import Option

from django_ray.management.cli import flags
from django_ray.management.cli.base import OneLineErrorsMixin
from django_ray.operations.base import OperationError, format_count
from django_ray.operations.deletion import InputPurgeReport, purge_inputs
from django_ray.utils import parsing

SECONDS_PER_DAY = 86400
MAX_DAYS = parsing.MAX_SECONDS // SECONDS_PER_DAY


class Command(OneLineErrorsMixin, TyperCommand):
    help = "Report, or delete, input payloads whose tasks finished --retention-days ago."

    def handle(
        self,
        retention_days: Annotated[
            float,
            Option(metavar="DAYS", help="Days to keep an input after its last task finished."),
        ] = 30,
        delete: flags.Delete = False,
    ) -> None:
        if not 0 <= retention_days <= MAX_DAYS:
            raise OperationError(
                f"--retention-days must be between 0 and {MAX_DAYS:,}, got {retention_days:g}."
            )
        report = purge_inputs(timedelta(days=retention_days), delete=delete)
        self.stdout.write(_format_summary(report, delete))
        if report.failed:
            raise OperationError(
                f"{format_count(report.failed, 'failure')}: {' '.join(report.errors)}"
            )


def _format_summary(report: InputPurgeReport, delete: bool) -> str:
    summary = (
        f"{format_count(report.eligible, 'eligible payload')} "
        f"({format_count(report.bytes, 'byte')})"
    )
    if report.orphans:
        summary += f", {report.orphans:,} of them left by rolled-back transactions"
    if delete:
        return f"Purged {report.purged:,} of {summary}."
    return f"Dry run: {summary}. Nothing was deleted; add --delete to purge."
