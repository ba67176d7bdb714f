"""The worker's main loop: wait for an event, store outcomes, and claim ready tasks."""

import json
import logging
import os
import select
import time
from contextlib import suppress
from functools import partial

from django_ray import db
from django_ray.exceptions import PayloadCorrupt
from django_ray.executors.base import Executor
from django_ray.executors.placement import parse_pool
from django_ray.executors.sync import SyncExecutor
from django_ray.queue import claim, task_updates, workers
from django_ray.queue.fair_claim import FairClaimer
from django_ray.queue.records import Claim
from django_ray.runtime import outcomes
from django_ray.states import LIVE_WORKER_STATES, StopReason, WorkerState
from django_ray.utils import clock
from django_ray.worker import process, recovery
from django_ray.worker.error_handling import ErrorGuard, OutageTracker
from django_ray.worker.fault_injector import FaultInjector
from django_ray.worker.heartbeat import Heartbeat
from django_ray.worker.maintenance import MaintenanceThread
from django_ray.worker.outcome_writer import LOCK_TIMEOUT_MS, OutcomeWriter
from django_ray.worker.poller import Poller
from django_ray.worker.shutdown import Shutdown
from django_ray.worker.worker_config import WorkerConfig

logger = logging.getLogger("django_ray")

OUTAGE_RETRY_SECONDS = 0.25
ORPHAN_CHECK_INTERVAL_SECONDS = 60.0
STATUS_INTERVAL_SECONDS = 0.5
# A burst waits for a task that is due within this time, such as one that was just reclaimed.
BURST_LOOKAHEAD_SECONDS = 0.5


