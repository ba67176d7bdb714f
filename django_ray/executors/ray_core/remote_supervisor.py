"""The driver's proxy for the supervisor on a cluster node."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from django_ray.executors.ray_core.actors import NO_RETRIES
from django_ray.supervision import protocol
from django_ray.supervision.protocol import Message

if TYPE_CHECKING:
    from django_ray.executors.ray_core.driver import Driver

# How long to wait for an actor's reply, or for Ray to report why the actor died.
ACTOR_REPLY_TIMEOUT_SECONDS = 3.0


async def wait_for_reply(call: Any, timeout: float | None) -> Any:
    """Return the result of the actor call `call`, or raise TimeoutError after `timeout` seconds.

    The call is shielded, because over ray:// a reply to a cancelled wait is logged as an error.
    """
    return await asyncio.wait_for(asyncio.shield(call), timeout)


class RemoteSupervisor:
    """Starts a SupervisorActor on a node, and relays its messages to the driver."""

    def __init__(self, driver: Driver, node_id: str) -> None:
        self._driver, self._node_id = driver, node_id
        affinity = NodeAffinitySchedulingStrategy(node_id, soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": affinity, **NO_RETRIES}
        settings = driver.settings.lease, driver.settings.cancel_grace
        self.actor = driver.supervisor_class.options(**options).remote(*settings)
        self._poll_task = driver.start_task(self._poll_messages())

    def deliver(self, message: Message) -> None:
        """Send `message` to the supervisor, without waiting for it to arrive."""
        self.actor.deliver.remote(protocol.encode_frame(message))

    async def is_alive(self) -> bool:
        """Return whether the actor replies within ACTOR_REPLY_TIMEOUT_SECONDS."""
        try:
            await wait_for_reply(self.actor.deliver.remote(b""), ACTOR_REPLY_TIMEOUT_SECONDS)
        except RayError, TimeoutError:
            return False
        return True

    def close(self) -> None:
        """Stop polling, and kill the actor."""
        self._poll_task.cancel()
        ray.kill(self.actor)

    async def _poll_messages(self) -> None:
        # After a lease without contact, the supervisor has stopped its runners. The first poll has
        # no timeout, because starting the actor may take longer.
        timeout = None
        with suppress(RayError, TimeoutError):
            while True:
                data = await wait_for_reply(self.actor.poll.remote(), timeout)
                timeout = self._driver.settings.lease + ACTOR_REPLY_TIMEOUT_SECONDS
                for message in protocol.FrameDecoder().feed(data):
                    self._driver.handle_supervisor_message(message)
        self._driver.handle_node_loss(self._node_id)
