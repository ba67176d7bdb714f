"""Transitions that no claim causes: promotion, expiry, cancellation and manual retry."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from django.db import IntegrityError

from django_ray import db
from django_ray.db import lock_timeout, notifications
from django_ray.db.dialects import (
    DUE_HOLD_SQL,
    TASK_TABLE,
    format_sql_list,
    unindex_text,
)
from django_ray.exceptions import PayloadCorrupt, TaskCancelled, TaskExpired
from django_ray.queue import cancel_requests, hooks, lapsed_keys, limits, row_locks, unique
from django_ray.queue.changes import (
    CANCELLED_MESSAGE,
    RESET_FOR_RETRY,
    finish_unclaimed,
    mark_cancelling,
)
from django_ray.queue.row_locks import (
    LOCK_TIMEOUT_MS,
    get_root_ids,
    lock_available_roots_of,
    lock_roots,
    lock_tasks,
)
from django_ray.states import CLAIMED_STATES, RETRYABLE_STATES, FailureReason, State
from django_ray.utils import clock

PROMOTED_PER_PASS = 2000
EXPIRED_MESSAGE = "The task did not start before it expired."
_UNCLAIMED = format_sql_list([State.QUEUED, State.WAITING])


def promote_due_tasks() -> int:
    """Release the hold on deferred tasks that are due, and return their count.

    A limited task then waits for a slot. One whose unique key is in use is deferred again.
    """
    sql = db.get_dialect()
    due = f"""SELECT id FROM {TASK_TABLE} WHERE hold = 'deferred'
        AND due_at <= {sql.to_timestamp("%(now)s")}
        ORDER BY due_at LIMIT {PROMOTED_PER_PASS} {sql.skip_locked}"""
    rows = db.execute_with_index_scans(
        f"""UPDATE {TASK_TABLE} AS t
        SET hold = CASE WHEN {unique.MUST_WAIT} THEN hold ELSE {DUE_HOLD_SQL} END,
            due_at = CASE WHEN {unique.MUST_WAIT} THEN {unique.build_recheck_time(sql)}
                ELSE due_at END
        WHERE {sql.match_subquery("id", due)} RETURNING hold, limit_key""",
        now=clock.now(),
    )
    limits.wake_keys(key for hold, key in rows if hold == "limited")
    return sum(hold != "deferred" for hold, _ in rows)


def admit_limited_tasks(after: str | None = None) -> limits.AdmitResult:
    """Admit the tasks of the woken keys, or else of the keys that follow `after`.

    Held tasks whose stored rate_limit cannot be parsed fail.
    """
    result = limits.admit_woken_tasks() if after is None else limits.admit_tasks(after)
    failed_count = sum(
        db.run_in_transaction(partial(_fail_invalid_rate, key, rate))
        for key, rate in result.invalid_rates
    )
    return result._replace(task_count=result.task_count + failed_count)


def _fail_invalid_rate(key: str, rate: str) -> int:
    held = f"""SELECT id FROM {TASK_TABLE} WHERE hold = 'limited' AND limit_key = %(key)s
        AND rate_limit = %(rate)s"""
    ids = [pk for (pk,) in db.run_query(f"{held} LIMIT 1000", key=key, rate=rate)]
    ids = lock_available_roots_of(ids)
    sql = db.get_dialect()
    unlocked = f"{held} AND {sql.match_json_list('id', 'ids')} {sql.skip_locked}"
    ids = [pk for (pk,) in db.run_query(unlocked, key=key, rate=rate, ids=db.to_json(ids))]
    error = PayloadCorrupt(f"The stored rate_limit {rate[:100]!r} is not a rate such as '100/m'.")
    failed = finish_unclaimed(ids, State.FAILED, error, FailureReason.INTEGRITY)
    hooks.run_transition_hooks(failed)
    return len(failed)


def expire_overdue_tasks(batch_size: int = 1000) -> int:
    """Expire overdue queued tasks, and fire workflows' timers, deadlines and stops.

    Return the number of rows handled. Runners also check for expiry, at the actual start.
    """
    sql = db.get_dialect()
    overdue = (
        f"expires_at <= {sql.to_timestamp('%(now)s')} AND {unindex_text('state')} IN {_UNCLAIMED}"
    )
    rows = db.execute_with_index_scans(
        f"SELECT id FROM {TASK_TABLE} WHERE {overdue} ORDER BY expires_at LIMIT %(batch)s",
        now=clock.now(),
        batch=batch_size,
    )
    if not (ids := [pk for (pk,) in rows]):
        return 0

    def end_overdue() -> int:
        available_ids = lock_available_roots_of(ids)
        # A user's transaction may have locked one of them to debounce it.
        candidates = (
            f"SELECT id, state FROM {TASK_TABLE} "
            f"WHERE {sql.match_json_list('id', 'ids')} AND {overdue}"
        )
        locked = db.execute_with_index_scans(
            f"{candidates} {sql.skip_locked}", ids=db.to_json(available_ids), now=clock.now()
        )
        queued = [pk for pk, state in locked if state == State.QUEUED]
        expired = finish_unclaimed(queued, State.EXPIRED, TaskExpired(EXPIRED_MESSAGE))
        fired = hooks.get_hooks().fire_timers(
            [pk for pk, state in locked if state == State.WAITING]
        )
        hooks.run_transition_hooks(expired + fired)
        return len(locked)

    return db.run_in_transaction(end_overdue)


def cancel_tasks(ids: Sequence[int], *, terminate: bool = True) -> dict[int, str]:
    """Cancel queued tasks, and ask claimed ones to stop. Return the new states by id.

    A run counts as CANCELLING until its steps have stopped and have been compensated. So does a
    task that another transaction has locked for longer than LOCK_TIMEOUT_MS.
    """

    def cancel_or_request() -> dict[int, str]:
        try:
            with lock_timeout.limit_lock_wait(LOCK_TIMEOUT_MS):
                return _lock_and_cancel(ids, terminate)
        except lock_timeout.LockTimeout:
            states = _cancel_unlocked(ids, terminate)
            requested = cancel_requests.add_requests({*ids} - states.keys(), terminate=terminate)
            return states | dict.fromkeys(requested, State.CANCELLING)

    return db.run_in_transaction(cancel_or_request)


def apply_cancel_requests() -> int:
    """Cancel the requested tasks whose rows are no longer locked, and return their count."""

    def apply_requests(ids: list[int], terminate: bool) -> int:
        with lock_timeout.limit_lock_wait(LOCK_TIMEOUT_MS):
            unlocked = list({*ids} - row_locks.find_locked_tasks(ids))
            cancel_requests.delete_requests(unlocked)
            return len(_lock_and_cancel(unlocked, terminate))

    requests, count = cancel_requests.get_requests(), 0
    for terminate in {*requests.values()}:
        ids = [pk for pk in requests if requests[pk] == terminate]
        with suppress(lock_timeout.LockTimeout):
            count += db.run_in_transaction(partial(apply_requests, ids, terminate))
    return count


def _cancel_unlocked(ids: Sequence[int], terminate: bool) -> dict[int, str]:
    with suppress(lock_timeout.LockTimeout), lock_timeout.limit_lock_wait(LOCK_TIMEOUT_MS):
        return _lock_and_cancel(list({*ids} - row_locks.find_locked_tasks(ids)), terminate)
    return {}


def _lock_and_cancel(ids: Sequence[int], terminate: bool) -> dict[int, str]:
    lock_roots({*get_root_ids(ids).values()})
    # Lock first, or a task that changes state between the two updates would be missed by both.
    locked = lock_tasks(ids)
    queued = [pk for pk, state in locked.items() if state == State.QUEUED]
    cancelled = finish_unclaimed(queued, State.CANCELLED, TaskCancelled(CANCELLED_MESSAGE))
    claimed = [pk for pk, state in locked.items() if state in CLAIMED_STATES]
    cancelling_ids = mark_cancelling(claimed, terminate=terminate)
    waiting = [pk for pk, state in locked.items() if state == State.WAITING]
    hooks.run_transition_hooks(cancelled + hooks.get_hooks().cancel_waiting(waiting, terminate))
    stopped = [pk for pk, state in lock_tasks(waiting).items() if state != State.WAITING]
    states = dict.fromkeys(cancelling_ids + waiting, State.CANCELLING)
    return states | dict.fromkeys(queued + stopped, State.CANCELLED)


def requeue_tasks(ids: Sequence[int], *, attempts: int = 1) -> list[int]:
    """Give failed, cancelled or expired tasks more attempts, and return the requeued ids.

    Their crash counts are reset. A task is skipped if another now holds its unique key. Requeuing a
    step reopens its run.
    """
    requeued = _requeue_plain_tasks(ids, attempts) + hooks.get_hooks().retry_runs(ids, attempts)
    cancel_requests.delete_requests(requeued)
    return requeued


def _requeue_plain_tasks(ids: Sequence[int], attempts: int) -> list[int]:
    try:
        with db.atomic():
            lapsed_keys.release_for_retry(ids)
            requeued_ids = _reset_for_retry(ids, attempts)
    except IntegrityError:
        if len(ids) == 1:
            return []
        half = len(ids) // 2
        return _requeue_plain_tasks(ids[:half], attempts) + _requeue_plain_tasks(
            ids[half:], attempts
        )
    notifications.notify_queue_changed()
    return requeued_ids


def _reset_for_retry(ids: Sequence[int], attempts: int) -> list[int]:
    sql = db.get_dialect()
    rows = db.run_query(
        f"""UPDATE {TASK_TABLE} AS t SET state = 'QUEUED', hold = {DUE_HOLD_SQL}, {RESET_FOR_RETRY},
            max_attempts = attempts + %(attempts)s,
            unique_slot = CASE WHEN unique_key IS NOT NULL THEN 0 END,
            due_at = {sql.to_timestamp("%(now)s")}
        WHERE {sql.match_json_list("id", "ids")}
            AND {unindex_text("state")} IN {format_sql_list(RETRYABLE_STATES)}
            AND root_id IS NULL AND members IS NULL AND NOT {unique.KEY_IS_HELD}
        RETURNING id, limit_key""",
        ids=db.to_json(ids),
        attempts=attempts,
        now=clock.now(),
    )
    limits.wake_keys(key for _, key in rows)
    return [pk for pk, _ in rows]
