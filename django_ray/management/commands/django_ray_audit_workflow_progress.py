"""`manage.py django_ray_audit_workflow_progress`: verifies stored workflow progress."""

import json
import uuid
from collections.abc import Iterator
from typing import Annotated, Any

from django_typer.management import TyperCommand
from typer import Argument, Option

from django_ray import db
from django_ray.management.cli.base import OneLineErrorsMixin
from django_ray.models import WorkflowRun
from django_ray.operations.base import OperationError, format_count, parse_operator_id
from django_ray.operations.run_queries import find_run
from django_ray.queue import queries
from django_ray.workflows.progress import audit
from django_ray.workflows.progress.audit import AttemptIdentity

READ_BATCH_SIZE = 500
USAGE = (
    "Give a run's id, or --all, or each of --task-execution-pk, --attempt-number, "
    "--execution-generation and --run-id."
)


class Command(OneLineErrorsMixin, TyperCommand):
    help = "Verify the stored progress of workflow runs, without repairing or deleting anything."

    def handle(
        self,
        id: Annotated[
            str | None, Argument(help="The id of a run, to audit its latest attempt.")
        ] = None,
        all: Annotated[bool, Option("--all", help="Audit every stored attempt.")] = False,
        task_execution_pk: Annotated[int | None, Option(help="The run's row number.")] = None,
        attempt_number: Annotated[int | None, Option(help="The attempt's number.")] = None,
        execution_generation: Annotated[
            int | None, Option(help="The attempt's generation, as `runs inspect` shows it.")
        ] = None,
        run_id: Annotated[
            str | None, Option(help="The attempt's UUID, as `runs inspect` shows it.")
        ] = None,
        database: Annotated[
            str | None, Option(help="If given, it must be the alias that stores the tasks.")
        ] = None,
    ) -> None:
        identity_parts: list[Any] = [
            task_execution_pk,
            attempt_number,
            execution_generation,
            run_id,
        ]
        given_count = sum(part is not None for part in identity_parts)
        if given_count not in (0, len(identity_parts)) or bool(given_count) + bool(id) + all != 1:
            raise OperationError(USAGE)
        if database not in (None, db.get_alias()):
            raise OperationError(
                f"Workflows are stored in the database {db.get_alias()!r}, and the audit must take "
                f"its locks there, not in {database!r}."
            )
        if all:
            self._audit_all()
            return
        identity = (
            _get_latest_identity(id) if id else _validate_identity(AttemptIdentity(*identity_parts))
        )
        try:
            self._audit_attempt(identity)
        except audit.AuditError as mismatch:
            raise OperationError(_format_mismatch(identity, mismatch)) from None

    def _audit_attempt(self, identity: AttemptIdentity) -> None:
        self.stdout.write(
            json.dumps({"status": "ok", **audit.audit_attempt(identity)}, sort_keys=True)
        )

    def _audit_all(self) -> None:
        failure_count = 0
        for identity in _iter_identities():
            try:
                self._audit_attempt(identity)
            except audit.NoSuchAttempt:
                # It has been deleted since it was listed.
                continue
            except audit.AuditError as mismatch:
                failure_count += 1
                self.stderr.write(_format_mismatch(identity, mismatch))
        if failure_count:
            raise OperationError(f"{format_count(failure_count, 'attempt')} failed the audit.")


def _format_mismatch(identity: AttemptIdentity, mismatch: audit.AuditError) -> str:
    pk, attempt, generation, run_id = identity
    return f"Task {pk}, attempt {attempt}, generation {generation}, run {run_id}: {mismatch}."


def _validate_identity(identity: AttemptIdentity) -> AttemptIdentity:
    if not all(0 <= number < 2**63 for number in identity[:3]):
        raise OperationError(
            "--task-execution-pk, --attempt-number and --execution-generation cannot be "
            f"negative or so large as 2**63, got {identity[:3]}."
        )
    try:
        return identity._replace(run_id=str(uuid.UUID(str(identity.run_id).strip())))
    except ValueError:
        raise OperationError(f"--run-id is a UUID, not {identity.run_id!r}.") from None


def _get_latest_identity(run_id: str) -> AttemptIdentity:
    run = find_run(parse_operator_id(run_id))
    if run.members is None or (run.summary is None and not run.finished_at):
        raise OperationError(f"Run {run.pk} has no stored progress yet; workers publish it.")
    attempt = queries.get_attempt_number(run)
    return AttemptIdentity(run.pk, attempt, run.execution_generation, run.run_uuid or "")


def _iter_identities() -> Iterator[AttemptIdentity]:
    columns = ("task_id", "attempt_number", "execution_generation", "run_id")
    runs = remaining = db.get_queryset(WorkflowRun).order_by("pk").values_list(*columns)
    while batch := list(map(AttemptIdentity._make, remaining[:READ_BATCH_SIZE])):
        yield from batch
        remaining = runs.filter(pk__gt=batch[-1].run_id)
