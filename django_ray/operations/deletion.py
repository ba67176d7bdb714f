"""Delete finished tasks and old inputs, and re-encrypt stored values with a new key."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from django_ray import conf, db
from django_ray.db import commits
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.models import TaskInputPayload
from django_ray.operations.base import (
    OperationError,
    OperationResult,
    TaskId,
    format_count,
    get_row_number,
    record_action,
)
from django_ray.payloads import cleanup, ownership, store
from django_ray.redaction.errors import MAX_SUMMARY_LENGTH, to_storable_text
from django_ray.retention import reencryption, task_retention
from django_ray.utils import clock, parsing

type ProgressCallback = Callable[[int], None]
BATCH_SIZE = 1000
MAX_LISTED_ERRORS = 20


@dataclass
class InputPurgeReport:
    """The counts and errors of one `purge_inputs` call."""

    eligible: int = 0
    # The subset of `eligible` that rolled-back transactions left in storage.
    orphans: int = 0
    bytes: int = 0
    purged: int = 0
    failed: int = 0
    # The first MAX_LISTED_ERRORS distinct messages.
    errors: list[str] = field(default_factory=list)

    def record_failure(self, error: Exception) -> str:
        """Count `error` as a failure, and return its storable message."""
        self.failed += 1
        message = to_storable_text(str(error), MAX_SUMMARY_LENGTH)
        if len(self.errors) < MAX_LISTED_ERRORS and message not in self.errors:
            self.errors.append(message)
        return message


def purge(
    older_than: parsing.Duration,
    batch_size: int = BATCH_SIZE,
    progress: ProgressCallback | None = None,
    *,
    by: str | None = None,
    note: str = "",
) -> OperationResult:
    """Delete tasks and runs that finished more than `older_than` ago, ignoring their `retention`.

    `progress` is called with the cumulative count after each batch.
    """
    seconds = _parse_argument("older_than", parsing.parse_duration_with_unit, older_than)
    batch_size = _parse_argument("batch_size", parsing.parse_count, batch_size)
    cutoff = clock.now() - seconds
    rule = task_retention.build_cutoff_rule(cutoff)
    count = _delete_in_batches(_iter_matching_ids(rule), rule, batch_size, progress)
    while task_retention.delete_workers(cutoff, BATCH_SIZE):
        pass
    record_action("purge", f"tasks older than {older_than}", by=by, note=note, count=count)
    if not count:
        return OperationResult(0, "no finished task is that old; nothing to purge")
    return OperationResult(count, f"purged {format_count(count, 'finished task')}")


def delete_tasks(
    ids: Iterable[TaskId],
    batch_size: int = BATCH_SIZE,
    progress: ProgressCallback | None = None,
    *,
    state: str | None = None,
) -> int:
    """Delete the tasks in `ids` that are finished, and still in `state` if it is given.

    Return the count. Deleting a run deletes its steps. A step alone is skipped, because its run
    needs it.
    """
    rule = task_retention.build_state_rule(state) if state else task_retention.ANY_FINISHED
    return _delete_in_batches(
        map(get_row_number, ids),
        rule,
        _parse_argument("batch_size", parsing.parse_count, batch_size),
        progress,
    )


def find_purged_inputs(ids: Sequence[TaskId]) -> dict[int, str]:
    """Return an error message, by primary key, for each task or run whose input was purged.

    These cannot be retried. Call it in the transaction that retries the others, so that no
    concurrent purge deletes their inputs.
    """
    rows = cleanup.find_purged_inputs([*map(get_row_number, ids)])
    return {pk: f"its input {store.format_purged_message(row)}" for pk, row in rows.items()}


def purge_inputs(
    older_than: parsing.Duration = "30d",
    *,
    delete: bool = False,
    by: str | None = None,
    note: str = "",
) -> InputPurgeReport:
    """Report the large inputs whose tasks all finished more than `older_than` ago.

    They are purged only if `delete` is true.
    """
    cutoff = clock.now() - _parse_argument(
        "older_than", parsing.parse_duration_with_unit, older_than
    )
    report = InputPurgeReport()
    for keys in cleanup.find_old_inputs(cutoff):
        rows = db.get_queryset(TaskInputPayload).filter(pk__in=keys)
        for row in cleanup.mark_inputs_purging(keys, cutoff) if delete else rows:
            _purge_input(row, report, delete)
    if storage := conf.get_config().payload_storage:
        try:
            for orphan in cleanup.find_orphaned_objects(storage, cutoff):
                if not delete or cleanup.adopt_orphan(orphan):
                    report.orphans += 1
                    _purge_input(orphan, report, delete)
        except PayloadUnavailable as error:
            report.record_failure(error)
    record_action("purge", f"inputs older than {older_than}", by=by, note=note, count=report.purged)
    return report


def reencrypt(*, by: str | None = None, note: str = "") -> OperationResult:
    """Re-encrypt with the first key every value that is plaintext or uses an older key.

    If any value cannot be rewritten, rewrite all the others and then raise OperationError.
    """
    if not conf.get_config().encryption_keys:
        raise OperationError("ENCRYPTION_KEYS is not set, so there is no key to encrypt with.")
    if commits.is_commit_pending():
        raise OperationError(
            "reencrypt() cannot run inside a transaction, which would keep every task locked."
        )
    count, remaining_count, cause = _rewrite_stale_values()
    if count:
        # Workers copy errors and context between rows, possibly into rows already scanned.
        late_count, remaining_count, cause = _rewrite_stale_values()
        count += late_count
    record_action("reencrypt", "stored values", by=by, note=note, count=count)
    message = f"encrypted {format_count(count, 'value')} with the first key"
    if remaining_count:
        raise OperationError(
            f"Keep the older keys: {message}, but not {remaining_count:,} more ({cause})."
        )
    return OperationResult(
        count, message if count else "every value is encrypted with the first key"
    )


def adopt_payloads(directory: str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Let this database delete the objects in a directory of PAYLOAD_STORAGE.

    Call it only if this database has replaced the one that wrote them, as after a restore.
    """
    if not (storage := conf.get_config().payload_storage):
        raise OperationError("PAYLOAD_STORAGE is not set, so there is nothing to adopt.")
    directory = directory.strip().rstrip("/")
    try:
        if directory not in (directories := ownership.list_directories(storage)):
            raise OperationError(
                f"Storage {storage!r} has no directory {directory!r}; "
                f"it has {', '.join(directories) or 'none'}."
            )
        if ownership.is_owned(storage, directory):
            return OperationResult(
                0, f"{directory} already belongs to this database; nothing to adopt"
            )
        ownership.adopt_directory(storage, directory)
    except PayloadUnavailable as error:
        raise OperationError(to_storable_text(str(error), MAX_SUMMARY_LENGTH)) from None
    record_action("adopt payloads", directory, by=by, note=note)
    return OperationResult(1, f"adopted the payloads in {directory}")


