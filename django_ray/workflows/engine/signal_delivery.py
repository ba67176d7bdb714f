"""Deliver stored signals to the nodes that wait for them."""

from collections import Counter, defaultdict
from collections.abc import Collection

from django_ray import db
from django_ray.db.dialects import format_sql_list, unindex_text
from django_ray.models import WorkflowSignal
from django_ray.queue.changes import StateChange
from django_ray.states import Kind, Phase, State
from django_ray.workflows import run_rows
from django_ray.workflows.engine import node_transitions
from django_ray.workflows.engine.node_transitions import NodeTransition
from django_ray.workflows.run_rows import NodeRow

# The id of the run that a signal was sent to, and the signal's name.
type SignalAddress = tuple[int | None, str | None]


def deliver_to_runs(run_ids: Collection[int]) -> list[StateChange]:
    """Deliver to each waiting node of these runs the oldest signal with its name.

    The signal comes from the node's own run, or else from the nearest ancestor that has more
    signals with that name than unfinished waits of its own.
    """
    if not run_ids:
        return []
    parent_ids = {node.id: node.parent_id for node in run_rows.load_with_ancestors(run_ids)}
    queryset = db.get_queryset(WorkflowSignal)
    signals: dict[SignalAddress, list[WorkflowSignal]] = defaultdict(list)
    for signal in queryset.filter(run_id__in=list(parent_ids)).order_by("pk"):
        signals[signal.run_id, signal.name].append(signal)
    if not signals:
        return []
    waits = [node for node in load_waits(list(parent_ids)) if node.state == State.WAITING]
    wait_counts = Counter[SignalAddress]((node.parent_id, node.get_spec().signal) for node in waits)
    transitions, delivered_ids = [], []
    for node in waits:
        if node.phase != Phase.RUNNING:
            continue
        run_id, name, reserved_count = node.parent_id, node.get_spec().signal, 0
        while run_id and len(signals[run_id, name]) <= reserved_count:
            run_id = parent_ids.get(run_id)
            reserved_count = wait_counts[run_id, name]
        if run_id:
            signal = signals[run_id, name].pop(0)
            wait_counts[node.parent_id, name] -= 1
            delivered_ids.append(signal.pk)
            transition = NodeTransition.for_node(node, State.SUCCEEDED)
            transition.inline, transition.payload = signal.value, signal.value_payload_id
            transitions.append(transition)
    queryset.filter(pk__in=delivered_ids).delete()
    return node_transitions.store_transitions(transitions)


def deliver_to_tree(run_id: int) -> list[StateChange]:
    """Deliver the run's signals to its own nodes, and those that remain to its descendants'."""
    changes = deliver_to_runs([run_id])
    if db.get_queryset(WorkflowSignal).filter(run_id=run_id).exists():
        descendants = load_descendants(run_id, unfinished_only=True)
        changes += deliver_to_runs([node.id for node in descendants if node.kind == Kind.RUN])
    return changes


def load_waits(run_ids: Collection[int]) -> list[NodeRow]:
    """Return the `wait_for_signal` nodes of these runs, those of ancestors first."""
    return run_rows.select_nodes(
        f"""{run_rows.match_parent_ids()} AND {unindex_text("kind")} = '{Kind.SIGNAL}'
            AND position IS NOT NULL
        ORDER BY parent_id, position""",
        ids=db.to_json(list(run_ids)),
    )


def load_descendants(run_id: int, *, unfinished_only: bool = False) -> list[NodeRow]:
    """Return the child runs and the fan-outs of child runs below a run, at any depth."""
    condition = f"""{run_rows.match_parent_ids()}
        AND {unindex_text("kind")} IN {format_sql_list(run_rows.CONTAINER_KINDS)}
        AND position IS NOT NULL {"AND finished_at IS NULL" if unfinished_only else ""}"""
    descendants: list[NodeRow] = []
    parent_ids = [run_id]
    while parent_ids:
        level = [
            *filter(
                _may_contain_waits, run_rows.select_nodes(condition, ids=db.to_json(parent_ids))
            )
        ]
        descendants += level
        parent_ids = [node.id for node in level if node.members]
    return descendants


def _may_contain_waits(node: NodeRow) -> bool:
    item = node.get_spec().item
    return item is None or item.columns.get("kind") == Kind.RUN
