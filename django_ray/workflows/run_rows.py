"""Read, update and delete the task rows that make up a run."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from msgspec import Struct

from django_ray import conf, db, payloads, states
from django_ray.db import bulk, notifications
from django_ray.db.dialects import TASK_TABLE, Dialect, unindex_text
from django_ray.models import WorkflowEvent, WorkflowStop
from django_ray.queue import cancel_requests, limits, records
from django_ray.queue.changes import StateChange
from django_ray.queue.insert import insert_rows
from django_ray.queue.records import TaskRow
from django_ray.queue.row_locks import lock_roots
from django_ray.states import Kind, Phase, State
from django_ray.utils import clock, public_ids
from django_ray.workflows import graph
from django_ray.workflows.graph import NodeSpec

CONTAINER_KINDS = (Kind.RUN, Kind.FAN_OUT)
# Larger values are left to a system task, so that a worker's transaction stays short.
MAX_SMALL_VALUE_BYTES = 16 * 2**10
# A system task is short and other work waits for it, so it is claimed first.
SYSTEM_TASK_PRIORITY = 100
MARK_UNPUBLISHED = "unpublished = coalesce(unpublished, 0) + 1"
HAS_COMPENSATION = """plan LIKE '%%"undo":%%'"""
HAS_RESULT = "coalesce(result, result_payload_id) IS NOT NULL"
# Whether a node completed its work, even if it was stopped meanwhile. A step then keeps its result.
# A container whose members all returned ends in phase 'closing', with its result not yet built.
HAS_RETURNED = f"""({HAS_RESULT}
    OR (members IS NOT NULL AND coalesce(phase, '') = '{Phase.FINISHING}'))"""
STOP_TABLE = WorkflowStop._meta.db_table
# Once its statistics include a large fan-out, SQLite prefers a table scan to this index.
_PARENT_INDEX_HINT = "INDEXED BY django_ray_member"


class NodeRow(Struct, gc=False):
    """The task row of a run, node or fan-out item. Each field is a column."""

    id: int
    token: int
    name: str
    backend: str
    queue_name: str
    priority: int
    state: str
    captured: str | None
    unique_key: str | None
    reason: str | None
    error_class: str | None
    error: str | None
    cause_id: int | None
    kind: str
    parent_id: int | None
    root_id: int | None
    node: str | None
    position: int | None
    phase: str | None
    # The number of unfinished dependencies.
    blockers: int | None
    # The number of members. None for a leaf, and for a container whose members are not created yet.
    members: int | None
    # The numbers of unfinished and of failed members.
    remaining: int
    failures: int
    # In a fan-out with a `limit`, the position of the next item to start.
    released: int | None
    paused: bool | None
    plan: str | None
    scheduled_for: float | None
    # These two are loaded only if they fit MAX_SMALL_VALUE_BYTES and are about to be needed.
    input: str | None
    checkpoint: str | None
    # Not a column. False if no pending stop or cancel request can apply to it.
    may_have_request: bool

    @staticmethod
    def from_inserted(pk: int, row: TaskRow) -> NodeRow:
        """Build the instance from a row that was just inserted, which saves a SELECT."""
        columns: dict[str, Any] = {name: row.get(name) for name in NodeRow.__struct_fields__}
        columns["id"] = pk
        return NodeRow(**columns)

    @property
    def root(self) -> int:
        return self.root_id or self.id

    @property
    def public_id(self) -> str:
        return public_ids.format_public_id(self.id, self.token)

    @property
    def is_stopping(self) -> bool:
        return self.phase in states.STOPPING_PHASES

    def get_spec(self) -> NodeSpec:
        """Parse the `plan` column."""
        return NodeSpec.loads(self.plan)

    def decrypt_error(self) -> str | None:
        """Return the `error` column as plain text."""
        return self.error and payloads.decrypt_text(self.error)

    def make_recheck_change(self) -> StateChange:
        """Return a change that makes the next round evaluate this container.

        It is needed when no member has changed.
        """
        return StateChange(0, State.WAITING, self.id, self.root)

    def build_member_row(self, row: TaskRow, now: float) -> TaskRow:
        """Return a copy of `row` with the columns that it inherits from this container."""
        member_row = {
            "backend": self.backend,
            "queue_name": self.queue_name,
            "due_at": max(now, row.get("run_after", now)),
            **row,
            "token": secrets.randbits(63),
            "enqueued_at": now,
            "priority": row.get("priority") or self.priority,
            "parent_id": self.id,
            "root_id": self.root,
            "captured": self.captured,
            "scheduled_for": self.scheduled_for,
        }
        if self.paused and member_row["kind"] in CONTAINER_KINDS:
            member_row["paused"] = True
        return member_row

    def set_run_id_in_context(self) -> None:
        """Make members created from now on inherit this run's id instead of its parent's."""
        context = {**json.loads(self.captured or "{}"), records.RUN_ID_KEY: self.public_id}
        self.captured = json.dumps(context, separators=(",", ":"))


@cache
def get_columns_sql(sql: Dialect) -> str:
    """Return the SELECT list that matches the fields of `NodeRow`."""

    def select_if_small(column: str, condition: str) -> str:
        return (
            f"CASE WHEN {condition} AND {sql.count_bytes(column)} <= {MAX_SMALL_VALUE_BYTES} "
            f"THEN {column} END"
        )

    expressions = {
        "scheduled_for": sql.to_epoch_seconds("scheduled_for"),
        # Some versions of SQLite evaluate IS NULL incorrectly in RETURNING.
        "input": select_if_small(
            "input", "blockers = 0 AND plan <> '' AND coalesce(members, -1) < 0"
        ),
        "checkpoint": select_if_small("checkpoint", "remaining = 0"),
        "may_have_request": f"""CASE WHEN coalesce(members, -1) < 0 THEN false ELSE
            coalesce((SELECT true FROM {STOP_TABLE} WHERE run_id = coalesce(root_id, id) LIMIT 1),
                (SELECT true FROM (SELECT task_id FROM {cancel_requests.TABLE}) AS request
                    WHERE task_id IN (id, parent_id, root_id) LIMIT 1), false) END""",
    }
    return ", ".join(expressions.get(name, name) for name in NodeRow.__struct_fields__)


def select_nodes(where: str, **params: Any) -> list[NodeRow]:
    """Return the rows that match the SQL condition `where`."""
    rows = db.execute_prepared(
        f"SELECT {get_columns_sql(db.get_dialect())} FROM {TASK_TABLE} WHERE {where}", **params
    )
    return [NodeRow(*row) for row in rows]


def load_nodes(ids: Collection[int]) -> list[NodeRow]:
    """Return the rows with these ids. Missing rows are omitted."""
    return select_nodes(match_ids("id"), ids=db.to_json(list(ids))) if ids else []


def load_with_ancestors(ids: Collection[int]) -> list[NodeRow]:
    """Return these rows and all containers above them, parents before members."""
    nodes: dict[int, NodeRow] = {}
    while level := load_nodes(ids):
        nodes |= {node.id: node for node in level}
        ids = {node.parent_id for node in level if node.parent_id} - nodes.keys()
    return [nodes[pk] for pk in sorted(nodes)]


def get_node(pk: int | None) -> NodeRow | None:
    """Return the row with this id, or None."""
    return next(iter(select_nodes("id = %(id)s", id=pk)), None)


def match_ids(column: str) -> str:
    """Return the SQL condition that `column` is in the query parameter `ids`."""
    return db.get_dialect().match_json_list(column, "ids")


def match_parent_ids() -> str:
    """Return the SQL condition that a row's parent is in the query parameter `ids`."""
    if db.is_postgresql():
        return match_ids("parent_id")
    return (
        f"id IN (SELECT id FROM {TASK_TABLE} {_PARENT_INDEX_HINT} WHERE {match_ids('parent_id')})"
    )


