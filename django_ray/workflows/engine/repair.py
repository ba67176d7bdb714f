"""Find and repair stranded runs, which no event will advance again.

Only corruption, such as a row edited by hand, strands a run.
"""

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, format_sql_list, unindex_text
from django_ray.queue import hooks, row_locks
from django_ray.queue.changes import StateChange
from django_ray.states import FINAL_STATES, STOPPING_PHASES, Kind, Phase, State
from django_ray.workflows import run_rows
from django_ray.workflows.engine import retrying, start_nodes, stopping
from django_ray.workflows.run_rows import NodeRow

_IS_STARTED = "state = 'WAITING' AND phase IS NOT NULL"
# A started sleep or signal wait has no members and waits for an external event, so it is not
# stranded. Nor is a pending stop, which waits for its timer.
_IS_STRANDED = f"""(t.members IS NOT NULL OR t.phase <> '{Phase.RUNNING}')
    AND (t.expires_at IS NULL OR t.phase NOT IN {format_sql_list(STOPPING_PHASES)}) AND NOT EXISTS (
    SELECT 1 FROM {TASK_TABLE} AS m WHERE m.parent_id = t.id AND m.finished_at IS NULL
    AND ({unindex_text("m.state")} <> 'WAITING' OR m.phase IS NOT NULL))"""


def get_stranded_roots() -> list[int]:
    """Return the root ids of all stranded runs."""
    statement = (
        f"SELECT coalesce(root_id, id) FROM {TASK_TABLE} AS t WHERE {_IS_STARTED} "
        f"AND {_IS_STRANDED}"
    )
    return sorted({root_id for (root_id,) in db.execute_with_index_scans(statement)})


def scan_stranded_roots(after_id: int, limit: int) -> tuple[list[int], int]:
    """Check up to `limit` waiting rows after `after_id`.

    Return the root ids of the stranded ones, and the next `after_id`, which is 0 at the end.
    """
    rows = db.execute_with_index_scans(
        f"""SELECT id, coalesce(root_id, id), {_IS_STRANDED} FROM {TASK_TABLE} AS t
        WHERE {_IS_STARTED} AND id > %(after)s ORDER BY id LIMIT %(most)s""",
        after=after_id,
        most=limit,
    )
    root_ids = sorted({root_id for _, root_id, is_stranded in rows if is_stranded})
    return root_ids, rows[-1][0] if len(rows) == limit else 0


def repair_run(root_id: int) -> bool:
    """Recompute a stranded run's counters from the states of its nodes, and resume it.

    Return False if the run is locked or not stranded.
    """

    def repair_locked() -> bool:
        if not row_locks.lock_available_roots([root_id]):
            return False
        rows = db.execute_with_index_scans(
            " UNION ALL ".join(
                f"""SELECT id FROM {TASK_TABLE} AS t WHERE {column} = %(id)s
                AND {unindex_text("state")} = 'WAITING'
                AND phase IS NOT NULL AND {_IS_STRANDED}"""
                for column in ("id", "root_id")
            ),
            id=root_id,
        )
        if rows:
            run_rows.log_event(root_id, "repaired")
        changes = [
            change
            for node in run_rows.load_nodes([pk for (pk,) in rows])
            for change in _repair_node(node)
        ]
        hooks.run_transition_hooks(changes)
        return bool(rows)

    return db.run_in_transaction(repair_locked)


def _repair_node(node: NodeRow) -> list[StateChange]:
    if node.phase in (Phase.STARTING, Phase.FINISHING):
        run_rows.delete_system_tasks([node.id])
        run_rows.enqueue_system_tasks([node])
        return []
    # Unfinished compensations are created again when the run continues to stop.
    run_rows.delete_rows("parent_id = %(id)s AND position < 0 AND finished_at IS NULL", id=node.id)
    members = [member for member in retrying.load_members(node) if member.position >= 0]
    if len(members) != node.members:
        run_rows.update_nodes(
            [node.id], "remaining = %(n)s", n=sum(m.state not in FINAL_STATES for m in members)
        )
        return stopping.fail_container(node)
    retrying.reset_counters(
        node, members, {m.position for m in members if m.state == State.WAITING}
    )
    (node,) = run_rows.load_nodes([node.id])
    if node.is_stopping or (node.failures and node.kind == Kind.RUN):
        return stopping.fail_container(node)
    return start_nodes.start_members(node)
