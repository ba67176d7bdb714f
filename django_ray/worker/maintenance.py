"""The thread that runs the periodic jobs."""

import logging
import random
import threading
import time

from django_ray import db
from django_ray.queue import workers
from django_ray.queue.snapshot import read_snapshot
from django_ray.runtime.isolation.threads import THREAD_PREFIX
from django_ray.worker.error_handling import ErrorGuard, OutageTracker
from django_ray.worker.fault_injector import FaultInjector
from django_ray.worker.periodic_jobs import (
    PeriodicJob,
    queue,
    retention,
    rollups,
    schedules,
    workflows,
)
from django_ray.worker.poller import Poller

logger = logging.getLogger("django_ray")

PERIODIC_JOBS = [*queue.JOBS, *schedules.JOBS, *workflows.JOBS, *retention.JOBS, *rollups.JOBS]
# The minimum delay before a job that found work runs again, so that a long cleanup does not starve
# tasks.
MIN_JOB_INTERVAL = 0.05
# A job that waits for a user's open transaction would delay all other jobs.
LOCK_TIMEOUT_MS = 500


class MaintenanceThread:
    """Schedules the periodic jobs on one thread, and handles their errors."""

    def __init__(self, outage: OutageTracker, poller: Poller, faults: FaultInjector) -> None:
        self._outage, self._poller, self._faults = outage, poller, faults
        self._jobs = [
            *PERIODIC_JOBS,
            PeriodicJob("unserved queues", 30, self._warn_of_unserved_queues),
        ]
        self._next_run_at = dict.fromkeys(self._jobs, 0.0)
        self._guard = ErrorGuard()
        self._unserved_queues: set[str] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, name=THREAD_PREFIX + "maintenance", daemon=True
        )
        self.has_run = False

    def start(self) -> None:
        """Start the thread. Every job is due immediately."""
        self._thread.start()

    def stop(self) -> None:
        """Stop the thread, waiting at most 2 seconds."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(2)

    def _run(self) -> None:
        db.set_lock_timeout(LOCK_TIMEOUT_MS)
        while not self._stopping.wait(max(0, min(self._next_run_at.values()) - time.monotonic())):
            for job in self._jobs:
                if self._next_run_at[job] <= time.monotonic():
                    started_at = time.monotonic()
                    if self._run_job(job):
                        delay = max(MIN_JOB_INTERVAL, time.monotonic() - started_at)
                    else:
                        delay = job.interval * random.uniform(0.9, 1.1)
                    self._next_run_at[job] = time.monotonic() + delay
            self.has_run = True
        db.disconnect()

    def _run_job(self, job: PeriodicJob) -> int:
        """Run `job` if it is needed, and return its count, or 0 if it fails."""
        if self._faults.is_partitioned:
            db.disconnect()
            return 0
        if (snapshot := self._poller.latest_snapshot) and not job.is_needed(snapshot):
            return 0
        count = 0
        try:
            with self._guard.contain_errors(f"The periodic job {job.name!r}"):
                count = db.run_with_reconnect(job.run)
            self._outage.record_success()
        except db.OUTAGE_ERRORS as error:
            self._outage.record_failure(error)
        finally:
            db.get_connection().queries_log.clear()
        return count

    def _warn_of_unserved_queues(self) -> int:
        queues = {
            head.queue_name for head in (self._poller.latest_snapshot or read_snapshot()).heads
        }
        live_workers = workers.list_alive_workers() if queues else []
        unserved = {
            name for name in queues if not any(worker.serves_queue(name) for worker in live_workers)
        }
        for name in sorted(unserved - self._unserved_queues):
            logger.warning("Queue %r has ready tasks, and no worker serves it.", name)
        self._unserved_queues = unserved
        return 0
