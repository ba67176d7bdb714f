"""Compensate the completed nodes of a stopping run, in reverse order of completion."""

import json

from django_ray import db, payloads
from django_ray.db.dialects import TASK_TABLE, unindex_text
from django_ray.queue.changes import StateChange
from django_ray.queue.insert import insert_rows
from django_ray.states import FailureReason, Kind, Phase, State
from django_ray.utils import clock
from django_ray.workflows import graph, run_rows
from django_ray.workflows.engine import start_nodes
from django_ray.workflows.graph import NodeSpec, Source
from django_ray.workflows.run_rows import NodeRow


def mirror_position(position: int) -> int:
    """Convert a node's position to that of its compensation, or the reverse."""
    return -1 - position


def is_complete(container: NodeRow) -> bool:
    """Return whether a nested container was stopped externally, but all its members returned.

    It is not complete once it has begun to compensate.
    """
    is_own_failure = container.phase == Phase.FAILING and container.reason != FailureReason.DEADLINE
    if is_own_failure or not container.parent_id:
        return False
    return not db.execute_with_index_scans(
        f"""SELECT 1 FROM {TASK_TABLE} WHERE parent_id = %(id)s AND position IS NOT NULL
        AND (position < 0 OR NOT ({unindex_text("state")} = 'SKIPPED'
            OR {run_rows.HAS_RETURNED})) LIMIT 1""",
        id=container.id,
    )


def is_compensated_by_parent(child_run: NodeRow) -> bool:
    """Return whether the parent run compensates `child_run` as a whole, if it has a result."""
    if child_run.get_spec().undo:
        return True
    parent = run_rows.get_node(child_run.parent_id)
    # A fan-out that is not stopping may tolerate the loss of this item.
    return bool(
        parent and parent.kind == Kind.FAN_OUT and parent.is_stopping and parent.get_spec().undo
    )


def start_compensations(run: NodeRow) -> list[StateChange]:
    """Create the run's missing compensations as a chain, and start the first.

    Return an empty list if there are none.
    """
    nodes = run_rows.select_nodes(
        f"""parent_id = %(id)s AND position >= 0 AND {run_rows.HAS_COMPENSATION}
        AND ({run_rows.HAS_RETURNED}
            OR (kind = '{Kind.FAN_OUT}' AND (SELECT true FROM {TASK_TABLE} AS item
            WHERE item.parent_id = {TASK_TABLE}.id AND item.position >= 0
                AND {run_rows.HAS_RETURNED}
            LIMIT 1)))
        AND NOT EXISTS (SELECT 1 FROM {TASK_TABLE} AS undo
            WHERE undo.parent_id = %(id)s AND undo.position = -1 - {TASK_TABLE}.position)""",
        id=run.id,
    )
    if not nodes:
        return []
    completion_order = _get_completion_order(run)
    nodes.sort(key=lambda node: completion_order.get(node.position or 0, (0, 0)), reverse=True)
    run.set_run_id_in_context()
    rows, now = [], clock.now()
    for node, next_node in zip(nodes, [*nodes[1:], None], strict=True):
        position, task_spec = node.position or 0, node.get_spec().undo
        assert task_spec
        spec = NodeSpec(
            slots=[([0, 0], Source(position))], expires=task_spec.expires, keys=task_spec.keys
        )
        spec.is_encrypted = node.get_spec().is_encrypted
        inline, payload = payloads.save_json("[[null],{}]")
        row = {
            **task_spec.columns,
            "kind": Kind.COMPENSATION,
            "state": State.WAITING,
            "node": f"{node.node}[compensate]",
            "position": mirror_position(position),
            "plan": spec.dumps(),
            "input": inline,
            "input_payload_id": payload,
            "blockers": int(node is not nodes[0]),
            "unlocks": next_node and json.dumps([mirror_position(next_node.position or 0)]),
        }
        rows.append(run.build_member_row(row, now))
    first_id = insert_rows(rows)[rows[0]["token"]]
    run_rows.update_nodes([run.id], "remaining = %(count)s", count=len(rows))
    return [
        *start_nodes.start_ready_nodes(run_rows.load_nodes([first_id])),
        run.make_recheck_change(),
    ]


def _get_completion_order(run: NodeRow) -> dict[int, tuple[float, int]]:
    """Return a sort key for each position.

    Clocks differ between machines, so a node always sorts after its dependencies.
    """
    rows = db.execute_with_index_scans(
        f"""SELECT position, plan, {db.get_dialect().to_epoch_seconds("finished_at")}
        FROM {TASK_TABLE}
        WHERE parent_id = %(id)s AND position >= 0""",
        id=run.id,
    )
    needs = {position: NodeSpec.loads(plan).needs for position, plan, _ in rows}
    finish_times = {position: finished_at for position, _, finished_at in rows}
    order: dict[int, tuple[float, int]] = {}
    for rank, position in enumerate(graph.sort_topologically(needs)):
        dependency_times = [order[need][0] for need in needs.get(position, ())]
        order[position] = max([finish_times.get(position) or 0, *dependency_times]), rank
    return order