def join_members(condition: str) -> str:
    """Return the right side `t` of a CROSS JOIN, looked up by parent for each left row."""
    if db.is_postgresql():
        # OFFSET prevents the planner from reversing the join order.
        return f"LATERAL (SELECT * FROM {TASK_TABLE} WHERE {condition} OFFSET 0) AS t"
    return f"{TASK_TABLE} AS t {_PARENT_INDEX_HINT} ON {condition}"


def update_nodes(ids: Collection[int], assignments: str, **params: Any) -> None:
    """Apply the SQL `assignments` to the rows with these ids."""
    if ids:
        statement = f"UPDATE {TASK_TABLE} SET {assignments} WHERE {match_ids('id')}"
        db.execute_prepared(statement, ids=db.to_json(list(ids)), **params)


def lock_root_of(pk: int) -> None:
    """Lock the root run of the row `pk`, if that row exists."""
    lock_roots([node.root for node in load_nodes([pk])])


def enqueue_system_tasks(nodes: Sequence[NodeRow]) -> None:
    """Enqueue one system task for each node, to start or finish it."""
    columns = {
        "name": graph.SYSTEM_TASK_NAME,
        "kind": Kind.SYSTEM_TASK,
        "priority": SYSTEM_TASK_PRIORITY,
    }
    now = clock.now()
    insert_rows([node.build_member_row({**columns, "input": "[[],{}]"}, now) for node in nodes])
    notifications.notify_tasks_queued((node.queue_name, "", "") for node in nodes)


def delete_system_tasks(node_ids: Collection[int]) -> None:
    """Delete the system tasks of these nodes.

    One that is running then fails its fence check, and changes nothing.
    """
    if node_ids:
        condition = f"""{match_parent_ids()} AND position IS NULL
            AND {unindex_text("kind")} = '{Kind.SYSTEM_TASK}'"""
        delete_rows(condition, ids=db.to_json(list(node_ids)))


def delete_rows(where: str, **params: Any) -> bool:
    """Delete the matching rows and their attempts, and return whether any matched."""
    rows = db.execute_prepared(
        f"DELETE FROM {TASK_TABLE} WHERE {where} RETURNING id, execution_generation, state",
        **params,
    )
    # Attempt rows are written when a claim ends, so none exists during the first claim.
    if attempted_ids := [
        pk for pk, claim_count, state in rows if claim_count > (state == State.RUNNING)
    ]:
        db.execute_prepared(
            f"DELETE FROM django_ray_attempt WHERE {match_ids('task_id')}",
            ids=db.to_json(attempted_ids),
        )
    if conf.get_config().queue_limits:
        limits.spend_permits({pk: clock.now() for pk, _, _ in rows})
    return bool(rows)


def log_event(run_id: int, event: str, node: str | None = None, note: str | None = None) -> None:
    """Add one event to the run's event log."""
    log_events([{"run_id": run_id, "event": event, "node": node, "note": note}])


def log_events(events: Sequence[Mapping[str, Any]]) -> None:
    """Insert workflow events. Each `note` is passed as plain text and encrypted here."""
    now = clock.now()
    rows = [
        {**event, "at": now, "note": (note := event.get("note")) and payloads.encrypt_text(note)}
        for event in events
    ]
    bulk.insert_rows(WorkflowEvent, rows)
