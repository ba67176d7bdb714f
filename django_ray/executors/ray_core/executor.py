"""The executor for local Ray and Ray clusters."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from django_ray import conf
from django_ray.exceptions import WorkerError
from django_ray.executors import bootstrap
from django_ray.executors.base import Cancellations, Executor
from django_ray.executors.ray_core.autoscaler import (
    SCALE_UP_DELAY_SECONDS,
    Autoscaler,
    RunnerConfig,
)
from django_ray.executors.ray_core.driver_client import DriverClient
from django_ray.executors.ray_core.pool import Pool, RunnerHandle
from django_ray.executors.ray_core.terminator import SessionTerminator
from django_ray.executors.runner_exit import build_exit_outcome
from django_ray.queue.claim import ClaimCapacity, find_exclusive
from django_ray.queue.records import Claim, CompletedClaim, Outcome
from django_ray.redaction.errors import redact
from django_ray.runtime import lost_attempts
from django_ray.states import Ending, StopReason
from django_ray.supervision import protocol

logger = logging.getLogger("django_ray")

# A claim that gets no runner within this time is released, for any worker to claim.
PENDING_CLAIM_TIMEOUT_SECONDS = 0.2
SCALING_INTERVAL_SECONDS = 0.05
IDLE_POLL_SECONDS = 0.25
EXIT_TIMEOUT_SECONDS = 2.5
MAX_RECONNECT_DELAY_SECONDS = 5.0
# Ray gives its daemons a fixed 30 s to start, which a loaded machine can miss.
LOCAL_START_ATTEMPTS = 5
_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


class CoreExecutor(Executor):
    """Dispatches claims to runner actors through a driver process, and collects outcomes."""

    def __init__(self, address: str | None, runner_config: RunnerConfig) -> None:
        self.mode, self.address = "cluster" if address else "local", redact(address or "")
        # Ray keeps a client's actors for a while, in case the client comes back.
        self.dies_with_worker = "://" not in self.address
        self._address = address
        self._autoscaler = Autoscaler(runner_config, self._send, is_local=not address)
        self._driver: DriverClient | None = None
        self._completed: list[CompletedClaim] = []
        self._terminator = SessionTerminator(lambda: self.wake())
        self._next_sequence_number = 1
        self._cancellations: Cancellations = {}
        self._sent_cancellations: Cancellations = {}
        self._is_draining = False
        self._starved_pool: Pool | None = None
        self._isolated_claim: Claim | None = None
        self._connection_failures = self._start_failures = 0
        self._connect_at = self._scale_down_at = 0.0

    def describe(self) -> str:
        location = f"the Ray cluster at {self.address}" if self.address else "local Ray"
        return f"on {location}, {self._autoscaler.runner_config.concurrency} at once"

    def open(self) -> None:
        config = conf.get_config()
        runtime_env, _ = bootstrap.build_boot_config(None, is_local=not self._address)
        settings = protocol.Connect(self._address, runtime_env, config.lease, config.cancel_grace)
        self._driver = DriverClient(settings)

    def close(self) -> None:
        for runner in self._list_runners():
            self._autoscaler.stop_runner(runner)
        # Give runners time to flush their buffers, such as traces.
        exiting_ids = {runner.id for runner in self._list_runners() if runner.name}
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        while (
            exiting_ids and self._driver and self._driver.wait_for_data(deadline - time.monotonic())
        ):
            if (messages := self._driver.receive()) is None:
                break
            exiting_ids -= {
                message.runner for message in messages if isinstance(message, protocol.ExitReport)
            }
        self._disconnect(immediately=not self._autoscaler.cluster and bool(self._address))

    @property
    def is_ready(self) -> bool:
        return bool(self._autoscaler.cluster) and self._autoscaler.has_started_runner

    def fileno(self) -> int | None:
        return self._driver.fileno() if self._driver else None

    def get_poll_timeout(self) -> float:
        if self._completed:
            return 0
        autoscaler, now = self._autoscaler, time.monotonic()
        is_changing = any(
            pool.pending_claims or now - pool.last_demand_at < 2 * SCALE_UP_DELAY_SECONDS
            for pool in autoscaler.pools.values()
        )
        return SCALING_INTERVAL_SECONDS if is_changing else IDLE_POLL_SECONDS

    def get_claim_capacity(self, pool: str) -> ClaimCapacity | None:
        target_pool = self._autoscaler.get_pool(pool)
        free_slots = self._autoscaler.count_free_slots(target_pool)
        # Busy runners do not prefetch while a pool with more urgent work waits for a slot.
        if free_slots <= 0 and not self._starved_pool and target_pool.has_free_slot:
            self._starved_pool = target_pool
        capacity = target_pool.get_claim_capacity(
            free_slots, may_top_up=self._starved_pool in (None, target_pool)
        )
        if capacity:
            capacity.takes_isolated = not self._has_isolated_claim()
        return capacity

    def submit(self, pool: str, claims: list[Claim]) -> None:
        target_pool = self._autoscaler.get_pool(pool)
        self._isolated_claim = next(
            (claim for claim in claims if claim.is_isolated), self._isolated_claim
        )
        target_pool.add_claims(claims)
        self._dispatch(target_pool)

    def scale_up(self, pool: str, count_ready: Callable[[int], int]) -> None:
        self._autoscaler.scale_up(self._autoscaler.get_pool(pool), count_ready)

    def can_place(self, pool: str) -> bool:
        return not self._autoscaler.find_launch_error(self._autoscaler.get_pool(pool))

    def collect(self) -> list[CompletedClaim]:
        now, self._starved_pool = time.monotonic(), None
        if not self._driver and not self._is_draining and now >= self._connect_at:
            self.open()
        while self._driver and (messages := self._driver.receive()) != []:
            if messages is None:
                self._handle_driver_loss("the connection to Ray ended")
                break
            for message in messages:
                self._handle_message(message)
        if self._cancellations or self._sent_cancellations:
            self._stop_cancelled_tasks()
        for pool in self._autoscaler.pools.values():
            if pool.pending_claims:
                self._process_pending_claims(pool, now)
            if pool.released_claims:
                self._release_claims(pool.released_claims)
                pool.released_claims.clear()
        if now >= self._scale_down_at:
            self._scale_down_at = now + SCALING_INTERVAL_SECONDS
            self._autoscaler.scale_down(self._is_draining)
        completed, self._completed = self._completed, []
        return completed + self._terminator.collect()

    def get_claims(self) -> Iterable[Claim]:
        for pool in self._autoscaler.pools.values():
            yield from pool.pending_claims
            yield from pool.released_claims
            for runner in pool.runners:
                yield from runner.claims.values()
        yield from (claim for claim, _ in self._completed + self._terminator.list_pending())

    def cancel(self, cancellations: Cancellations) -> None:
        self._cancellations = cancellations

    def drain(self) -> None:
        self._is_draining = True
        self._send(protocol.Drain())

    def interrupt(self, grace: float) -> None:
        for runner in self._list_runners():
            for sequence_number in runner.claims:
                self._send(
                    protocol.StopTask(runner.id, sequence_number, StopReason.SHUTDOWN, grace)
                )

    def abandon_claims(self) -> None:
        for pool in self._autoscaler.pools.values():
            pool.pending_claims.clear()
            pool.released_claims.clear()
        for runner in self._list_runners():
            if runner.claims:
                self._autoscaler.stop_runner(runner)

    def set_worker_identity(self, identity: dict[str, Any]) -> None:
        # Peers find a dead worker's sessions by its id, which is part of each runner's name.
        for runner in self._list_runners():
            self._autoscaler.stop_runner(runner)
        self._autoscaler.worker_identity = identity

    def renew_lease(self, lease_age: float) -> None:
        if driver := self._driver:
            driver.try_send(protocol.LeaseRenewal(lease_age))

    def release_idle_runners(self, resources: set[str]) -> None:
        self._autoscaler.release_idle_runners(resources)

    def list_pending_resources(self) -> list[str]:
        return self._autoscaler.list_pending_resources()

    def get_status(self) -> dict[str, Any]:
        return self._autoscaler.get_status()

    def _has_isolated_claim(self) -> bool:
        if self._isolated_claim and not any(
            claim is self._isolated_claim for claim in self.get_claims()
        ):
            self._isolated_claim = None
        return self._isolated_claim is not None

    def _list_runners(self) -> list[RunnerHandle]:
        return list(self._autoscaler.runners.values())

    def _send(self, message: protocol.Message) -> None:
        if self._driver:
            self._driver.send(message)

    def _dispatch(self, pool: Pool) -> None:
        for runner, claims in pool.assign_tasks(self._autoscaler.count_free_slots(pool)):
            first_number = self._next_sequence_number
            self._next_sequence_number += len(claims)
            exclusive = [first_number + index for index in find_exclusive(claims)]
            packed = msgspec.Raw(protocol.encode(claims))
            self._send(protocol.Dispatch(runner.id, first_number, len(claims), packed, exclusive))
            runner.assign_claims(first_number, claims)

    def _process_pending_claims(self, pool: Pool, now: float) -> None:
        if not self._is_draining:
            self._dispatch(pool)
        if self._is_draining or now - pool.pending_since > PENDING_CLAIM_TIMEOUT_SECONDS:
            self._release_claims(pool.release_pending_claims())

    def _release_claims(self, claims: list[Claim]) -> None:
        self._completed += ((claim, claim.build_unstarted_outcome()) for claim in claims)

    def _stop_cancelled_tasks(self) -> None:
        cancelled, grace, sent = self._cancellations, conf.get_config().cancel_grace, {}
        for pool in self._autoscaler.pools.values():
            for claim in [claim for claim in pool.pending_claims if claim.key in cancelled]:
                pool.pending_claims.remove(claim)
                self._release_claims([claim])
        for runner in self._list_runners():
            for sequence_number, claim in runner.claims.items():
                if (force := cancelled.get(claim.key)) is not None:
                    sent[claim.key] = force
                    if self._sent_cancellations.get(claim.key) != force:
                        request = protocol.StopTask(
                            runner.id, sequence_number, StopReason.USER, grace if force else None
                        )
                        self._send(request)
        self._sent_cancellations = sent

    def _handle_message(self, message: protocol.Message) -> None:
        autoscaler = self._autoscaler
        runner = autoscaler.runners.get(getattr(message, "runner", 0))
        match message:
            case protocol.RunnerReport() if runner:
                self._handle_report(runner, message)
            case protocol.ExitReport() if runner:
                self._handle_exit(runner, message)
            case protocol.RunnerReady() if runner:
                autoscaler.mark_ready(runner, message.name)
            case protocol.LaunchFailed() if runner:
                autoscaler.handle_launch_failure(runner, message)
            case protocol.ClusterSnapshot():
                if self._connection_failures:
                    logger.info("Connected to Ray.")
                autoscaler.cluster, self._connection_failures = message.snapshot, 0
            case protocol.DriverFailure() if message.final and not autoscaler.has_started_runner:
                raise WorkerError(
                    f"Cannot use {self.address or 'local Ray'}. {redact(message.text)}"
                )
            case protocol.DriverFailure():
                self._handle_driver_loss(redact(message.text))

    def _handle_report(self, runner: RunnerHandle, report: protocol.RunnerReport) -> None:
        estimator, max_memory = (
            self._autoscaler.estimator,
            self._autoscaler.runner_config.max_memory,
        )
        if report.slow or report.overdue:
            slow = [
                (runner.claims[sequence_number], started)
                for sequence_number, started in report.slow
            ]
            runner.has_slow_task |= bool(slow) and runner.pool.slots == 1
            for claim, _ in slow:
                estimator.add_samples(claim.name, [1.0])
            lost_attempts.record_running_attempts(
                slow, [runner.claims[sequence_number] for sequence_number in report.overdue]
            )
        if report.finished:
            outcomes = map(_decode_outcome, report.outcomes)
            was_occupied = runner.has_slow_task
            completed = list(zip(runner.remove_claims(report.finished), outcomes, strict=True))
            run_seconds = estimator.record_outcomes(completed, report.cpu_wait_seconds)
            if not was_occupied:
                runner.pool.record_fast_tasks(
                    run_seconds,
                    report.cpu_seconds,
                    report.cpu_wait_seconds,
                    self._autoscaler.cpu_count,
                )
            self._completed += completed
            if not runner.claims and (other := runner.pool.find_overloaded_runner()):
                self._send(protocol.RevokeUnstarted(other.id))
        for sequence_number, is_waiting in report.waiting.items():
            (runner.waiting.add if is_waiting else runner.waiting.discard)(sequence_number)
        if report.returned:
            runner.requeue_claims(report.returned)
        runner.is_exiting |= report.is_exiting or bool(max_memory and report.memory > max_memory)

    def _handle_exit(self, runner: RunnerHandle, exit_report: protocol.ExitReport) -> None:
        self._autoscaler.remove_runner(runner)
        running = exit_report.running
        completed = [
            (runner.claims.pop(number), _decode_outcome(raw))
            for number, raw in exit_report.outcomes.items()
        ]
        if running is None:
            running = [(sequence_number, 0.0, None) for sequence_number in runner.claims]
        for sequence_number, started, stop_reason in running:
            claim = runner.claims.pop(sequence_number)
            outcome = build_exit_outcome(exit_report, claim, started, stop_reason)
            outcome.runner = runner.name
            completed.append((claim, outcome))
        self._terminator.add(runner.session_name, completed)
        runner.requeue_claims(list(runner.claims))

    def _handle_driver_loss(self, cause: str) -> None:
        if not self._address and not self._autoscaler.has_started_runner:
            self._handle_start_failure(cause)
        elif not self._connection_failures and not self._is_draining:
            logger.warning("Ray is unavailable (%s). Trying again until it is back.", cause)
        self._disconnect(immediately=False)
        exit_cause = "The worker lost its connection to Ray."
        for runner in self._list_runners():
            self._handle_exit(
                runner, protocol.ExitReport(runner.id, None, Ending.NODE_LOST, exit_cause)
            )
        self._connect_at = time.monotonic() + min(
            self._connection_failures, MAX_RECONNECT_DELAY_SECONDS
        )
        self._connection_failures += 1

    def _handle_start_failure(self, cause: str) -> None:
        """Report that local Ray did not start. Raises WorkerError after the last attempt."""
        self._start_failures += 1
        message = (
            f"Local Ray did not start (attempt {self._start_failures} of {LOCAL_START_ATTEMPTS}): "
            f"{cause.rstrip('.')}."
        )
        if log_directory := self._disconnect(immediately=False, keep_logs=True):
            message += f" Its logs are in {log_directory}"
        if self._start_failures >= LOCAL_START_ATTEMPTS:
            raise WorkerError(message)
        logger.warning("%s", message)

    def _disconnect(self, *, immediately: bool, keep_logs: bool = False) -> str | None:
        driver, self._driver, self._autoscaler.cluster = self._driver, None, None
        return driver.close(immediately=immediately, keep_logs=keep_logs) if driver else None
