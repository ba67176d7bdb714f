"""A project whose tasks live in a second database, and whose reads go to a stale replica."""

from django.db import connections, transaction

from django_ray import call, enqueue_many, wait_result, with_options
from django_ray.models import TaskExecution
from django_ray.testing import drain
from tests.app.tasks import add, fail, succeed_on
from tests.tasks.tasks import record, seen


class Router:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "queue" if model._meta.app_label == "django_ray" else "default"


def exercise_all_queries():
    """Neither other database has any table, so a misrouted statement fails."""
    with transaction.atomic("queue"):
        add.enqueue(0, 0)
        assert connections["queue"].run_on_commit or connections["queue"].vendor == "sqlite"
        transaction.set_rollback(True, "queue")
    assert not TaskExecution.objects.using("queue").exists()

    unique = with_options(add, unique_key="one", concurrency_limit=1)
    results = enqueue_many([call(succeed_on, 2), call(unique, 1, 2), call(add, "x" * 300_000, "y")])
    assert unique.enqueue(5, 5).id == results[1].id
    with_options(fail, on_failure=record).enqueue()
    drain(raise_errors=False)
    assert [wait_result(r, 0).return_value for r in results] == [2, 3, "x" * 300_000 + "y"]
    assert (results[0].attempts, seen[0]["error"]) == (2, "ValueError: boom")
    assert connections["default"].connection is connections["replica"].connection is None
    print(succeed_on.enqueue(3).id)
