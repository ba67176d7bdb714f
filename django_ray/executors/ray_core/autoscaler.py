"""Decides when to start and stop runners."""

import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from django_ray import conf
from django_ray.db import runner_sessions
from django_ray.exceptions import WorkerError
from django_ray.executors import bootstrap
from django_ray.executors.ray_core.duration_estimator import DurationEstimator
from django_ray.executors.ray_core.pool import Pool, RunnerHandle
from django_ray.redaction.errors import redact
from django_ray.supervision import protocol

logger = logging.getLogger("django_ray")

# Starting a runner takes about 1 s, so ignore shorter bursts.
SCALE_UP_DELAY_SECONDS = 0.1
# Runners that spend less than this fraction of their time in tasks are limited by the database.
SATURATED_UTILIZATION = 0.7
# A launch that Ray has not scheduled is cancelled once its pool has had no demand for this long.
CANCEL_LAUNCH_DELAY_SECONDS = 2.0
# A runner that has been idle this long releases its resources to a pool that waits for them.
RELEASE_IDLE_DELAY_SECONDS = 1.5
PLACEMENT_TIMEOUT_SECONDS = 15
SHORT_RETRY_SECONDS, LONG_RETRY_SECONDS = 1.0, 300.0
# A Ray node that joins or leaves makes a few launches fail, which is not worth an error.
LAUNCH_FAILURE_THRESHOLD = 15


@dataclass(frozen=True)
class RunnerConfig:
    """The worker's limits on concurrency, and on each runner's task count and memory."""

    concurrency: int
    # The number of concurrent `def` tasks in each process.
    threads: int = 1
    max_tasks: int | None = None
    max_memory: int | None = None


