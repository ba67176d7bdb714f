"""`current_task()`: a running task's identity, checkpoint, progress and metadata."""

import math
import reprlib
import threading
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async

from django_ray import db, payloads
from django_ray.exceptions import Interrupted, InvalidValue, Retry
from django_ray.payloads import codec
from django_ray.queue import task_updates
from django_ray.runtime import db_retry
from django_ray.runtime.progress_writer import progress_writer
from django_ray.states import StopReason
from django_ray.utils import clock
from django_ray.values import restore_values

if TYPE_CHECKING:
    from django_ray.runtime.attempt import Attempt

active_attempt: ContextVar[Attempt | None] = ContextVar("django_ray_attempt", default=None)

MAX_MESSAGE_LENGTH, MAX_METADATA_BYTES = 1000, 64 * 2**10
OUTAGE_RETRY_SECONDS = 1.0


def current_task() -> CurrentTask:
    """Return the context of the running task. Outside a task, return one that stores nothing."""
    attempt = active_attempt.get()
    return attempt.context if attempt else CurrentTask(None)


class _Checkpoint:
    def __init__(self, value: Any) -> None:
        self.value = value
        #: Set while the transaction that saved it has not committed.
        self.connection: Any = None

    def watch_transaction(self, connection: Any) -> None:
        self.connection = connection
        connection.on_commit(self._mark_committed)

    def was_rolled_back(self) -> bool:
        """Return whether the transaction that saved this checkpoint was rolled back.

        Django has no rollback hook, but it drops the commit hooks of what it rolls back.
        """
        hooks = reversed(self.connection.run_on_commit) if self.connection else None
        return hooks is not None and all(hook != self._mark_committed for _, hook, _ in hooks)

    def _mark_committed(self) -> None:
        self.connection = None


