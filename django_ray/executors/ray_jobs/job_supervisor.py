"""Supervision of a Ray Job's runner, so that timeouts and cancellation need no worker."""

import asyncio
import os
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from django.db import connections

from django_ray import conf, db
from django_ray.db import runner_sessions
from django_ray.executors.placement import parse_pool
from django_ray.executors.runner_exit import build_exit_outcome
from django_ray.executors.runner_factory import create_runner
from django_ray.queue import workers
from django_ray.queue.records import Claim, ClaimKey, Outcome
from django_ray.runtime import db_retry, lost_attempts
from django_ray.runtime.outcome_store import store_outcomes
from django_ray.states import StopReason
from django_ray.supervision import protocol
from django_ray.supervision.runner_channel import RunnerChannel
from django_ray.supervision.supervisor import Supervisor

RUNNER_ID = SEQUENCE_NUMBER = 1
POLL_INTERVAL_SECONDS = 0.5
# Ray follows its SIGTERM with SIGKILL after three seconds.
STOP_GRACE_SECONDS = 1.5


def run_job(key: ClaimKey, session_name: str) -> None:
    """Run the claim `key` in a forked runner, and store its outcome."""
    if not (claim := db_retry.retry_until_available(workers.get_current_claim, key)):
        print("This job's claim has been superseded; there is nothing to do.")
        return
    kind: protocol.RunnerKind = "loop" if parse_pool(claim.pool).is_async else "main"
    channel = RunnerChannel()
    address = channel.listen()
    connections.close_all()
    if (pid := os.fork()) == 0:
        _serve_runner(channel, kind)
    attach = protocol.AttachRunner(RUNNER_ID, kind, pid, address, measures_memory=False)
    result = asyncio.run(JobSupervisor(claim).supervise(attach))
    db_retry.retry_until_available(runner_sessions.end_runner_sessions, session_name)
    completed = [(claim, _build_outcome(claim, result))]
    while completed := db_retry.retry_until_available(store_outcomes, completed):
        time.sleep(POLL_INTERVAL_SECONDS)


def _serve_runner(channel: RunnerChannel, kind: str) -> None:
    try:
        channel.accept()
        create_runner(kind, channel, 1).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(0)


def _build_outcome(claim: Claim, result: Outcome | protocol.ExitReport) -> Outcome:
    if isinstance(result, Outcome):
        return result
    for withheld in result.outcomes.values():
        return msgspec.msgpack.decode(withheld, type=Outcome)
    if not result.running:
        return claim.build_unstarted_outcome()
    ((_, started, stop_reason),) = result.running
    return build_exit_outcome(result, claim, started, stop_reason)


class JobSupervisor:
    """Supervises a job's only runner, and polls its task's row for cancellation."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._outcome: Outcome | None = None
        # Django does not allow database access from the thread of an event loop.
        self._database = ThreadPoolExecutor(1)

    async def supervise(self, attach: protocol.AttachRunner) -> Outcome | protocol.ExitReport:
        """Run the claim, and return its outcome, or the exit report if it produced none."""
        loop = asyncio.get_running_loop()
        self._exited: asyncio.Future[protocol.ExitReport] = loop.create_future()
        self._supervisor = Supervisor(
            self._handle_message, float("inf"), conf.get_config().cancel_grace
        )
        self._supervisor.deliver(attach)
        claims = msgspec.Raw(protocol.encode([self._claim]))
        self._supervisor.deliver(protocol.Dispatch(RUNNER_ID, SEQUENCE_NUMBER, 1, claims))
        loop.add_signal_handler(
            signal.SIGTERM, self._stop_task, StopReason.SHUTDOWN, STOP_GRACE_SECONDS
        )
        poll_task = asyncio.create_task(self._poll_cancellation())
        exit_report = await self._exited
        poll_task.cancel()
        return self._outcome or exit_report

    def _handle_message(self, message: protocol.Message) -> None:
        if isinstance(message, protocol.ExitReport):
            self._exited.set_result(message)
        elif isinstance(message, protocol.RunnerReport):
            slow = [(self._claim, started) for _, started in message.slow]
            self._database.submit(
                lost_attempts.record_running_attempts, slow, [self._claim] * len(message.overdue)
            )
            if message.outcomes:
                self._outcome = msgspec.msgpack.decode(message.outcomes[0], type=Outcome)
            if message.outcomes or message.returned:
                asyncio.get_running_loop().call_soon(
                    self._supervisor.deliver, protocol.StopRunner(RUNNER_ID)
                )

    def _stop_task(self, stop_reason: str, grace: float | None) -> None:
        self._supervisor.deliver(protocol.StopTask(RUNNER_ID, SEQUENCE_NUMBER, stop_reason, grace))

    async def _poll_cancellation(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with suppress(*db.OUTAGE_ERRORS):
                status = await loop.run_in_executor(
                    self._database,
                    db.run_with_reconnect,
                    lambda: workers.get_cancellation_status(self._claim),
                )
                if status is None:
                    self._stop_task(StopReason.SHUTDOWN, 0)
                elif status.is_cancelled:
                    self._stop_task(
                        StopReason.USER,
                        conf.get_config().cancel_grace if status.terminate else None,
                    )
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
