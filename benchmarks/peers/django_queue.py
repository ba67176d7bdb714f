"""The django.tasks backends: ours, django-tasks-db and django-ox. The settings say which."""

from django.apps import apps
from django.core.management import call_command
from django.db import connection, transaction
from django.tasks import task

from benchmarks import work

# A backend finds a task by its import path, and expects a Task there.
for body in work.BODIES.values():
    body.__module__ = __name__
TASKS = {name: task(body) for name, body in work.BODIES.items()}
globals().update(TASKS)


def install():
    if connection.vendor == "sqlite":
        connection.cursor().execute("PRAGMA journal_mode=WAL")
    call_command("migrate", verbosity=0)


def connect():
    connection.ensure_connection()
    return send, send_many


def send(body, number):
    TASKS[body].enqueue(number)


def send_many(body, numbers):
    if apps.is_installed("django_ray"):
        from django_ray import call, enqueue_many

        enqueue_many(call(TASKS[body], number) for number in numbers)
    elif apps.is_installed("django_ox"):
        from django_ox.bulk import enqueue_many

        enqueue_many(TASKS[body], [([number], {}) for number in numbers])
    else:
        with transaction.atomic():
            for number in numbers:
                send(body, number)
