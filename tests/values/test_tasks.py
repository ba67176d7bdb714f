"""Typed values in tasks, checkpoints, workflows, schedules and operators' views."""

import datetime as dt
import json
from contextvars import copy_context
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from django.utils.functional import SimpleLazyObject

from django_ray import (
    EncodedValue,
    InvalidOption,
    InvalidValue,
    UndecodableValue,
    current_task,
    operations,
    send_signal,
    with_options,
)
from django_ray.models import Schedule
from django_ray.operations.schedules import get_schedule_arguments
from django_ray.payloads import codec
from django_ray.queue import claim
from django_ray.queue.snapshot import read_snapshot
from django_ray.runtime.attempt import Attempt
from django_ray.runtime.environment import ExecutionEnvironment
from django_ray.testing import assert_enqueued, assert_not_enqueued, drain
from django_ray.values.model_instances import InstanceFetcher
from tests.admin.helpers import ADMIN_URL, get_page_text
from tests.admin.test_schedules import get_form_data
from tests.app.models import Note
from tests.app.tasks import echo
from tests.management.conftest import CliRunner
from tests.payloads.support import get_pk, get_row, reload_result
from tests.values import tasks
from tests.values.tasks import Price, received

pytestmark = pytest.mark.django_db


@pytest.fixture
def note():
    return Note.objects.create(text="first")


@pytest.fixture
def value(note):
    """A value with each kind of type."""
    return [UUID(int=1), {"on": dt.date(2027, 1, 2)}, np.int8(3), Price(Decimal(4), note), note]


def count_note_queries(queries):
    return sum("app_note" in query["sql"] for query in queries)


@pytest.mark.parametrize(
    "config",
    [{}, {"MAX_INLINE_BYTES": 10}, {"ENCRYPTION_KEYS": ["k" * 32]}],
    ids=["inline", "payload", "encrypted"],
)
def test_types_survive_arguments_results_checkpoints_steps_and_signals(
    run_task, settings, value, config
):
    settings.DJANGO_RAY = config
    signalled = tasks.return_signal.start()
    send_signal(signalled.id, "value", value)
    tasks.resume_from_checkpoint.enqueue(value)
    results = [echo.enqueue(value), tasks.pass_through.start(value), tasks.echo_items.start(value)]
    returned = [run_task(result).return_value for result in [*results, signalled]]
    assert [repr(each) for each in [*returned, *received]] == [repr(value)] * 6


def test_instances_are_fetched_in_one_query_when_the_task_runs(run_task):
    notes = Note.objects.bulk_create(Note(text="old") for _ in range(20))
    with CaptureQueriesContext(connection) as queries:
        result = tasks.record.enqueue(notes)
        assert reload_result(result).args == result.args == [notes]
    assert count_note_queries(queries) == 0
    Note.objects.update(text="new")
    with CaptureQueriesContext(connection) as queries:
        run_task(result)
    assert count_note_queries(queries) == 1
    assert [(note.pk, note.text) for note in received[0]] == [(note.pk, "new") for note in notes]


def test_request_user_is_stored_as_its_instance(run_task):
    user = User.objects.create(pk="5", username="ada")
    returned = run_task(echo.enqueue(SimpleLazyObject(lambda: user))).return_value
    assert (type(returned), returned.pk) == (User, 5)


@pytest.mark.once
def test_instance_from_another_database_names_it(note):
    note._state.db = "archive"
    assert codec.loads(codec.dumps(note, "value")).data["database"] == "archive"


@pytest.mark.parametrize("task", [tasks.record, tasks.async_record], ids=["def", "async"])
def test_instance_is_fetched_inside_middleware(run_task, settings, note, task):
    settings.DJANGO_RAY = {"TASK_MIDDLEWARE": ["tests.values.tasks.NoteRenamer"]}
    run_task(task.enqueue(note))
    assert received[0].text == "inside middleware"


@pytest.mark.once
@pytest.mark.django_db(transaction=True)
def test_instance_is_fetched_outside_the_event_loop(note):
    tasks.async_record.enqueue(note)
    (head,) = read_snapshot().heads
    (claimed,) = claim.claim_tasks(0, ["default"], head.pool, claim.ClaimCapacity(1, 1))
    environment = ExecutionEnvironment()
    with environment.isolate_tasks(is_own_process=False):
        # async_to_sync copies the active attempt back into its caller's context.
        outcome = copy_context().run(async_to_sync(Attempt(claimed, environment).arun))
    assert (outcome.state, received) == ("SUCCEEDED", [note])


@pytest.mark.parametrize("inline_bytes", [10, 1000])
def test_deleted_row_fails_only_its_task_and_not_the_handler(
    run_task, settings, note, inline_bytes
):
    settings.DJANGO_RAY = {"MAX_INLINE_BYTES": inline_bytes}
    kept = Note.objects.create(text="kept")
    failing, other = tasks.echo_with_handler.enqueue([note, kept]), echo.enqueue(kept)
    Note.objects.filter(pk=note.pk).delete()
    (error,) = run_task(failing, raise_errors=False).errors
    assert error.exception_class is UndecodableValue
    assert f"The app.Note with pk={note.pk} does not exist" in error.traceback
    assert run_task(other).return_value == kept
    assert [type(each) for each in received[0]["args"][0]] == [EncodedValue, Note]


