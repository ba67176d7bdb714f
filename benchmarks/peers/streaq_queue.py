"""streaQ on Redis and uvloop, with the settings of its own benchmark, and results kept."""

import asyncio
import os
from itertools import batched

import coredis
import uvloop
from streaq import Worker

from benchmarks import work

coredis.Config.optimized = True
worker = Worker(os.environ["REDIS_URL"], concurrency=32, anyio_kwargs={"use_uvloop": True})
# The event loop has only weak references to its tasks.
_connection_tasks = set()


@worker.task(name="empty")
async def empty(number):
    return work.empty(number)


def install():
    pass


def serve():
    worker.run_sync()


def connect():
    loop = uvloop.new_event_loop()
    run, connected = loop.run_until_complete, asyncio.Event()

    async def hold_connection():
        # The connection pool belongs to the asyncio task that enters the context.
        async with worker:
            connected.set()
            await asyncio.Event().wait()

    _connection_tasks.add(loop.create_task(hold_connection()))
    run(asyncio.wait_for(connected.wait(), 30))

    def send(body, number):
        run(worker.registry[body].enqueue(number))

    def send_many(body, numbers):
        for batch in batched(numbers, 1000, strict=False):
            run(worker.enqueue_many([worker.registry[body].enqueue(number) for number in batch]))

    return send, send_many
