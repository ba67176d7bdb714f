"""The runner and supervisor actors. Ray imports this module before Django is set up."""

import asyncio
import gc
import os
import signal
import sys
from typing import NamedTuple

import ray

from django_ray.exceptions import WorkerError
from django_ray.executors import bootstrap
from django_ray.executors.verification import DatabaseUnavailable
from django_ray.supervision import protocol
from django_ray.supervision.runner_channel import ForwardedOutput, RunnerChannel
from django_ray.supervision.supervisor import Supervisor

POLL_SECONDS = 1.0
# Only the task table decides what is retried.
NO_RETRIES = {"max_restarts": 0, "max_task_retries": 0}


class RunnerAddress(NamedTuple):
    """Identifies a booted runner, and the socket on which it waits for its supervisor."""

    node_id: str
    name: str
    pid: int
    socket_path: str


class DjangoRayRunner:
    """The actor that hosts a runner. Its name appears in the process title."""

    def boot(self, launch: protocol.LaunchRunner) -> RunnerAddress | protocol.LaunchFailed:
        """Load the project, and start listening for the supervisor."""
        self._channel = channel = RunnerChannel()
        # Before Django is set up, so that its log handlers write to these streams.
        sys.stdout, sys.stderr = (
            ForwardedOutput(descriptor, channel).as_text() for descriptor in (1, 2)
        )
        try:
            bootstrap.load_project(launch.boot, waits_for_database=False)
        except WorkerError as error:
            is_final = not isinstance(error, DatabaseUnavailable)
            return protocol.LaunchFailed(launch.runner, str(error), is_final)
        from django_ray.executors.runner_factory import create_runner

        self._runner = create_runner(launch.kind, channel, launch.slots)
        node_id = ray.get_runtime_context().get_node_id()
        return RunnerAddress(node_id, self._runner.name, os.getpid(), channel.listen())

    def serve(self) -> None:
        """Run tasks until the supervisor closes the channel."""
        # Ray's handler raises SystemExit, which would be recorded as the task's own failure.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._channel.accept()
        # Objects loaded so far live as long as the process, so the garbage collector can skip them.
        gc.freeze()
        self._runner.serve()
        self._channel.close()


class SupervisorActor:
    """Hosts the Supervisor of a cluster node. The driver always has one `poll` pending."""

    def __init__(self, lease: float, cancel_grace: float) -> None:
        self._settings = lease, cancel_grace
        self._supervisor: Supervisor | None = None
        self._outbox: list[bytes] = []
        self._has_messages = asyncio.Event()

    async def deliver(self, data: bytes) -> None:
        """Pass the framed messages in `data` to the supervisor."""
        self._supervisor = self._supervisor or Supervisor(self._emit, *self._settings)
        for message in protocol.FrameDecoder().feed(data):
            self._supervisor.deliver(message)

    async def poll(self) -> bytes:
        """Return the supervisor's framed messages, waiting up to POLL_SECONDS for one."""
        timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._has_messages.set)
        await self._has_messages.wait()
        timer.cancel()
        self._has_messages.clear()
        frames, self._outbox = self._outbox, []
        return b"".join(frames)

    def _emit(self, message: protocol.Message) -> None:
        self._outbox.append(protocol.encode_frame(message))
        self._has_messages.set()
