"""The limit for running: the standard library's pools, with no queue and nothing stored."""

import asyncio
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

from benchmarks import work

AT_ONCE = int(os.environ["BENCHMARK_CONCURRENCY"])


def install():
    pass


def connect():
    return None, send_many


async def _await_all(body, numbers):
    async def take_turns():
        for number in numbers:
            await body(number)

    await asyncio.gather(*(take_turns() for _ in range(AT_ONCE)))


def send_many(name, numbers):
    body = work.BODIES[name]
    if body is work.wait_100ms:
        asyncio.run(_await_all(body, iter(numbers)))
    elif body is work.sleep_100ms:
        with ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(body, numbers))
    else:
        # Django is set up before the fork, and so before the first timestamp.
        work.get_note_model()
        with multiprocessing.get_context("fork").Pool(AT_ONCE) as processes:
            processes.map(body, numbers, chunksize=5)
