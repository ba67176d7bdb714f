"""Skip a long branch in one round, because one round for each node would block the worker."""

import json
from collections import defaultdict
from collections.abc import Sequence

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, unindex_text
from django_ray.queue.changes import StateChange
from django_ray.states import State
from django_ray.workflows.engine import node_transitions
from django_ray.workflows.engine.node_transitions import NodeTransition
from django_ray.workflows.graph import NodeSpec


def skip_descendants(changes: Sequence[StateChange]) -> list[StateChange]:
    """Skip now every node that later rounds would skip because of `changes` alone."""
    by_run = defaultdict(list)
    for change in changes:
        if change.state == State.SKIPPED and change.unlocks:
            by_run[change.parent_id].append((change.position, change.unlocks))
    transitions = []
    for run_id, skipped in by_run.items():
        rows = db.execute_with_index_scans(
            f"""SELECT position, blockers, id, plan, unlocks FROM {TASK_TABLE}
            WHERE parent_id = %(id)s AND {unindex_text("state")} = 'WAITING' AND phase IS NULL""",
            id=run_id,
        )
        pending_counts = {position: count for position, count, *_ in rows}
        waiting = {position: rest for position, _, *rest in rows}
        skipped_positions = {position for position, _ in skipped}
        while skipped:
            for position in waiting.keys() & json.loads(skipped.pop()[1] or "[]"):
                pending_counts[position] -= 1
                pk, plan, dependents = waiting[position]
                if not pending_counts[position] and NodeSpec.loads(plan).inherits_skip(
                    skipped_positions.__contains__
                ):
                    skipped_positions.add(position)
                    skipped.append((position, dependents))
                    transitions.append(NodeTransition(pk, "", State.SKIPPED))
    return node_transitions.store_transitions(transitions)
