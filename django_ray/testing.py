"""Run and inspect enqueued tasks in tests: the production runtime, without Ray or waiting."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections, transaction
from django.tasks import Task
from django.tasks.exceptions import InvalidTask
from django.test import TestCase, TransactionTestCase

from django_ray import db, payloads, states
from django_ray.backends import RayTaskBackend
from django_ray.models import TaskExecution
from django_ray.queue import claim, complete, limits, transitions
from django_ray.queue.fair_claim import FairClaimer
from django_ray.queue.records import Claim
from django_ray.queue.snapshot import read_snapshot
from django_ray.runtime.attempt import Attempt
from django_ray.runtime.environment import ExecutionEnvironment
from django_ray.runtime.isolation.borrowed import BorrowedSession
from django_ray.runtime.isolation.context import build_context_factory
from django_ray.schedules import get_declared_schedules, sync
from django_ray.schedules.scheduler import Scheduler
from django_ray.states import State
from django_ray.tasks import registry, row_factory
from django_ray.utils import clock, parsing
from django_ray.utils.task_types import AnyTask
from django_ray.worker.periodic_jobs.schedules import summarize_error
from django_ray.workflows.progress import publishing

__all__ = ["adrain", "advance_clock", "assert_enqueued", "assert_not_enqueued", "drain"]

# No Worker row has this id.
TEST_WORKER_ID = 0
# A task that runs this often while the clock does not advance would never let `drain` return.
MAX_IMMEDIATE_RUNS = 1000
# Stored times are rounded, so the clock advances this much past each one.
CLOCK_MARGIN_SECONDS = 0.001
MAX_SHOWN_CALLS = 10

# Seconds that the current test has advanced the clock by, after those of its setUpTestData.
_clock_advances: list[float] = []


def drain(
    *, advance: parsing.Duration | None = None, raise_errors: bool = True, schedules: bool = False
) -> int:
    """Run the tasks that are due, or become due within `advance`. Return the number of attempts.

    With `raise_errors`, the exception of a task that fails with no retry left is raised. Saved
    schedules fire; those declared in code fire only with `schedules`.
    """
    remaining = parsing.parse_duration(advance or 0)
    worker = _TestWorker(raise_errors, schedules)
    while True:
        with worker.environment.isolate_tasks(is_own_process=False):
            next_due = worker.run_until_idle()
        if not remaining:
            while publishing.publish_progress() == publishing.RUNS_PER_PASS:
                pass
            return worker.attempt_count
        step = (
            remaining
            if next_due is None
            else min(max(next_due - clock.now(), 0) + CLOCK_MARGIN_SECONDS, remaining)
        )
        advance_clock(step)
        remaining -= step


async def adrain(**options: Any) -> int:
    """Run `drain` from an async test."""
    return await sync_to_async(drain)(**options)


def advance_clock(duration: parsing.Duration) -> None:
    """Advance the clock without running tasks. The clock is restored when the test ends."""
    blocks = _get_test_case_blocks(db.get_connection())
    if blocks:
        _restore_clock_after(blocks[-1], "__exit__")
    else:
        _restore_clock_after(TransactionTestCase, "_post_teardown")
    _clock_advances.append(parsing.parse_duration(duration))
    clock.offset += _clock_advances[-1]


def assert_enqueued(task: AnyTask, /, *args: Any, **kwargs: Any) -> None:
    """Fail unless this call of `task` is unfinished. With no arguments, any call matches."""
    __tracebackhide__ = True
    calls = _list_unfinished_calls(task)
    if not _filter_calls(task, calls, args, kwargs):
        expected = _format_calls(task, [(args, kwargs)]) if args or kwargs else task.name
        found = f" Enqueued: {_format_calls(task, calls)}" if calls else ""
        raise AssertionError(f"{expected} is not enqueued.{found}")


def assert_not_enqueued(task: AnyTask, /, *args: Any, **kwargs: Any) -> None:
    """Fail if this call of `task` is unfinished. With no arguments, any call matches."""
    __tracebackhide__ = True
    if calls := _filter_calls(task, _list_unfinished_calls(task), args, kwargs):
        raise AssertionError(f"{task.name} is enqueued: {_format_calls(task, calls)}")


class _InfiniteLoopGuard:
    """Fails the test where `drain` would never return."""

    def __init__(self) -> None:
        self._run_counts: Counter[int] = Counter()
        self._successor_counts: Counter[str] = Counter()
        self._last_start: dict[str, float] = {}

    def record_run(self, claimed: Claim) -> None:
        """Count a run, and raise AssertionError after more than MAX_IMMEDIATE_RUNS."""
        name = claimed.name
        self._run_counts[claimed.id] += 1
        if self._run_counts[claimed.id] > MAX_IMMEDIATE_RUNS:
            raise AssertionError(f"{name} keeps asking to run again at once.")
        if claimed.run_after and claimed.enqueued_at >= self._last_start.get(name, math.inf):
            self._successor_counts[name] += 1
        if self._successor_counts[name] > MAX_IMMEDIATE_RUNS:
            raise AssertionError(
                f"{name} keeps being enqueued with a run_after that is due at once, since "
                "timezone.now() does not move with the test clock. To repeat a task, let it raise "
                "Retry(after=...), or give it a schedule."
            )
        self._last_start[name] = clock.now()


class _TestEnvironment(ExecutionEnvironment):
    reports_live = False
    sessions: Sequence[BorrowedSession] = ()

    def clean_up(self, attempt: Attempt) -> bool:
        rolled_back = [session.roll_back() for session in self.sessions]
        for session in self.sessions:
            session.restore_settings()
        return super().clean_up(attempt) or any(rolled_back)


class _TestWorker:
    def __init__(self, raise_errors: bool, schedules: bool) -> None:
        self.raise_errors, self.attempt_count = raise_errors, 0
        self.environment = _TestEnvironment()
        self._create_context = build_context_factory()
        self._claimers: dict[str, FairClaimer] = {}
        definitions = get_declared_schedules() if schedules else {}
        sync.sync_schedules(definitions)
        self.scheduler = Scheduler(definitions, summarize_error, blocked_delay=0)

    def run_until_idle(self) -> float | None:
        """Run tasks until none is ready, and return when the next work is due."""
        guard = _InfiniteLoopGuard()
        while True:
            changed = (
                transitions.expire_overdue_tasks()
                + transitions.promote_due_tasks()
                + self.scheduler.fire_due()
            )
            changed += transitions.apply_cancel_requests()
            while (wakeup := read_snapshot().next_wakeup) is not None and wakeup <= clock.now():
                changed += transitions.admit_limited_tasks().task_count
            admitted = transitions.admit_limited_tasks("")
            while admitted.resume_after and not admitted.task_count:
                admitted = transitions.admit_limited_tasks(admitted.resume_after)
            previous_count = self.attempt_count
            while claimed := self._claim_next():
                guard.record_run(claimed)
                self._run_claim(claimed)
            if not (changed or admitted.task_count or self.attempt_count > previous_count):
                times = (*_iterate_due_times(), self.scheduler.next_due)
                return min(filter(None, times), default=None)

    def _claim_next(self) -> Claim | None:
        heads = read_snapshot().heads
        for head in sorted(heads, key=lambda head: (-head.priority, head.id)):
            claimer = self._claimers.setdefault(
                head.pool, FairClaimer(head.pool, measures_time=False)
            )
            claim_tasks = (
                claimer.claim_tasks
                if any(each.has_fairness_key for each in heads)
                else partial(claim.claim_tasks, pool=head.pool)
            )
            for claimed in claim_tasks(
                TEST_WORKER_ID, [head.queue_name], capacity=claim.ClaimCapacity(1, 1)
            ):
                return claimed
        return None

    def _run_claim(self, claimed: Claim) -> None:
        attempt = Attempt(claimed, self.environment)
        with ExitStack() as stack:
            self.environment.sessions = [*map(BorrowedSession, connections.all())]
            for session in self.environment.sessions:
                stack.callback(session.release)
            for connection in connections.all(initialized_only=True):
                if _get_test_case_blocks(connection):
                    stack.enter_context(_simulate_autocommit(connection))
            outcome = self._create_context().run(attempt.run)
        complete.complete_claims([(claimed, outcome)])
        self.attempt_count += 1
        if self.raise_errors and attempt.error is not None and outcome.state == State.FAILED:
            raise attempt.error


def _iterate_due_times() -> Iterator[float | None]:
    snapshot = read_snapshot()
    yield snapshot.next_due
    yield snapshot.next_wakeup
    yield limits.get_next_queue_permit_time([head.queue_name for head in snapshot.heads])
    expiring = db.get_queryset(TaskExecution).filter(expires_at__gt=clock.now_datetime())
    for expires_at in expiring.order_by("expires_at").values_list("expires_at", flat=True)[:1]:
        yield clock.to_seconds(expires_at)


@contextmanager
def _simulate_autocommit(connection: Any) -> Iterator[None]:
    """Run a task's commit hooks, and keep its database error from aborting the test's block."""
    earlier_hooks = len(connection.run_on_commit)
    block: Any = transaction.atomic(connection.alias)
    # Lets the task use atomic(durable=True).
    block._from_testcase = True
    with TestCase.captureOnCommitCallbacks(using=connection.alias, execute=True), block:
        yield
        if _is_transaction_aborted(connection):
            connection.needs_rollback = True
    del connection.run_on_commit[earlier_hooks:]


def _is_transaction_aborted(connection: Any) -> bool:
    is_postgresql = connection.vendor == "postgresql"
    return bool(is_postgresql and connection.connection.info.transaction_status.name == "INERROR")


def _get_test_case_blocks(connection: Any) -> list[Any]:
    return [block for block in connection.atomic_blocks if block._from_testcase]


def _restore_clock_after(owner: Any, method: str) -> None:
    """Wrap `method`, which undoes a test's data, because Django has no end-of-test hook."""
    original: Callable[..., Any] = getattr(owner, method)
    if getattr(original, "restores_clock", False):
        return
    kept_count = len(_clock_advances)

    def restore_clock(*args: Any) -> Any:
        del _clock_advances[kept_count:]
        clock.offset = sum(_clock_advances)
        setattr(owner, method, original)
        return original(*args)

    restore_clock.restores_clock = True  # type: ignore[attr-defined]
    setattr(owner, method, restore_clock)


