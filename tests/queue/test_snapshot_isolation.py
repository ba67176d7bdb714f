"""A duplicate that commits after the snapshot of the caller's transaction."""

from contextlib import contextmanager

import pytest
from django.db import connection, transaction

from django_ray import call, enqueue_many, with_options
from django_ray.models import TaskExecution
from django_ray.testing import drain
from tests.app.models import Note
from tests.queue.support import get_return_value, run_on_other_connection
from tests.queue.tasks import reindex, sync_user

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


@pytest.fixture(params=["REPEATABLE READ", "SERIALIZABLE"])
def take_snapshot(request):
    @contextmanager
    def begin():
        with transaction.atomic():
            connection.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL {request.param}")
            Note.objects.create(text="the caller's write")
            yield
        assert Note.objects.count() == 1

    return begin


def test_duplicate_returns_the_committed_task(take_snapshot):
    with take_snapshot():
        first = run_on_other_connection(lambda: sync_user.enqueue(2))
        results = enqueue_many(call(sync_user, number) for number in range(4))
        assert sync_user.enqueue(2).id == results[2].id == first.id
    assert drain() == 4
    assert [get_return_value(result) for result in results] == [0, 1, 2, 3]


def test_lapsed_key_that_another_transaction_took_is_a_duplicate(take_snapshot):
    sync_hourly = with_options(sync_user, unique_for="1h")
    sync_hourly.enqueue(1)
    drain(advance="2h")
    with take_snapshot():
        second = run_on_other_connection(lambda: sync_hourly.enqueue(1))
        assert sync_hourly.enqueue(1).id == second.id


@pytest.mark.parametrize("is_visible", [False, True])
def test_debounced_update_runs_last(take_snapshot, is_visible):
    if is_visible:
        reindex.enqueue("home", "first")
    with take_snapshot():
        run_on_other_connection(lambda: reindex.enqueue("home", "second"))
        reindex.enqueue("home", "third")
    drain(advance="1m")
    results = TaskExecution.objects.order_by("finished_at").values_list("result", flat=True)
    assert list(results) == ['"second"', '"third"']
