"""Diagnose a `wait_result` call that times out or deadlocks."""

import json
import time
from math import inf

from django.db.models import Q

from django_ray import db
from django_ray.executors.placement import parse_pool
from django_ray.models import TaskExecution
from django_ray.operations.queues import get_wait_reason
from django_ray.queue import workers
from django_ray.queue.records import Claim
from django_ray.runtime.context import active_attempt
from django_ray.states import Hold, State
from django_ray.utils.public_ids import parse_public_id

CHECK_INTERVAL_SECONDS = 0.5
# Workers publish their status every second or two, so a deadlock must be seen for longer.
CONFIRMATION_SECONDS = 3.0
_DEADLOCK_ADVICE = "Use a workflow, whose waits hold no slot."


def explain_wait(result_id: str) -> str:
    """Return why the task has not finished, or an empty string."""
    if db.get_connection().in_atomic_block:
        return "Workers see a task only once its transaction commits."
    pk, token = parse_public_id(result_id)
    row = db.get_queryset(TaskExecution).defer("input").filter(pk=pk, token=token).first()
    return (get_wait_reason(row) or f"It is {row.state.lower()}.") if row else ""


class DeadlockDetector:
    """Detects a deadlock in one wait for a result. Outside a task it does nothing."""

    def __init__(self, result_id: str) -> None:
        self._attempt, (self._pk, _) = active_attempt.get(), parse_public_id(result_id)
        self._check_at = time.monotonic() + CHECK_INTERVAL_SECONDS
        self._blocked_since = inf
        self._needs_slot = False

    def find_deadlock(self) -> str | None:
        """Return the cause if the awaited task cannot start while the current one waits."""
        if self._attempt is None or (now := time.monotonic()) < self._check_at:
            return None
        self._check_at = now + CHECK_INTERVAL_SECONDS
        claim, is_inline = self._attempt.claim, self._attempt.environment.is_inline
        awaited = db.get_queryset(TaskExecution).filter(Q(pk=self._pk) | Q(root_id=self._pk))
        queued = awaited.filter(state=State.QUEUED)
        if claim.concurrency_limit == 1 and queued.filter(limit_key=claim.limit_key).exists():
            return (
                f"the task that waits for it holds the only slot of {claim.limit_key}. "
                f"{_DEADLOCK_ADVICE}"
            )
        ready = queued.filter(hold=Hold.NONE).values_list("queue_name", "pool").first()
        is_blocked = (
            self._is_blocked(claim, *ready, is_inline) if ready else self._set_needs_slot(False)
        )
        self._blocked_since = min(self._blocked_since, now) if is_blocked else inf
        if is_blocked and (is_inline or now - self._blocked_since >= CONFIRMATION_SECONDS):
            return (
                f"every slot that could run it holds a task that waits for a result. "
                f"{_DEADLOCK_ADVICE}"
            )
        return None

    def close(self) -> None:
        """Report that the current task no longer waits for a slot."""
        self._set_needs_slot(False)

    def _is_blocked(self, claim: Claim, queue: str, pool: str, is_inline: bool) -> bool:
        """Return whether every worker that serves `queue` reports all its slots as waiting."""
        alive = workers.list_alive_workers()
        serving = [worker for worker in alive if worker.serves_queue(queue)]
        other_workers = [worker for worker in serving if worker.pk != claim.worker_id]
        # `testing.drain()` has no row, and serves every queue.
        is_own_queue = serving != other_workers or all(
            worker.pk != claim.worker_id for worker in alive
        )
        needs = parse_pool(pool)
        kind = "async" if needs.is_async and not needs.resources else "def"
        return self._set_needs_slot(is_own_queue) and all(
            kind in json.loads(worker.status or "{}").get("blocked", ())
            for worker in (other_workers if is_inline else serving)
        )

    def _set_needs_slot(self, needs_slot: bool) -> bool:
        """Tell the execution environment if `needs_slot` has changed, and return it."""
        if self._attempt and needs_slot != self._needs_slot:
            self._attempt.environment.set_waiting(self._attempt, needs_slot)
        self._needs_slot = needs_slot
        return needs_slot
