"""Tasks that log every start and end to a file, which a rollback cannot undo."""

import asyncio
import fcntl
import os
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from django.tasks import task

from django_ray import current_task, options
from django_ray.runtime.context import active_attempt
from tests.app.models import Note
from tests.support.waiting import record_start, wait_for_file


@cache
def open_log_file():
    return os.open(os.environ["SOAK_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


@contextmanager
def log_attempt():
    claim = active_attempt.get().claim

    def write(event):
        line = f"{event} {claim.id} {claim.execution_generation} {os.getpid()} {time.time()}\n"
        os.write(open_log_file(), line.encode())

    write("start")
    try:
        yield claim.execution_generation
    finally:
        write("end")


@task
def instant():
    with log_attempt() as generation:
        return generation


@task
def sleeps(seconds):
    with log_attempt() as generation:
        time.sleep(seconds)
        return generation


@task
async def waits(seconds):
    with log_attempt() as generation:
        await asyncio.sleep(seconds)
        return generation


@task
@options(max_attempts=50, backoff=0.5)
def queries():
    with log_attempt() as generation:
        Note.objects.exists()
        return generation


@task
@options(max_attempts=2, backoff=0.1)
def fails_once():
    with log_attempt() as generation:
        if current_task().attempt == 1:
            raise ValueError("first attempt")
        return generation


@task
def always_fails():
    with log_attempt():
        raise ValueError("every attempt")


@task
@options(concurrency_limit=2)
def limited():
    with log_attempt() as generation:
        time.sleep(0.002)
        return generation


@task
@options(rate_limit="12/2s", rate_cost=lambda cost: cost)
def metered(cost):
    with log_attempt() as generation:
        return generation


@task
@options(ordered=True, limit_key=True, max_attempts=2, backoff=0.1)
def ordered(key):
    with log_attempt() as generation:
        if current_task().attempt == 1 and active_attempt.get().claim.id % 5 == 0:
            raise ValueError("first attempt")
        return generation


@task
@options(fairness_key=True)
def fair(tenant):
    with log_attempt() as generation:
        return generation


@task
@options(concurrency_limit=1)
def exclusive(path):
    """Runs until `path` exists. The kernel keeps its lock for exactly as long as it runs."""
    with log_attempt() as generation, open(f"{os.environ['SOAK_LOG']}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            Path(f"{os.environ['SOAK_LOG']}.overlap").touch()
        record_start(path)
        wait_for_file(path)
        return generation


@task
def lost_in_failover():
    time.sleep(1)
    return "the result of a task that the failover lost"


if os.environ.get("SOAK_UNFENCED"):
    # Disable fencing, to show that the checker detects it: outcomes are stored whichever worker
    # sends them.
    from django_ray.queue import complete

    complete._FENCE = "t.id = o.id"
    fenced = complete._build_statements

    def unfenced(*args):
        update, done, attempts, tallies = fenced(*args)
        return update, done, attempts + " ON CONFLICT DO NOTHING", tallies

    complete._build_statements = unfenced
