"""Procrastinate on uvloop, with the body as a coroutine, which spares it a thread."""

import os

import uvloop
from procrastinate import App, PsycopgConnector

from benchmarks import work

app = App(connector=PsycopgConnector(conninfo=os.environ["DATABASE_URL"]))


@app.task(name="empty")
async def empty(number):
    return work.empty(number)


def install():
    with app.open():
        app.schema_manager.apply_schema()


def serve():
    async def main():
        async with app.open_async():
            await app.run_worker_async(concurrency=10, fetch_job_polling_interval=0.1)

    uvloop.run(main())


def connect():
    app.open()

    def send(body, number):
        app.tasks[body].defer(number=number)

    def send_many(body, numbers):
        app.tasks[body].batch_defer(*({"number": number} for number in numbers))

    return send, send_many
