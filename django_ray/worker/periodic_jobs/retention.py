"""Periodic jobs that delete finished tasks past their retention, and unreferenced payloads."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress

from django_ray import conf, db
from django_ray.exceptions import PayloadUnavailable
from django_ray.payloads import cleanup, ownership
from django_ray.retention import task_retention
from django_ray.utils import clock
from django_ray.worker.periodic_jobs import PeriodicJob

BATCH_SIZE = 1000
# Every scan rereads the old rows that must be kept, so each window of them delays the next scan.
DELAY_PER_KEPT_WINDOW_SECONDS = 10.0
# How long the other jobs wait for a background cleanup.
BACKGROUND_WAIT_SECONDS = 0.5


class RetentionCleanup:
    """Deletes tasks past `RETENTION`, scanning one window of rows in each call.

    A scan starts at the oldest row, and ends at the first window that was enqueued too recently.
    """

    def __init__(self) -> None:
        self._cursor = 0
        self._delay = self._next_scan_at = 0.0

    def __call__(self) -> int:
        retention = conf.get_config().retention
        if retention is None or time.monotonic() < self._next_scan_at:
            return 0
        rule, cutoff = task_retention.build_retention_rule(retention), clock.now() - retention
        window = task_retention.find_deletable(rule, self._cursor)
        deleted_count = task_retention.delete_tasks(window.ids[:BATCH_SIZE], rule)
        if len(window.ids) > BATCH_SIZE:
            self._cursor = window.ids[BATCH_SIZE - 1]
        elif window.cursor and window.earliest_enqueue <= cutoff:
            self._cursor = window.cursor
            self._delay += 0 if deleted_count else DELAY_PER_KEPT_WINDOW_SECONDS
        else:
            self._next_scan_at = time.monotonic() + self._delay
            self._cursor, self._delay = 0, 0.0
            return deleted_count + task_retention.delete_workers(cutoff, BATCH_SIZE)
        # A count above 0 continues the scan soon, even if this window had nothing to delete.
        return max(deleted_count, 1)


def delete_by_task_retention() -> int:
    """Delete one batch of tasks past their own `retention` option, and return the count."""
    rule = task_retention.build_retention_rule(None)
    return task_retention.delete_tasks(task_retention.find_by_own_retention(rule, BATCH_SIZE), rule)


def delete_unreferenced_payloads() -> int:
    """Delete unreferenced payloads and artifacts, and return the count of payloads.

    Most payloads are deleted with their last task. This finds the rest, such as a debounced input.
    """
    if storage := conf.get_config().payload_storage:
        # Claim the directory before a later copy of this database can. The next run retries a
        # failure.
        with suppress(PayloadUnavailable):
            ownership.claim_unversioned_directory(storage)
    # Keys are digests, so a random start samples them evenly and workers need no shared cursor.
    start = secrets.token_hex(4)
    keys, has_more = cleanup.find_unreferenced(start)
    if not has_more:
        keys += cleanup.find_unreferenced("")[0]
    count = cleanup.delete_unreferenced(keys[: 5 * cleanup.DELETE_BATCH_SIZE])
    return count + cleanup.delete_unused_artifacts(start)


class BackgroundCleanup:
    """Runs a cleanup in its own thread if `PAYLOAD_STORAGE` is set.

    A storage backend that hangs then blocks neither schedules nor the other periodic jobs.
    """

    def __init__(self, run_cleanup: Callable[[], int]) -> None:
        self._run_cleanup = run_cleanup
        self._future: Future[int] | None = None

    def __call__(self) -> int:
        if not conf.get_config().payload_storage:
            return self._run_cleanup()
        if self._future is None:
            self._future = Future()
            threading.Thread(target=self._run, args=[self._future], daemon=True).start()
            wait([self._future], BACKGROUND_WAIT_SECONDS)
        if not self._future.done():
            # A count above 0 makes the maintenance thread call again soon.
            return 1
        future, self._future = self._future, None
        return future.result()

    def _run(self, future: Future[int]) -> None:
        try:
            with closing(db.get_connection()):
                count = self._run_cleanup()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(count)


JOBS = [
    PeriodicJob("retention", 30, BackgroundCleanup(RetentionCleanup())),
    PeriodicJob("task retention", 15, BackgroundCleanup(delete_by_task_retention)),
    PeriodicJob("payloads", 60, BackgroundCleanup(delete_unreferenced_payloads)),
]
