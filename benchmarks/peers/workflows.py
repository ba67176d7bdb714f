"""The same graphs on Celery's canvas and on DBOS. Prints the seconds that each took, as JSON."""

import json
import os
import statistics
import sys
import time


def increment(number):
    return number + 1


def total(numbers):
    return sum(numbers)


if "REDIS_URL" in os.environ:
    from benchmarks.peers.celery_queue import app

    celery_increment = app.task(increment, name="increment")
    celery_total = app.task(total, name="total")


def on_celery():
    from celery import chain, chord

    # The default would add up to half a second to each wait.
    poll = {"interval": 0.005}

    def fan_out(items):
        return chord(celery_increment.s(n) for n in range(items))(celery_total.s()).get(**poll)

    def chains(count, length):
        def links():
            return [celery_increment.s(0), *(celery_increment.s() for _ in range(length - 1))]

        started = [chain(links())() for _ in range(count)]
        return [result.get(**poll) for result in started]

    return fan_out, chains


def on_dbos():
    """A chain's steps run inside its own process; only a fan-out's items go through a queue."""
    from dbos import DBOS

    url = os.environ["DATABASE_URL"]
    DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "WARNING"})
    item = DBOS.workflow(name="item")(lambda number: increment(number))
    link = DBOS.step(name="link")(increment)

    @DBOS.workflow()
    def spread(items):
        handles = [queue.enqueue(item, n) for n in range(items)]
        return total(handle.get_result(polling_interval_sec=0.02) for handle in handles)

    @DBOS.workflow()
    def chained(length):
        number = 0
        for _ in range(length):
            number = link(number)
        return number

    DBOS.launch()
    queue = DBOS.register_queue("items", worker_concurrency=100, polling_interval_sec=0.02)

    def chains(count, length):
        started = [DBOS.start_workflow(chained, length) for _ in range(count)]
        return [handle.get_result() for handle in started]

    return spread, chains


def main(peer, items, count, length):
    fan_out, chains = {"celery": on_celery, "dbos": on_dbos}[peer]()
    fan_out(10), chains(4, 3)
    took = []
    for _ in range(3):
        began = time.perf_counter()
        assert chains(count, length) == [length] * count
        took.append(time.perf_counter() - began)
    began = time.perf_counter()
    assert fan_out(items) == items * (items + 1) // 2
    print(json.dumps({"chains": statistics.median(took), "fan_out": time.perf_counter() - began}))
    # DBOS keeps threads that would outlive this one.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
