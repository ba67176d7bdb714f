"""The worker's heartbeat, which has its own thread and database connection.

A worker that cannot renew its lease cannot know whether its peers can. So its tasks keep running,
except the exclusive ones: supervisors stop those when the lease expires, and peers do not reclaim
them before then.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from django_ray import conf, db
from django_ray.exceptions import WorkerError
from django_ray.executors import bootstrap
from django_ray.executors.base import Executor
from django_ray.queue import workers
from django_ray.runtime.isolation.threads import THREAD_PREFIX
from django_ray.states import WorkerState
from django_ray.worker.error_handling import OutageTracker
from django_ray.worker.fault_injector import FaultInjector
from django_ray.worker.worker_config import WorkerConfig

HEARTBEAT_INTERVAL_SECONDS = LEASE_RENEWAL_INTERVAL_SECONDS = 1.0
# Used while the database is unavailable or a peer's session is missing.
URGENT_INTERVAL_SECONDS = 0.2


class Heartbeat:
    """Renews the worker's lease, and passes the database's responses to the worker's loop."""

    def __init__(
        self,
        config: WorkerConfig,
        executor: Executor,
        outage: OutageTracker,
        wake: Callable[[], None],
        faults: FaultInjector | None = None,
    ) -> None:
        self._faults = faults or FaultInjector()
        self._config, self._executor, self._outage, self._wake_loop = config, executor, outage, wake
        self._lease = conf.get_config().lease
        self._thread = threading.Thread(
            target=self._run, name=THREAD_PREFIX + "heartbeat", daemon=True
        )
        self._stopped = threading.Event()
        self._wakeup = threading.Event()
        self._last_heartbeat_at = self._renewed_at = time.monotonic()
        self._last_response: workers.HeartbeatResponse | None = None
        self._identity: dict[str, Any] = {}
        self._expire_peers_after = 0.0
        self._stored_status: str | None = None
        self.worker_id = 0
        #: Set by the loop, and stored by the next heartbeat.
        self.state: str = WorkerState.RUNNING
        self.status: str | None = None
        self.pending_resources: list[str] = []
        #: The latest response, until the loop consumes it.
        self.response: workers.HeartbeatResponse | None = None
        self.was_declared_dead = False
        #: Set after a failover, until the loop has checked that its claims still exist.
        self.has_failed_over = False
        #: Until this monotonic time, a peer may still run an exclusive task whose claim was lost in
        #: a failover.
        self.claim_exclusive_after = 0.0

    @property
    def can_expire_peers(self) -> bool:
        """Whether this worker may declare its peers dead.

        False for one lease after an outage of its own, which its peers may have shared.
        """
        now = time.monotonic()
        return now >= self._expire_peers_after and now - self._last_heartbeat_at < self._lease / 2

    def is_healthy(self, since: float = 0.0) -> bool:
        """Return whether the lease is fresh, and was renewed after the monotonic time `since`."""
        if not self._thread.is_alive():
            raise WorkerError("The heartbeat thread has exited. Its traceback is logged above.")
        return self._renewed_at > max(since, time.monotonic() - self._lease / 2)

    def register(self) -> None:
        """Insert a new worker row, and start the heartbeat threads on the first call."""
        config, started_at = self._config, time.monotonic()
        process = {"hostname": socket.gethostname(), "pid": os.getpid()}
        self.worker_id = workers.register_worker(
            **process,
            mode=self._executor.mode,
            address=self._executor.address,
            queues=None if config.queues is None else list(config.queues),
            concurrency=config.concurrency,
            versions=bootstrap.get_versions(),
            lease=self._lease,
        )
        self._identity, self._renewed_at = {"id": self.worker_id, **process}, started_at
        self._executor.set_worker_identity(self._identity)
        self.was_declared_dead, self._stored_status = False, None
        if self._thread.ident is None:
            self._thread.start()
            threading.Thread(
                target=self._renew_supervisor_leases,
                name=THREAD_PREFIX + "lease-renewal",
                daemon=True,
            ).start()
        else:
            self.wake()

    def wake(self) -> None:
        """Send the next heartbeat without waiting for the interval."""
        self._wakeup.set()

    def stop(self) -> None:
        """Stop the heartbeat threads, waiting at most 2 seconds."""
        self._stopped.set()
        self.wake()
        if self._thread.is_alive():
            self._thread.join(2)

    def _run(self) -> None:
        while not self._stopped.is_set():
            interval = min(HEARTBEAT_INTERVAL_SECONDS, self._lease / 5)
            if self._faults.is_partitioned:
                db.disconnect()
            elif not self.was_declared_dead and self._try_send_heartbeat():
                interval = min(interval, URGENT_INTERVAL_SECONDS)
            self._wakeup.wait(interval)
            self._wakeup.clear()
        db.disconnect()

    def _try_send_heartbeat(self) -> bool:
        """Send a heartbeat, handling an outage. Return whether the next one is urgent."""
        started_at = time.monotonic()
        try:
            if db.get_connection().connection is None:
                db.shorten_busy_timeout()
            peer_lost_session = self._send_heartbeat()
        except db.OUTAGE_ERRORS as error:
            self._outage.record_failure(error)
            self._expire_peers_after = time.monotonic() + self._lease
            return True
        self._outage.record_success()
        if not self.was_declared_dead:
            was_healthy, self._renewed_at = self.is_healthy(), started_at
            if not was_healthy:
                self._executor.renew_lease(time.monotonic() - started_at)
            self._wake_loop()
        return peer_lost_session or not self.is_healthy()

    def _renew_supervisor_leases(self) -> None:
        """Tell supervisors that this process is alive, even while a heartbeat query hangs."""
        last_renewal_at = time.monotonic()
        while not self._stopped.wait(min(LEASE_RENEWAL_INTERVAL_SECONDS, self._lease / 10)):
            now = time.monotonic()
            # If this process was suspended for a whole lease, peers may have reclaimed its tasks.
            if now - max(last_renewal_at, self._renewed_at) < self._lease:
                last_renewal_at = now
                self._executor.renew_lease(now - self._renewed_at)

    def _send_heartbeat(self) -> bool:
        """Send a heartbeat. Return whether a peer not yet declared dead has lost its session."""
        status = self.status
        response = workers.send_heartbeat(
            self._identity,
            self.state,
            None if status == self._stored_status else status,
            json.dumps(self.pending_resources) if self.pending_resources else None,
            dies_with_session=self._executor.dies_with_worker,
        )
        now = time.monotonic()
        if now - self._last_heartbeat_at > self._lease / 2:
            self._expire_peers_after = now + self._lease
        self._last_heartbeat_at, self._stored_status = now, status
        if response is None:
            self.was_declared_dead = not self._stopped.is_set()
            self._wake_loop()
            return False
        self._executor.cancel(response.cancelled)
        self._faults.apply_command(response.command or "", self.worker_id)
        # A promoted replica started before the previous heartbeat, unlike a restarted server.
        previous, self._last_response = self._last_response, response
        if previous and previous.server_started != response.server_started < previous.server_time:
            self.claim_exclusive_after = now + self._lease + workers.STOP_MARGIN_SECONDS
            self.has_failed_over = True
        self.response = response
        return any(peer.lost_session and peer.state != WorkerState.DEAD for peer in response.peers)
