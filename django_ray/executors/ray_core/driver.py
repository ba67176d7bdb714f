"""The driver, which owns the Ray actors of one worker."""

import asyncio
import socket
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from django_ray.executors import ray_cluster
from django_ray.executors.ray_core.actors import NO_RETRIES, DjangoRayRunner, SupervisorActor
from django_ray.executors.ray_core.log_writer import LogWriter
from django_ray.executors.ray_core.remote_supervisor import (
    ACTOR_REPLY_TIMEOUT_SECONDS,
    RemoteSupervisor,
    wait_for_reply,
)
from django_ray.states import Ending
from django_ray.supervision import protocol
from django_ray.supervision.protocol import Connect, ExitReport, LaunchRunner, Message
from django_ray.supervision.supervisor import Supervisor

SNAPSHOT_INTERVAL_SECONDS = 2.0
# A process this many times as large as the one that Ray killed is considered the cause.
OOM_CAUSE_SIZE_RATIO = 1.5


class Driver(asyncio.Protocol):
    """Starts runners on Ray, and relays messages between their supervisors and the worker."""

    def __init__(self, settings: Connect, dashboard_url: str | None) -> None:
        self.settings, self._dashboard_url = settings, dashboard_url
        self.supervisor_class: Any = ray.remote(SupervisorActor)
        self._runner_class: Any = ray.remote(DjangoRayRunner)
        self._decoder, self._log_writer = protocol.FrameDecoder(), LogWriter()
        self._supervisors: dict[str, Supervisor | RemoteSupervisor] = {}
        self._actors: dict[int, Any] = {}
        self._serve_calls: dict[int, Any] = {}
        self._node_ids: dict[int, str] = {}
        self._target_node_ids: dict[int, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, worker_socket: socket.socket) -> None:
        """Serve the worker on `worker_socket` until it disconnects or a background task fails."""
        loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[None] = loop.create_future()
        self._cluster = ray_cluster.get_snapshot(self._dashboard_url)
        transport, _ = await loop.connect_accepted_socket(lambda: self, worker_socket)
        self._write = transport.write
        self.start_task(self._poll_cluster())
        try:
            await self._stopped
        finally:
            # Peers may be about to reclaim these tasks, so stop them before disconnecting from Ray.
            for runner_id, node_id in list(self._node_ids.items()):
                self._supervisors[node_id].deliver(protocol.StopRunner(runner_id))
            self._log_writer.close(timeout=1)

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` in the background. An exception in it stops the driver."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        return task

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            if isinstance(message, LaunchRunner):
                self._launch(message)
            elif (runner_id := getattr(message, "runner", None)) is None:
                for supervisor in self._supervisors.values():
                    supervisor.deliver(message)
            elif runner_id in self._node_ids:
                self._supervisors[self._node_ids[runner_id]].deliver(message)
            elif isinstance(message, protocol.StopRunner):
                self._remove_runner(ExitReport(runner_id, []))

    def connection_lost(self, error: Exception | None) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    def handle_supervisor_message(self, message: Message) -> None:
        """Handle a message from a supervisor."""
        if isinstance(message, protocol.RunnerOutput):
            self._log_writer.write(message)
        elif not isinstance(message, ExitReport):
            self._send(message)
        elif message.ending in (Ending.CRASHED, Ending.OUT_OF_MEMORY):
            self.start_task(self._diagnose_exit(message))
        else:
            self._remove_runner(message)

    def handle_node_loss(self, node_id: str) -> None:
        """Report all runners of `node_id` as lost, because its supervisor is unreachable."""
        del self._supervisors[node_id]
        for runner_id in [
            runner_id for runner_id, node in self._node_ids.items() if node == node_id
        ]:
            self._remove_runner(
                ExitReport(runner_id, None, Ending.NODE_LOST, _describe_node_loss(node_id))
            )

    def _send(self, message: Message) -> None:
        if not self._stopped.done():
            self._write(protocol.encode_frame(message))

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._stopped.done():
            self._send(protocol.DriverFailure(ray_cluster.summarize_error(error), final=False))
            self._stopped.set_result(None)

    async def _poll_cluster(self) -> None:
        while True:
            self._send(protocol.ClusterSnapshot(self._cluster))
            await asyncio.sleep(SNAPSHOT_INTERVAL_SECONDS)
            self._cluster = await asyncio.to_thread(ray_cluster.get_snapshot, self._dashboard_url)

    def _launch(self, launch: LaunchRunner) -> None:
        options = {"num_cpus": 0, **launch.placement, **NO_RETRIES}
        if launch.runtime_env:
            options["runtime_env"] = launch.runtime_env
        if not launch.placement:
            node_id = ray_cluster.select_default_node(
                self._cluster, Counter(self._target_node_ids.values())
            )
            self._target_node_ids[launch.runner] = node_id
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node_id, soft=False)
            # Start the supervisor concurrently with the runner.
            self._get_supervisor(node_id)
        try:
            actor = self._actors[launch.runner] = self._runner_class.options(**options).remote()
        except (TypeError, ValueError) as error:
            self._remove_runner(
                protocol.LaunchFailed(launch.runner, ray_cluster.summarize_error(error), final=True)
            )
        else:
            self.start_task(self._boot(launch, actor))

    async def _boot(self, launch: LaunchRunner, actor: Any) -> None:
        try:
            response = await actor.boot.remote(launch)
        except RayError as error:
            failure = ray_cluster.summarize_error(error), ray_cluster.is_permanent_boot_error(error)
            response = protocol.LaunchFailed(launch.runner, *failure)
        if launch.runner not in self._actors:
            return
        if isinstance(response, protocol.LaunchFailed):
            self._remove_runner(response)
            return
        self._node_ids[launch.runner] = response.node_id
        self._serve_calls[launch.runner] = actor.serve.remote()
        supervisor = self._get_supervisor(response.node_id)
        supervisor.deliver(
            protocol.AttachRunner(
                launch.runner,
                launch.kind,
                response.pid,
                response.socket_path,
                launch.measures_memory,
            )
        )
        if isinstance(supervisor, RemoteSupervisor):
            with suppress(RayError):
                await supervisor.actor.deliver.remote(b"")
        self._send(protocol.RunnerReady(launch.runner, response.name))

    def _get_supervisor(self, node_id: str) -> Supervisor | RemoteSupervisor:
        if node_id not in self._supervisors:
            # Local Ray's runners are on this machine, so their supervisor needs no actor.
            self._supervisors[node_id] = (
                RemoteSupervisor(self, node_id)
                if self.settings.address
                else Supervisor(
                    self.handle_supervisor_message, self.settings.lease, self.settings.cancel_grace
                )
            )
        return self._supervisors[node_id]

    async def _diagnose_exit(self, exit_report: ExitReport) -> None:
        """Refine `exit_report` with Ray's error: a task is blamed only if its node is alive."""
        if exit_report.runner not in self._node_ids:
            return
        node_id = self._node_ids[exit_report.runner]
        supervisor = self._supervisors[node_id]
        try:
            await wait_for_reply(self._serve_calls[exit_report.runner], ACTOR_REPLY_TIMEOUT_SECONDS)
        except (RayError, TimeoutError) as error:
            if isinstance(error, OutOfMemoryError) or "running low on memory" in str(error):
                exit_report.ending = Ending.OUT_OF_MEMORY
                exit_report.cause = "Ray killed its runner because the Ray node ran out of memory."
                self._evict_larger_runner(exit_report, supervisor)
            elif isinstance(error, TimeoutError) or ray_cluster.is_node_failure(error):
                exit_report.ending, exit_report.cause = (
                    Ending.NODE_LOST,
                    _describe_node_loss(node_id),
                )
        if isinstance(supervisor, RemoteSupervisor) and not await supervisor.is_alive():
            exit_report.ending, exit_report.cause = Ending.NODE_LOST, _describe_node_loss(node_id)
        self._remove_runner(exit_report)

    def _evict_larger_runner(
        self, exit_report: ExitReport, supervisor: Supervisor | RemoteSupervisor
    ) -> None:
        """Kill the runner that exhausted the memory, since Ray kills the newest process."""
        runner_id, size = exit_report.largest_runner
        if size > max(
            OOM_CAUSE_SIZE_RATIO * exit_report.memory,
            exit_report.largest_process / OOM_CAUSE_SIZE_RATIO,
        ):
            supervisor.deliver(protocol.EvictRunner(runner_id))
            exit_report.cause_owner = "other"
        elif exit_report.largest_process > OOM_CAUSE_SIZE_RATIO * exit_report.memory:
            exit_report.cause_owner = "unknown"

    def _remove_runner(self, final_message: ExitReport | protocol.LaunchFailed) -> None:
        runner_id = final_message.runner
        self._send(final_message)
        for table in (self._serve_calls, self._node_ids, self._target_node_ids):
            table.pop(runner_id, None)
        if actor := self._actors.pop(runner_id, None):
            ray.kill(actor)
        # An idle supervisor would keep its Ray node from being scaled down.
        for node_id in (
            self._supervisors.keys() - self._node_ids.values() - {*self._target_node_ids.values()}
        ):
            if isinstance(supervisor := self._supervisors[node_id], RemoteSupervisor):
                del self._supervisors[node_id]
                supervisor.close()


def _describe_node_loss(node_id: str) -> str:
    return f"Its Ray node ({node_id[:12]}) was lost."
