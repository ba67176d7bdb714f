import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml
from django.db import connection
from django.db.utils import ConnectionHandler

from django_ray.models import Worker
from tests.app.tasks import echo
from tests.monitoring.support import read_code_blocks
from tests.support.postgres import find_free_port
from tests.support.processes import ROOT, Process, build_database_url, build_environment
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.once, pytest.mark.process]

ENTRYPOINT = ROOT / "docker/entrypoint.sh"
WORKER = "python manage.py django_ray_worker"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.fixture
def run_entrypoint(tmp_path):
    """Run the entrypoint with stub programs that print their arguments."""
    for program in ("python", "gunicorn", "ray"):
        (tmp_path / program).write_text(f"#!/bin/sh\nprintf '%s\\n' {program} \"$@\"\n")
        (tmp_path / program).chmod(0o755)

    def run(arguments, variables):
        env = {"PATH": f"{tmp_path}:{os.defpath}", **variables}
        command = [ENTRYPOINT, *arguments.split()]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("arguments", "variables", "command"),
    [
        ("web -w 2", {}, "gunicorn --bind 0.0.0.0:8000 --pythonpath docker -w 2 example_wsgi"),
        ("migrate", {}, "python manage.py migrate --no-input"),
        ("ray start", {}, "ray start"),
        ("worker --all-queues", {}, f"{WORKER} --local --all-queues"),
        (
            "worker",
            {"DJANGO_RAY_QUEUE": "mail", "DJANGO_RAY_QUEUES": ""},
            f"{WORKER} --queue=mail --local",
        ),
        (
            "worker",
            {"DJANGO_RAY_QUEUE": "x", "DJANGO_RAY_QUEUES": "a, b"},
            f"{WORKER} '--queue=a, b' --local",
        ),
        ("worker", {"DJANGO_RAY_QUEUES": "* $(id)"}, f"{WORKER} '--queue=* $(id)' --local"),
        ("worker-cluster", {"RAY_ADDRESS": "auto"}, f"{WORKER} --cluster=auto"),
    ],
)
def test_entrypoint_builds_command(run_entrypoint, arguments, variables, command):
    assert run_entrypoint(arguments, variables).stdout.splitlines() == shlex.split(command)


@pytest.mark.parametrize(
    ("arguments", "cause"), [("", "give web"), ("worker-cluster", "RAY_ADDRESS")]
)
def test_entrypoint_rejects_invalid_arguments(run_entrypoint, arguments, cause):
    completed = run_entrypoint(arguments, {})
    assert (completed.returncode, completed.stdout) == (1, "")
    assert cause in completed.stderr


@pytest.fixture
def container():
    processes = []

    def start(arguments, env):
        processes.append(Process([ENTRYPOINT, *arguments.split()], {**env, "PATH": PATH}))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        print(process.output)


def test_worker_reads_environment_and_receives_sigterm(container, transactional_db):
    result = echo.using(queue_name="b").enqueue(7)
    variables = {"DJANGO_RAY_QUEUES": " a, b,\r", "DJANGO_RAY_CONCURRENCY": "1"}
    worker = container("worker", build_environment(env=variables))
    wait_until(lambda: result.refresh() or result.is_finished)
    row = Worker.objects.get()
    assert (result.return_value, row.mode, row.queues, row.concurrency) == (
        7,
        "local",
        ["a", "b"],
        1,
    )
    assert worker.stop() == 128 + signal.SIGTERM


def test_site_is_migrated_and_served_with_static_files(container, tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    env = {
        "DATABASE_URL": f"sqlite:///{tmp_path}/db",
        "DEBUG": "false",
        "SECRET_KEY": "only-for-tests",
        "STATIC_ROOT": str(tmp_path / "static"),
        "WEB_BIND": address,
        "HOME": str(tmp_path),
    }
    for step in ("migrate", "python manage.py collectstatic --no-input"):
        assert container(step, env).wait() == 0
    web = container("web", env)

    def get(path):
        with suppress(OSError), urlopen(f"http://{address}/{path}") as response:
            return response.read()

    assert json.loads(wait_until(lambda: get("ray/health/"))) == {"status": "ok"}
    assert get("static/admin/css/base.css")
    assert web.stop() == 0


@pytest.fixture
def make(tmp_path):
    """Run a make target on a copy of docker/, and return the arguments passed to Compose."""
    shutil.copytree(ROOT / "docker", tmp_path / "docker", ignore=shutil.ignore_patterns(".env"))
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)

    def run(*arguments):
        command = ["make", "--silent", "COMPOSE=echo", *arguments]
        env = {"PATH": PATH}
        output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
        return output.replace("--file docker/compose.yml ", "").strip()

    return run


def test_make_targets(make, tmp_path):
    assert make("up") == "up --build --detach"
    file = tmp_path / "docker/.env"
    secrets = file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert len({line.partition("=")[2] for line in secrets.split()}) == 4
    assert make("down") == "down"
    assert make("status").endswith("django_ray doctor")
    assert make("scale", "WORKERS=4").endswith("--no-deps --scale worker=4 worker")
    assert make("logs", "SERVICE=web", "ARGS=--follow") == "logs --tail 200 --follow web"
    assert file.read_text() == secrets
    with pytest.raises(subprocess.CalledProcessError):
        make("scale")


def test_compose_file_is_valid(make, tmp_path):
    for compose in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(compose[0]) and not subprocess.call([*compose, "version"]):
            break
    else:
        pytest.skip("needs Docker Compose")
    make("up")
    command = [*compose, "--file", "docker/compose.yml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=tmp_path))["services"]
    assert set(services) == {"postgres", "migrate", "ray-head", "ray-node", "web", "worker"}
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [(port["host_ip"], port["target"]) for port in ports] == [("127.0.0.1", 8000)]
    assert services["ray-node"]["environment"].items() < services["worker"]["environment"].items()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_unit_is_valid(tmp_path):
    (unit,) = read_code_blocks("how-to/deployment.md", "ini")
    file = tmp_path / "shop-worker@.service"
    file.write_text(unit.replace("/srv/shop/.venv/bin/python", sys.executable))
    completed = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert completed.returncode == 0 and "shop-worker" not in completed.stderr, completed.stderr


def test_manifests_connect_worker_to_their_cluster(run_entrypoint):
    (manifests,) = read_code_blocks("how-to/deployment.md", "yaml")
    cluster, deployment = yaml.safe_load_all(manifests)
    (worker,) = deployment["spec"]["template"]["spec"]["containers"]
    completed = run_entrypoint(
        " ".join(worker["args"]),
        {variable["name"]: variable["value"] for variable in worker["env"]},
    )
    assert (
        f"--cluster=ray://{cluster['metadata']['name']}-head-svc:10001" in completed.stdout.split()
    )


@pytest.mark.postgres
def test_database_settings_fail_over_to_second_host(db, monkeypatch):
    for name in ("PGBOUNCER_URL", "DATABASE_URL"):
        monkeypatch.setenv(name, build_database_url())
    settings = {}
    exec("".join(read_code_blocks("how-to/deployment.md", "python")), settings)
    host, port = connection.settings_dict["HOST"], connection.settings_dict["PORT"] or 5432
    settings["DATABASES"]["default"] |= {
        "HOST": f"127.0.0.1,{host}",
        "PORT": f"{find_free_port()},{port}",
    }
    for alias in ("default", settings["DJANGO_RAY"]["LISTEN_DATABASE"]):
        new_connection = ConnectionHandler(settings["DATABASES"])[alias]
        new_connection.connect()
        assert new_connection.is_usable()
        new_connection.close()
