"""Storing outcomes concurrently with the worker's loop."""

import threading

import pytest
from django.db import OperationalError, transaction

from django_ray import call, enqueue_many
from django_ray.models import TaskExecution
from django_ray.queue import claim
from django_ray.worker import outcome_writer as module
from tests.app.tasks import echo

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]
BULK = module.MIN_BACKGROUND_OUTCOMES


def build_completed_claims(count):
    enqueue_many(call(echo) for _ in range(count))
    claims = claim.claim_tasks(1, ["default"], "", claim.ClaimCapacity(count, count))
    return [
        (each, each.build_outcome("SUCCEEDED", ending="succeeded", result="1")) for each in claims
    ]


def get_stored_count():
    return TaskExecution.objects.filter(state="SUCCEEDED").count()


@pytest.fixture
def woken():
    return threading.Event()


@pytest.fixture
def outcome_writer(woken, monkeypatch):
    monkeypatch.setattr(module, "MAX_LAG_SECONDS", 600)
    monkeypatch.setattr(module, "LOCK_TIMEOUT_MS", 600_000)
    made = module.OutcomeWriter(woken.set)
    yield made
    made.close()
    made._thread.shutdown()


def test_loop_continues_while_earlier_outcomes_are_being_stored(outcome_writer, woken):
    first, second = build_completed_claims(BULK), build_completed_claims(2)
    with transaction.atomic():
        list(TaskExecution.objects.select_for_update())
        for completed in (first, second):
            outcome_writer.pending += completed
            outcome_writer.flush(wait=False)
        assert (get_stored_count(), outcome_writer.is_due, outcome_writer.is_empty) == (
            0,
            False,
            False,
        )
    assert woken.wait(30)
    outcome_writer.flush(wait=False)
    assert (get_stored_count(), outcome_writer.is_empty) == (BULK + 2, True)


@pytest.mark.parametrize("why", ["solo", "lagging"])
def test_loop_waits_for_a_no_prefetch_outcome_or_a_lagging_thread(outcome_writer, monkeypatch, why):
    first, second = build_completed_claims(BULK), build_completed_claims(1)
    if why == "solo":
        second[0][0].solo = True
    else:
        monkeypatch.setattr(module, "MAX_LAG_SECONDS", 0)
    for completed in (first, second):
        outcome_writer.pending += completed
        outcome_writer.flush(wait=False)
    assert (get_stored_count(), outcome_writer.is_empty) == (BULK + 1, True)


def test_outcomes_that_the_thread_could_not_store_are_kept(outcome_writer, monkeypatch):
    def refuse(completed):
        raise OperationalError("away")

    outcome_writer.pending += build_completed_claims(BULK)
    with monkeypatch.context() as outage:
        outage.setattr(module, "store_outcomes", refuse)
        outcome_writer.flush(wait=False)
        with pytest.raises(OperationalError):
            outcome_writer.flush(wait=True)
    assert outcome_writer.is_due
    outcome_writer.flush(wait=True)
    assert get_stored_count() == BULK
