"""Runs management commands as subprocesses, on the test database."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psutil
from django.db import connection

from tests.support.waiting import TIMEOUT_SECONDS, wait_until

ROOT = Path(__file__).parents[2]


def build_database_url(port=None, *, host=None, user=None):
    """Return the test database's URL, optionally with another port, host or user."""
    database = connection.settings_dict
    if connection.vendor == "sqlite":
        return f"sqlite:///{database['NAME']}"
    login = f"{quote(user or database['USER'])}:{quote(database['PASSWORD'])}"
    host, port = host or database["HOST"], port or database["PORT"] or 5432
    if host.startswith("/"):
        return f"postgres://{login}@:{port}/{database['NAME']}?host={host}"
    return f"postgres://{login}@{host}:{port}/{database['NAME']}"


def build_environment(settings=None, env=None, **config):
    """Return a subprocess's environment. `config` has DJANGO_RAY keys, `settings` the others."""
    return {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "DATABASE_URL": build_database_url(),
        "TEST_SETTINGS": json.dumps({"DJANGO_RAY": config, **(settings or {})}),
        "PYTHONUNBUFFERED": "1",
        **(env or {}),
    }


def run_manage_command(*args, **options):
    """Run a management command, and return the `CompletedProcess`."""
    command = [sys.executable, "-m", "django", *args]
    env = build_environment(**options)
    return subprocess.run(
        command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def is_running(pid):
    """Return whether process `pid` exists and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Process:
    """A subprocess in its own process group, with its output in a file."""

    def __init__(self, command, env, cwd=ROOT, stdin=subprocess.DEVNULL):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self._popen = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=stdin,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self._popen.pid

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def has_ended(self):
        return self._popen.poll() is not None

    def wait_for_output(self, text, count=1, timeout=TIMEOUT_SECONDS):
        """Wait until the output contains `text` `count` times. Fail if the process exits first."""

        def has_printed_text():
            has_exited = self.has_ended
            found = self.output.count(text) >= count
            assert found or not has_exited, f"exited without printing {text!r}"
            return found

        try:
            wait_until(has_printed_text, timeout, what=f"output {text!r}")
        except AssertionError as error:
            error.add_note(self.describe())
            raise

    def describe(self):
        """Return the process's descendants and the end of its output, for a failure report."""
        lines = [f"--- process {self.pid} ---"]
        for process in self.descendants():
            with suppress(psutil.Error):
                age = time.time() - process.create_time()
                lines.append(f"{process.pid} {age:.0f} s {' '.join(process.cmdline())[:120]}")
        return "\n".join([*lines, self.output[-8000:]])

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def send(self, signal_number, *, group=False):
        (os.killpg if group else os.kill)(self.pid, signal_number)

    def wait(self, timeout=TIMEOUT_SECONDS):
        return self._popen.wait(timeout)

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.send(signal.SIGTERM)
        return self.wait()

    def kill(self):
        """Kill the process and all of its descendants."""
        if self._popen.poll() is None:
            arguments = set()
            for process in [*self.descendants(), psutil.Process(self.pid)]:
                with suppress(psutil.NoSuchProcess):
                    arguments.update(process.cmdline())
                    process.kill()
            self._popen.wait()
            # A worker's driver removes its Ray directory, unless it is killed too.
            for directory in filter(re.compile(r"/tmp/dray-\w+").fullmatch, arguments):
                shutil.rmtree(directory, ignore_errors=True)


class WorkerProcess(Process):
    """A `django_ray_worker` subprocess."""

    def __init__(self, *flags, **options):
        command = [sys.executable, "-m", "django", "django_ray_worker", *flags]
        super().__init__(command, build_environment(**options))

    def ready(self):
        """Wait until the worker is ready, and return it."""
        self.wait_for_output("is ready")
        return self
