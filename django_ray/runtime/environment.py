"""The process that attempts run in, and the isolation step between them."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from django.db import connections
from django.db.backends.signals import connection_created

from django_ray.conf.task_options import TaskOptions
from django_ray.runtime import task_signals
from django_ray.runtime.context import active_attempt
from django_ray.runtime.isolation import imports, sessions, threads
from django_ray.runtime.isolation.pool import ConnectionPool
from django_ray.runtime.isolation.process_state import ProcessState
from django_ray.runtime.isolation.snapshots import AttributeSnapshot

if TYPE_CHECKING:
    from django_ray.runtime.attempt import Attempt

logger = logging.getLogger("django_ray")

# A new runner takes about this long to start, so waiting any longer for a thread is slower.
THREAD_JOIN_SECONDS = 1.0


class ThreadScope(sessions.ThreadSessions):
    """The database sessions and thread-local variables of one thread that runs tasks."""

    def __init__(self, wrappers: Iterable[Any], environment: ExecutionEnvironment) -> None:
        super().__init__(wrappers, environment.pool)
        self._thread_locals = environment.thread_locals
        self._snapshots = [*map(AttributeSnapshot, self._thread_locals)]

    def reset(self) -> bool:
        """Restore the thread-local variables, then the sessions."""
        if self._thread_locals:
            for snapshot in self._snapshots:
                snapshot.restore()
            for local in self._thread_locals[len(self._snapshots) :]:
                # Imported during this task, so its state before the task is not known.
                if type(local) is threading.local:
                    vars(local).clear()
                self._snapshots.append(AttributeSnapshot(local))
        return super().reset()


class ExecutionEnvironment:
    """The process that attempts run in. A runner adds what needs a supervisor."""

    # Whether progress is stored while a task runs, and not only at its end.
    reports_live = True
    # Whether it runs several attempts at once.
    is_shared = False
    # Whether a task that waits for another keeps its worker from running any.
    is_inline = True
    # Whether a task has forked, and this is the child.
    is_forked_child = False

    def __init__(self, connection_limit: int | None = None) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.is_observed = True
        #: Takes an attempt, a function, `items`, `limit` and `placement`. Yields results in order.
        self.parallel_map: Callable[..., Iterator[Any]] = _map_in_process
        self.unknown_names: set[str] = set()
        self.pool = ConnectionPool(connection_limit)
        self.thread_locals: list[threading.local] = []
        self._scopes = threading.local()
        self._foreign_connections: list[sessions.ForeignConnection] = []
        self._scanned_modules: set[str] = set()

    @contextmanager
    def isolate_tasks(self, *, is_own_process: bool = True) -> Iterator[None]:
        """Make the current state of the process the one that `clean_up` restores."""
        self._state = ProcessState(is_own_process=is_own_process and not self.is_shared)
        self._thread_watch = threads.ThreadWatch()
        self._is_own_process = is_own_process
        if is_own_process:
            self._scan_new_modules()
            connection_created.connect(self._note_connection)
        try:
            with imports.wrap_imports(self._adopt_import):
                yield
        finally:
            connection_created.disconnect(self._note_connection)
            self.pool.close_idle(expired_only=False)

    def get_scope(self, wrappers: Iterable[Any] | None = None) -> ThreadScope:
        """Return the current thread's scope. The first call takes over its connections."""
        if not hasattr(self._scopes, "scope"):
            self._scopes.scope = ThreadScope(wrappers or connections.all(), self)
        scope: ThreadScope = self._scopes.scope
        return scope

    def clean_up(self, attempt: Attempt) -> bool:
        """Undo what `attempt` left behind. Return whether it left a transaction open."""
        was_in_transaction = attempt.scope is not None and attempt.scope.reset()
        self.restore_process(attempt)
        return was_in_transaction

    async def wait_for_async_work(self, attempt: Attempt) -> bool:
        """Wait for an async attempt's threads. Return whether it left a transaction open."""
        return False

    def restore_process(self, attempt: Attempt) -> None:
        """Restore the process-wide state, or retire the process if that is impossible."""
        if self._thread_watch.has_changed() and self._may_own_threads(attempt):
            timeout = 0 if attempt.stop_reason else THREAD_JOIN_SECONDS
            for thread in self.wait_for_task_threads(timeout)[:1]:
                cause = f"its thread {thread.name!r} is still running"
                self.retire(attempt, cause, has_threads=True)
        if self._foreign_connections:
            for connection in [*self._foreign_connections]:
                if connection.close_if_unused(attempt):
                    self._foreign_connections.remove(connection)
        if self._state.has_changed():
            with self.lock_running() as running:
                if len(running) <= 1:
                    changes = self._state.restore()
                else:
                    # A task that is still running may have made the change, and may need it.
                    changes = [each for each in self._state.list_changes() if each.is_critical]
            if changes:
                self.retire(attempt, f"{changes[0].name} has changed and cannot be restored")

    @contextmanager
    def lock_running(self) -> Iterator[Collection[Attempt]]:
        """Yield the running attempts. No other attempt starts until the block ends."""
        yield ()

    def retire(self, attempt: Attempt, cause: str, *, has_threads: bool = False) -> None:
        """Replace this process. `has_threads` means that the code of `attempt` is still running."""
        logger.warning("After task %s, %s.", attempt.claim.name, cause)
        self._thread_watch.adopt_threads([])

    def check_signal_receivers(self) -> None:
        """Update `is_observed`: whether anything receives Django's task signals."""
        self.is_observed = task_signals.has_receivers()

    def note_body_start(self, attempt: Attempt, options: TaskOptions) -> None:
        """Note that the function is about to run, if it has a time limit or is not prefetched."""

    def note_body_end(self, attempt: Attempt) -> None:
        """Note that the function has returned. Called only for tasks with a time limit."""

    def set_waiting(self, attempt: Attempt, is_waiting: bool) -> None:
        """Note whether `attempt` is blocked until another task finishes."""

    def wait_for_task_threads(self, timeout: float) -> list[threading.Thread]:
        """Wait for the threads that tasks left running, and return those that still are."""
        deadline = time.monotonic() + timeout
        while (found := self._thread_watch.find_task_threads()) and time.monotonic() < deadline:
            # A pool's thread does not end with its work item.
            found[0].join(0.002)
        return found

    def _may_own_threads(self, attempt: Attempt) -> bool:
        # A shared process cannot tell whose they are, so it looks only when a task must stop.
        return self._is_own_process and bool(attempt.stop_reason or not self.is_shared)

    @contextmanager
    def _adopt_import(self) -> Iterator[None]:
        state, running_threads = self._state.read(), threading.enumerate()
        try:
            yield
        finally:
            self._state.adopt_changes(state)
            self._thread_watch.adopt_threads(running_threads)
        if self._scanned_modules:
            self._scan_new_modules()

    def _scan_new_modules(self) -> None:
        new_names = sys.modules.copy().keys() - self._scanned_modules
        self._scanned_modules |= new_names
        self.thread_locals += threads.find_thread_locals([*new_names])

    def _note_connection(self, connection: Any, **kwargs: Any) -> None:
        if "get_new_connection" in vars(connection):
            return
        if active_attempt.get() or not threading.current_thread().name.startswith(
            threads.THREAD_PREFIX
        ):
            with self.lock_running() as running:
                attempts = [*running]
            if attempts:
                self._foreign_connections.append(sessions.ForeignConnection(connection, attempts))


def _map_in_process(attempt: Attempt, fn: Any, items: list[Any], **options: Any) -> Iterator[Any]:
    return map(fn, items)


def _isolate_forked_child() -> None:
    if attempt := active_attempt.get():
        attempt.environment.is_forked_child = True
        sessions.forget_inherited_connections()


os.register_at_fork(after_in_child=_isolate_forked_child)
