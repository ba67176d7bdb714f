"""Side effects that run in the transaction that changes a task's state.

The queue imports neither workflows nor declared tasks. The modules in `HOOK_MODULES` register the
functions that it needs.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module

from django_ray import conf, payloads
from django_ray.db import notifications
from django_ray.queue import limits
from django_ray.queue.changes import StateChange
from django_ray.utils import clock

HOOK_MODULES = ("django_ray.tasks.failure_handlers", "django_ray.workflows.queue_hooks")

type ChangeHandler = Callable[[Sequence[StateChange]], None]


class Hooks:
    """The registered functions. Each is called with the roots of its tasks locked."""

    #: Enqueue the `on_failure` handlers of the failed tasks.
    enqueue_failure_handlers: ChangeHandler
    #: Advance the tasks' runs. Pass the changes, and each round that they cause, to the handler.
    advance_runs: Callable[[Sequence[StateChange], ChangeHandler], None]
    #: Handle WAITING rows whose `expires_at` has passed.
    fire_timers: Callable[[Sequence[int]], list[StateChange]]
    #: Cancel WAITING rows. The flag says whether running steps may be stopped by force.
    cancel_waiting: Callable[[Sequence[int], bool], list[StateChange]]
    #: Give runs and steps more attempts, and return their ids. It takes its own locks.
    retry_runs: Callable[[Sequence[int], int], list[int]]


registered = Hooks()


@cache
def get_hooks() -> Hooks:
    """Return the hooks. They are loaded on first use, so that a web process rarely imports them."""
    for module in HOOK_MODULES:
        import_module(module)
    return registered


def run_transition_hooks(
    changes: Sequence[StateChange], start_times: Mapping[int, float] = {}
) -> None:
    """Release limit slots, enqueue failure handlers and advance the runs that `changes` affect.

    The caller holds the locks of the tasks' roots. `start_times` has the actual start time by task
    id, where it is known.
    """

    def handle_changes(changes: Sequence[StateChange]) -> None:
        _release_slots(changes, start_times)
        get_hooks().enqueue_failure_handlers(changes)

    with payloads.force_database_storage():
        get_hooks().advance_runs(changes, handle_changes)


def _release_slots(changes: Sequence[StateChange], start_times: Mapping[int, float]) -> None:
    now = clock.now()
    limited = {
        change.id: start_times.get(change.id, now)
        for change in changes
        if change.limit_key or change.queue_name in conf.get_config().queue_limits
    }
    if limited:
        limits.spend_permits(limited)
        limits.wake_keys(change.limit_key for change in changes)
        notifications.notify_queue_changed()
