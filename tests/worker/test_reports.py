"""What error reports contain, and what they omit."""

import asyncio
import subprocess
import sys

import pytest
from django.views.debug import ExceptionReporter

from django_ray.supervision import protocol, runner_process
from django_ray.supervision.supervisor import Supervisor

pytestmark = pytest.mark.once

CRASHING_RUNNER = """
from django_ray.supervision.runner_channel import RunnerChannel
channel = RunnerChannel()
print(channel.listen(), flush=True)
channel.accept()
"""


def test_error_reports_list_no_variable_of_a_runtime_environment(settings):
    shipped = {"env_vars": {"DATABASE_URL": "postgres://shop:hunter2@db/shop"}}
    settings.DJANGO_RAY = {"RUNTIME_ENV": shipped, "RUNTIME_ENVS": {"ml": shipped}, "LEASE": 77}
    mail = ExceptionReporter(None, None, "Something failed.", None).get_traceback_text()
    assert "'LEASE': 77" in mail
    assert "hunter2" not in mail
    assert settings.SECRET_KEY not in mail


@pytest.mark.parametrize(("kills", "ending"), [(7, "crashed"), (8, "out_of_memory")])
def test_exit_cause_uses_kernel_oom_kill_count(monkeypatch, tmp_path, kills, ending):
    counters = tmp_path / "vmstat"
    counters.write_text("pgfault 1\noom_kill 7\n")
    monkeypatch.setattr(runner_process, "VMSTAT_PATH", counters)

    async def get_exit_report(runner):
        messages = asyncio.Queue()
        supervisor = Supervisor(messages.put_nowait, lease=60, cancel_grace=0)
        counters.write_text(f"pgfault 2\noom_kill {kills}\n")
        listen_socket = runner.stdout.readline().strip()
        supervisor.deliver(
            protocol.AttachRunner(1, "main", runner.pid, listen_socket, measures_memory=False)
        )
        while not isinstance(message := await messages.get(), protocol.ExitReport):
            pass
        return message

    command = [sys.executable, "-c", CRASHING_RUNNER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as runner:
        assert asyncio.run(get_exit_report(runner)).ending == ending
