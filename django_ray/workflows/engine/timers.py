"""Timers of WAITING rows (`expires_at`): sleeps, signal timeouts, deadlines and pending stops."""

from collections.abc import Collection

from django_ray import payloads
from django_ray.exceptions import TaskTimeout, get_class_path
from django_ray.queue.changes import StateChange
from django_ray.states import FailureReason, Kind, State
from django_ray.workflows import run_rows
from django_ray.workflows.engine import (
    node_transitions,
    signal_delivery,
    start_nodes,
    stop_requests,
    stopping,
)
from django_ray.workflows.engine.node_transitions import NodeTransition


def fire_timers(ids: Collection[int]) -> list[StateChange]:
    """Handle the expired timers of these rows, and return the resulting changes."""
    nodes = run_rows.load_nodes(ids)
    # A signal sent before the timeout takes precedence, even if it has not been delivered yet.
    run_ids = {node.parent_id or 0 for node in nodes if node.kind == Kind.SIGNAL}
    changes = signal_delivery.deliver_to_runs(run_ids)
    # Restarted, so that a long stop does not always sort before other timers.
    stop_requests.sync_timers([node.id for node in nodes if node.is_stopping])
    transitions, defaulted, overdue = [], [], []
    for node in nodes:
        spec = node.get_spec()
        if node.is_stopping:
            changes.append(node.make_recheck_change())
        elif node.kind == Kind.SLEEP:
            transitions.append(NodeTransition.for_node(node, State.SUCCEEDED, text="null"))
        elif node.kind != Kind.SIGNAL:
            overdue.append(node)
        elif spec.has_default:
            defaulted.append(node)
        else:
            error = payloads.encrypt_text(
                f"No signal {spec.signal!r} came within {spec.seconds:g} s."
            )
            error_class = get_class_path(TaskTimeout)
            transitions.append(
                NodeTransition.for_error(
                    node, State.FAILED, FailureReason.TIMEOUT, error_class, error
                )
            )
    changes += stopping.interrupt_containers(overdue, stopping.DEADLINE_CAUSE)
    return (
        changes
        + node_transitions.store_transitions(transitions)
        + start_nodes.finish_nodes(defaulted)
    )
