import hashlib
import os
import random
import shutil

import pytest
from django.core.files.base import ContentFile
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_ray import PayloadTooLarge, call, enqueue_many, operations, wait_result, with_options
from django_ray.exceptions import PayloadUnavailable
from django_ray.models import PayloadChunk, TaskExecution, TaskInputPayload
from django_ray.queue import complete
from django_ray.runtime import db_retry
from django_ray.testing import drain
from tests.app.models import Note
from tests.app.tasks import echo
from tests.payloads import tasks
from tests.payloads.support import (
    LARGE,
    claim_one,
    corrupt_payload,
    get_row,
    list_stored_objects,
    open_transaction,
    reload_result,
    run_attempt,
)

pytestmark = pytest.mark.django_db


def test_small_value_stays_in_its_row_and_runs_no_extra_statement():
    with CaptureQueriesContext(connection) as queries:
        result = echo.enqueue("x" * 200_000)
    drain()
    assert len(queries) == 1
    assert get_row(result).result and not TaskInputPayload.objects.exists()


def test_large_inputs_and_results_round_trip_through_payloads(anywhere):
    value = {"text": LARGE + "\0\ud800é😀%s'\\", "floats": [float("inf"), 0.1 + 0.2]}
    result = echo.enqueue(value)
    drain()
    assert (reload_result(result).args, reload_result(result).return_value) == ([value], value)
    assert (get_row(result).input, get_row(result).result) == (None, None)
    assert len(list_stored_objects(anywhere)) == 2
    assert PayloadChunk.objects.exists() == (anywhere is None)


@pytest.mark.parametrize("length", [98, 99, 2**20 - 2, 2**20 - 1])
def test_values_at_inline_and_chunk_size_boundaries(small_rows, length):
    result = tasks.repeat.enqueue("x", length)
    drain()
    assert reload_result(result).return_value == "x" * length
    assert (get_row(result).result is None) == (length > 98)


@pytest.mark.once
def test_fifty_megabytes_round_trip_on_ray_with_no_configuration(start_worker):
    worker = start_worker("--local", "--concurrency=1")
    text = random.Random(1).randbytes(25_000_000).hex()
    result = tasks.reverse_with_digest.enqueue(text)
    worker.ready()
    digest, reversed_text = wait_result(result, timeout=120).return_value
    assert digest == hashlib.sha256(text.encode()).hexdigest()
    # Not `==` on the texts: a failure would print them.
    assert len(reversed_text) == 50_000_000 and reversed_text.startswith(text[::-1])


@pytest.mark.once
def test_input_over_size_limit_is_rejected_before_any_statement(django_assert_num_queries):
    with django_assert_num_queries(0), pytest.raises(PayloadTooLarge) as refusal:
        echo.enqueue("x" * 101 * 2**20)
    assert "echo: The input is 105,906,185 bytes" in str(refusal.value)
    assert "MAX_PAYLOAD_BYTES is 104,857,600" in str(refusal.value)


def test_result_over_size_limit_fails_once_and_reports_reason(configure):
    configure(MAX_PAYLOAD_BYTES=1000)
    result = with_options(tasks.repeat, max_attempts=3).enqueue("x", 1000)
    drain(raise_errors=False)
    assert (get_row(result).reason, get_row(result).attempts) == ("permanent", 1)
    assert "MAX_PAYLOAD_BYTES" in get_row(result).error


def test_tasks_with_same_input_share_one_payload(anywhere):
    results = [tasks.measure.enqueue(LARGE), *enqueue_many([call(tasks.measure, LARGE)] * 3)]
    drain()
    assert [reload_result(result).return_value for result in results] == [len(LARGE)] * 4
    assert len(list_stored_objects(anywhere)) == TaskInputPayload.objects.count() == 1


def test_altered_input_fails_permanently_and_no_user_code_runs(anywhere):
    result = with_options(tasks.measure, max_attempts=3).enqueue(LARGE)
    corrupt_payload(get_row(result).input_payload, anywhere)
    drain(raise_errors=False)
    assert (get_row(result).state, get_row(result).reason) == ("FAILED", "integrity")
    assert "does not match its digest" in get_row(result).error
    assert reload_result(result).status == "FAILED" and not Note.objects.exists()


@pytest.mark.parametrize("text", ["", "[[1],", "error", '{"a":1}', "[" * 100_000])
def test_damaged_input_in_row_fails_permanently(text):
    result = echo.enqueue()
    TaskExecution.objects.update(input=text)
    drain(raise_errors=False)
    assert get_row(result).reason == "integrity"


def test_new_task_does_not_inherit_damaged_copy(anywhere):
    corrupt_payload(get_row(tasks.measure.enqueue(LARGE)).input_payload, anywhere)
    results = [tasks.measure.enqueue(LARGE) for _ in range(2)]
    drain(raise_errors=False)
    assert [reload_result(result).return_value for result in results] == [len(LARGE)] * 2
    assert TaskInputPayload.objects.count() == 2


def test_lost_object_fails_permanently(storage):
    result = tasks.measure.enqueue(LARGE)
    storage.delete(get_row(result).input_payload.location)
    drain(raise_errors=False)
    assert get_row(result).reason == "integrity"
    assert "is missing from storage 'blobs'" in get_row(result).error


def assert_deferred_without_attempt(result, expected_reason):
    for _ in range(3):
        drain(advance="2m")
    assert (get_row(result).state, get_row(result).attempts, get_row(result).reclaims) == (
        "QUEUED",
        0,
        0,
    )
    assert expected_reason in get_row(result).error