class CurrentTask:
    """The running task's interface to its own attempt."""

    def __init__(self, attempt: Attempt | None, checkpoint: Any = None) -> None:
        self._attempt = attempt
        self._claim = attempt.claim if attempt else None
        stored = self._claim and self._claim.metadata
        self._metadata: dict[str, Any] = payloads.load_value(stored, None) if stored else {}
        self._metadata_lock = threading.Lock()
        self._progress: tuple[float, float | None, str | None] | None = None
        self._checkpoints = [_Checkpoint(checkpoint)]
        # Hashed now, because the task may mutate the value.
        self._checkpoint_hash = hash(codec.dumps(checkpoint, "the checkpoint"))

    @property
    def checkpoint(self) -> Any:
        """The latest value saved by this attempt or an earlier one, unless it was rolled back."""
        return next(
            saved.value for saved in reversed(self._checkpoints) if not saved.was_rolled_back()
        )

    @property
    def id(self) -> str | None:
        return self._claim.public_id if self._claim else None

    @property
    def name(self) -> str | None:
        return self._claim.name if self._claim else None

    @property
    def queue_name(self) -> str | None:
        return self._claim.queue_name if self._claim else None

    @property
    def attempt(self) -> int:
        return self._claim.attempts + 1 if self._claim else 1

    @property
    def run_id(self) -> str | None:
        """The id of the workflow run that this task is a step of."""
        return self._attempt.run_id if self._attempt else None

    @property
    def scheduled_for(self) -> datetime | None:
        """The scheduled time for which a schedule enqueued this task."""
        timestamp = self._claim and self._claim.scheduled_for
        return clock.to_datetime(timestamp) if timestamp else None

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(self._metadata)

    @property
    def cancel_requested(self) -> bool:
        """Whether the task was cancelled. If so, it ends as CANCELLED whatever it does next."""
        if self._attempt and self._attempt.stop_reason == StopReason.USER:
            self._attempt.stop_acknowledged = True
            return True
        return False

    @property
    def stop_requested(self) -> bool:
        """Whether the worker is shutting down. If so, save a checkpoint and `raise Retry()`.

        A task that has read True runs again even if it returns, because its work may be incomplete.
        """
        if self._attempt and self._attempt.stop_reason == StopReason.SHUTDOWN:
            self._attempt.stop_acknowledged = True
            return True
        return False

    def save_checkpoint(self, value: Any) -> None:
        """Store `value` for later attempts. Inside a transaction, it commits with it."""
        text = codec.dumps(value, "the checkpoint")
        payloads.check_size(text, "The checkpoint")
        # Decoded first, so that no checkpoint is stored that the next attempt could not decode.
        saved = _Checkpoint(codec.restore(text))
        if self._claim:
            is_new = hash(text) != self._checkpoint_hash
            save = partial(task_updates.save_checkpoint, self._claim, text, is_new=is_new)
            if not db_retry.retry_until_available(save):
                raise Interrupted("This attempt has been superseded by another.")
            if is_new:
                self._claim.reclaims = self._claim.losses = 0
        self._checkpoint_hash = hash(text)
        if self._claim and db.get_connection().in_atomic_block:
            saved.watch_transaction(db.get_connection())
            # A rollback goes back no further than the latest committed one.
            if self._checkpoints[-1].connection is None:
                del self._checkpoints[:-1]
            self._checkpoints.append(saved)
        else:
            self._checkpoints = [saved]

    async def asave_checkpoint(self, value: Any) -> None:
        """See `save_checkpoint`."""
        await sync_to_async(self.save_checkpoint)(value)

    def report_progress(
        self, current: float, total: float | None = None, *, message: str | None = None
    ) -> None:
        """Record the task's progress. Only the latest report is stored.

        It never blocks, so it suits tight loops and async tasks.
        """
        self._progress = (
            _validate_number(current),
            None if total is None else _validate_number(total),
            None if message is None else str(message)[:MAX_MESSAGE_LENGTH],
        )
        if self._attempt:
            progress_writer.schedule_write(self._attempt)

    async def areport_progress(
        self, current: float, total: float | None = None, *, message: str | None = None
    ) -> None:
        """See `report_progress`."""
        self.report_progress(current, total, message=message)

    def set_metadata(self, values: dict[str, Any] | None = None, /, **extra: Any) -> None:
        """Add to the task's metadata, which is stored like progress."""
        added = codec.loads(codec.dumps({**(values or {}), **extra}, "metadata", allow_types=False))
        with self._metadata_lock:
            merged = self._metadata | added
            if (size := len(codec.dumps(merged, "metadata"))) > MAX_METADATA_BYTES:
                raise InvalidValue(
                    f"Metadata is limited to {MAX_METADATA_BYTES:,} bytes of JSON, got {size:,}."
                )
            self._metadata = merged
        if self._attempt:
            progress_writer.schedule_write(self._attempt)

    async def aset_metadata(self, values: dict[str, Any] | None = None, /, **extra: Any) -> None:
        """See `set_metadata`."""
        self.set_metadata(values, **extra)


def restore_call(context: CurrentTask | None, call: list[Any]) -> Any:
    """Return `call` with its values restored, and restore those of the checkpoint of `context`.

    Call it inside the task's middleware. Raises UndecodableValue, or Retry during an outage: the
    task's function has not run, so it must not spend an attempt.
    """
    try:
        if context:
            loaded = context._checkpoints[0]
            loaded.value = restore_values(loaded.value)
        return restore_values(call)
    except db.OUTAGE_ERRORS as error:
        if db.is_outage(error):
            raise Retry(OUTAGE_RETRY_SECONDS) from error
        raise


def serialize_report(context: CurrentTask) -> tuple[str | None, str | None]:
    """Return the JSON text for the `progress` and `metadata` columns."""
    latest, metadata = context._progress, context._metadata
    progress = latest and dict(zip(("current", "total", "message"), latest, strict=True))
    return (
        codec.dumps(progress, "progress") if progress else None,
        codec.dumps(metadata, "metadata") if metadata else None,
    )


def _validate_number(value: float) -> float:
    if type(value) is int:
        return value
    try:
        if math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise InvalidValue(f"current and total must be finite numbers, got {reprlib.repr(value)}.")
