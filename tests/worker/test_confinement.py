"""Local Ray stays on loopback and cleans up, with no configuration by the user."""

import ipaddress
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.app.tasks import add, held
from tests.support.processes import ROOT, Process, build_environment, is_running
from tests.support.rows import wait_for_value
from tests.support.waiting import wait_until
from tests.worker import tasks

pytestmark = [pytest.mark.once, pytest.mark.ray]

WORKER = ["-m", "django", "django_ray_worker", "--local"]


def build_bare_environment(home):
    env = {key: value for key, value in build_environment().items() if not key.startswith("RAY_")}
    return {**env, "HOME": str(home)}


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(not shutil.which("strace"), reason="Install strace to run this test.")
def test_traced_start_uses_only_loopback_and_leaves_only_ray_token(transactional_db, tmp_path):
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    result = tasks.variable.enqueue("HOME")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", trace]
    calls = "trace=connect,sendto,sendmmsg,bind,listen"
    worker = Process([*strace, "-e", calls, sys.executable, *WORKER], build_bare_environment(home))
    try:
        assert wait_for_value(result) == str(home)
        listening = {
            socket.laddr.ip
            for process in worker.descendants()
            for socket in process.net_connections()
            if socket.status == psutil.CONN_LISTEN
        }
        wait_until(lambda: all(each.name() != "ray::IDLE" for each in worker.descendants()))
        psutil.Process(worker.pid).children()[0].terminate()
        # strace ends only when every process that it followed has.
        worker.wait()
    finally:
        worker.kill()
    sent = [line for line in trace.read_text().splitlines() if " bind(" not in line]
    reached = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', "\n".join(sent)))
    assert reached and all(map(is_loopback, reached)), reached
    assert not any("htons(53)" in line for line in sent)
    assert listening and all(map(is_loopback, listening)), listening
    leftovers = [str(path.relative_to(home)) for path in home.rglob("*") if path.is_file()]
    assert leftovers == [".ray/auth_token"]


def test_killed_worker_under_uv_run_beside_another_ray_leaves_nothing(
    transactional_db, tmp_path, cluster, create_latch
):
    uv = shutil.which("uv", path=Path(sys.executable).parent)
    env = {**build_bare_environment(tmp_path), "RAY_ADDRESS": cluster.address}
    command = [
        uv,
        "run",
        "--no-project",
        "--offline",
        "--python",
        sys.executable,
        "python",
        *WORKER,
    ]
    worker = Process(command, env)
    try:
        node = wait_for_value(tasks.whereabouts.enqueue())["node"]
        assert node not in (cluster.head.id, cluster.gpu_node.id)
        assert wait_for_value(add.enqueue(1, 1)) == 2
        running = create_latch()
        held.enqueue(running.path)
        ((runner, _),) = running.wait_for_starts()
        assert psutil.Process(runner).cwd() == str(ROOT)
        descendants = worker.descendants()
        (temp_directory,) = {
            word
            for process in descendants
            for word in process.cmdline()
            if re.fullmatch(r".*/dray-\w+", word) and "=" not in word
        }
        psutil.Process(worker.pid).children()[0].send_signal(signal.SIGKILL)
        wait_until(lambda: not any(is_running(process.pid) for process in descendants))
        assert not Path(temp_directory).exists()
    finally:
        worker.kill()
