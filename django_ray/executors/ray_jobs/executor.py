"""The worker's side of Ray Jobs."""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from queue import SimpleQueue
from typing import Any

from django_ray import conf, db
from django_ray.exceptions import WorkerError
from django_ray.executors.base import Cancellations, Executor
from django_ray.executors.placement import parse_pool
from django_ray.executors.ray_jobs import MODE
from django_ray.executors.ray_jobs.client import JobApiUnavailable, JobClient, JobRejected, JobState
from django_ray.queue import workers
from django_ray.queue.claim import ClaimCapacity
from django_ray.queue.records import Claim, CompletedClaim, Outcome
from django_ray.redaction.errors import redact
from django_ray.runtime import lost_attempts
from django_ray.states import Ending, State, StopReason
from django_ray.utils import clock

logger = logging.getLogger("django_ray")

POLL_INTERVAL_SECONDS = 0.5
# A job handles a cancellation itself. It is stopped through Ray only if it is still running this
# long after CANCEL_GRACE.
CANCEL_TIMEOUT_SECONDS = 5.0
# A job that has been pending this long is waiting for resources, and no longer occupies a slot.
PLACEMENT_TIMEOUT_SECONDS = 10.0
LAUNCH_RETRY_SECONDS = 300.0

# A job's final state, or why Ray rejected it. None if Ray has no record of it.
type JobResult = JobState | JobRejected | None


@dataclass(eq=False)
class Job:
    """The worker's record of one claim's Ray Job."""

    claim: Claim
    is_submitted: bool = False
    # Ray has confirmed that the job exists.
    is_confirmed: bool = False
    is_pending: bool = True
    # The polling thread has queued it for `collect`.
    is_finished: bool = False
    created_at: float = field(default_factory=time.monotonic)
    cancelled_at: float = inf

    @property
    def is_waiting_for_resources(self) -> bool:
        """Whether it has been waiting for its resources for over PLACEMENT_TIMEOUT_SECONDS."""
        has_placement = bool(parse_pool(self.claim.pool).placement)
        return (
            self.is_pending
            and has_placement
            and time.monotonic() - self.created_at > PLACEMENT_TIMEOUT_SECONDS
        )


