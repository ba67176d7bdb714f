"""One queue's benchmark session: a fresh database, its workers, and methods to enqueue work."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import harness, work
from benchmarks.comparison import backlog
from tests.support.processes import Process, is_running

# Results are stored nearly in order, so the last is among this many of the newest tasks.
IN_FLIGHT = 6000
TIMEOUT_SECONDS = 240
OPEN_TRANSACTIONS = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend'
        AND pid <> pg_backend_pid() AND xact_start IS NOT NULL
"""


class Timing(NamedTuple):
    number: int
    start: float
    end: float


def get_cpu_seconds(processes):
    """Return the CPU time of `processes`, including their children that have exited."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def get_process_tree(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


class BenchmarkSession:
    """The database and workers of one queue, for one or more scenarios."""

    def __init__(self, entrant, scale):
        self.entrant, self.scale = entrant, scale
        self.is_ours = entrant.key == "ours"
        self.python = sys.executable if entrant.own_python else harness.get_peers_python()
        self.workers = []

    def __enter__(self):
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            self._timing_file = directory / "stamps"
            self._timing_file.touch()
            self.env = harness.build_peer_environment(
                **self.entrant.env, BENCHMARK_STAMPS=str(self._timing_file)
            )
            if self.entrant.needs_redis:
                self.env["REDIS_URL"] = stack.enter_context(harness.run_redis())
            self.env["DATABASE_URL"] = self._create_database(directory)
            self.connection = stack.enter_context(
                closing(harness.connect(self.env["DATABASE_URL"]))
            )
            if self.connection.vendor == "postgresql":
                # Stale statistics must not turn the query for running tasks into a sequential scan.
                self.sql("SET enable_seqscan = off")
            self.run_driver("install")
            if self.entrant.database == "backlog":
                backlog.insert_rows(self)
            elif self.entrant.module in ("celery_queue", "bare_pool"):
                with self.connection.schema_editor() as editor:
                    editor.create_model(work.get_note_model())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def _create_database(self, directory):
        if self.entrant.database == "sqlite":
            return f"sqlite:///{directory}/db.sqlite3"
        return (
            backlog.get_database()
            if self.entrant.database == "backlog"
            else harness.create_database("session")
        )

    def scale_count(self, count):
        return max(int(count * self.scale), 4)

    def sql(self, statement):
        with self.connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def run_driver(self, action, *args):
        """Run a command of `benchmarks.peers` in a subprocess, and return its result."""
        command = [self.python, "-m", "benchmarks.peers", self.entrant.module, action]
        command += map(json.dumps, args)
        output = subprocess.check_output(
            command, env=self.env, cwd=self.entrant.directory, timeout=TIMEOUT_SECONDS
        )
        return json.loads(output.splitlines()[-1])

    def start_workers(self):
        for arguments in self.entrant.workers[len(self.workers) :]:
            process = Process([self.python, *arguments.split()], self.env, self.entrant.directory)
            self.workers.append(self._stack.enter_context(harness.kill_on_exit(process)))
            if self.is_ours:
                self._stack.callback(harness.stop_worker, process)

    def list_processes(self):
        return [process for worker in self.workers for process in get_process_tree(worker.pid)]

    def count(self):
        """Return how many task bodies have run since the last `clear_timings`."""
        return self._timing_file.stat().st_size // work.TIMING_RECORD.size

    def clear_timings(self):
        os.truncate(self._timing_file, 0)

    def wait(self, count, unfinished=0):
        """Wait until `count` bodies have run and, if ours, are stored. Return the time."""
        # Watching a file's size disturbs no database.
        self._wait_until(lambda: self.count() >= count, f"{count} tasks")
        if self.is_ours:
            # By id: under an old transaction, the index of running tasks is slow to scan.
            row_count = min(count, IN_FLIGHT)
            newest = f"SELECT finished_at FROM django_ray_task ORDER BY id DESC LIMIT {row_count}"
            running = f"SELECT count(*) FROM ({newest}) AS newest WHERE finished_at IS NULL"
            self._wait_until(lambda: self.sql(running)[0][0] <= unfinished, "their results")
        return time.time()

    def _wait_until(self, condition, description):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline and all(is_running(w.pid) for w in self.workers):
            # Checking the workers takes CPU from them, so it is done once a second.
            for _ in range(100):
                if condition():
                    return
                time.sleep(0.01)
        raise RuntimeError(f"{self.entrant.label}: timed out waiting for {description}.")

    def read_timings(self):
        return [
            Timing(*timing)
            for timing in work.TIMING_RECORD.iter_unpack(self._timing_file.read_bytes())
        ]

    def enqueue_backlog(self, body, count, slow_at=None):
        """Enqueue a backlog with the workers suspended, so that no producer competes with them."""
        self.clear_timings()
        # Ours claims in one process. Stopping Ray's own would make it think that they had died.
        claimers = [psutil.Process(worker.pid) for worker in self.workers]
        with self._suspend(claimers if self.is_ours else self.list_processes()):
            self.run_driver("fill", body, count, slow_at)
            if self.entrant.database == "postgresql" and self.workers and not self.is_ours:
                self.sql("ANALYZE")

    @contextmanager
    def _suspend(self, processes):
        if self.entrant.database == "sqlite":
            # A worker suspended during a poll would keep the only lock. The producer's lock blocks
            # it instead.
            processes = []

        def try_suspend():
            for process in processes:
                process.suspend()
            if not (self.entrant.locks_tables and self.sql(OPEN_TRANSACTIONS)):
                return True
            for process in processes:
                process.resume()
            return False

        try:
            self._wait_until(try_suspend, "its transactions to end")
            yield
        finally:
            for process in processes:
                process.resume()

    def warm_up(self, body, count):
        """Run some of the work, and wait until the processes that it started are idle."""
        self.start_workers()
        if not self.workers:
            return
        self.clear_timings()
        self.run_driver("fill", body, count)
        self.wait(count)
        self.wait_until_idle()

    def wait_until_idle(self):
        harness.execute_sql("CHECKPOINT")
        for _ in range(60):
            before = get_cpu_seconds(self.list_processes())
            time.sleep(0.25)
            if get_cpu_seconds(self.list_processes()) - before < 0.1:
                break

    def wait_for_rate(self, count):
        """Return tasks per second since the first start. Ours includes storing the results."""
        stored, timings = self.wait(count), self.read_timings()
        end = stored if self.is_ours else max(timing.end for timing in timings)
        if sorted(timing.number for timing in timings) != list(range(count)):
            raise AssertionError(f"{self.entrant.label} did not run each task exactly once.")
        return count / (end - min(timing.start for timing in timings))

    def measure_rate(self, body, count):
        self.enqueue_backlog(body, count)
        return self.wait_for_rate(count)
