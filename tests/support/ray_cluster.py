"""A Ray cluster whose nodes can be killed. It stays on loopback and contacts nothing."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from django_ray.executors import ray_internals
from tests.support.postgres import find_free_port
from tests.support.processes import ROOT, Process, build_environment


class Cluster:
    """A Ray head and its nodes, each in its own process group."""

    def __init__(self, env=None):
        self.directory = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # Without this file in its HOME, the dashboard queries cloud metadata addresses.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.port, self.client_port, self.api_port = (
            find_free_port(),
            find_free_port(),
            find_free_port(),
        )
        self.address = f"127.0.0.1:{self.port}"
        self.client_address = f"ray://127.0.0.1:{self.client_port}"
        self.job_api = f"http://127.0.0.1:{self.api_port}"
        #: The environment variables that a worker needs to reach this cluster.
        self.access = {
            **ray_internals.LOOPBACK_VARIABLES,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(self.directory),
            # A minute by default.
            "RAY_gcs_rpc_server_reconnect_timeout_s": "3",
            **(env or {}),
        }
        self.nodes = []
        self.head = None

    def start_head(self, *, services=True, **options):
        """Start the head node, with Ray Client and the Job API if `services` is true."""
        if services:
            options |= {"ray_client_server_port": self.client_port, "dashboard_port": self.api_port}
        self.head = self._start(
            gcs_server_port=self.port,
            include_dashboard=services,
            dashboard_host="127.0.0.1",
            no_monitor=True,
            **options,
        )
        (self.directory / "ray/ray_current_cluster").write_text(self.address)
        return self.head

    def add_node(self, **options):
        """Start a node that joins the head, and return its process."""
        return self._start(gcs_address=self.address, **options)

    def close(self):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _start(self, env=None, **options):
        options = {
            "node_ip_address": "127.0.0.1",
            "num_cpus": 1,
            "object_store_memory": 200 * 2**20,
            "dashboard_agent_listen_port": find_free_port(),
            **options,
        }
        # The project is not on the nodes' import path, so workers must ship it.
        inherited = {
            key: value
            for key, value in os.environ.items()
            if key not in ("DATABASE_URL", "DJANGO_SETTINGS_MODULE", "PYTHONPATH")
        }
        (self.directory / "site").mkdir(exist_ok=True)
        if not (link := self.directory / "site/django_ray").exists():
            link.symlink_to(ROOT / "django_ray")
        variables = {
            **ray_internals.build_environment(inherited, is_local=True),
            **self.access,
            "HOME": str(self.directory),
            "PYTHONPATH": str(self.directory / "site"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_health_check_period_ms": "500",
            # By default one for each CPU. A process that dies as it starts keeps its slot for 60 s.
            "RAY_worker_maximum_startup_concurrency": "4",
            **(env or {}),
        }
        command = [sys.executable, "-P", ROOT / "tests/support/ray_node.py", json.dumps(options)]
        node = Process(command, variables, cwd=self.directory, stdin=subprocess.PIPE)
        self.nodes.append(node)
        node.wait_for_output("is up")
        node.id = re.search(r"node (\w+) is up", node.output)[1]
        return node


def build_worker_options(cluster, **options):
    """Return keywords for `start_worker` that let runners find the tests and the database."""
    env = {**cluster.access, **options.pop("env", {})}
    worker_env = build_environment(**options)
    shipped = {key: worker_env[key] for key in ("DATABASE_URL", "TEST_SETTINGS")}
    runtime_env = {"env_vars": {**shipped, "PYTHONPATH": str(ROOT)}}
    return {"env": env, "RUNTIME_ENV": runtime_env, **options}
