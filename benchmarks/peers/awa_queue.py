"""awa's Python worker on uvloop, sized as its configuration guide advises for empty jobs."""

import asyncio
import os
from dataclasses import dataclass

import awa
import uvloop

from benchmarks import work

URL = os.environ["DATABASE_URL"]
# Each partition has its own claim cursor, so workers contend less.
QUEUE = awa.PartitionedQueue("tasks", 2)
# A job holds its permit until its completion is committed, so empty jobs need many.
MAX_WORKERS = 1024


@dataclass
class Empty:
    number: int


ARGUMENT_TYPES = {"empty": Empty}


async def _start_worker(client):
    @client.task(Empty, queue=QUEUE.physical_queues[0])
    async def empty(job):
        work.empty(job.args.number)

    queues = QUEUE.queue_configs(max_workers_per_partition=MAX_WORKERS)
    await client.start(queues, poll_interval_ms=50)


def install():
    async def main():
        client = awa.AsyncClient(URL)
        await client.migrate()
        # The first worker to start activates the storage engine that COPY requires.
        await _start_worker(client)
        await client.shutdown()

    uvloop.run(main())


def serve():
    async def main():
        client = awa.AsyncClient(URL, max_connections=20)
        await _start_worker(client)
        await asyncio.Event().wait()

    uvloop.run(main())


def connect():
    client = awa.Client(URL)

    def send(body, number):
        client.insert(ARGUMENT_TYPES[body](number), **QUEUE.route_by_index(number))

    def send_many(body, numbers):
        jobs = [ARGUMENT_TYPES[body](number) for number in numbers]
        client.enqueue_many_copy(jobs, opts=[QUEUE.route_by_index(number) for number in numbers])

    return send, send_many
