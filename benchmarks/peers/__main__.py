"""Drive one queue: python -m benchmarks.peers MODULE VERB [JSON argument ...]."""

import json
import multiprocessing
import os
import random
import sys
import time
from importlib import import_module

import django

from benchmarks import work


def install(queue):
    queue.install()


def serve(queue):
    queue.serve()


def fill(queue, body, count, slow_at=None):
    """Enqueue a backlog, and return how many seconds that took."""
    numbers = list(range(count))
    if slow_at is not None:
        numbers.insert(slow_at, work.SLOW_CALL)
    _, send_many = queue.connect()
    start = time.perf_counter()
    send_many(body, numbers)
    return time.perf_counter() - start


def trickle(queue, count, min_interval, max_interval):
    """Enqueue at uneven intervals, and return when each call began."""
    send, _ = queue.connect()
    generator, sent = random.Random(1), []
    for number in range(count):
        time.sleep(generator.uniform(min_interval, max_interval))
        sent.append(time.time())
        send("empty", number)
    return sent


def produce(queue, producers, seconds):
    """Return the tasks per second that `producers` processes enqueue, one commit each."""
    context = multiprocessing.get_context("fork")
    barrier, rates = context.Barrier(producers), context.Queue()

    def producer():
        send, _ = queue.connect()
        send("empty", 0)
        barrier.wait(60)
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            count += 1
            send("empty", count)
        rates.put(count / elapsed)

    for _ in range(producers):
        context.Process(target=producer).start()
    return sum(rates.get(timeout=seconds + 90) for _ in range(producers))


def main(module, verb, *args):
    if "DJANGO_SETTINGS_MODULE" in os.environ:
        django.setup()
    verbs = {action.__name__: action for action in (install, serve, fill, trickle, produce)}
    answer = verbs[verb](import_module(f"{__package__}.{module}"), *map(json.loads, args))
    print(json.dumps(answer), flush=True)
    # Tearing the interpreter down would take CPU from the worker that is being timed.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