def test_storage_outage_does_not_count_as_attempt(files, caplog):
    result = tasks.measure.enqueue(LARGE)
    files.failing = ["open"]
    assert_deferred_without_attempt(result, "is not responding")
    assert "hunter2" not in get_row(result).error + caplog.text
    files.failing = []
    drain(advance="2m")
    assert reload_result(result).return_value == len(LARGE)


def test_volume_that_is_not_mounted_is_outage(files, tmp_path):
    result = tasks.measure.enqueue(LARGE)
    shutil.move(files.location, tmp_path / "away")
    assert_deferred_without_attempt(result, "Is it mounted")
    shutil.move(tmp_path / "away", files.location)
    drain(advance="2m")
    assert reload_result(result).return_value == len(LARGE)


def test_nothing_is_written_to_unmounted_volume(files, tmp_path):
    result = tasks.measure.enqueue(LARGE)
    shutil.move(files.location, tmp_path / "away")
    with pytest.raises(PayloadUnavailable, match="Is it mounted"):
        echo.enqueue(LARGE * 2)
    assert [f.level for f in operations.run_health_checks() if f.check == "storage"] == ["error"]
    assert not os.path.exists(files.location)
    assert_deferred_without_attempt(result, "Is it mounted")


def test_storage_that_was_permanently_lost_can_be_reinitialized(files):
    lost = tasks.measure.enqueue(LARGE)
    shutil.rmtree(files.location)
    files.save("django_ray/README.txt", ContentFile(b""))
    new = tasks.measure.enqueue(LARGE)
    drain(raise_errors=False)
    assert (get_row(lost).reason, get_row(new).state) == ("integrity", "SUCCEEDED")


@pytest.mark.postgres
def test_values_are_compressed_with_lz4():
    echo.enqueue(LARGE * 100), echo.enqueue(LARGE * 1000)
    with connection.cursor() as cursor:
        cursor.execute(
            """SELECT pg_column_compression(input) FROM django_ray_task WHERE input IS NOT NULL
            UNION ALL SELECT pg_column_compression(text) FROM django_ray_payload_chunk"""
        )
        assert cursor.fetchall() == [("lz4",), ("lz4",)]


@pytest.mark.once
def test_wrong_bucket_is_outage(s3, settings, use_storage):
    result = tasks.measure.enqueue(LARGE)
    right = settings.STORAGES["blobs"]
    use_storage(right["BACKEND"], **{**right["OPTIONS"], "bucket_name": "not-made"})
    assert_deferred_without_attempt(result, "storage 'blobs' failed")
    use_storage(right["BACKEND"], **right["OPTIONS"])
    drain(advance="2m")
    assert reload_result(result).return_value == len(LARGE)


def test_enqueue_during_outage_raises_and_stores_nothing(files):
    files.failing = ["save"]
    with pytest.raises(PayloadUnavailable, match="storage 'blobs' failed with OSError"):
        enqueue_many([call(echo, 1), call(echo, LARGE)])
    assert not TaskExecution.objects.exists() and not TaskInputPayload.objects.exists()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("what", ["result", "checkpoint"])
def test_result_write_retries_during_outage(files, monkeypatch, what):
    if what == "result":
        result = tasks.repeat.enqueue("x", 200)
    else:
        result = tasks.save_each.enqueue([LARGE])
    pauses = []

    def pause(seconds):
        pauses.append(seconds)
        files.failing = ["save"] if len(pauses) < 3 else []

    files.failing = ["save"]
    monkeypatch.setattr(db_retry, "sleep", pause)
    assert drain() == 1
    assert len(pauses) == 3 and get_row(result).state == "SUCCEEDED"
    assert getattr(get_row(result), f"{what}_payload").storage == "blobs"


def test_outage_does_not_keep_failure_from_being_recorded(files):
    result = with_options(tasks.refuse, on_failure=tasks.measure).enqueue(1)
    files.failing = ["save"]
    drain(raise_errors=False)
    assert get_row(result).state == "FAILED" and Note.objects.count() == 1


def test_payloads_stay_readable_after_setting_changes(files, configure):
    in_files = tasks.measure.enqueue(LARGE)
    configure(PAYLOAD_STORAGE=None, MAX_INLINE_BYTES=10)
    in_database = tasks.measure.enqueue(LARGE)
    configure(MAX_INLINE_BYTES=10**6)
    drain()
    assert (
        reload_result(in_files).return_value
        == reload_result(in_database).return_value
        == len(LARGE)
    )


def test_result_is_safe_from_purges_before_its_outcome_is_stored(small_rows):
    result = tasks.repeat.enqueue("x", 200)
    claim = claim_one()
    outcome = run_attempt(claim)
    assert operations.purge_inputs(0, delete=True).eligible == 0
    complete.complete_claims([(claim, outcome)])
    assert reload_result(result).return_value == "x" * 200


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("already_stored", [False, True])
def test_open_transaction_with_same_content_does_not_block_enqueue(small_rows, already_stored):
    if already_stored:
        echo.enqueue(LARGE)
    with open_transaction(lambda: echo.enqueue(LARGE)) as slow:
        quick = echo.enqueue(LARGE)
        drain()
        assert reload_result(quick).return_value == LARGE
    drain()
    assert reload_result(slow).return_value == LARGE
