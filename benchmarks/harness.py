"""Shared by the benchmarks: a database, our worker, Redis and the peers' environment."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import django
import environ
from django.apps import apps
from django.core.management import call_command
from django.db import connection, connections
from django.db.utils import ConnectionHandler

from benchmarks.install import PEERS_PYTHON
from tests.support import postgres
from tests.support.processes import ROOT, Process, WorkerProcess, is_running
from tests.support.waiting import wait_until

SETTINGS = "benchmarks.settings"


@contextmanager
def set_up_site():
    """Set up Django on a migrated temporary PostgreSQL that commits synchronously."""
    if not postgres.find_bin_directory():
        sys.exit("The benchmarks need PostgreSQL's server programs (initdb and pg_ctl).")
    # Compiling sources at every start is no part of what is measured.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with postgres.run_temporary_server(fsync="on", synchronous_commit="on") as (_, url):
        os.environ.update(DATABASE_URL=url, DJANGO_SETTINGS_MODULE=SETTINGS)
        django.setup()
        call_command("migrate", verbosity=0)
        try:
            yield
        finally:
            connections.close_all()


def time_call(function, *args):
    """Call `function`, and return the elapsed seconds."""
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def execute_sql(statement, *params):
    with connection.cursor() as cursor:
        cursor.execute(statement, params or None)
        return cursor.fetchall() if cursor.description else []


def connect(url):
    """Return a Django connection to the database at `url`."""
    return ConnectionHandler({"default": environ.Env.db_url_config(url)})["default"]


def truncate_tables():
    """Empty our tables. No worker may be running."""
    models = apps.get_app_config("django_ray").get_models()
    tables = {model._meta.db_table for model in models if model._meta.managed}
    execute_sql(f"TRUNCATE {', '.join(sorted(tables))} RESTART IDENTITY CASCADE")
    execute_sql("CHECKPOINT")


@contextmanager
def kill_on_exit(process):
    """Kill `process` and its descendants when the block ends, and print its output on an error."""
    try:
        yield process
    except BaseException:
        print(process.output[-4000:], file=sys.stderr)
        raise
    finally:
        process.kill()


def stop_worker(process):
    """Stop our worker with SIGTERM, so that it cleans up its Ray instance."""
    if is_running(process.pid):
        process.stop()


@contextmanager
def run_worker(*flags, env=None, **config):
    """Yield a ready `django_ray_worker`, by default on local Ray. `config` has DJANGO_RAY keys."""
    env = {"DJANGO_SETTINGS_MODULE": SETTINGS, **(env or {})}
    with kill_on_exit(WorkerProcess(*(flags or ["--local"]), env=env, **config)) as process:
        yield process.ready()
        stop_worker(process)


def wait_until_finished(timeout=600):
    """Wait until no task is unfinished, and return the time at which that was seen."""
    # Each branch is one probe of a partial index, so polling barely slows the worker.
    states = ["state = 'QUEUED' AND hold = ''", "state = 'RUNNING'", "finished_at IS NULL"]
    probe = " OR ".join(f"EXISTS (SELECT FROM django_ray_task WHERE {state})" for state in states)
    wait_until(lambda: not execute_sql(f"SELECT {probe}")[0][0], timeout, what="all tasks finished")
    return time.time()


@contextmanager
def run_redis():
    """Start a temporary Redis with no persistence, and yield its URL."""
    port = postgres.find_free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with kill_on_exit(Process(command, os.environ)) as server:
        server.wait_for_output("Ready to accept connections")
        yield f"redis://127.0.0.1:{port}/0"


def create_database(name):
    """Create an empty database on the same server for a peer, and return its URL."""
    execute_sql(f'DROP DATABASE IF EXISTS "{name}" WITH (FORCE)')
    execute_sql(f'CREATE DATABASE "{name}"')
    server = os.environ["DATABASE_URL"].rpartition("/")[0]
    return f"{server.replace('postgres://', 'postgresql://')}/{name}"


def get_peers_python():
    if not PEERS_PYTHON.exists():
        sys.exit(f"{PEERS_PYTHON} is missing. Run `python -m benchmarks.install` first.")
    return str(PEERS_PYTHON)


def build_peer_environment(**env):
    inherited = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}
    return {**inherited, "PYTHONUNBUFFERED": "1", **env}


def start_peer(*args, **env):
    """Return a context manager that runs `python *args` in the peers' environment."""
    return kill_on_exit(Process([get_peers_python(), *args], build_peer_environment(**env)))


def run_peer(*args, **env):
    """Run `python *args` in the peers' environment to its end, and return what it printed."""
    command = [get_peers_python(), *args]
    return subprocess.check_output(command, env=build_peer_environment(**env), cwd=ROOT, text=True)
