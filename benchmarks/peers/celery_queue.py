"""Celery on Redis, with late acknowledgements and results kept."""

import os
from uuid import uuid4

from celery import Celery

from benchmarks import work

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64)
TASKS = {name: app.task(body, name=name) for name, body in work.BODIES.items()}


def install():
    pass


def connect():
    return send, send_many


def send(body, number):
    TASKS[body].delay(number)


def send_many(body, numbers):
    with app.producer_or_acquire() as producer:
        for number in numbers:
            # Unlike delay(), this does not subscribe to each result; the worker still stores it.
            message = app.amqp.create_task_message(str(uuid4()), body, (number,), {})
            app.amqp.send_task_message(producer, body, message)
