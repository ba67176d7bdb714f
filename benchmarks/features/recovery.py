"""How soon work runs again after a fault, and how late a task is stopped. Default settings."""

import ctypes
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager

from django.tasks import task

from benchmarks import harness
from django_ray import conf, operations, with_options
from tests.support.processes import WorkerProcess, is_running
from tests.support.ray_cluster import Cluster, build_worker_options
from tests.support.rows import wait_for_finish
from tests.support.waiting import FileLatch, record_start, wait_until


@task
def stuck_in_c(path):
    record_start(path)
    ctypes.PyDLL(None).sleep(600)


@contextmanager
def start_stuck_task(**options):
    with tempfile.TemporaryDirectory() as directory:
        latch = FileLatch(f"{directory}/gate")
        result = with_options(stuck_in_c, **options).enqueue(latch.path)
        latch.wait_for_starts()
        yield result, latch


def measure_takeover(signal_number, *flags, pause_first=0, **options):
    """Return the seconds from the signal until the task is running on a second worker."""
    harness.truncate_tables()
    options.setdefault("env", {})["DJANGO_SETTINGS_MODULE"] = harness.SETTINGS
    with ExitStack() as stack:
        first = stack.enter_context(harness.kill_on_exit(WorkerProcess(*flags, **options)))
        _, latch = stack.enter_context(start_stuck_task())
        stack.enter_context(
            harness.kill_on_exit(WorkerProcess("--local", env=options["env"]))
        ).ready()
        if pause_first:
            first.send(signal.SIGSTOP)
            time.sleep(pause_first)
            first.send(signal.SIGCONT)
            time.sleep(3)
        repeats = len(latch.starts()) - 1
        descendants = first.descendants()
        sent = time.time()
        first.send(signal_number)
        seconds = latch.wait_for_starts(2)[1][1] - sent
        if is_running(latch.starts()[0][0]):
            raise AssertionError("The first run overlapped the second.")
        first.kill()
        wait_until(lambda: not any(is_running(process.pid) for process in descendants))
        return seconds, repeats


def measure_stop_delay(result, latch, due):
    wait_until(lambda: not is_running(latch.starts()[0][0]))
    late = time.time() - due
    wait_for_finish(result)
    return late


def run():
    seconds, repeats = measure_takeover(signal.SIGKILL, "--local", pause_first=10)
    yield "runs repeated by a 10 s pause of a worker", repeats, "runs"
    yield "SIGKILL of a worker, until running on another", seconds, "s"
    yield (
        "a frozen worker, until running on another",
        measure_takeover(signal.SIGSTOP, "--local")[0],
        "s",
    )
    cluster = Cluster()
    try:
        cluster.start_head()
        flag = f"--cluster={cluster.client_address}"
        seconds, _ = measure_takeover(signal.SIGKILL, flag, **build_worker_options(cluster))
    finally:
        cluster.close()
    yield "SIGKILL of a worker on ray://, until running on another", seconds, "s"

    harness.truncate_tables()
    with harness.run_worker():
        with start_stuck_task(timeout=1) as (result, latch):
            late = measure_stop_delay(result, latch, latch.starts()[0][1] + 1)
        yield "a timeout, past its due time", late * 1000, "ms"
        with start_stuck_task() as (result, latch):
            due = time.time() + conf.get_config().cancel_grace
            operations.cancel(result.id)
            late = measure_stop_delay(result, latch, due)
        yield "a forced cancel, past its due time", late * 1000, "ms"
