"""PgQueuer on asyncpg and uvloop. It runs only coroutines, and keeps no result."""

import inspect
import os

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from benchmarks import work


async def _queries():
    return Queries(AsyncpgDriver(await asyncpg.connect(os.environ["DATABASE_URL"])))


def install():
    async def main():
        await (await _queries()).install()

    uvloop.run(main())


def _entrypoint(body):
    async def call(job):
        body(int(job.payload))

    async def call_and_wait(job):
        await body(int(job.payload))

    return call_and_wait if inspect.iscoroutinefunction(body) else call


def serve():
    async def main():
        manager = QueueManager(await _queries())
        # Its claim does work for each entrypoint, so it gets only those that it is timed on.
        for name in os.environ.get("BENCHMARK_BODIES", "empty").split():
            manager.entrypoint(name)(_entrypoint(work.BODIES[name]))
        at_once = int(os.environ.get("BENCHMARK_CONCURRENCY", 0))
        # Its tuning guide advises larger batches for short jobs.
        batch = min(100, at_once // 10) if at_once else 1000
        await manager.run(batch_size=batch, max_concurrent_tasks=at_once)

    uvloop.run(main())


def connect():
    run = uvloop.new_event_loop().run_until_complete
    queries = run(_queries())

    def send(body, number):
        run(queries.enqueue(body, b"%d" % number))

    def send_many(body, numbers):
        payloads = [b"%d" % number for number in numbers]
        run(queries.enqueue([body] * len(payloads), payloads, [0] * len(payloads)))

    return send, send_many
