import threading
from concurrent.futures import ThreadPoolExecutor
from io import StringIO

import pytest
from django.core.files.base import ContentFile
from django.core.management import CommandError, call_command
from django.db import connection

from django_ray import call, enqueue_many, operations, with_options
from django_ray.models import TaskExecution, TaskInputPayload
from django_ray.payloads import cleanup, ownership
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.app.tasks import echo
from tests.payloads import tasks
from tests.payloads.support import (
    LARGE,
    get_pk,
    get_row,
    list_stored_objects,
    open_transaction,
    reload_result,
    run_and_roll_back,
)

pytestmark = pytest.mark.django_db
in_real_transactions = pytest.mark.django_db(transaction=True)


def purge_inputs(*flags):
    call_command("django_ray_purge_inputs", *flags, stdout=(out := StringIO()))
    return out.getvalue()


def purge_all():
    return purge_inputs("--retention-days=0", "--delete")


def test_purge_inputs_reports_unless_delete_is_requested_and_keeps_record(anywhere):
    result = tasks.measure.enqueue(LARGE)
    drain()
    drain(advance="29d")
    assert "Purged 0 of 0" in purge_inputs("--delete")
    drain(advance="2d")
    assert purge_inputs().startswith("Dry run: 1 eligible payload (309 bytes).")
    assert reload_result(result).args == [LARGE]

    assert purge_inputs("--delete") == "Purged 1 of 1 eligible payload (309 bytes).\n"
    assert get_row(result).input_payload.state == "PURGED" and not list_stored_objects(anywhere)
    assert reload_result(result).return_value == len(LARGE)
    assert "Purged 0 of 0" in purge_inputs("--delete")


def test_input_stays_until_its_last_task_is_old(small_rows):
    tasks.measure.enqueue(LARGE)
    drain()
    late = with_options(tasks.measure, unique_key="k", debounce="40d").enqueue(LARGE)
    for days, eligible in ((35, 0), (6, 0), (29, 0), (2, 1)):
        advance_clock(f"{days}d")
        drain()
        assert operations.purge_inputs().eligible == eligible
    assert reload_result(late).return_value == len(LARGE)


def test_results_and_checkpoints_stay_even_if_input_has_same_content(small_rows):
    tasks.measure.enqueue(LARGE)
    result = echo.enqueue([[LARGE], {}])
    saved = tasks.save_each.enqueue([LARGE])
    drain()
    assert "Purged 2 of 2" in purge_all()
    assert reload_result(result).return_value == [[LARGE], {}]
    assert get_row(saved).checkpoint_payload.state == "ACTIVE"


def test_purge_inputs_scans_multiple_windows(small_rows, monkeypatch):
    monkeypatch.setattr(cleanup, "SCAN_WINDOW_ROWS", 4)
    monkeypatch.setattr(cleanup, "DELETE_BATCH_SIZE", 3)
    enqueue_many(call(tasks.measure, f"{n}{LARGE}") for n in range(12))
    drain()
    assert "Purged 12 of 12" in purge_all()


def test_purged_content_can_be_enqueued_again(anywhere):
    tasks.measure.enqueue(LARGE)
    drain()
    purge_all()
    again = tasks.measure.enqueue(LARGE)
    drain()
    assert reload_result(again).return_value == len(LARGE)


def test_storage_failure_is_recorded_and_next_run_finishes_job(files):
    enqueue_many(call(tasks.measure, f"{n}{LARGE}") for n in range(2))
    drain()
    files.failing = ["delete"]
    with pytest.raises(CommandError, match=r"2 failures: .*is not responding") as failure:
        purge_all()
    errors = list(TaskInputPayload.objects.values_list("cleanup_error", flat=True))
    assert all("is not responding" in error for error in errors)
    assert "hunter2" not in f"{errors} {failure.value}"

    files.failing = []
    assert "Purged 2 of 2" in purge_all()
    assert set(TaskInputPayload.objects.values_list("state", "cleanup_error")) == {("PURGED", "")}
    assert not list_stored_objects(files)