class Autoscaler:
    """Owns the worker's pools and runners, and scales each pool with its demand."""

    def __init__(
        self, runner_config: RunnerConfig, send: Callable[[protocol.Message], None], is_local: bool
    ) -> None:
        self.runner_config, self._send, self._is_local = runner_config, send, is_local
        self.estimator = DurationEstimator()
        self.pools: dict[str, Pool] = {}
        self.runners: dict[int, RunnerHandle] = {}
        #: The driver's latest cluster snapshot; None while it is not connected.
        self.cluster: dict[str, Any] | None = None
        self.has_started_runner = False
        #: Field values that identify the worker's row, once it has registered.
        self.worker_identity: dict[str, Any] = {}
        self._runner_ids = itertools.count(1)

    @property
    def cpu_count(self) -> float:
        """The number of CPUs in the cluster, or 1 while disconnected."""
        return float(self.cluster["total"].get("CPU", 1)) if self.cluster else 1

    def get_pool(self, name: str) -> Pool:
        """Return the pool called `name`, creating it on first use."""
        if name not in self.pools:
            slots = conf.get_config().async_concurrency
            self.pools[name] = Pool(name, self.estimator, self.runner_config.threads, slots)
        return self.pools[name]

    def count_free_slots(self, pool: Pool) -> int:
        """Return how many more tasks may run under the concurrency limit that applies to `pool`."""
        limit = self._get_concurrency(pool.is_shared_async)
        return limit - sum(
            other.busy_slots
            for other in self.pools.values()
            if other.is_shared_async == pool.is_shared_async
        )

    def scale_up(self, pool: Pool, count_ready: Callable[[int], int]) -> None:
        """Start runners for `pool` if all of its runners are busy and more would help."""
        now = time.monotonic()
        if now - pool.last_demand_at > 2 * SCALE_UP_DELAY_SECONDS:
            pool.full_since = None
        pool.last_demand_at = now
        serving = pool.list_ready_runners()
        if pool.has_free_slot:
            pool.full_since = None
            return
        if pool.full_since is None:
            pool.full_since, pool.work_seconds = now, 0
        concurrency = self.runner_config.concurrency
        if (serving and now - pool.full_since < SCALE_UP_DELAY_SECONDS) or not self._may_launch(
            pool, now
        ):
            return
        is_saturated = pool.work_seconds > SATURATED_UTILIZATION * (now - pool.full_since) * len(
            serving
        )
        pool.full_since, pool.work_seconds = now, 0
        count = pool.count_missing_runners(concurrency, concurrency)
        if pool.slots == 1 and not all(runner.has_slow_task for runner in serving):
            count = min(count, self._get_scale_up_step(pool, serving) if is_saturated else 0)
        elif not serving and not pool.requirements.placement:
            # The first runner will show whether these tasks are slow enough to need more.
            count = min(count, 1 - len(pool.list_starting_runners()))
        if count > 0:
            task_count = len(pool.pending_claims) + count_ready(concurrency)
            count = min(count, pool.count_missing_runners(task_count, concurrency))
        if pool.requirements.placement:
            # Launches that Ray cannot schedule must not exhaust the pending launches allowed to
            # other pools.
            pending = sum(
                len(other.list_starting_runners())
                for other in self.pools.values()
                if other.requirements.placement
            )
            count = min(count, max(concurrency - pending, 0 if pool.list_starting_runners() else 1))
        for _ in range(count):
            self._launch(pool)

    def scale_down(self, is_draining: bool) -> None:
        """Stop runners that are unneeded or exiting, and keep one default runner idle."""
        now, config = time.monotonic(), conf.get_config()
        default_pool = self.get_pool("")
        for runner in list(self.runners.values()):
            pool = runner.pool
            if runner.name is None:
                is_spare = pool is default_pool or not pool.requirements.placement
                is_unneeded = (
                    now - pool.last_demand_at > CANCEL_LAUNCH_DELAY_SECONDS and not is_spare
                )
            else:
                is_last = pool is default_pool and default_pool.list_ready_runners() == [runner]
                is_unneeded = (
                    now - runner.state_changed_at > config.runner_idle_timeout and not is_last
                )
            if not runner.claims and (is_unneeded or runner.is_exiting):
                self.stop_runner(runner)
        # One default runner is kept idle, so that a new task does not wait for a process to start.
        needs_spare = all(
            default_pool.slots == 1
            and runner.has_slow_task
            and now - runner.state_changed_at > SCALE_UP_DELAY_SECONDS
            for runner in default_pool.list_ready_runners()
        )
        if needs_spare and not is_draining and self._may_launch(default_pool, now):
            for _ in range(default_pool.count_missing_runners(1, self.runner_config.concurrency)):
                self._launch(default_pool)

    def stop_runner(self, runner: RunnerHandle) -> None:
        """Send StopRunner for `runner`, unless it was sent already."""
        if not runner.is_stopped:
            runner.is_exiting = runner.is_stopped = True
            self._send(protocol.StopRunner(runner.id))

    def remove_runner(self, runner: RunnerHandle) -> None:
        """Remove a runner that has exited or failed to start."""
        del self.runners[runner.id]
        runner.pool.runners.remove(runner)

    def mark_ready(self, runner: RunnerHandle, name: str) -> None:
        """Record that `runner` has booted, and clear its pool's launch error."""
        runner.name, runner.state_changed_at = name, time.monotonic()
        runner.pool.launch_error, runner.pool.launch_failure_count = None, 0
        self.has_started_runner = True

    def handle_launch_failure(self, runner: RunnerHandle, failure: protocol.LaunchFailed) -> None:
        """Record a failed launch, and delay the pool's next one.

        Raises WorkerError if the default pool fails permanently before any runner has started.
        """
        self.remove_runner(runner)
        if failure.final and not runner.pool.name and not self.has_started_runner:
            raise WorkerError(f"No runner can start. {redact(failure.text)}")
        self._record_launch_error(runner.pool, redact(failure.text), failure.final)

    def find_launch_error(self, pool: Pool) -> str | None:
        """Return why no runner can start for `pool`, or None."""
        if pool.launch_error or not self.cluster or not pool.requirements.placement:
            return pool.launch_error
        return pool.requirements.find_placement_error(self.cluster)

    def list_pending_resources(self) -> list[str]:
        """Return the resources that starting runners wait for, which idle ones could release."""
        now, available = time.monotonic(), self.cluster["available"] if self.cluster else {}
        return sorted(
            {
                name
                for pool in self.pools.values()
                if pool.list_starting_runners()
                and now - pool.last_demand_at < 1
                and not self.find_launch_error(pool)
                for name, amount in pool.requirements.resources.items()
                if available.get(name, 0) < amount
                or (not pool.list_ready_runners() and self._is_launch_overdue(pool))
            }
        )

    def release_idle_runners(self, resources: set[str]) -> None:
        """Stop the idle runners that reserve any of `resources`."""
        now = time.monotonic()
        for runner in list(self.runners.values()):
            is_idle = (
                runner.name
                and not runner.claims
                and now - runner.state_changed_at > RELEASE_IDLE_DELAY_SECONDS
            )
            if is_idle and not resources.isdisjoint(runner.pool.requirements.resources):
                self.stop_runner(runner)

    def get_status(self) -> dict[str, Any]:
        """Return the status of the runners, pools and cluster, for the worker's row."""
        now = time.monotonic()
        runners = [
            {
                "pool": runner.pool.name,
                "state": "busy" if runner.claims else "idle" if runner.name else "starting",
                "tasks": len(runner.claims),
                "name": runner.name,
            }
            for runner in self.runners.values()
        ]
        demanded_pools = (pool for pool in self.pools.values() if now - pool.last_demand_at < 2)
        return {
            "runners": runners,
            "unplaceable": {
                pool.name: error
                for pool in demanded_pools
                if (error := self.find_launch_error(pool))
            },
            "connected": bool(self.cluster),
            "ray": self.cluster,
            "blocked": [kind for kind in ("def", "async") if self._is_blocked(kind == "async")],
        }

    def _get_concurrency(self, is_shared_async: bool) -> int:
        return (
            conf.get_config().async_concurrency
            if is_shared_async
            else self.runner_config.concurrency
        )

    def _is_blocked(self, is_shared_async: bool) -> bool:
        """Return whether every slot of this kind holds a task that waits for a free slot."""
        runners = [
            each for each in self.runners.values() if each.pool.is_shared_async == is_shared_async
        ]
        limit = self._get_concurrency(is_shared_async)
        return sum(len(runner.waiting & runner.claims.keys()) for runner in runners) >= limit

    def _is_launch_overdue(self, pool: Pool) -> bool:
        """Return whether a launch is overdue: free resources may be split between nodes."""
        launched_at = min(runner.state_changed_at for runner in pool.list_starting_runners())
        return time.monotonic() - launched_at > PLACEMENT_TIMEOUT_SECONDS

    def _get_scale_up_step(self, pool: Pool, serving: list[RunnerHandle]) -> int:
        """Return how many runners to add for fast tasks: in steps, up to `max_parallelism`."""
        fast_count = sum(not runner.has_slow_task for runner in serving)
        return (
            0
            if pool.list_starting_runners()
            else int(min(max(1, fast_count // 2), pool.max_parallelism - fast_count))
        )

    def _may_launch(self, pool: Pool, now: float) -> bool:
        return self.cluster is not None and bool(self.worker_identity) and now >= pool.retry_at

    def _launch(self, pool: Pool) -> None:
        name = pool.requirements.runtime_env
        try:
            runtime_env, boot = bootstrap.build_boot_config(name, is_local=self._is_local)
        except ValueError as error:
            self._record_launch_error(pool, str(error), True)
            return
        boot.proof = "Worker", self.worker_identity
        boot.session_name = runner_sessions.create_session_name(self.worker_identity["id"])
        runner = RunnerHandle(
            next(self._runner_ids), pool, self.runner_config.max_tasks or inf, boot.session_name
        )
        self.runners[runner.id] = runner
        pool.runners.append(runner)
        self._send(
            protocol.LaunchRunner(
                runner.id,
                pool.kind,
                pool.slots,
                pool.requirements.placement,
                runtime_env if name else {},
                boot,
                measures_memory=self.runner_config.max_memory is not None,
            )
        )

    def _record_launch_error(self, pool: Pool, message: str, is_permanent: bool) -> None:
        pool.retry_at = time.monotonic() + (
            LONG_RETRY_SECONDS if is_permanent and pool.name else SHORT_RETRY_SECONDS
        )
        pool.launch_failure_count += 1
        if not pool.launch_error and (
            is_permanent or pool.launch_failure_count >= LAUNCH_FAILURE_THRESHOLD
        ):
            pool.launch_error = message
            subject = f"Tasks for {pool.name}" if pool.name else "Tasks"
            logger.error("%s wait, since no runner can start. %s", subject, message)
