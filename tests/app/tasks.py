"""Tasks that many tests share."""

import asyncio
import time

from django.tasks import task

from django_ray import current_task, options
from tests.app.models import Note
from tests.support.waiting import record_end, record_start, wait_for_file


@task
def echo(value=None):
    return value


@task
def add(a, b):
    return a + b


@task
def fail(message="boom"):
    raise ValueError(message)


@task
@options(max_attempts=3, backoff=0)
def succeed_on(attempt):
    if current_task().attempt < attempt:
        raise ValueError(f"attempt {current_task().attempt}")
    return attempt


@task
def nap(seconds):
    started = time.time()
    time.sleep(seconds)
    return started


@task
async def async_nap(seconds):
    started = time.time()
    await asyncio.sleep(seconds)
    return started


@task
def write_note(text):
    return Note.objects.create(text=text).pk


@task
def held(path):
    """Block until the test opens the `FileLatch` at `path`."""
    record_start(path)
    try:
        wait_for_file(path)
    finally:
        record_end(path)
    return "released"
