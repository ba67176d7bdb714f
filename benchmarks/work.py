"""The task bodies, the same for every queue. Each logs its start and end to a shared file."""

import asyncio
import os
import random
import struct
import time
from functools import cache
from pathlib import Path

# The call's number, its start and its end.
TIMING_RECORD = struct.Struct("qdd")
SLOW_CALL, SLOW_SECONDS = -1, 5
CONCURRENT_TASKS = 20
# Of 1,000 calls, 800 are instant, 150 take 1 ms, 45 take 10 ms and 5 take 100 ms.
MIX = random.Random(1).sample([0, 0.001, 0.01, 0.1], counts=[800, 150, 45, 5], k=1000)


@cache
def _open_timing_file():
    return os.open(os.environ["BENCHMARK_STAMPS"], os.O_WRONLY | os.O_APPEND)


def _record_timing(number, start):
    os.write(_open_timing_file(), TIMING_RECORD.pack(number, start, time.time()))
    return number


def _compute(number, seconds):
    # CPU time, so that neither a slower Python nor a busy core changes the amount of work.
    start, deadline = time.time(), time.thread_time() + seconds
    while time.thread_time() < deadline:
        sum(range(200))
    return _record_timing(number, start)


def empty(number):
    return _record_timing(number, time.time())


def cpu_1ms(number):
    return _compute(number, 0.001)


def cpu_10ms(number):
    return _compute(number, 0.01)


def mixed(number):
    return _compute(number, MIX[number % len(MIX)])


@cache
def get_note_model():
    import django
    from django.apps import apps
    from django.conf import settings

    if not apps.ready:
        from benchmarks.peers.settings import DATABASES

        settings.configure(DATABASES=DATABASES, INSTALLED_APPS=["tests.app"])
        django.setup()
    return apps.get_model("app", "Note")


def query(number):
    start = time.time()
    get_note_model().objects.filter(pk=number).first()
    return _record_timing(number, start)


def orm(number):
    start, notes = time.time(), get_note_model().objects
    notes.get(pk=notes.create(text=f"Note {number}").pk)
    return _record_timing(number, start)


def sleep_100ms(number):
    start = time.time()
    time.sleep(0.1)
    return _record_timing(number, start)


async def wait_100ms(number):
    start = time.time()
    await asyncio.sleep(0.1)
    return _record_timing(number, start)


def mostly_instant(number):
    start = time.time()
    if number == SLOW_CALL:
        time.sleep(SLOW_SECONDS)
    return _record_timing(number, start)


def meet(number):
    """Wait until `CONCURRENT_TASKS` calls have started, so that each gets a runner."""
    start, arrived = time.time(), Path(os.environ["BENCHMARK_STAMPS"]).with_name("arrived")
    with arrived.open("a") as file:
        file.write(".")
    while arrived.stat().st_size < CONCURRENT_TASKS and time.time() < start + 90:
        time.sleep(0.05)
    return _record_timing(number, start)


def sleep_1s(number):
    start = time.time()
    time.sleep(1)
    return _record_timing(number, start)


BODIES = {
    body.__name__: body
    for body in [
        *(empty, cpu_1ms, cpu_10ms, mixed, query, orm),
        *(sleep_100ms, wait_100ms, mostly_instant, meet, sleep_1s),
    ]
}
