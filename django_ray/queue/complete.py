"""RUNNING or CANCELLING to the next state. Every claim ends here."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from msgspec.structs import astuple

from django_ray import db, states
from django_ray.db import notifications
from django_ray.db.dialects import DIALECTS, DUE_HOLD_SQL, TASK_TABLE, Dialect, format_sql_list
from django_ray.exceptions import TaskCancelled, get_class_path
from django_ray.queue import cancel_requests, fence, hooks, limits
from django_ray.queue.changes import CANCELLED_MESSAGE, STATE_CHANGE_COLUMNS, StateChange
from django_ray.queue.outcome_text import encrypt_outcomes
from django_ray.queue.records import CompletedClaim, Outcome
from django_ray.queue.row_locks import lock_roots
from django_ray.utils import clock

CHUNK_BYTES = 16 * 2**20

_COLUMNS = dict.fromkeys(Outcome.__struct_fields__, "text") | {
    **fence.TYPES,
    **dict.fromkeys(("reclaims", "losses"), "int"),
    **dict.fromkeys(("started", "finished", "due", "paused_until", "unknown_since"), "float8"),
}
# If all outcomes have the same value in one of these, it is sent once.
_OFTEN_UNIFORM = ("generation", "state", "ending", "runner")
# All that a success normally has. The statement for just these is cheaper to run.
_SUCCESS_COLUMNS = frozenset((*fence.TYPES, *_OFTEN_UNIFORM, "started", "finished", "result"))
_COUNTED = format_sql_list(states.COUNTED_ENDINGS)
_FENCE = fence.build_join_condition("t", "o")


def complete_claims(completed: Sequence[CompletedClaim], *, runs_hooks: bool = True) -> None:
    """Store outcomes. One whose claim has been superseded changes nothing, so this can repeat.

    Without `runs_hooks`, workflows, limits and failure handlers are not told.
    """
    for chunk in _split_by_size(completed):
        outcomes = [outcome for _, outcome in chunk]
        linked = _select_linked(chunk) if runs_hooks else []
        if linked or not db.is_postgresql():
            db.run_in_transaction(lambda: _complete_with_hooks(outcomes, linked))  # noqa: B023
        else:
            _store_outcomes(outcomes, [])
        if any(outcome.state == "QUEUED" for outcome in outcomes):
            notifications.notify_queue_changed()


def _select_linked(completed: Sequence[CompletedClaim]) -> list[CompletedClaim]:
    """Return the claims whose outcomes workflows, failure handlers or limits must be told of."""
    linked, slots = [], set()
    for claim, outcome in completed:
        if (
            claim.root_id
            or outcome.paused_until
            or (claim.on_failure and outcome.state == "FAILED")
        ):
            linked.append((claim, outcome))
        elif (
            (claim.limit_key or claim.solo) and claim.slot not in slots and limits.is_limited(claim)
        ):
            linked.append((claim, outcome))
            # One task of a shared slot is enough to wake its key.
            if claim.slot:
                slots.add(claim.slot)
    return linked


def _complete_with_hooks(outcomes: list[Outcome], linked: list[CompletedClaim]) -> None:
    lock_roots({claim.root_id for claim, _ in linked if claim.root_id})
    changed = _store_outcomes(outcomes, [claim.id for claim, _ in linked])
    starts = {
        outcome.id: outcome.started
        for _, outcome in linked
        if outcome.started and outcome.ending in states.COUNTED_ENDINGS
    }
    hooks.run_transition_hooks(changed, starts)
    changed_ids = {change.id for change in changed}
    limits.pause_keys(
        [
            (claim.limit_key, outcome.paused_until)
            for claim, outcome in linked
            if claim.limit_key and outcome.paused_until and claim.id in changed_ids
        ]
    )


def _split_by_size(completed: Sequence[CompletedClaim]) -> Iterator[Sequence[CompletedClaim]]:
    start = size = 0
    for end, (_, outcome) in enumerate(completed, 1):
        size += len(outcome.result or outcome.traceback or "")
        if size > CHUNK_BYTES or end == len(completed):
            yield completed[start:end]
            start, size = end, 0


def _store_outcomes(outcomes: list[Outcome], linked_ids: list[int]) -> list[StateChange]:
    """Update the rows, add attempts and counts, and return those of `linked_ids` that changed."""
    sql = db.get_dialect()
    params = _encode_outcomes(encrypt_outcomes(outcomes))
    given = _build_outcome_table(sql, tuple(params))
    params |= {"now": clock.now(), "ids": db.to_json(linked_ids)}
    report = f"SELECT {STATE_CHANGE_COLUMNS} FROM done WHERE {sql.match_json_list('id', 'ids')}"
    update, done, attempts, counts = _build_statements(sql, given)
    if db.is_postgresql():
        rows = db.execute_prepared(
            f"""WITH done AS ({update} RETURNING {done}), attempts AS ({attempts}),
            counts AS ({counts}) {report}""",
            **params,
        )
    else:
        # SQLite cannot write inside WITH, but nobody else can write between these statements.
        same = sql.match_by_index("t.id", "o.id")
        db.execute_with_index_scans(
            f"CREATE TEMP TABLE IF NOT EXISTS django_ray_outcome ({', '.join(_COLUMNS)})"
        )
        db.execute_with_index_scans(
            f"""INSERT INTO django_ray_outcome SELECT o.* FROM {given} CROSS JOIN {TASK_TABLE} AS t
            WHERE {same} AND {_FENCE}""",
            **params,
        )
        update, *_ = _build_statements(sql, "django_ray_outcome AS o")
        db.execute_with_index_scans(update, **params)
        fenced = f"""WITH done AS (SELECT {done} FROM django_ray_outcome AS o
            CROSS JOIN {TASK_TABLE} AS t WHERE {same})"""
        db.execute_with_index_scans(f"{fenced} {attempts}", **params)
        db.execute_with_index_scans(f"{fenced} {counts}", **params)
        rows = db.execute_with_index_scans(f"{fenced} {report}", **params) if linked_ids else []
        db.execute_with_index_scans("DELETE FROM django_ray_outcome")
    return [StateChange(*row) for row in rows]


def _encode_outcomes(outcomes: list[Outcome]) -> dict[str, Any]:
    """Return the parameters of `_build_outcome_table`."""
    if not db.is_postgresql():
        return {"outcomes": db.to_json(outcomes)}
    columns = dict(zip(_COLUMNS, zip(*map(astuple, outcomes), strict=True), strict=True))
    if all(
        name in _SUCCESS_COLUMNS or values.count(None) == len(values)
        for name, values in columns.items()
    ):
        columns = {name: values for name, values in columns.items() if name in _SUCCESS_COLUMNS}
    params, uniform = {}, {}
    for name, values in columns.items():
        may_be_uniform = values[0] is None or name in _OFTEN_UNIFORM
        if may_be_uniform and values.count(values[0]) == len(values):
            uniform[name], values = values[0], ()
        params[f"each_{name}"] = db.to_json(values)
    return params | {"uniform": db.to_json(uniform)}


@cache
def _build_outcome_table(sql: Dialect, params: tuple[str, ...]) -> str:
    """Return the table `o` of outcomes. A column that is not among `params` is NULL."""
    if sql is not DIALECTS["postgresql"]:
        return sql.unpack_json_rows("outcomes", "o", **_COLUMNS)
    sent = [name for name in _COLUMNS if f"each_{name}" in params]
    # An array for each column, since PostgreSQL builds a hash table for each JSON object.
    # ROWS FROM pads short arrays with NULL, and OFFSET makes each cast happen once.
    arrays = ", ".join(f"json_array_elements_text(%(each_{name})s::json)" for name in sent)
    values = {
        name: f"coalesce({name}, (SELECT %(uniform)s::json ->> '{name}'))"
        for name in _OFTEN_UNIFORM
    }
    casts = ", ".join(f"{values.get(name, name)}::{_COLUMNS[name]} AS {name}" for name in sent)
    nulls = "".join(
        f", NULL::{kind} AS {name}" for name, kind in _COLUMNS.items() if name not in sent
    )
    is_requested = sql.match_subquery("id::bigint", f"SELECT task_id FROM {cancel_requests.TABLE}")
    return f"""(SELECT *{nulls} FROM (SELECT {casts}, {is_requested} AS is_requested
        FROM ROWS FROM ({arrays}) AS given({", ".join(sent)}) OFFSET 0) AS sent) AS o"""


@cache
def _build_statements(sql: Dialect, outcome_table: str) -> tuple[str, str, str, str]:
    is_requested = f"t.id IN (SELECT task_id FROM {cancel_requests.TABLE})"
    if sql is DIALECTS["postgresql"]:
        is_requested = "o.is_requested"
    is_cancelled = f"(t.stop_reason = 'user' OR {is_requested})"
    ending = f"""CASE WHEN {is_cancelled} AND o.ending IS NOT NULL THEN 'cancelled'
        ELSE o.ending END"""

    def unless_cancelled(cancelled: str, otherwise: str) -> str:
        return f"CASE WHEN {is_cancelled} THEN {cancelled} ELSE {otherwise} END"

    requeued = f"(o.state = 'QUEUED' AND NOT coalesce({is_cancelled}, false))"
    ended = sql.to_timestamp("coalesce(o.finished, %(now)s)")
    kept_error = "CASE WHEN o.state = 'QUEUED' THEN coalesce(o.{0}, t.{0}) ELSE o.{0} END"
    cancelled_class = f"'{get_class_path(TaskCancelled)}'"
    update = f"""
        UPDATE {TASK_TABLE} AS t SET
            state = {unless_cancelled("'CANCELLED'", "o.state")},
            hold = CASE WHEN NOT {requeued} THEN '' WHEN o.due IS NOT NULL THEN 'deferred'
                ELSE {DUE_HOLD_SQL} END,
            stop_reason = CASE WHEN {is_cancelled} THEN 'user'
                WHEN o.reason = 'timeout' THEN 'timeout' END,
            reason = {unless_cancelled("NULL", "o.reason")},
            error_class = {unless_cancelled(cancelled_class, kept_error.format("error_class"))},
            error = {unless_cancelled(f"'{CANCELLED_MESSAGE}'", kept_error.format("error"))},
            result = o.result,
            result_payload_id = o.result_payload,
            progress = coalesce(o.progress, t.progress),
            metadata = coalesce(o.metadata, t.metadata),
            attempts = t.attempts + CASE WHEN {ending} IN {_COUNTED} THEN 1 ELSE 0 END,
            reclaims = t.reclaims + coalesce(o.reclaims, 0),
            losses = t.losses + coalesce(o.losses, 0),
            unique_slot = CASE WHEN {requeued} OR (t.unique_for IS NOT NULL
                AND o.state = 'SUCCEEDED' AND t.state = 'RUNNING' AND NOT {is_requested})
                THEN t.unique_slot END,
            due_at = coalesce({sql.to_timestamp("o.due")}, t.due_at),
            expires_at = CASE WHEN {requeued} AND o.ending IS NULL THEN t.expires_at END,
            unknown_since = {sql.to_timestamp("o.unknown_since")},
            started_at = coalesce(t.started_at, {sql.to_timestamp("o.started")}),
            finished_at = CASE WHEN NOT {requeued} THEN {ended} END
        FROM {outcome_table}
        WHERE {sql.match_by_index("t.id", "o.id")} AND {_FENCE}"""
    done = f"""t.id, t.state, t.parent_id, t.root_id, t.on_failure, t.limit_key, t.name,
        t.kind, t.position, t.phase, t.unlocks,
        t.queue_name, t.worker_id, t.attempts, o.generation, {ending} AS ending, o.runner,
        o.error_class, o.traceback,
            coalesce(o.started, {sql.to_epoch_seconds("t.claimed_at")}) AS started,
        coalesce(o.finished, %(now)s) AS finished, {sql.to_epoch_seconds("t.due_at")} AS due"""
    attempts = f"""
        INSERT INTO django_ray_attempt (task_id, execution_generation, number, ending, worker_id,
            runner, started_at, finished_at, error_class, traceback)
        SELECT id, generation, attempts + CASE WHEN ending IN {_COUNTED} THEN 0 ELSE 1 END, ending,
            worker_id, runner, {sql.to_timestamp("started")}, {sql.to_timestamp("finished")},
                error_class,
            traceback
        FROM done WHERE ending IS NOT NULL"""
    bucket = f"ceiling(ln({sql.greatest}((finished - started) * 1000, 1)) / 0.6931471805599453)"
    counts = f"""
        INSERT INTO django_ray_tally (at, queue_name, name, worker_id, ending, state, bucket,
            count, run_seconds, wait_seconds)
        SELECT {sql.to_timestamp("%(now)s")}, queue_name, name, worker_id, ending, state, {bucket},
            count(*), sum(finished - started), sum({sql.greatest}(started - due, 0))
        FROM done WHERE ending IS NOT NULL GROUP BY 2, 3, 4, 5, 6, 7"""
    return update, done, attempts, counts
