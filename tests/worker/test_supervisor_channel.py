"""The supervisor's end of a channel, with a runner that starts no tasks."""

import asyncio
import fcntl

import pytest
from msgspec import Raw

from django_ray.supervision import protocol
from django_ray.supervision.runner_channel import RunnerChannel
from django_ray.supervision.supervisor_channel import SupervisorChannel

pytestmark = pytest.mark.once


def test_full_start_pipe_rejects_tasks_without_blocking(monkeypatch):
    monkeypatch.setattr(RunnerChannel, "_arm_liveness_pipe", lambda self: None)
    no_claims = Raw(protocol.encode([]))

    async def fill_start_pipe():
        runner_end = RunnerChannel()
        supervisor_end = SupervisorChannel(runner_end.listen(), on_notify=print, on_close=print)
        runner_end.accept()
        capacity = (
            fcntl.fcntl(runner_end.start_pipe, fcntl.F_SETPIPE_SZ, 4096)
            // protocol.SEQUENCE_NUMBER.size
        )
        rejected = supervisor_end.send_dispatch(protocol.Dispatch(1, 0, capacity + 9, no_claims))
        assert rejected == range(capacity, capacity + 9)
        rejected = supervisor_end.send_dispatch(protocol.Dispatch(1, capacity + 9, 1, no_claims))
        assert rejected == range(capacity + 9, capacity + 10)
        assert supervisor_end.revoke_unstarted() == list(range(capacity))
        supervisor_end.close()
        runner_end.close()

    asyncio.run(fill_start_pipe())