class JobExecutor(Executor):
    """Submits Ray Jobs, and builds outcomes for those that end without storing one."""

    mode = MODE
    outlives_worker = True

    def __init__(self, url: str, concurrency: int) -> None:
        if not url.startswith(("http://", "https://")):
            raise WorkerError(f"--job-api needs a URL such as http://head:8265, got {redact(url)}.")
        self.address = redact(url).rstrip("/")
        self._api, self._concurrency = JobClient(url.rstrip("/")), concurrency
        # Replaced and never changed in place, since other threads read it.
        self._jobs: list[Job] = []
        self._finished: SimpleQueue[tuple[Job, JobResult]] = SimpleQueue()
        self._launch_errors: dict[str, tuple[str, float]] = {}
        self._fatal_error: WorkerError | None = None
        self._is_connected: bool | None = None
        self._is_draining = self._is_closed = self._has_completed_job = False
        self._wakeup = threading.Event()

    def describe(self) -> str:
        return f"as Ray Jobs at {self.address}, {self._concurrency} at once"

    def open(self) -> None:
        threading.Thread(target=self._poll_jobs, name="jobs", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    @property
    def is_ready(self) -> bool:
        return bool(self._is_connected)

    def get_claim_capacity(self, pool: str) -> ClaimCapacity | None:
        free_slots = self._concurrency - sum(not job.is_waiting_for_resources for job in self._jobs)
        if free_slots <= 0 or not self.is_ready or not self.can_place(pool):
            return None
        has_isolated_task = any(job.claim.is_isolated for job in self._jobs)
        return ClaimCapacity(free_slots, free_slots, takes_isolated=not has_isolated_task)

    def can_place(self, pool: str) -> bool:
        is_waiting = any(
            job.is_waiting_for_resources and job.claim.pool == pool for job in self._jobs
        )
        return not is_waiting and time.monotonic() >= self._launch_errors.get(pool, ("", 0))[1]

    def submit(self, pool: str, claims: list[Claim]) -> None:
        self._jobs = [*self._jobs, *map(Job, claims)]
        self._wakeup.set()

    def adopt_claims(self, claims: list[Claim], *, may_be_unsent: bool = False) -> None:
        # Another worker's job is never submitted again: Ray may have run it and then lost its
        # record.
        adopted = [
            Job(claim, is_submitted=True, is_confirmed=not may_be_unsent) for claim in claims
        ]
        self._jobs = self._jobs + adopted

    def collect(self) -> list[CompletedClaim]:
        if self._fatal_error:
            raise self._fatal_error
        completed = []
        for _ in range(self._finished.qsize()):
            job, result = self._finished.get()
            try:
                outcome = self._build_outcome(job, result) if job in self._jobs else None
            except db.OUTAGE_ERRORS:
                db.disconnect()
                self._finished.put((job, result))
                continue
            self._jobs = [other for other in self._jobs if other is not job]
            if outcome:
                completed.append((job.claim, outcome))
        return completed

    def get_claims(self) -> Iterable[Claim]:
        return [job.claim for job in self._jobs]

    def cancel(self, cancellations: Cancellations) -> None:
        for job in self._jobs:
            if cancellations.get(job.claim.key):
                job.cancelled_at = min(job.cancelled_at, time.monotonic())

    def drain(self) -> None:
        self._is_draining = True
        self._wakeup.set()

    def is_drained(self) -> bool:
        return all(job.is_confirmed for job in self._jobs)

    def abandon_claims(self) -> None:
        self._jobs = []

    def get_status(self) -> dict[str, Any]:
        runners = [
            {
                "pool": job.claim.pool,
                "state": "starting" if job.is_pending else "busy",
                "tasks": 1,
                "name": f"job for {job.claim.public_id}",
            }
            for job in self._jobs
        ]
        waiting = {job.claim.pool for job in self._jobs if job.is_waiting_for_resources}
        unplaceable = dict.fromkeys(waiting, "its Ray Job is waiting for resources")
        unplaceable |= {pool: message for pool, (message, _) in self._launch_errors.items()}
        return super().get_status() | {"runners": runners, "unplaceable": unplaceable}

    def _poll_jobs(self) -> None:
        while not self._is_closed:
            try:
                self._api.connect()
                for job in self._jobs:
                    if not job.is_finished:
                        self._poll_job(job)
                self._record_connection_state(None)
            except (JobApiUnavailable, JobRejected) as error:
                self._record_connection_state(error)
            except WorkerError as error:
                self._fatal_error, self._is_closed = error, True
            except Exception:
                # Without this thread, the worker would hold its tasks and never run them.
                logger.exception("Watching the Ray Jobs failed.")
                self._fatal_error = WorkerError("Ray Jobs cannot be watched; the error is above.")
                self._is_closed = True
            self.wake()
            self._wakeup.wait(POLL_INTERVAL_SECONDS)
            self._wakeup.clear()

    def _poll_job(self, job: Job) -> None:
        # A submission whose reply was lost is looked up before it is sent again.
        if job.is_submitted and (state := self._api.get_state(job.claim)):
            self._handle_state(job, state)
        elif job.is_confirmed or self._is_draining:
            self._finish_job(job, None)
        else:
            self._submit_job(job)

    def _submit_job(self, job: Job) -> None:
        job.is_submitted = True
        try:
            self._api.submit(job.claim)
        except JobRejected as rejection:
            # Ray also rejects a job that already exists.
            if self._api.get_state(job.claim) is None:
                self._finish_job(job, rejection)
                return
        job.is_confirmed = True

    def _handle_state(self, job: Job, state: JobState) -> None:
        job.is_confirmed, job.is_pending = True, state.is_pending
        now, config = time.monotonic(), conf.get_config()
        is_late = state.is_pending and now - job.created_at > config.job_start_timeout
        stop_delay = 0 if state.is_pending else config.cancel_grace + CANCEL_TIMEOUT_SECONDS
        should_stop = is_late or now >= job.cancelled_at + stop_delay
        if should_stop and not state.has_ended:
            self._api.stop(job.claim)
        # A pending job that starts after all finds its claim superseded, and does nothing.
        if state.has_ended or (should_stop and state.is_pending):
            self._finish_job(job, state)

    def _finish_job(self, job: Job, result: JobResult) -> None:
        job.is_finished = True
        self._finished.put((job, result))

    def _build_outcome(self, job: Job, result: JobResult) -> Outcome | None:
        """Return the outcome to store for `job`, or None if its claim has ended already."""
        if not (claim := workers.get_current_claim(job.claim.key)):
            self._has_completed_job = True
            self._launch_errors.pop(job.claim.pool, None)
            return None
        if result is None:
            if not job.is_confirmed:
                return claim.build_unstarted_outcome()
            cause = "Ray does not know its job; the Ray head may have restarted."
            return lost_attempts.finish_lost_attempt(
                claim, Ending.NODE_LOST, cause, None, alone=False
            )
        if isinstance(result, JobRejected) or result.never_booted:
            self._record_launch_error(claim.pool, result.message)
            return claim.build_unstarted_outcome()
        if job.cancelled_at < inf:
            return lost_attempts.finish_stopped_attempt(claim, StopReason.USER, None)
        if result.is_pending:
            logger.warning("The Ray Job of task %s did not start in time.", claim.public_id)
            return claim.build_outcome(State.QUEUED, due=clock.now() + POLL_INTERVAL_SECONDS)
        ending = Ending.NODE_LOST if result.node_was_lost else Ending.CRASHED
        cause = f"Its Ray Job ended without an outcome. {result.message}"
        return lost_attempts.finish_lost_attempt(
            claim, ending, cause, None, alone=ending == Ending.CRASHED
        )

    def _record_launch_error(self, pool: str, message: str) -> None:
        message = redact(message)
        if not self._has_completed_job and not pool:
            # Raised by the next `collect`, once this task is back in the queue.
            self._fatal_error = WorkerError(f"No Ray Job can start. {message}")
        elif self._launch_errors.get(pool, ("", 0))[0] != message:
            logger.error(
                "Tasks for %s wait, since no Ray Job can start. %s", pool or "Ray", message
            )
        self._launch_errors[pool] = message, time.monotonic() + LAUNCH_RETRY_SECONDS

    def _record_connection_state(self, error: Exception | None) -> None:
        was_down, self._is_connected = self._is_connected is False, error is None
        if error and not was_down:
            cause = redact(str(error))
            logger.warning("The Job API is unavailable (%s). Trying until it is back.", cause)
        elif was_down and not error:
            logger.info("The Job API is back.")
