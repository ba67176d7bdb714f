"""The worker's records of its runners, and the assignment of claims to them."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import ceil, inf

from django_ray.executors.placement import parse_pool
from django_ray.executors.ray_core.duration_estimator import MAX_DISPATCH_SIZE, DurationEstimator
from django_ray.queue.claim import ClaimCapacity
from django_ray.queue.records import Claim
from django_ray.supervision.protocol import RunnerKind

# Less work than this does not justify waking another runner.
MIN_DISPATCH_SECONDS = 0.002
REBALANCE_THRESHOLD_SECONDS = 0.03
# The seconds of fast tasks' run time over which their CPU utilization is averaged.
CPU_WINDOW_SECONDS = 0.5
MAX_CLAIM_ROWS = 2 * MAX_DISPATCH_SIZE
# The row limit of a claim that follows one which found fast tasks, however few.
FAST_CLAIM_ROWS = 100
EPSILON = 1e-6
# The seconds of work that are prefetched for a full shared runner.
PREFETCH_SECONDS = 0.05
# Less than 1, so that no task fits that is isolated, unknown or has prefetch disabled.
PREFETCH_BUDGET = 0.99


@dataclass(eq=False)
class RunnerHandle:
    """The worker's record of one runner, and of the claims dispatched to it."""

    id: int
    pool: Pool
    # How many more tasks it may be given before it is replaced.
    remaining_tasks: float = inf
    # The application_name of its database sessions.
    session_name: str = ""
    # None until it is ready.
    name: str | None = None
    claims: dict[int, Claim] = field(default_factory=dict)
    # The sequence numbers of tasks that wait for a task that cannot start until a slot is free.
    waiting: set[int] = field(default_factory=set)
    # The last sequence number of each of its unfinished dispatches.
    dispatch_ends: list[int] = field(default_factory=list)
    # It runs a task that is or may be slow, so no task should be queued behind it.
    has_slow_task: bool = False
    is_exiting: bool = False
    # StopRunner was sent. Any claims that it still holds are invalid: its worker has exited, or was
    # declared dead.
    is_stopped: bool = False
    # When it was launched, or last became busy or idle.
    state_changed_at: float = field(default_factory=time.monotonic)

    @property
    def capacity(self) -> float:
        """The total weight of the tasks that it can be assigned now."""
        if self.name is None or self.is_exiting:
            return 0
        if self.pool.slots > 1:
            return min(self.pool.slots - len(self.claims), self.remaining_tasks)
        # A second dispatch waits in the runner while the worker stores the first one's outcomes.
        return 0 if self.has_slow_task or len(self.dispatch_ends) > 1 else 1

    def assign_claims(self, first_sequence_number: int, claims: list[Claim]) -> None:
        """Record a dispatch of `claims`, numbered from `first_sequence_number`."""
        if not self.claims:
            self.state_changed_at = time.monotonic()
        self.claims.update(enumerate(claims, first_sequence_number))
        self.dispatch_ends.append(first_sequence_number + len(claims) - 1)
        self.remaining_tasks -= len(claims)
        self.is_exiting |= self.remaining_tasks <= 0

    def remove_claims(self, sequence_numbers: list[int]) -> list[Claim]:
        """Remove and return the claims with these `sequence_numbers`."""
        released = [self.claims.pop(number) for number in sequence_numbers]
        self.dispatch_ends = [last for last in self.dispatch_ends if last in self.claims]
        if not self.claims:
            self.has_slow_task, self.state_changed_at = False, time.monotonic()
        return released

    def requeue_claims(self, sequence_numbers: list[int]) -> None:
        """Move unstarted claims to the front of the pool's pending claims, unless stopped."""
        claims = self.remove_claims(sequence_numbers)
        if not self.is_stopped:
            # A task that shares their slot may still be running here.
            self.pool.released_claims += [claim for claim in claims if claim.slot]
            self.pool.add_claims([claim for claim in claims if not claim.slot], first=True)


