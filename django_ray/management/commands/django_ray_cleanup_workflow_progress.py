"""`manage.py django_ray_cleanup_workflow_progress`: deletes obsolete workflow progress."""

from typing import Annotated

from django_typer.management import TyperCommand
from typer import Option

from django_ray.management.cli import flags
from django_ray.management.cli.base import OneLineErrorsMixin
from django_ray.operations.base import OperationError, format_count
from django_ray.workflows.progress import cleanup

MAX_BATCH_SIZE = 10_000


class Command(OneLineErrorsMixin, TyperCommand):
    help = "Report, or delete, expired node detail, unpublished topology and empty runs."

    def handle(
        self,
        batch_size: Annotated[
            int, Option(help="Maximum number of items of each kind, up to 10,000.")
        ] = 100,
        delete: flags.Delete = False,
    ) -> None:
        if not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise OperationError(
                f"--batch-size must be between 1 and {MAX_BATCH_SIZE:,}, got {batch_size}."
            )
        counts_by_kind = cleanup.clean_up_progress(batch_size, delete=delete)
        for kind, counts in counts_by_kind.items():
            suffix = f", {counts.deleted} deleted, {counts.failed} failed" if delete else ""
            self.stdout.write(f"{kind}: {counts.eligible} eligible{suffix}")
        eligible, deleted, failed = map(sum, zip(*counts_by_kind.values(), strict=True))
        summary = format_count(eligible, "eligible item")
        if delete:
            self.stdout.write(f"Deleted {deleted:,} of {summary}.")
        else:
            self.stdout.write(f"Dry run: {summary}. Nothing was deleted; add --delete to clean up.")
        if failed:
            raise OperationError(
                f"{format_count(failed, 'item')} failed; see cleanup_error on each."
            )