def test_unknown_type_fails_only_its_task(run_task):
    failing, other = echo.enqueue(EncodedValue("retired", 1)), echo.enqueue(2)
    assert "'retired' is not registered" in run_task(failing, False).errors[0].traceback
    assert (get_row(failing).reason, run_task(other).return_value) == ("permanent", 2)


def test_outage_during_the_fetch_spends_no_attempt(run_task, note, monkeypatch):
    def raise_outage(*args):
        raise OperationalError("connection refused")

    result = tasks.record.enqueue(note)
    with monkeypatch.context() as patch:
        patch.setattr(InstanceFetcher, "get_instance", raise_outage)
        drain()
    drain(advance="2s")
    assert (received, run_task(result).attempts) == ([note], 1)


def test_result_stays_readable_after_its_row_is_deleted(run_task, note):
    result = run_task(echo.enqueue(note))
    Note.objects.all().delete()
    assert reload_result(result).return_value == EncodedValue(
        "model", {"model": "app.Note", "pk": note.pk}
    )


def test_unique_key_and_assertions_compare_typed_arguments(note):
    unique = with_options(echo, unique_key=True)
    lookalike = json.loads(codec.dumps(UUID(int=1), "value"))
    values = [
        note,
        UUID(int=1),
        str(UUID(int=1)),
        lookalike,
        np.zeros(2000),
        np.eye(1, 2000, 999)[0],
    ]
    ids = [unique.enqueue(value).id for value in values]
    assert len(set(ids)) == len(values)
    assert [unique.enqueue(value).id for value in values] == ids
    assert_enqueued(echo, Note.objects.get())
    assert_enqueued(echo, np.zeros(2000))
    assert_not_enqueued(echo, np.ones(2000))


@pytest.mark.once
def test_key_function_cannot_return_an_instance_or_an_array(note):
    for value in (note, (1, np.zeros(2))):
        with pytest.raises(InvalidOption, match="not text or a number"):
            with_options(echo, unique_key=lambda value: value).enqueue(value)


def test_workflow_and_key_functions_receive_instances(run_task, note):
    assert run_task(tasks.read_texts.start([note])).return_value == ["first", ["first"], "first"]


def test_fan_out_iterates_over_an_array(run_task):
    rows = run_task(tasks.echo_items.start(np.eye(2, dtype="f4"))).return_value
    assert repr(rows) == repr(list(np.eye(2, dtype="f4")))


def test_condition_uses_the_truth_of_the_decoded_value(run_task):
    conditions = [Decimal(0), np.False_, Price(Decimal(0)), Price(Decimal(1))]
    results = [tasks.echo_if.start(condition) for condition in conditions]
    assert [run_task(result).return_value for result in results] == [None, None, None, "ran"]
    ambiguous = run_task(tasks.echo_if.start(np.ones(2)), raise_errors=False)
    assert "has no truth value" in ambiguous.errors[0].traceback


@pytest.mark.once
def test_metadata_stays_plain_json():
    with pytest.raises(InvalidValue, match="is a UUID, which JSON cannot hold"):
        current_task().set_metadata(id=UUID(int=1))


@pytest.mark.once
def test_admin_and_command_line_describe_values_without_fetching(run_task, admin_client, note):
    value = [note, Decimal("1.50"), np.arange(9000, dtype="i4"), Price(Decimal(2))]
    result = run_task(echo.enqueue(value))
    expected = [
        f"<app.Note pk={note.pk}>",
        "<decimal 1.50>",
        "<ndarray int32 (9000,) [0, 1, 2, 3, 4, 5, ...]>",
        "<tests.price [Decimal('2'), None]>",
    ]
    with CaptureQueriesContext(connection) as queries:
        details = json.loads(CliRunner()("tasks", "inspect", result.id))
        response = admin_client.get(f"{ADMIN_URL}/taskexecution/{get_pk(result)}/change/")
        assert count_note_queries(queries) == 0
    assert details["result"] == details["args"][0] == expected
    assert all(description in get_page_text(response) for description in expected)


@pytest.mark.once
def test_schedule_keeps_typed_arguments_when_it_is_edited(admin_client, value):
    operations.save_schedule("typed", tasks.record, every="1h", args=[value])
    url = f"{ADMIN_URL}/schedule/typed/change/"
    admin_client.post(url, get_form_data(admin_client.get(url)) | {"every": "2h"})
    row = Schedule.objects.get()
    assert (row.every, get_schedule_arguments(row)) == (7200, ([value], {}))
    drain(advance="3h")
    assert repr(received) == repr([value])
    Note.objects.all().delete()
    operations.trigger_schedule("typed")
    with pytest.raises(UndecodableValue, match="does not exist"):
        drain()
