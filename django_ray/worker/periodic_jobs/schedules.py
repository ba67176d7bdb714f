"""The periodic job that fires schedules. Between scheduled times it rarely queries the database."""

import math

from django_ray import schedules
from django_ray.redaction import errors
from django_ray.schedules import queries as store
from django_ray.schedules import sync
from django_ray.schedules.scheduler import Scheduler
from django_ray.utils import clock
from django_ray.worker.periodic_jobs import PeriodicJob

# A schedule that was saved or resumed elsewhere is noticed within this time.
POLL_INTERVAL_SECONDS = 5.0
# A declared schedule that no worker has synced for this long has been removed from the code.
RETIRE_AFTER_SECONDS = 300.0


def summarize_error(error: Exception) -> str:
    """Return the redacted one-line description of `error`."""
    return str(errors.describe_error(error)["error"])


class ScheduleJob:
    """Syncs the schedules declared in code to the database, and fires those that are due."""

    def __init__(self) -> None:
        self._scheduler: Scheduler | None = None
        self._next_poll_at = self._next_sync_at = 0.0
        self._next_retire_at = math.inf

    def run(self) -> int:
        """Sync the declared schedules if that is due, then fire due schedules. Return the count."""
        now = clock.now()
        if self._scheduler is None:
            self._scheduler = Scheduler(schedules.get_declared_schedules(), summarize_error)
        if now >= self._next_sync_at:
            self._sync_schedules(now)
        if now < min(self._next_poll_at, self._scheduler.get_wake_time()):
            return 0
        self._next_poll_at = now + POLL_INTERVAL_SECONDS
        return self._scheduler.fire_due()

    def _sync_schedules(self, now: float) -> None:
        sync.sync_schedules(schedules.get_declared_schedules())
        # After an outage, other workers get time to sync their schedules before any is retired.
        if now - self._next_sync_at > sync.LEASE_SECONDS:
            self._next_retire_at = now + RETIRE_AFTER_SECONDS
        if now >= self._next_retire_at:
            store.deactivate_unseen(now - RETIRE_AFTER_SECONDS)
            self._next_retire_at = now + RETIRE_AFTER_SECONDS
        self._next_sync_at, self._next_poll_at = now + sync.RENEWAL_INTERVAL_SECONDS, now


JOBS = [PeriodicJob("schedules", 0.1, ScheduleJob().run)]
