"""A temporary PostgreSQL server on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "hunter2-in-tests"


def find_free_port():
    """Return a TCP port that is unused on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_bin_directory():
    """Return the directory that contains `initdb`, or None."""
    initdb = shutil.which("initdb") or max(
        glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None
    )
    return initdb and Path(initdb).resolve().parent


def get_unprivileged_options():
    """Return `subprocess` keywords that drop root, which PostgreSQL and PgBouncer refuse."""
    return {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}


def create_temp_directory():
    """Create a temporary directory that the server's user owns."""
    directory = Path(tempfile.mkdtemp(prefix="django-ray-pg-"))
    if get_unprivileged_options():
        shutil.chown(directory, "nobody")
    return directory


class Server:
    """Controls the PostgreSQL server whose files are in one directory."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def run(self, program, *args):
        command = [find_bin_directory() / program, "-D", self.directory / "data", *args]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **get_unprivileged_options())

    def start(self):
        self.run("pg_ctl", "start", "--wait", "--log", self.directory / "log")

    def stop(self, mode="fast"):
        self.run("pg_ctl", "stop", "--wait", "--mode", mode)


@contextmanager
def run_temporary_server(**settings):
    """Start a temporary server with `settings`, and yield it and its DATABASE_URL."""
    server, port = Server(create_temp_directory()), find_free_port()
    try:
        server.run("initdb", "-U", "tasks", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        settings = {
            "port": port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": server.directory,
            "max_connections": 200,
            **settings,
        }
        with open(server.directory / "data/postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        server.start()
        try:
            yield server, f"postgres://tasks:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            if (server.directory / "data/postmaster.pid").exists():
                server.stop("immediate")
    finally:
        shutil.rmtree(server.directory)
