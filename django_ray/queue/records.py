"""Records that pass between the database, the worker and runners. Times are epoch seconds."""

import json
from typing import Any

from msgspec import Struct

from django_ray.states import State
from django_ray.utils.public_ids import format_public_id

# After this many crashes that it shared with other tasks (the `losses` column), a task is isolated:
# it runs apart from other isolated tasks, and further crashes count against its max_reclaims.
ISOLATION_CRASH_COUNT = 2


# A task's id and token, and the generation of one claim of it.
type ClaimKey = tuple[int, int, int]


class Claim(Struct, array_like=True, gc=False):
    """A task's row at the time that a worker claimed it. Each field is a column."""

    id: int
    token: int
    execution_generation: int
    name: str
    backend: str
    queue_name: str
    priority: int
    pool: str
    solo: bool
    version: int
    input: str | None
    input_payload_id: str | None
    checkpoint: str | None
    checkpoint_payload_id: str | None
    options: str | None
    captured: str | None
    metadata: str | None
    attempts: int
    max_attempts: int
    reclaims: int
    max_reclaims: int
    losses: int
    worker_id: int
    enqueued_at: float
    run_after: float | None
    expires_at: float | None
    unknown_since: float | None
    scheduled_for: float | None
    limit_key: str | None
    concurrency_limit: int | None
    unique_slot: int | None
    on_failure: str | None
    parent_id: int | None
    root_id: int | None
    slot: int | None
    fairness_key: str | None

    @property
    def public_id(self) -> str:
        return format_public_id(self.id, self.token)

    @property
    def key(self) -> ClaimKey:
        return self.id, self.token, self.execution_generation

    @property
    def is_isolated(self) -> bool:
        return self.losses >= ISOLATION_CRASH_COUNT

    @property
    def is_prefetchable(self) -> bool:
        """Whether it may be dispatched with other tasks, if it is quick."""
        return not (self.solo or self.losses >= ISOLATION_CRASH_COUNT or self.input is None)

    def build_outcome(self, state: str, **details: Any) -> Outcome:
        """Return an Outcome of this claim that moves the task to `state`."""
        return Outcome(self.id, self.token, self.execution_generation, state, **details)

    def build_unstarted_outcome(self) -> Outcome:
        """Return an Outcome that requeues the task as if it had never been claimed."""
        return self.build_outcome(State.QUEUED)


class Outcome(Struct, omit_defaults=True, gc=False):
    """How a claim ended. Without an `ending`, no attempt is recorded."""

    id: int
    token: int
    generation: int
    state: str
    ending: str | None = None
    started: float | None = None
    finished: float | None = None
    runner: str | None = None
    result: str | None = None
    result_payload: str | None = None
    reason: str | None = None
    error_class: str | None = None
    error: str | None = None
    traceback: str | None = None
    # A QUEUED task is deferred until then.
    due: float | None = None
    # Its limit key is paused until then.
    paused_until: float | None = None
    unknown_since: float | None = None
    reclaims: int | None = None
    losses: int | None = None
    progress: str | None = None
    metadata: str | None = None


type CompletedClaim = tuple[Claim, Outcome]

# Steps find the id of their run under this key of `captured`.
RUN_ID_KEY = "django_ray.run"


def parse_run_id(captured: str | None) -> str | None:
    """Return the id of a step's run from its `captured` column."""
    run_id: str | None = json.loads(captured or "{}").get(RUN_ID_KEY)
    return run_id


# The values of a new task by column, with times as epoch seconds. `input` is JSON that is not yet
# saved. The entries "debounce" and FALLBACK_KEYS are not columns, and are removed before the
# insert.
type TaskRow = dict[str, Any]
