"""The work of a system task.

It evaluates its node outside any transaction. One transaction then stores the transition and
deletes the system task's own row.
"""

from collections.abc import Callable
from contextlib import nullcontext

from django.db import IntegrityError
from django.db.models import Q

from django_ray import db
from django_ray.db import lock_timeout
from django_ray.db.dialects import unindex_text
from django_ray.exceptions import Retry
from django_ray.models import TaskExecution
from django_ray.queue import fence, hooks, row_locks, unique
from django_ray.queue.changes import StateChange
from django_ray.queue.records import Claim
from django_ray.states import UNFINISHED_STATES, Kind, Phase, State
from django_ray.utils import clock
from django_ray.workflows import run_rows
from django_ray.workflows.engine import (
    evaluate,
    plan_encryption,
    signal_delivery,
    start_nodes,
    stopping,
)
from django_ray.workflows.engine.fan_out_items import FanOutExpansion
from django_ray.workflows.engine.node_transitions import NodeTransition
from django_ray.workflows.run_rows import NodeRow

# Seconds between checks of the task that holds a step's unique key.
DUPLICATE_POLL_SECONDS = 0.5


def execute_system_task(claim: Claim, signalled_run_id: int | None) -> None:
    """Deliver the signals of `signalled_run_id`, or else start or finish the claim's node.

    Raise Retry to run again later. Any other exception fails the node.
    """
    if signalled_run_id:
        _deliver_signals(claim, signalled_run_id)
    elif (node := run_rows.get_node(claim.parent_id)) is None or node.state != State.WAITING:
        _complete_claim(claim, claim.root_id, list)
    elif node.phase == Phase.FINISHING:
        _commit_transition(
            claim, node, evaluate.FinishEvaluator(in_transaction=False).prepare_transition(node)()
        )
    else:
        _start_node(claim, node)


def _deliver_signals(claim: Claim, run_id: int) -> None:
    run = run_rows.get_node(run_id)
    _complete_claim(
        claim, run.root if run else None, lambda: signal_delivery.deliver_to_tree(run_id)
    )


def _start_node(claim: Claim, node: NodeRow) -> None:
    spec = plan_encryption.decrypt_spec(node.get_spec())
    reader = evaluate.load_dependencies([(node, spec)], in_transaction=False)
    transition = evaluate.evaluate_start(node, spec, reader)
    if node.kind == Kind.FAN_OUT and node.members is None and transition.to_phase == Phase.RUNNING:
        _commit_transition(
            claim,
            node,
            transition,
            FanOutExpansion(node, spec, evaluate.resolve_arguments(node, spec, reader)),
        )
    elif transition.new_unique_key is None:
        _commit_transition(claim, node, transition)
    else:
        try:
            _commit_transition(claim, node, _resolve_duplicate(claim, node, transition))
        except IntegrityError:
            raise Retry from None
        except lock_timeout.LockTimeout:
            raise Retry(DUPLICATE_POLL_SECONDS) from None


def _resolve_duplicate(claim: Claim, node: NodeRow, transition: NodeTransition) -> NodeTransition:
    """Reuse the result of the task that holds the step's unique key, or run if that task fails."""
    tasks = db.get_queryset(TaskExecution).only("state", "unique_slot", "unique_for", "finished_at")
    # The holder releases its key when it ends, so the system task stores its id in `cause_id`.
    awaited_id = tasks.filter(pk=claim.id).values_list("cause_id", flat=True).first()
    holds_key = Q(name=node.name, unique_key=transition.new_unique_key, unique_slot__isnull=False)
    holder = tasks.filter(pk=awaited_id or 0, state=State.SUCCEEDED).first() or (
        tasks.filter(holds_key).order_by("pk").first()
    )
    if holder is None:
        return transition
    if holder.state in UNFINISHED_STATES:
        run_rows.update_nodes([claim.id], "cause_id = %(holder)s", holder=holder.pk)
        raise Retry(DUPLICATE_POLL_SECONDS)
    age = clock.now() - clock.to_seconds(holder.finished_at)
    if holder.pk != awaited_id and age >= (holder.unique_for or 0):
        unique.release_keys([holder.pk])
        return transition
    reuse = NodeTransition.for_node(node, State.SUCCEEDED, Phase.RUNNING)
    reuse.inline, reuse.payload = holder.result, holder.result_payload_id
    return reuse


def _commit_transition(
    claim: Claim,
    node: NodeRow,
    transition: NodeTransition,
    expansion: FanOutExpansion | None = None,
) -> None:
    def apply_locked() -> list[StateChange]:
        # Read again under the lock: it may have been paused.
        (current,) = run_rows.load_nodes([node.id])
        if stop_changes := stopping.inherit_stops([current]):
            return stop_changes
        if expansion:
            expansion.insert_items(current)
        # Workers wait for the run's lock, so this must not wait for a user who holds the key.
        with (
            nullcontext()
            if transition.new_unique_key is None
            else lock_timeout.limit_lock_wait(unique.KEY_LOCK_TIMEOUT_MS)
        ):
            changes = start_nodes.apply_transitions([current], [transition])
        if current.parent_id:
            run_rows.update_nodes([current.parent_id], run_rows.MARK_UNPUBLISHED)
        return changes

    _complete_claim(claim, node.root, apply_locked)


def _complete_claim(
    claim: Claim, root_id: int | None, apply_changes: Callable[[], list[StateChange]]
) -> None:
    """Delete the system task and call `apply_changes` atomically, unless the claim was lost."""

    def complete_locked() -> None:
        row_locks.lock_roots([root_id] if root_id else [])
        is_running = f"{fence.CONDITION} AND {unindex_text('state')} = 'RUNNING'"
        if run_rows.delete_rows(is_running, **fence.get_params(claim)):
            hooks.run_transition_hooks(apply_changes())

    db.run_in_transaction(complete_locked)