class WorkerLoop:
    """Claims tasks from the database, submits them to an executor and stores their outcomes."""

    def __init__(self, config: WorkerConfig, executor: Executor) -> None:
        self.config, self.executor = config, executor
        self.should_restart = False
        self._outage = OutageTracker()
        self._shutdown = Shutdown(config.shutdown_timeout)
        self._faults = FaultInjector(config.on_poll)
        self._poller = Poller(config)
        self._heartbeat = Heartbeat(config, executor, self._outage, self.wake, self._faults)
        self._maintenance = MaintenanceThread(self._outage, self._poller, self._faults)
        self._wakeup_read_fd, self._wakeup_write_fd = os.pipe()
        os.set_blocking(self._wakeup_write_fd, False)
        executor.wake = self.wake
        self._outcome_writer = OutcomeWriter(self.wake)
        self._should_claim_again = self._has_logged_ready = self._has_heartbeat_response = False
        self._next_orphan_check_at = time.monotonic() + ORPHAN_CHECK_INTERVAL_SECONDS
        self._next_status_at = self._last_outage_at = 0.0
        self._guard = ErrorGuard()
        self._fair_claimers: dict[str, FairClaimer] = {}

    def run(self) -> None:
        """Run until a stop is requested or a burst is finished. May raise `WorkerError`."""
        db.set_lock_timeout(LOCK_TIMEOUT_MS)
        try:
            self.executor.open()
            while not self._run_iteration():
                pass
        finally:
            db.set_lock_timeout(None)
            self._close()

    def request_stop(self, *, immediately: bool = False, restart: bool = False) -> None:
        """Start a drain, with no grace period if `immediately` is true.

        Safe to call from a signal handler or another thread.
        """
        self.should_restart = restart and (self.should_restart or not self._shutdown.is_requested)
        self._shutdown.request(immediately=immediately)
        self.wake()

    def wake(self) -> None:
        """Interrupt the loop's wait. Safe to call from any thread."""
        with suppress(OSError):
            os.write(self._wakeup_write_fd, b"!")

    def _run_iteration(self) -> bool:
        """Run one iteration, and return whether the worker should exit."""
        self._wait_for_event()
        completed = self.executor.collect()
        self._outcome_writer.pending += completed
        for claimer in self._fair_claimers.values():
            claimer.record_outcomes(completed)
        if self._shutdown.is_requested:
            self._drain()
        if self._faults.is_partitioned:
            db.disconnect()
            self._poller.close()
        else:
            try:
                is_done = self._sync_with_database()
                self._outage.record_success()
                return is_done or self._shutdown.is_overdue()
            except db.OUTAGE_ERRORS as error:
                self._outage.record_failure(error)
        self._next_orphan_check_at, self._last_outage_at = 0, time.monotonic()
        time.sleep(OUTAGE_RETRY_SECONDS)
        is_idle = self._outcome_writer.is_empty and not any(self.executor.get_claims())
        return self._shutdown.is_overdue() or (self._shutdown.is_requested and is_idle)

    def _wait_for_event(self) -> None:
        now = time.monotonic()
        timeout = min(self.executor.get_poll_timeout(), self._shutdown.interrupt_at - now)
        if not self._shutdown.is_requested:
            timeout = min(timeout, self._poller.next_poll_at - now)
        timeout = (
            0 if self._should_claim_again else min(timeout, self._outcome_writer.get_timeout())
        )
        self._should_claim_again = False
        listener_fd = None if self._faults.is_partitioned else self._poller.fileno()
        selector = select.poll()
        for fd in (self._wakeup_read_fd, listener_fd, self.executor.fileno()):
            if fd is not None:
                selector.register(fd, select.POLLIN)
        for fd, _ in selector.poll(max(0, timeout) * 1000):
            if fd == self._wakeup_read_fd:
                os.read(fd, 4096)
            elif fd == listener_fd and self._poller.read_notifications():
                self._heartbeat.wake()

    def _sync_with_database(self) -> bool:
        """Do the database work of one iteration, and return whether the worker should exit."""
        should_check_orphans = time.monotonic() >= self._next_orphan_check_at
        if self._outcome_writer.flush(wait=should_check_orphans or self._shutdown.is_requested):
            # SQLite has no notifications, so poll for the tasks that became ready.
            self._poller.poll_within(0)
        self._ensure_registered()
        with self._guard.contain_errors("Recovery"):
            self._handle_heartbeat_response()
        if self._heartbeat.has_failed_over:
            self._drop_lost_claims()
        if should_check_orphans:
            self._next_orphan_check_at = time.monotonic() + ORPHAN_CHECK_INTERVAL_SECONDS
            claims = [
                *self.executor.get_claims(),
                *(task for task, _ in self._outcome_writer.blocked),
            ]
            with self._guard.contain_errors("Releasing orphaned claims"):
                task_ids = [task.id for task in claims]
                recovery.release_orphaned_claims(self._heartbeat.worker_id, task_ids, self.executor)
        if self._shutdown.is_requested:
            return self.executor.is_drained() and self._outcome_writer.is_empty
        should_poll = time.monotonic() >= self._poller.next_poll_at
        if should_poll:
            self._faults.on_poll()
            self._poller.poll(self._guard)
        self._publish_status()
        # Claim only with a fresh lease: a supervisor stops the tasks of a worker that has not
        # renewed it. After an outage, only a heartbeat shows whether there was a failover.
        if self._heartbeat.is_healthy(since=self._last_outage_at):
            for pool, queues in list(self._poller.ready_queues.items()):
                with self._guard.contain_errors("Claiming tasks"):
                    self._claim_and_submit(pool, queues)
        return self.config.burst and self._is_burst_finished(should_poll)

    def _claim_and_submit(self, pool: str, queues: list[str]) -> None:
        poller, executor, heartbeat = self._poller, self.executor, self._heartbeat
        try:
            parse_pool(pool)
        except PayloadCorrupt as error:
            self._fail_pool(pool, queues, error)
            return
        if not self._shutdown.is_requested and (capacity := executor.get_claim_capacity(pool)):
            capacity.starts = poller.claim_cursors.get(pool, {}) if poller.claim_cursors else {}
            capacity.takes_exclusive = time.monotonic() >= heartbeat.claim_exclusive_after
            claims = self._claim_tasks(pool, queues, capacity)
            if not claims:
                # A budget below 1 may have been too small for the next task, so keep the pool.
                if capacity.budget >= 1:
                    del poller.ready_queues[pool]
                return
            executor.submit(pool, claims)
            poller.record_claims(pool, claims)
            # Claiming again when the queue is probably empty would only delay these tasks.
            self._should_claim_again |= len(claims) > 1 and capacity.is_met_by(claims)
        executor.scale_up(pool, partial(claim.count_ready, queues, pool))

    def _claim_tasks(
        self, pool: str, queues: list[str], capacity: claim.ClaimCapacity
    ) -> list[Claim]:
        worker_id = self._heartbeat.worker_id
        if pool not in self._poller.fair_pools:
            return claim.claim_tasks(worker_id, queues, pool, capacity)
        if pool not in self._fair_claimers:
            self._fair_claimers[pool] = FairClaimer(pool)
        return self._fair_claimers[pool].claim_tasks(worker_id, queues, capacity)

    def _fail_pool(self, pool: str, queues: list[str], error: PayloadCorrupt) -> None:
        """Fail up to 100 tasks of a pool whose stored placement cannot be parsed."""
        claims = self._claim_tasks(pool, queues, claim.ClaimCapacity(100, 100))
        self._outcome_writer.pending += [
            (task, outcomes.build_error_outcome(task, error)) for task in claims
        ]
        del self._poller.ready_queues[pool]

    def _drop_lost_claims(self) -> None:
        """Abandon the running tasks if a failover lost any of their claims.

        A replica that lagged lacks the latest claims, so their tasks can be claimed again.
        """
        claims, worker_id = [*self.executor.get_claims()], self._heartbeat.worker_id
        # A Ray Job monitors its own claim.
        if not self.executor.outlives_worker and task_updates.find_superseded(claims, worker_id):
            logger.warning("A database failover has lost claims. Running tasks will be restarted.")
            self._abandon_claims()
        self._heartbeat.has_failed_over, self._next_orphan_check_at = False, 0

    def _abandon_claims(self) -> None:
        self.executor.abandon_claims()
        # These claims have no outcomes, so their keys would be charged for ever.
        self._fair_claimers.clear()

    def _ensure_registered(self) -> None:
        heartbeat = self._heartbeat
        if heartbeat.was_declared_dead:
            message = "Worker %s was declared dead. It abandons its tasks and registers again."
            logger.warning(message, heartbeat.worker_id)
            self._abandon_claims()
            heartbeat.register()
        elif not heartbeat.worker_id:
            heartbeat.register()
            if self.config.maintains:
                self._maintenance.start()
        if self.executor.is_ready and not self._has_logged_ready:
            self._has_logged_ready = True
            self._poller.poll_within(0)
            logger.info("Worker %s is ready.", heartbeat.worker_id)

    def _handle_heartbeat_response(self) -> None:
        heartbeat = self._heartbeat
        response, heartbeat.response = heartbeat.response, None
        if response is None:
            return
        self._has_heartbeat_response = True
        if response.command in ("drain", "restart") and not self._shutdown.is_requested:
            self.request_stop(restart=response.command == "restart")
        self.executor.release_idle_runners(response.pending_resources)
        if self.config.maintains and not self._shutdown.is_requested:
            peers = [
                peer
                for peer in response.peers
                if heartbeat.can_expire_peers or peer.state not in LIVE_WORKER_STATES
            ]
            if recovery.recover_tasks(peers, heartbeat.worker_id, self.config, self.executor):
                self._poller.poll_within(0)
                heartbeat.wake()

    def _publish_status(self) -> None:
        if (now := time.monotonic()) >= self._next_status_at:
            self._next_status_at = now + STATUS_INTERVAL_SECONDS
            self._heartbeat.status = json.dumps(self.executor.get_status())
            self._heartbeat.pending_resources = self.executor.list_pending_resources()

    def _is_burst_finished(self, has_just_polled: bool) -> bool:
        poller = self._poller
        has_started = self._has_logged_ready and self._has_heartbeat_response
        if not has_started or (self.config.maintains and not self._maintenance.has_run):
            poller.poll_within(0.02)
            return False
        if not self._outcome_writer.is_empty or not self._heartbeat.is_healthy(
            self._last_outage_at
        ):
            return False
        if any(self.executor.get_claims()) or any(
            map(self.executor.can_place, poller.ready_queues)
        ):
            return False
        if not has_just_polled:
            poller.poll_within(0)
        return has_just_polled and poller.next_due > clock.now() + BURST_LOOKAHEAD_SECONDS

    def _drain(self) -> None:
        if self._heartbeat.state != WorkerState.DRAINING:
            logger.info("Shutting down. Another signal stops running tasks at once.")
            self._heartbeat.state = WorkerState.DRAINING
            self._heartbeat.wake()
            self.executor.drain()
        grace = self._shutdown.take_grace_period()
        if grace is not None and not self.executor.outlives_worker:
            # Store the stop reason first, but stop the tasks even if the database is unavailable.
            with suppress(*db.OUTAGE_ERRORS):
                task_updates.mark_stopping(list(self.executor.get_claims()), StopReason.SHUTDOWN)
            self.executor.interrupt(grace)

    def _close(self) -> None:
        self._maintenance.stop()
        self._poller.close()
        self.executor.close()
        self._heartbeat.stop()
        self._outcome_writer.close()
        if not self._outcome_writer.is_empty:
            logger.error("Some outcomes could not be stored; their tasks will run again.")
        if self._heartbeat.worker_id:
            with suppress(*db.OUTAGE_ERRORS):
                db.run_with_reconnect(partial(workers.mark_stopped, self._heartbeat.worker_id))
        write_fd, self._wakeup_write_fd = self._wakeup_write_fd, -1
        os.close(write_fd)
        os.close(self._wakeup_read_fd)


def run_maintenance_worker(*, burst: bool = False) -> int:
    """Run a worker that serves no queue, only recovery and periodic jobs. Return the exit code."""
    return process.run_worker(
        WorkerLoop(WorkerConfig(queues=(), concurrency=0, burst=burst), SyncExecutor())
    )
