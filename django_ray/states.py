"""The values of state columns. Plain strings, so that the hot path builds no enum members."""

from typing import Final


class State:
    """The lifecycle state of a task."""

    QUEUED: Final = "QUEUED"
    WAITING: Final = "WAITING"
    RUNNING: Final = "RUNNING"
    CANCELLING: Final = "CANCELLING"
    SUCCEEDED: Final = "SUCCEEDED"
    FAILED: Final = "FAILED"
    CANCELLED: Final = "CANCELLED"
    EXPIRED: Final = "EXPIRED"
    SKIPPED: Final = "SKIPPED"


CLAIMED_STATES: Final = (State.RUNNING, State.CANCELLING)
UNFINISHED_STATES: Final = (State.QUEUED, State.WAITING, *CLAIMED_STATES)
FINAL_STATES: Final = (State.SUCCEEDED, State.FAILED, State.CANCELLED, State.EXPIRED, State.SKIPPED)
# The states from which an operator can retry a task.
RETRYABLE_STATES: Final = (State.FAILED, State.CANCELLED, State.EXPIRED)


class Hold:
    """What keeps a QUEUED task from being claimed."""

    NONE: Final = ""
    DEFERRED: Final = "deferred"
    LIMITED: Final = "limited"
    PAUSED: Final = "paused"


class FailureReason:
    """Why a task is FAILED."""

    PERMANENT: Final = "permanent"
    RETRYABLE: Final = "retryable"
    TIMEOUT: Final = "timeout"
    DEADLINE: Final = "deadline"
    RECLAIM_LIMIT: Final = "reclaim_limit"
    INTEGRITY: Final = "integrity"
    UNKNOWN_TASK: Final = "unknown_task"


class StopReason:
    """Why a running task is asked to stop."""

    USER: Final = "user"
    TIMEOUT: Final = "timeout"
    SHUTDOWN: Final = "shutdown"


class Ending:
    """How an attempt ended."""

    SUCCEEDED: Final = "succeeded"
    FAILED: Final = "failed"
    TIMED_OUT: Final = "timed_out"
    CANCELLED: Final = "cancelled"
    SNOOZED: Final = "snoozed"
    INTERRUPTED: Final = "interrupted"
    CRASHED: Final = "crashed"
    OUT_OF_MEMORY: Final = "out_of_memory"
    WORKER_LOST: Final = "worker_lost"
    NODE_LOST: Final = "node_lost"


# Only these count against `max_attempts`. After any other, the attempt number is reused.
COUNTED_ENDINGS: Final = (Ending.SUCCEEDED, Ending.FAILED, Ending.TIMED_OUT, Ending.CANCELLED)
CRASH_ENDINGS: Final = (Ending.CRASHED, Ending.OUT_OF_MEMORY, Ending.WORKER_LOST, Ending.NODE_LOST)


class WorkerState:
    """The lifecycle state of a worker."""

    RUNNING: Final = "RUNNING"
    DRAINING: Final = "DRAINING"
    STOPPED: Final = "STOPPED"
    DEAD: Final = "DEAD"


LIVE_WORKER_STATES: Final = (WorkerState.RUNNING, WorkerState.DRAINING)


def get_values(constants: type) -> list[str]:
    """Return the values of a class of constants, in definition order."""
    return [value for name, value in vars(constants).items() if name.isupper()]


def get_choices(constants: type) -> list[tuple[str, str]]:
    """Return model field choices for a class of constants, without its empty value."""
    return [
        (value, value.replace("_", " ").capitalize()) for value in get_values(constants) if value
    ]


class Kind:
    """The role of a task row in its workflow. The `kind` of a plain task is NULL."""

    RUN: Final = "run"
    STEP: Final = "step"
    FAN_OUT: Final = "fan_out"
    ITEM: Final = "item"
    SLEEP: Final = "sleep"
    SIGNAL: Final = "signal"
    FIRST_OF: Final = "first_of"
    COMPENSATION: Final = "compensation"
    # Work for a node that is too slow for a transaction. Its row is deleted on completion.
    SYSTEM_TASK: Final = "chore"


class Phase:
    """The progress of a workflow node. It is NULL until all the node's dependencies have ended."""

    STARTING: Final = "opening"
    RUNNING: Final = "open"
    FINISHING: Final = "closing"
    FAILING: Final = "failing"
    CANCELLING: Final = "cancelling"


STOPPING_PHASES: Final = (Phase.FAILING, Phase.CANCELLING)


#: Import paths stored in rows, mapped to their current locations.
MOVED_PATHS: Final = {
    "django_ray.runtime.chores.chore": "django_ray.workflows.claim_handlers.run_system_task",
    "django_ray.graph.InvalidWorkflow": "django_ray.exceptions.InvalidWorkflow",
}

# Appended to the `pool` of a task that has a fairness key. The ready index then keeps such tasks
# apart from others of the same runners, so neither kind is scanned to find the other.
FAIR_POOL_SUFFIX = "*"
