"""Register the hooks through which the queue drives workflows."""

from collections.abc import Sequence

from django_ray.queue import hooks
from django_ray.queue.changes import StateChange
from django_ray.workflows.engine import advance, retrying, skip, stop_requests, stopping, timers

# `skip_descendants` reads all waiting nodes of a run, which costs too much for a short branch.
ROUNDS_BEFORE_SKIPPING_AHEAD = 10


def advance_runs(changes: Sequence[StateChange], handle_changes: hooks.ChangeHandler) -> None:
    """Apply `changes` to their runs, and then the state changes that result."""
    # A finished step may end other nodes and its run. That chain may be too long for recursion.
    round_count, budget = 0, stop_requests.RowBudget(stop_requests.ROWS_PER_TRANSACTION)
    while changes:
        if (round_count := round_count + 1) % ROUNDS_BEFORE_SKIPPING_AHEAD == 0:
            changes = [*changes, *skip.skip_descendants(changes)]
        changes = stopping.mark_deadline_failures(changes)
        handle_changes(changes)
        changes = advance.advance_nodes([change for change in changes if change.root_id], budget)


hooks.registered.advance_runs = advance_runs
hooks.registered.fire_timers = timers.fire_timers
hooks.registered.cancel_waiting = lambda ids, terminate: stopping.cancel_nodes(
    ids, terminate=terminate
)
hooks.registered.retry_runs = retrying.retry_runs
