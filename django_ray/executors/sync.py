"""An executor for development and debugging, which needs no Ray."""

import contextvars
import logging
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import connections

from django_ray.exceptions import Interrupted
from django_ray.executors.base import Cancellations, Executor
from django_ray.queue.claim import ClaimCapacity
from django_ray.queue.records import Claim, CompletedClaim
from django_ray.runtime import runner_signals
from django_ray.runtime.attempt import Attempt
from django_ray.runtime.environment import ExecutionEnvironment
from django_ray.runtime.isolation.context import build_context_factory
from django_ray.states import StopReason

logger = logging.getLogger("django_ray")


class _SyncEnvironment(ExecutionEnvironment):
    attempt: Attempt | None = None

    @contextmanager
    def lock_running(self) -> Iterator[Collection[Attempt]]:
        yield [self.attempt] if self.attempt else []


class SyncExecutor(Executor):
    """Runs tasks in the worker's own process, one at a time."""

    mode = "sync"

    def __init__(self) -> None:
        self._environment = _SyncEnvironment()
        self._isolation = ExitStack()
        self._completed: list[CompletedClaim] = []
        self._warned_names: set[str] = set()

    def describe(self) -> str:
        return (
            "in this process, one at a time; --sync cannot enforce timeouts, "
            "forced cancellation or placement"
        )

    def get_claim_capacity(self, pool: str) -> ClaimCapacity | None:
        return None if self._completed else ClaimCapacity(1, 1)

    def open(self) -> None:
        self._create_context = build_context_factory(contextvars.copy_context())
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._isolation.enter_context(
            self._environment.isolate_tasks(is_own_process=is_main_thread)
        )
        # Tasks get connections of their own, so that they cannot change the worker's.
        self._worker_wrappers = connections.all()
        self._task_wrappers = [connections.create_connection(alias) for alias in connections]
        for worker_wrapper, wrapper in zip(self._worker_wrappers, self._task_wrappers, strict=True):
            wrapper.execute_wrappers += worker_wrapper.execute_wrappers

    def submit(self, pool: str, claims: list[Claim]) -> None:
        for claim in claims:
            self._environment.check_signal_receivers()
            self._environment.attempt = attempt = Attempt(claim, self._environment)
            attempt.scope = self._environment.get_scope(self._task_wrappers)
            _use_connections(self._task_wrappers)
            try:
                outcome = self._create_context().run(attempt.run)
            except Exception as error:
                outcome = attempt.build_error_outcome(error)
                self._environment.clean_up(attempt)
            finally:
                _use_connections(self._worker_wrappers)
            self._completed.append((claim, outcome))
            self._environment.attempt = None
            sys.stdout.flush()
            self._warn_of_ignored_options(attempt)

    def collect(self) -> list[CompletedClaim]:
        completed, self._completed = self._completed, []
        return completed

    def get_poll_timeout(self) -> float:
        return 0 if self._completed else super().get_poll_timeout()

    def get_claims(self) -> Iterable[Claim]:
        return [claim for claim, _ in self._completed]

    def cancel(self, cancellations: Cancellations) -> None:
        attempt = self._environment.attempt
        if attempt and attempt.claim.key in cancellations:
            attempt.stop_reason = StopReason.USER

    def drain(self) -> None:
        """Do nothing: the worker loop calls this only after the running task has finished."""

    def interrupt_inline(self) -> None:
        if (attempt := self._environment.attempt) and attempt.in_body:
            attempt.stop_reason, attempt.stop_acknowledged = (
                attempt.stop_reason or StopReason.SHUTDOWN,
                True,
            )
            raise Interrupted("The worker was told to stop at once.")

    def close(self) -> None:
        self._isolation.close()
        runner_signals.runner_idle.send_robust(None, exiting=True)

    def _warn_of_ignored_options(self, attempt: Attempt) -> None:
        name = attempt.claim.name
        if hasattr(attempt, "code") and name not in self._warned_names:
            options = attempt.code.options
            if options.timeout or options.soft_timeout or options.get_pool_name(is_async=False):
                self._warned_names.add(name)
                logger.warning("--sync ignores the timeouts and placement of %s.", name)


def _use_connections(wrappers: Iterable[Any]) -> None:
    for wrapper in wrappers:
        connections[wrapper.alias] = wrapper
