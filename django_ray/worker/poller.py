"""Finds ready tasks through notifications, with adaptive polling as the fallback."""

import random
import time
from contextlib import suppress
from math import inf

from django_ray import db
from django_ray.db import notifications
from django_ray.queue import limits, transitions
from django_ray.queue.records import Claim
from django_ray.queue.snapshot import QueueSnapshot, read_snapshot
from django_ray.utils import clock
from django_ray.worker.error_handling import ErrorGuard
from django_ray.worker.worker_config import WorkerConfig

BACKOFF_FACTOR, JITTER = 1.5, 0.2
LISTEN_RETRY_SECONDS = 1.0
# An old open transaction keeps dead entries at the start of the ready index. Once a snapshot takes
# SLOW_SNAPSHOT_SECONDS to scan past them, snapshots get TIME_FRACTION of the time, and claims
# resume from `claim_cursors` in between.
SLOW_SNAPSHOT_SECONDS = 0.005
TIME_FRACTION = 0.1
MAX_THROTTLE_SECONDS = 10.0
# While other tasks are ready, admitting woken limit keys gets this fraction of the time. Visiting
# keys that nothing has woken gets the second.
ADMIT_TIME_FRACTION, SWEEP_TIME_FRACTION = 0.5, 0.03
# A sweep that is due lets newly admitted tasks be claimed first, for this long.
MAX_SWEEP_DELAY_SECONDS = 1.0