def _rewrite_stale_values() -> tuple[int, int, str]:
    """Return the counts of rewritten and of remaining values, and the cause of one failure."""
    count = remaining_count = 0
    cause = "in use by a running task"
    for model, pk, rewrite in reencryption.find_rewrites():
        try:
            rewritten = rewrite()
        except (PayloadCorrupt, PayloadUnavailable) as error:
            rewritten = False
            cause = (
                f"{model._meta.verbose_name} {pk}: "
                f"{to_storable_text(str(error), MAX_SUMMARY_LENGTH)}"
            )
        count, remaining_count = count + rewritten, remaining_count + (not rewritten)
    return count, remaining_count, cause


def _iter_matching_ids(rule: task_retention.RetentionRule) -> Iterator[int]:
    cursor: int | None = 0
    while cursor is not None:
        ids, cursor, _ = task_retention.find_deletable(rule, cursor)
        yield from ids


def _delete_in_batches(
    ids: Iterator[int],
    rule: task_retention.RetentionRule,
    batch_size: int,
    progress: ProgressCallback | None,
) -> int:
    count = 0
    for batch in batched(ids, batch_size, strict=False):
        count += task_retention.delete_tasks(list(batch), rule)
        if progress:
            progress(count)
    return count


def _purge_input(row: TaskInputPayload, report: InputPurgeReport, delete: bool) -> None:
    report.eligible += 1
    report.bytes += row.size
    if delete:
        report.purged += 1
        # A rollback would restore the row, but not its object.
        commits.run_after_commit(lambda: _delete_input_object(row, report))


def _delete_input_object(row: TaskInputPayload, report: InputPurgeReport) -> None:
    try:
        cleanup.delete_object(row)
    except PayloadUnavailable as error:
        report.purged -= 1
        cleanup.record_failure(row, report.record_failure(error))


def _parse_argument(name: str, parse: parsing.Parser, value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise OperationError(f"{name}: {error}") from None