def test_purge_inputs_finds_what_rolled_back_transactions_left_and_nothing_else(storage):
    run_and_roll_back(lambda: echo.enqueue(LARGE))
    (orphan,) = list_stored_objects(storage)
    kept = get_row(echo.enqueue(LARGE)).input_payload.location
    foreign = storage.save(
        f"{ownership.get_own_directory()}/00/notes.txt", ContentFile(b"not ours")
    )
    other_database = storage.save(
        orphan.replace(ownership.get_own_directory(), "django_ray/x"), ContentFile(b"1")
    )
    assert "Purged 0 of 0" in purge_inputs("--delete")
    advance_clock("31d")
    assert "1 of them left by rolled-back transactions" in purge_inputs()
    assert orphan in list_stored_objects(storage)
    assert "Purged 1 of 1" in purge_inputs("--delete")
    assert list_stored_objects(storage) == {kept, foreign} and storage.exists(other_database)


def test_empty_storage_has_nothing_to_purge(storage):
    assert "Purged 0 of 0" in purge_all()


@pytest.mark.once
@pytest.mark.parametrize("days", ["-1", "nan", "1e9", "a month"])
def test_invalid_number_of_days_is_rejected(days):
    with pytest.raises(CommandError, match="--retention-days"):
        purge_inputs(f"--retention-days={days}", "--delete")


def test_retry_of_task_whose_input_was_purged_is_rejected(small_rows):
    purged, small = tasks.refuse.enqueue(LARGE), tasks.refuse.enqueue(1)
    drain(raise_errors=False)
    purge_all()
    assert list(operations.find_purged_inputs([get_pk(purged), get_pk(small)])) == [get_pk(purged)]
    with pytest.raises(operations.OperationError, match="input was purged on 2"):
        operations.retry_task(purged.id)
    assert get_row(purged).state == "FAILED" and operations.retry_task(small.id)


@pytest.mark.postgres
@in_real_transactions
@pytest.mark.parametrize("already_stored", [False, True])
def test_purge_inputs_leaves_what_open_transaction_has_enqueued(files, already_stored):
    if already_stored:
        tasks.measure.enqueue(LARGE)
        drain()
    with open_transaction(lambda: tasks.measure.enqueue(LARGE)) as result:
        assert "Purged 0 of 0" in purge_all()
    drain()
    assert reload_result(result).return_value == len(LARGE)


@pytest.mark.postgres
@in_real_transactions
def test_purge_inputs_leaves_input_of_task_that_is_being_retried(small_rows):
    result = tasks.refuse.enqueue(LARGE)
    drain(raise_errors=False)
    with open_transaction(lambda: operations.retry_task(result.id)):
        assert "Purged 0 of 0" in purge_all()


def test_enqueue_between_marking_and_deletion_gets_its_own_copy(files):
    key = get_row(tasks.measure.enqueue(LARGE)).input_payload_id
    drain()
    (purging_row,) = cleanup.mark_inputs_purging([key], clock.now())
    result = tasks.measure.enqueue(LARGE)
    cleanup.delete_object(purging_row)
    drain()
    assert reload_result(result).return_value == len(LARGE)


@in_real_transactions
def test_purges_that_race_enqueues_of_one_content_lose_nothing(files):
    stop = threading.Event()

    def keep_purging():
        purged = 0
        while not stop.wait(0.002):
            purged += operations.purge_inputs(0, delete=True).purged
        connection.close()
        return purged

    with ThreadPoolExecutor(2) as pool:
        purgers = [pool.submit(keep_purging) for _ in range(2)]
        try:
            for _ in range(30):
                tasks.measure.enqueue(LARGE)
                drain()
        finally:
            stop.set()
    assert sum(purger.result() for purger in purgers) + operations.purge_inputs(0).eligible > 0
    assert TaskExecution.objects.filter(state="SUCCEEDED").count() == 30
