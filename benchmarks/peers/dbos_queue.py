"""DBOS: each task is a queued workflow with no steps, its cheapest durable unit."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS, DBOSClient

from benchmarks import work

URL, QUEUE, VERSION = os.environ["DATABASE_URL"], "tasks", "1"


def install():
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": URL,
            "application_version": VERSION,
            "executor_id": str(os.getpid()),
            "log_level": "WARNING",
        }
    )
    DBOS.workflow(name="empty")(work.empty)
    DBOS.launch()
    DBOS.register_queue(QUEUE, worker_concurrency=100, polling_interval_sec=0.02)


def serve():
    install()
    threading.Event().wait()


def connect():
    client = DBOSClient(system_database_url=URL)

    def send(body, number):
        client.enqueue({"queue_name": QUEUE, "workflow_name": body, "app_version": VERSION}, number)

    def send_many(body, numbers):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: send(body, number), numbers))

    return send, send_many