def _list_unfinished_calls(task: AnyTask) -> list[Any]:
    if not isinstance(task, Task):
        raise TypeError(f"task must be the object that @task returns, got {type(task).__name__}.")
    if not isinstance(backend := task.get_backend(), RayTaskBackend):
        # Otherwise `assert_not_enqueued` would pass whatever was enqueued.
        raise InvalidTask(
            f"{task.name} goes to a {type(backend).__name__}. Keep RayTaskBackend in test settings."
        )
    rows = db.get_queryset(TaskExecution).filter(
        name=registry.get_task_name(task), state__in=states.UNFINISHED_STATES
    )
    inputs = rows.order_by("pk").values_list("input", "input_payload_id")
    return [payloads.load_value(*stored) for stored in inputs if any(stored)]


def _filter_calls(task: AnyTask, calls: list[Any], args: Any, kwargs: Any) -> list[Any]:
    if not args and not kwargs:
        return calls
    expected = row_factory.normalize_arguments(task, args, kwargs)
    return [call for call in calls if row_factory.normalize_arguments(task, *call) == expected]


def _format_calls(task: AnyTask, calls: list[Any]) -> str:
    def format_call(args: Any, kwargs: Any) -> str:
        parts = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return f"{task.name}({', '.join(parts)})"

    more = f" and {len(calls) - MAX_SHOWN_CALLS} more" if len(calls) > MAX_SHOWN_CALLS else ""
    return ", ".join(format_call(*call) for call in calls[:MAX_SHOWN_CALLS]) + more