class Poller:
    """Tracks which queues have ready tasks, and when to poll the database next."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._random = random.Random(config.seed)
        self._interval = config.poll_interval
        self._listener: notifications.Listener | None = None
        self._next_listen_at = (
            0.0 if config.notify and notifications.Listener.is_supported() else inf
        )
        self._limit_cursor, self._has_many_keys = "", False
        self._follow_up_poll_at = self._last_snapshot_duration = 0.0
        self._next_admit_at = self._next_sweep_at = 0.0
        #: The queues that may have ready tasks, by pool, the most urgent pool first.
        self.ready_queues: dict[str, list[str]] = {}
        #: The pools whose ready tasks include some with a fairness key.
        self.fair_pools: set[str] = set()
        #: The (priority, id) where claims resume, by pool and queue. None while the index scan is
        #: fast.
        self.claim_cursors: dict[str, dict[str, tuple[int, int]]] | None = None
        self._next_poll_at = self._throttled_until = 0.0
        #: When a deferred or limited task next comes due, by the wall clock.
        self.next_due = inf
        self.latest_snapshot: QueueSnapshot | None = None

    @property
    def next_poll_at(self) -> float:
        """The monotonic time of the next poll."""
        return max(self._next_poll_at, self._throttled_until)

    def fileno(self) -> int | None:
        """Return the listener's file descriptor, connecting first if a retry is due, or None."""
        if not self._listener and (started_at := time.monotonic()) >= self._next_listen_at:
            with suppress(*db.OUTAGE_ERRORS):
                self._listener = notifications.Listener()
            # Connecting blocks the loop, for a long time if the server does not respond.
            duration = time.monotonic() - started_at
            self._next_listen_at = started_at + max(LISTEN_RETRY_SECONDS, duration / TIME_FRACTION)
            if self._listener and not self._listener.is_listening:
                self._next_listen_at = inf
                self.close()
        return self._listener.fileno() if self._listener else None

    def read_notifications(self) -> bool:
        """Read notifications. Return whether one was about a cancel or an operator's command."""
        assert self._listener
        try:
            topics = self._listener.read_topics()
        except db.OUTAGE_ERRORS:
            self.close()
            return False
        for topic in topics:
            queue = topic.removeprefix(notifications.READY_PREFIX)
            if topic == notifications.POLL_TOPIC:
                self.poll_within(0)
            elif queue != topic and self._config.serves_queue(queue):
                if queue not in self.ready_queues.setdefault("", []):
                    self.ready_queues[""].append(queue)
                self._interval = self._config.poll_interval
            else:
                continue
            # The sender suppresses notifications for a window, so poll again after it.
            self._follow_up_poll_at = time.monotonic() + notifications.THROTTLE_SECONDS * 1.2
            self._next_poll_at = min(self._next_poll_at, self._follow_up_poll_at)
        return notifications.COMMAND_TOPIC in topics

    def poll_within(self, seconds: float) -> None:
        """Schedule the next poll no later than `seconds` from now."""
        self._next_poll_at = min(self._next_poll_at, time.monotonic() + seconds)

    def record_claims(self, pool: str, claims: list[Claim]) -> None:
        """Reset the poll interval, and resume the next claim of `pool` after `claims`."""
        if self.claim_cursors is not None:
            self.claim_cursors.setdefault(pool, {}).update(
                {task.queue_name: (task.priority, task.id) for task in claims}
            )
        self._interval = self._config.poll_interval
        self.poll_within(self._interval)

    def poll(self, guard: ErrorGuard) -> None:
        """Promote due tasks, admit the tasks that limits allow, and refresh `ready_queues`."""
        snapshot = self._take_snapshot()
        promoted_count = 0
        if (snapshot.next_due or inf) <= clock.now():
            with guard.contain_errors("Promoting deferred tasks"):
                promoted_count = transitions.promote_due_tasks()
        if promoted_count:
            snapshot = self._take_snapshot()
        has_limit_work = False
        if not snapshot.has_limited:
            self._limit_cursor = ""
        if snapshot.has_limited or snapshot.next_wakeup is not None:
            with guard.contain_errors("Admitting limited tasks"):
                has_limit_work = self._admit_limited_tasks(snapshot)
        if has_limit_work:
            snapshot = self._take_snapshot()
        self._list_ready_queues(snapshot)
        queue_names = [queue for queues in self.ready_queues.values() for queue in queues]
        due_times = (
            snapshot.next_due,
            snapshot.next_wakeup,
            limits.get_next_queue_permit_time(queue_names),
        )
        self.next_due = min((due for due in due_times if due is not None), default=inf)
        if self._config.burst and self._limit_cursor:
            # A burst must not end in the middle of a sweep.
            self.next_due = 0
        self._schedule_next_poll(made_progress=bool(promoted_count) or has_limit_work)

    def close(self) -> None:
        """Close the listener. `fileno` may open a new one."""
        if self._listener:
            self._listener.close()
            self._listener = None

    def _list_ready_queues(self, snapshot: QueueSnapshot) -> None:
        self.ready_queues, self.fair_pools = {}, set()
        for head in sorted(snapshot.heads, key=lambda head: (-head.priority, head.id)):
            if self._config.serves_queue(head.queue_name):
                queues = self.ready_queues.setdefault(head.pool, [])
                if head.has_fairness_key:
                    self.fair_pools.add(head.pool)
                if head.pool not in self.fair_pools or head.queue_name not in queues:
                    queues.append(head.queue_name)

    def _admit_limited_tasks(self, snapshot: QueueSnapshot) -> bool:
        """Admit woken keys, and sweep if due. Return whether there was or is work to do."""
        started_at, admitted_count = time.monotonic(), 0
        is_busy = any(self._config.serves_queue(head.queue_name) for head in snapshot.heads)
        is_woken = snapshot.next_wakeup is not None and snapshot.next_wakeup <= clock.now()
        if is_woken and (not is_busy or started_at >= self._next_admit_at):
            admitted_count = transitions.admit_limited_tasks().task_count
            self._next_admit_at = started_at + (time.monotonic() - started_at) / ADMIT_TIME_FRACTION
        if admitted_count:
            should_sweep = started_at >= self._next_sweep_at + MAX_SWEEP_DELAY_SECONDS
        else:
            should_sweep = started_at >= self._next_sweep_at or not (is_busy or self._has_many_keys)
        if snapshot.has_limited and should_sweep:
            admitted_count += self._sweep_limit_keys()
        return is_woken or admitted_count > 0

    def _sweep_limit_keys(self) -> int:
        started_at, is_first_pass = time.monotonic(), not self._limit_cursor
        admitted = transitions.admit_limited_tasks(self._limit_cursor)
        self._limit_cursor = admitted.resume_after
        self._has_many_keys = not is_first_pass or bool(admitted.resume_after)
        is_urgent = admitted.task_count or self._config.burst
        delay = 0 if is_urgent else (time.monotonic() - started_at) / SWEEP_TIME_FRACTION
        self._next_sweep_at = started_at + delay
        return admitted.task_count

    def _take_snapshot(self) -> QueueSnapshot:
        started_at = time.monotonic()
        snapshot = self.latest_snapshot = read_snapshot()
        duration = time.monotonic() - started_at
        # Require two slow snapshots in a row, because one may be due to a busy machine.
        min_duration, self._last_snapshot_duration = (
            min(duration, self._last_snapshot_duration),
            duration,
        )
        if min_duration < SLOW_SNAPSHOT_SECONDS:
            self.claim_cursors = None
            return snapshot
        self._throttled_until = started_at + min(min_duration / TIME_FRACTION, MAX_THROTTLE_SECONDS)
        self.claim_cursors = self.claim_cursors or {}
        for head in snapshot.heads:
            self.claim_cursors.setdefault(head.pool, {})[head.queue_name] = head.priority, head.id
        return snapshot

    def _schedule_next_poll(self, made_progress: bool) -> None:
        now, until_due = time.monotonic(), self.next_due - clock.now()
        if until_due <= 0 and not made_progress:
            # The due task is locked by an open transaction.
            until_due = self._config.poll_interval
        delay = self._interval * self._random.uniform(1 - JITTER, 1)
        if self._limit_cursor:
            delay = min(delay, max(self._next_sweep_at - now, 0))
        self._next_poll_at = now + min(delay, max(until_due, 0.002))
        if self._follow_up_poll_at > now:
            self._next_poll_at = min(self._next_poll_at, self._follow_up_poll_at)
        self._interval = min(self._interval * BACKOFF_FACTOR, self._config.poll_max_interval)
