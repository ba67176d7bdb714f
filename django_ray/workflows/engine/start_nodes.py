"""Start and finish nodes inside a worker's transaction, deferring slow work to system tasks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from django_ray.db.dialects import unindex_text
from django_ray.exceptions import InvalidValue, PayloadCorrupt, PayloadUnavailable, PermanentError
from django_ray.queue.changes import StateChange
from django_ray.states import FINAL_STATES, Kind, Phase, State
from django_ray.workflows import run_rows
from django_ray.workflows.engine import evaluate, node_transitions, signal_delivery
from django_ray.workflows.engine.node_results import NeedsBackgroundTask
from django_ray.workflows.engine.node_transitions import NodeTransition
from django_ray.workflows.run_rows import NodeRow

# The system task gets the same error, and then fails or retries like any task.
_DEFERRED_ERRORS = (
    NeedsBackgroundTask,
    PermanentError,
    InvalidValue,
    PayloadCorrupt,
    PayloadUnavailable,
)
_IS_UNSTARTED_MEMBER = (
    f"parent_id = %(id)s AND {unindex_text('state')} = 'WAITING' AND phase IS NULL"
)


def start_ready_nodes(nodes: Sequence[NodeRow]) -> list[StateChange]:
    """Start or skip nodes whose dependencies have ended."""
    nodes_with_specs = [(node, node.get_spec()) for node in nodes]
    reader = evaluate.load_dependencies(nodes_with_specs, in_transaction=True)
    transitions = [
        _evaluate_or_defer(
            node, Phase.STARTING, partial(evaluate.evaluate_start, node, spec, reader)
        )
        for node, spec in nodes_with_specs
    ]
    return apply_transitions(nodes, transitions)


def finish_nodes(nodes: Sequence[NodeRow]) -> list[StateChange]:
    """Build and store the results of nodes whose own work has ended."""
    evaluator, prepared = evaluate.FinishEvaluator(in_transaction=True), {}
    for node in nodes:
        with suppress(*_DEFERRED_ERRORS):
            prepared[node.id] = evaluator.prepare_transition(node)
    transitions = [
        _evaluate_or_defer(node, Phase.FINISHING, prepared.get(node.id)) for node in nodes
    ]
    return apply_transitions(nodes, transitions)


def apply_transitions(
    nodes: Sequence[NodeRow], transitions: Sequence[NodeTransition]
) -> list[StateChange]:
    """Store `transitions` and start what they require. Return the changes for the next round."""
    by_id = {node.id: node for node in nodes}
    changes, deferred_nodes, signal_run_ids = [], [], set()
    for change in node_transitions.store_transitions(transitions):
        node = by_id[change.id]
        if change.state in FINAL_STATES:
            changes.append(change)
        elif change.phase != Phase.RUNNING:
            deferred_nodes.append(node)
        elif node.members is not None:
            changes += start_members(node)
        elif node.kind == Kind.SIGNAL:
            signal_run_ids.add(node.parent_id or 0)
    run_rows.enqueue_system_tasks(deferred_nodes)
    return changes + signal_delivery.deliver_to_runs(signal_run_ids)


def start_members(container: NodeRow) -> list[StateChange]:
    """Start the members of `container` that have no pending dependency, up to its `limit`."""
    if container.kind == Kind.FAN_OUT and (limit := container.get_spec().limit):
        container.released = 0
        changes = release_items(container, limit)
    else:
        changes = start_ready_nodes(
            run_rows.select_nodes(f"{_IS_UNSTARTED_MEMBER} AND blockers = 0", id=container.id)
        )
    return [*changes, container.make_recheck_change()]


def release_items(fan_out: NodeRow, count: int) -> list[StateChange]:
    """Start the next `count` items of a fan-out that has a `limit`."""
    if not count or (fan_out.released or 0) >= (fan_out.members or 0):
        return []
    items = run_rows.select_nodes(
        f"{_IS_UNSTARTED_MEMBER} AND position >= %(start)s ORDER BY position LIMIT %(count)s",
        id=fan_out.id,
        start=fan_out.released or 0,
        count=count,
    )
    next_position = (items[-1].position or 0) + 1 if len(items) == count else fan_out.members
    run_rows.update_nodes([fan_out.id], "released = %(reached)s", reached=next_position)
    return start_ready_nodes(items)


def _evaluate_or_defer(
    node: NodeRow, phase: str, build_transition: Callable[[], NodeTransition] | None
) -> NodeTransition:
    if build_transition:
        with suppress(*_DEFERRED_ERRORS):
            return build_transition()
    return NodeTransition.for_node(node, State.WAITING, phase)
