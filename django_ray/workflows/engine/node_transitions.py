"""Move many WAITING nodes to their next state or phase in one statement."""

from collections.abc import Sequence
from functools import cache

from msgspec import Struct, structs

from django_ray import db, payloads
from django_ray.db import notifications
from django_ray.db.dialects import (
    TASK_TABLE,
    Dialect,
    format_sql_list,
    unindex_text,
)
from django_ray.queue import limits
from django_ray.queue.changes import STATE_CHANGE_COLUMNS, StateChange
from django_ray.states import FINAL_STATES, Kind, State
from django_ray.utils import clock
from django_ray.workflows.progress import publishing
from django_ray.workflows.run_rows import NodeRow


class NodeTransition(Struct, omit_defaults=True, gc=False):
    """A state change that applies only if the node is still WAITING in `from_phase`."""

    # These become SQL columns beside the task table's, so their names must differ from those.
    pk: int
    from_phase: str
    to_state: str
    to_phase: str | None = None
    # JSON to store: the result if the node succeeds, else its filled input.
    text: str | None = None
    inline: str | None = None
    payload: str | None = None
    # When a waiting node's timer fires.
    timer_at: float | None = None
    # Seconds in which a queued node must start.
    expires_in: float | None = None
    new_limit_key: str | None = None
    new_unique_key: str | None = None
    new_fairness_key: str | None = None
    new_fairness_weight: float | None = None
    new_rate_cost: float | None = None
    new_reason: str | None = None
    new_error_class: str | None = None
    new_error: str | None = None

    @staticmethod
    def for_node(
        node: NodeRow, state: str, phase: str | None = None, text: str | None = None
    ) -> NodeTransition:
        """Return a transition of `node` from its current phase to `state`."""
        return NodeTransition(node.id, node.phase or "", state, phase, text)

    @staticmethod
    def for_error(
        node: NodeRow, state: str, reason: str | None, error_class: str | None, error: str | None
    ) -> NodeTransition:
        """Return a transition that ends `node` with `error`, which is stored as given."""
        return NodeTransition(
            node.id,
            node.phase or "",
            state,
            new_reason=reason,
            new_error_class=error_class,
            new_error=error,
        )

    def save_text(self) -> NodeTransition:
        """Save `text` inline or as a payload, and return a transition that refers to it."""
        if self.text is None:
            return self
        inline, payload = payloads.save_json(self.text)
        return structs.replace(self, text=None, inline=inline, payload=payload)


def store_transitions(transitions: Sequence[NodeTransition]) -> list[StateChange]:
    """Write the transitions, and return a change for each one that applied.

    For a run that ends, also store its attempt row and final progress.
    """
    if not transitions:
        return []
    rows = db.execute_prepared(
        _build_update_statement(db.get_dialect()),
        transitions=db.to_json([transition.save_text() for transition in transitions]),
        now=clock.now(),
    )
    changes = [StateChange(*row[2:]) for row in rows]
    limits.wake_keys(change.limit_key for change in changes)
    notifications.notify_tasks_queued(
        (change.queue_name, row[0], row[1])
        for change, row in zip(changes, rows, strict=True)
        if change.state == State.QUEUED
    )
    publishing.record_ended_runs(
        [c.id for c in changes if c.kind == Kind.RUN and c.state in FINAL_STATES]
    )
    return changes


def build_hold_sql(due_at: str, limit_key: str = "limit_key") -> str:
    """Return the SQL expression for the `hold` of a step that is not paused."""
    return f"""CASE WHEN {due_at} > {db.get_dialect().to_timestamp("%(now)s")} THEN 'deferred'
        WHEN {limit_key} IS NULL THEN '' ELSE 'limited' END"""


@cache
def _build_update_statement(sql: Dialect) -> str:
    types = dict.fromkeys(NodeTransition.__struct_fields__, "text")
    types |= dict.fromkeys(
        ("timer_at", "expires_in", "new_fairness_weight", "new_rate_cost"), "float8"
    )
    types["pk"] = "bigint"
    now, ended = sql.to_timestamp("%(now)s"), f"m.to_state IN {format_sql_list(FINAL_STATES)}"
    queued, succeeded = "m.to_state = 'QUEUED'", "m.to_state = 'SUCCEEDED'"
    filled = f"NOT {ended} AND coalesce(m.inline, m.payload) IS NOT NULL"
    due = f"{sql.greatest}(%(now)s, coalesce({sql.to_epoch_seconds('run_after')}, 0))"
    limit_key = "coalesce(m.new_limit_key, limit_key)"
    paused = f"(SELECT parent.paused FROM {TASK_TABLE} AS parent WHERE parent.id = t.parent_id)"
    return f"""
        UPDATE {TASK_TABLE} AS t SET state = m.to_state, phase = coalesce(m.to_phase, phase),
            hold = CASE WHEN NOT {queued} THEN '' WHEN {paused} THEN 'paused'
                ELSE {build_hold_sql("run_after", limit_key)} END,
            input = CASE WHEN {filled} THEN m.inline ELSE input END,
            input_payload_id = CASE WHEN {filled} THEN m.payload ELSE input_payload_id END,
            result = CASE WHEN {succeeded} THEN m.inline END,
            result_payload_id = CASE WHEN {succeeded} THEN m.payload END,
            limit_key = {limit_key}, unique_key = coalesce(m.new_unique_key, unique_key),
            fairness_key = coalesce(m.new_fairness_key, fairness_key),
            fairness_weight = coalesce(m.new_fairness_weight, fairness_weight),
            rate_cost = coalesce(m.new_rate_cost, rate_cost),
            unique_slot = CASE WHEN m.new_unique_key IS NOT NULL THEN 0
                WHEN NOT {ended} OR ({succeeded} AND unique_for IS NOT NULL) THEN unique_slot END,
            reason = m.new_reason, error_class = m.new_error_class, error = m.new_error,
            due_at = CASE WHEN {queued} THEN {sql.to_timestamp(due)} ELSE due_at END,
            expires_at = {sql.to_timestamp(f"coalesce(m.timer_at, {due} + m.expires_in)")},
            started_at = CASE WHEN {queued} OR m.to_state = 'SKIPPED' OR m.to_phase = 'opening'
                THEN started_at ELSE coalesce(started_at, {now}) END,
            finished_at = CASE WHEN {ended} THEN {now} END,
            attempts = attempts + CASE WHEN {ended} AND run_uuid IS NOT NULL THEN 1 ELSE 0 END,
            paused = CASE WHEN NOT {ended} THEN paused END
        FROM {sql.unpack_json_rows("transitions", "m", **types)}
        WHERE {sql.match_by_index("t.id", "m.pk")} AND {unindex_text("t.state")} = 'WAITING'
            AND coalesce(t.phase, '') = m.from_phase
        RETURNING pool, hold, {STATE_CHANGE_COLUMNS}"""