class Pool:
    """The runners and pending claims for one set of PoolRequirements."""

    def __init__(
        self, name: str, estimator: DurationEstimator, threads: int, async_slots: int
    ) -> None:
        self.name, self.requirements, self._estimator = name, parse_pool(name), estimator
        # A reservation is for one task, so a runner that has one is never shared.
        may_share = not self.requirements.resources
        self.slots = (async_slots if self.requirements.is_async else threads) if may_share else 1
        #: Its tasks count against ASYNC_CONCURRENCY instead of CONCURRENCY.
        self.is_shared_async = self.requirements.is_async and may_share
        self.kind: RunnerKind = (
            "loop" if self.requirements.is_async else "threads" if self.slots > 1 else "main"
        )
        self.runners: list[RunnerHandle] = []
        #: Claimed, and not yet given to a runner.
        self.pending_claims: deque[Claim] = deque()
        self.pending_since = 0.0
        #: Unstarted claims that must return to the queue, since their slot is in use elsewhere.
        self.released_claims: list[Claim] = []
        #: When the worker last found ready tasks that it had no capacity for.
        self.last_demand_at = 0.0
        #: The start of the current measurement without a free slot, or None.
        self.full_since: float | None = None
        #: Seconds that its fast tasks have run since `full_since`.
        self.work_seconds = 0.0
        self.launch_error: str | None = None
        self.launch_failure_count = 0
        self.retry_at = 0.0
        #: How many runners fast tasks can keep busy. More would only compete for the same CPUs.
        self.max_parallelism = inf
        self._recent_seconds = self._recent_cpu_seconds = 0.0
        self._last_claim_size, self._last_was_fast = 0, False
        self._prefetch_task_name: str | None = None

    @property
    def busy_slots(self) -> int:
        """The maximum number of its tasks that can be running now."""
        return sum(min(len(runner.claims), self.slots) for runner in self.runners)

    @property
    def has_free_slot(self) -> bool:
        """Whether a runner could start a task immediately."""
        return any(
            runner.capacity and (self.slots > 1 or not runner.claims) for runner in self.runners
        )

    def list_starting_runners(self) -> list[RunnerHandle]:
        """Return the runners that were launched and are not ready yet."""
        return [runner for runner in self.runners if runner.name is None and not runner.is_exiting]

    def list_ready_runners(self) -> list[RunnerHandle]:
        """Return the runners that are ready and not exiting."""
        return [
            runner for runner in self.runners if runner.name is not None and not runner.is_exiting
        ]

    def get_claim_capacity(self, free_slots: int, may_top_up: bool) -> ClaimCapacity | None:
        """Return how much to claim, given that the worker may run `free_slots` more tasks.

        `may_top_up` allows claims for runners that are already busy.
        """
        if self.slots > 1:
            capacity = int(
                min(free_slots, MAX_CLAIM_ROWS, sum(runner.capacity for runner in self.runners))
            )
            if capacity > 0:
                return None if self.pending_claims else ClaimCapacity(capacity, capacity)
            return self._get_prefetch_capacity() if may_top_up else None
        if self.pending_claims:
            return None
        budget = len(self._list_available_runners(free_slots, may_top_up))
        if not budget:
            return None
        # The claim locks this many candidate rows, so it stays near the size of the previous claim.
        expected_rows = max(4 * self._last_claim_size, FAST_CLAIM_ROWS * self._last_was_fast)
        max_rows = min(
            expected_rows, budget * self._estimator.get_max_dispatch_size(), MAX_CLAIM_ROWS
        )
        return ClaimCapacity(
            budget, max(budget, max_rows), self._estimator.weights, runs_in_sequence=True
        )

    def add_claims(self, claims: list[Claim], *, first: bool = False) -> None:
        """Append newly claimed tasks to the pending claims. With `first`, prepend revoked ones."""
        if not self.pending_claims:
            self.pending_since = time.monotonic()
        if first:
            self.pending_claims.extendleft(reversed(claims))
        else:
            self._last_claim_size = len(claims)
            self._last_was_fast = self._estimator.get_weight(claims[-1]) < 1
            self._prefetch_task_name = (
                claims[-1].name if self._estimator.is_short(claims[-1]) else None
            )
            self.pending_claims.extend(claims)

    def release_pending_claims(self) -> list[Claim]:
        """Remove and return the pending claims, and suspend prefetch until a slot is free."""
        claims, self._prefetch_task_name = list(self.pending_claims), None
        self.pending_claims.clear()
        return claims

    def assign_tasks(self, free_slots: int) -> Iterator[tuple[RunnerHandle, list[Claim]]]:
        """Assign the pending claims in order, yielding each runner with its claims."""
        if self.slots > 1:
            for runner in self.runners:
                count = int(
                    min(free_slots, runner.capacity, len(self.pending_claims), MAX_CLAIM_ROWS)
                )
                if count > 0:
                    free_slots, self.pending_since = free_slots - count, time.monotonic()
                    yield runner, [self.pending_claims.popleft() for _ in range(count)]
            return
        available_runners = self._list_available_runners(free_slots, may_top_up=True)
        seconds = self._estimator.mean_seconds
        total = (
            sum(seconds.get(claim.name, 0) for claim in self.pending_claims)
            if len(available_runners) > 1
            else inf
        )
        target_seconds = max(total / max(1, len(available_runners)), MIN_DISPATCH_SECONDS)
        for runner in available_runners:
            if not self.pending_claims:
                return
            if self._estimator.get_weight(self.pending_claims[0]) < 1:
                claims = self._build_dispatch(runner, target_seconds)
            elif not runner.claims:
                runner.has_slow_task = True
                claims = [self.pending_claims.popleft()]
            else:
                continue
            while self._continues_slot(claims):
                self.released_claims.append(self.pending_claims.popleft())
            yield runner, claims

    def record_fast_tasks(
        self, run_seconds: float, cpu_seconds: float, cpu_wait_seconds: float, cpu_count: float
    ) -> None:
        """Record the time that fast tasks took, and update `max_parallelism` from it."""
        self.work_seconds += run_seconds + cpu_wait_seconds
        decay = max(0, 1 - run_seconds / CPU_WINDOW_SECONDS)
        self._recent_seconds = self._recent_seconds * decay + run_seconds
        self._recent_cpu_seconds = self._recent_cpu_seconds * decay + min(cpu_seconds, run_seconds)
        if self._recent_cpu_seconds > 0:
            self.max_parallelism = max(
                1, round(cpu_count * self._recent_seconds / self._recent_cpu_seconds)
            )

    def find_overloaded_runner(self) -> RunnerHandle | None:
        """Return the runner with enough unstarted work to share with an idle one, if any."""

        def estimate_queued_seconds(runner: RunnerHandle) -> float:
            queued = islice(runner.claims.values(), 1, None)
            return sum(self._estimator.mean_seconds.get(claim.name, 0) for claim in queued)

        busiest = max(self.runners, key=lambda runner: len(runner.claims))
        if self.slots == 1 and estimate_queued_seconds(busiest) > REBALANCE_THRESHOLD_SECONDS:
            return busiest
        return None

    def count_missing_runners(self, task_count: int, concurrency: int) -> int:
        """Return how many runners to start for `task_count` waiting tasks."""
        max_runners = 1 if self.is_shared_async else ceil(concurrency / self.slots)
        # A shared runner that is being replaced stays until its last task has ended.
        if self.slots > 1 and len(self.runners) >= max_runners + concurrency:
            return 0
        starting_count = len(self.list_starting_runners())
        return min(
            ceil(task_count / self.slots) - starting_count,
            max_runners - starting_count - len(self.list_ready_runners()),
        )

    def _get_prefetch_capacity(self) -> ClaimCapacity | None:
        """Prefetch short tasks for a full shared runner, so a freed slot need not await a claim."""
        if not (name := self._prefetch_task_name):
            return None
        busy_slots, seconds = self.busy_slots, self._estimator.mean_seconds.get(name, inf)
        target_count = int(min(busy_slots, busy_slots * PREFETCH_SECONDS / max(seconds, EPSILON)))
        if 2 * len(self.pending_claims) >= target_count:
            return None
        # Requested once: if the claim returns nothing, the next task has a different name.
        self._prefetch_task_name, count = None, target_count - len(self.pending_claims)
        return ClaimCapacity(PREFETCH_BUDGET, count, {name: PREFETCH_BUDGET / count})

    def _list_available_runners(self, free_slots: int, may_top_up: bool) -> list[RunnerHandle]:
        # Most recently used first, so that surplus runners reach their idle timeout.
        idle = [runner for runner in self.runners if runner.capacity and not runner.claims]
        idle.sort(key=lambda runner: -runner.state_changed_at)
        busy = [runner for runner in self.runners if runner.capacity and runner.claims]
        fast_count = sum(
            bool(runner.claims) and not runner.has_slow_task for runner in self.runners
        )
        # A slow task may always use an idle runner.
        has_slow = (
            bool(self.pending_claims) and self._estimator.get_weight(self.pending_claims[0]) >= 1
        )
        idle_limit = (
            free_slots
            if has_slow or not self._last_was_fast
            else min(free_slots, self.max_parallelism - fast_count)
        )
        return idle[: int(max(0, idle_limit))] + (busy if may_top_up else [])

    def _build_dispatch(self, runner: RunnerHandle, target_seconds: float) -> list[Claim]:
        pending, get_weight, seconds = (
            self.pending_claims,
            self._estimator.get_weight,
            self._estimator.mean_seconds,
        )
        claims: list[Claim] = []
        load = duration = 0.0
        while pending and duration < target_seconds and len(claims) < runner.remaining_tasks:
            if (weight := get_weight(pending[0])) >= 1 or load >= 1 - EPSILON:
                break
            claims.append(pending.popleft())
            load, duration = load + weight, duration + seconds[claims[-1].name]
        while self._continues_slot(claims) and len(claims) < runner.remaining_tasks:
            claims.append(pending.popleft())
        return claims

    def _continues_slot(self, claims: list[Claim]) -> bool:
        """Return whether the next pending claim shares a slot with the last of `claims`."""
        pending = self.pending_claims
        return bool(pending and pending[0].slot and pending[0].slot == claims[-1].slot)
