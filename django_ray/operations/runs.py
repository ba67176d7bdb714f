"""Pause, resume, cancel, signal, retry and repair runs. Re-exports the `run_queries` readers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from django.db import transaction

from django_ray import db, states
from django_ray.models import TaskExecution
from django_ray.operations.base import (
    MAX_NOTE_LENGTH,
    NotFound,
    OperationError,
    OperationResult,
    TaskId,
    clamp_attempts,
    find_task,
    record_action,
)
from django_ray.operations.run_queries import (
    find_run,
    inspect_run,
    list_runs,
    run_events,
    run_steps,
)
from django_ray.queue import row_locks, transitions
from django_ray.redaction.errors import to_storable_text
from django_ray.states import CLAIMED_STATES, FINAL_STATES, RETRYABLE_STATES, Kind
from django_ray.utils import parsing
from django_ray.workflows import run_rows
from django_ray.workflows.engine import pausing, repair, retrying, signals
from django_ray.workflows.engine.retrying import NotRetryable

__all__ = [
    "cancel_run",
    "count_stranded",
    "find_run",
    "inspect_run",
    "list_runs",
    "pause",
    "repair_runs",
    "resume",
    "retry_run",
    "retry_runs",
    "run_events",
    "run_steps",
    "signal_run",
]


@dataclass(frozen=True)
class BulkRetryResult:
    """The public ids of the runs that `retry_runs` retried and skipped."""

    retried: list[str] = field(default_factory=list)
    #: The reason for skipping, by run id.
    skipped: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RepairResult:
    """The number of stranded runs found, and the number repaired."""

    stranded: int
    repaired: int


def pause(run_id: TaskId, *, by: str | None = None, note: str = "") -> OperationResult:
    """Stop starting steps of the run and its child runs.

    Running steps finish, and deadlines still apply.
    """

    def pause_locked(run: run_rows.NodeRow) -> OperationResult:
        if run.state in FINAL_STATES or run.is_stopping:
            status = "already terminal" if run.state in FINAL_STATES else "is stopping"
            return OperationResult(0, f"run {run.id} {status}; nothing to pause")
        if run.paused:
            return OperationResult(0, f"run {run.id} already paused; nothing to pause")
        pausing.pause_run(run)
        _record_run_action(run, "pause", "paused", by, note)
        return OperationResult(1, f"paused run {run.id}")

    return _call_with_run_locked(run_id, pause_locked)


def resume(run_id: TaskId, *, by: str | None = None, note: str = "") -> OperationResult:
    """Resume a paused run. Raise OperationError if its parent run is paused."""

    def resume_locked(run: run_rows.NodeRow) -> OperationResult:
        if not run.paused or run.state in FINAL_STATES:
            return OperationResult(0, f"run {run.id} is not paused; nothing to resume")
        if (parent := run_rows.get_node(run.parent_id)) and parent.paused:
            raise OperationError(f"Run {run.id} is paused with its parent; resume that run.")
        pausing.resume_run(run)
        _record_run_action(run, "resume", "resumed", by, note)
        return OperationResult(1, f"resumed run {run.id}")

    return _call_with_run_locked(run_id, resume_locked)


def cancel_run(
    run_id: TaskId, *, terminate: bool = True, by: str | None = None, note: str = ""
) -> OperationResult:
    """Cancel the run with its steps and children, then compensate its completed steps."""
    run = find_run(run_id)

    def log_and_cancel() -> str | None:
        # Logged first, so that it precedes the events that the cancel causes.
        _record_run_action(run, "cancel", "cancel requested", by, note)
        if not (state := transitions.cancel_tasks([run.pk], terminate=terminate).get(run.pk)):
            transaction.set_rollback(True, db.get_alias())
        return state

    if run.state in FINAL_STATES or not (state := db.run_in_transaction(log_and_cancel)):
        return OperationResult(0, f"run {run.pk} already terminal; nothing to cancel")
    if state in CLAIMED_STATES:
        return OperationResult(1, f"cancelling run {run.pk}; it ends once its steps have stopped")
    return OperationResult(1, f"cancelled run {run.pk}")


def signal_run(
    run_id: TaskId,
    name: str,
    value: Any = None,
    idempotency_key: signals.IdempotencyKey | None = None,
    *,
    by: str | None = None,
    note: str = "",
) -> OperationResult:
    """Send the signal `name` to a run. A repeated `idempotency_key` changes nothing."""
    run = find_run(run_id)
    try:
        result = signals.store_signal(run.pk, run.token, name, value, idempotency_key)
    except ValueError as error:
        raise OperationError(str(error)) from None
    if result is signals.SendResult.DUPLICATE:
        return OperationResult(
            0, f"run {run.pk} already received signal {name} with this idempotency key"
        )
    if result is not signals.SendResult.SENT:
        return OperationResult(0, f"run {run.pk} already terminal; nothing to signal")
    record_action("signal", f"{run.public_id} {name}", by=by, note=note, task=run.pk)
    return OperationResult(1, f"sent signal {name} to run {run.pk}")


def retry_run(
    run_id: TaskId,
    node: str | None = None,
    *,
    attempts: int = 1,
    by: str | None = None,
    note: str | None = "",
) -> OperationResult:
    """Retry an ended run at `node` (a node or an item), or at every node that failed.

    A step's id as `run_id` identifies both the run and the node.
    """
    row = find_task(run_id)
    target = row if row.root_id and node is None else find_run(run_id)
    if node is not None:
        target = _find_node(target, node.strip())
    subject = (
        f"node {target.node} in run {_get_parent_run_pk(target)}"
        if target.node
        else f"run {target.pk}"
    )
    if target.state not in FINAL_STATES and target.phase in states.STOPPING_PHASES:
        return OperationResult(0, f"{subject} is still stopping; retry it once it has ended")
    if target.state not in RETRYABLE_STATES:
        return OperationResult(0, f"{subject} is {target.state}; nothing to retry")
    try:
        _retry_target(target, attempts, by, note or "")
    except NotRetryable as error:
        raise OperationError(
            f"{subject[0].upper()}{subject[1:]} cannot be retried: {error}."
        ) from None
    return OperationResult(
        1, f"retried {subject}" if target.node else f"retried all exhausted nodes in {subject}"
    )


def retry_runs(
    ids: Iterable[TaskId], *, attempts: int = 1, by: str | None = None, note: str | None = ""
) -> BulkRetryResult:
    """Retry the root runs that these runs and steps belong to, once each."""
    if isinstance(ids, str):
        # Iterating over a string would yield digits, which could be taken for other runs' ids.
        raise OperationError(f"ids must be a list of ids, got {ids!r}; use retry_run for one run.")
    report, seen_pks = BulkRetryResult(), set()
    for row in map(find_task, ids):
        # Retrying a failed compensation must not run the steps again.
        target_pk = row.pk if row.kind == Kind.COMPENSATION else row.root_id or row.pk
        if target_pk in seen_pks:
            continue
        seen_pks.add(target_pk)
        root = find_run(row.root_id or row.pk)
        try:
            _retry_target(row if target_pk == row.pk else root, attempts, by, note or "")
            report.retried.append(root.public_id)
        except NotRetryable as error:
            report.skipped[root.public_id] = str(error)
    return report


def count_stranded() -> int:
    """Count the root runs that nothing can advance. Only corrupted rows cause this."""
    return len(repair.get_stranded_roots())


def repair_runs(
    *, batch: int = 100, dry_run: bool = False, by: str | None = None, note: str = ""
) -> RepairResult:
    """Advance up to `batch` stranded runs, each in its own transaction."""
    if batch < 1:
        raise OperationError(f"batch must be at least 1, got {batch}.")
    roots = repair.get_stranded_roots()
    repaired = 0 if dry_run else sum(repair.repair_run(root) for root in roots[:batch])
    record_action("repair", "stranded runs", by=by, note=note, count=repaired)
    return RepairResult(len(roots), repaired)


def _call_with_run_locked(
    run_id: TaskId, operation: Callable[[run_rows.NodeRow], OperationResult]
) -> OperationResult:
    row = find_run(run_id)

    def lock_and_call() -> OperationResult:
        row_locks.lock_roots([row.root_id or row.pk])
        if (run := run_rows.get_node(row.pk)) is None:
            raise NotFound(f"Run {row.pk} has just been deleted.")
        return operation(run)

    return db.run_in_transaction(lock_and_call)


def _record_run_action(
    run: run_rows.NodeRow | TaskExecution, verb: str, event: str, by: str | None, note: str
) -> None:
    run_rows.log_event(run.id, event, note=to_storable_text(note or "", MAX_NOTE_LENGTH) or None)
    record_action(verb, run.public_id, by=by, note=note, task=run.id)


def _retry_target(target: TaskExecution, attempts: int, by: str | None, note: str) -> None:
    attempts, stored_note = (
        clamp_attempts(attempts),
        to_storable_text(note, MAX_NOTE_LENGTH) or None,
    )
    if target.root_id or target.members is not None:
        retrying.retry_node(target.pk, attempts, stored_note)
    elif transitions.requeue_tasks([target.pk], attempts=attempts):
        run_rows.log_event(target.pk, "retried", note=stored_note)
    else:
        raise NotRetryable("it has not failed, or another run now holds its unique key")
    record_action("retry", target.public_id, by=by, note=note, task=target.pk)


def _find_node(run: TaskExecution, name: str) -> TaskExecution:
    tasks = db.get_queryset(TaskExecution).filter(position__isnull=False)
    nodes = dict(tasks.filter(parent_id=run.pk).values_list("node", "pk"))
    pk, fan_out = nodes.get(name), nodes.get(name.partition("[")[0])
    if fan_out and not pk and name.isprintable():
        pk = tasks.filter(parent_id=fan_out, node=name).values_list("pk", flat=True).first()
    if not pk:
        hint = parsing.format_suggestion(name, map(str, nodes))
        raise NotFound(f"Run {run.pk} has no node {name!r}.{hint}")
    return find_task(pk)


def _get_parent_run_pk(child: TaskExecution) -> int | None:
    parent = find_task(child.parent_id or 0)
    return parent.parent_id if parent.kind == Kind.FAN_OUT else parent.pk
