import threading
import tracemalloc

import pytest
from django.db import transaction
from django.tasks.exceptions import TaskResultDoesNotExist

from django_ray import call, enqueue_many, operations, wait_result, with_options
from django_ray.models import TaskAttempt, TaskExecution, TaskInputPayload, Worker
from django_ray.retention import task_retention
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from django_ray.worker.periodic_jobs import retention as passes
from tests.app.tasks import echo, fail
from tests.payloads import tasks
from tests.payloads.support import (
    LARGE,
    add_finished,
    claim_one,
    get_pk,
    get_row,
    list_stored_objects,
    open_transaction,
    reload_result,
    run_cleanup,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def get_remaining_tasks():
    return set(TaskExecution.objects.values_list("pk", flat=True))


def test_by_default_nothing_is_ever_deleted(small_rows):
    result = echo.enqueue(LARGE)
    run_cleanup()
    run_cleanup("3650d")
    assert (reload_result(result).args, reload_result(result).return_value) == ([LARGE], LARGE)


def test_finished_tasks_are_deleted_with_their_attempts_once_retention_has_passed(configure):
    configure(RETENTION="7d")
    results = [echo.enqueue(), fail.enqueue(), echo.enqueue()]
    operations.cancel(results[2].id)
    run_cleanup()
    run_cleanup("6d")
    assert len(get_remaining_tasks()) == 3
    run_cleanup("25h")
    assert not get_remaining_tasks() and not TaskAttempt.objects.exists()
    with pytest.raises(TaskResultDoesNotExist):
        results[0].refresh()


def test_unfinished_work_keeps_its_row_and_payload_however_old(small_rows, configure):
    configure(RETENTION=0)
    running = with_options(echo, retention=0).enqueue(LARGE)
    claim_one()
    echo.enqueue(LARGE)
    waiting = with_options(echo, unique_key="k", debounce="500d").enqueue(LARGE)
    run_cleanup()
    run_cleanup("400d")
    assert not operations.purge(0)
    assert get_remaining_tasks() == {get_pk(running), get_pk(waiting)}
    assert reload_result(waiting).args == [LARGE]


@pytest.mark.parametrize("default", [None, "7d"])
def test_tasks_own_retention_overrides_default(configure, default):
    configure(RETENTION=default)
    hour, day, month = (
        get_pk(with_options(echo, retention=r).enqueue()) for r in ("1h", "1d", "30d")
    )
    plain = get_pk(echo.enqueue())
    forever = set() if default else {plain}
    for after, left in (
        (0, {hour, day, month, plain}),
        ("61m", {day, month, plain}),
        ("1d", {month, plain}),
        ("7d", {month} | forever),
        ("30d", forever),
    ):
        run_cleanup(after)
        assert get_remaining_tasks() == left


def test_task_stays_while_it_keeps_duplicates_from_running(configure):
    configure(RETENTION=0)
    once = with_options(echo, unique_key="k", unique_for="1d", retention=0)
    first = once.enqueue()
    run_cleanup()
    operations.purge(0)
    assert once.enqueue().id == first.id
    run_cleanup("25h")
    assert not get_remaining_tasks()


def test_cleanup_skips_retained_old_rows_and_stops_at_new_ones(configure, monkeypatch):
    configure(RETENTION="1d")
    monkeypatch.setattr(task_retention, "SCAN_WINDOW_ROWS", 5)
    monkeypatch.setattr(passes, "BATCH_SIZE", 2)
    kept = enqueue_many([call(with_options(echo, retention="9d"))] * 11)
    enqueue_many([call(echo)] * 12)
    drain()
    advance_clock("2d")
    add_finished(500)
    sweeper, runs = passes.RetentionCleanup(), 0
    while sweeper():
        runs += 1
    assert len(get_remaining_tasks()) == 511 and get_remaining_tasks() > {
        get_pk(result) for result in kept
    }
    assert runs < 12


@pytest.mark.django_db(transaction=True)
def test_payload_is_deleted_with_last_task_that_references_it(anywhere):
    first, second = echo.enqueue(LARGE), echo.enqueue(LARGE)
    drain()
    assert operations.delete_tasks([get_pk(first)]) == 1
    assert (reload_result(second).args, reload_result(second).return_value) == ([LARGE], LARGE)
    assert operations.purge(0).count == 1
    assert not list_stored_objects(anywhere) and not TaskInputPayload.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_deletion_that_rolls_back_keeps_objects(files):
    result = echo.enqueue(LARGE)
    drain()
    with transaction.atomic():
        assert operations.delete_tasks([get_pk(result)]) == 1
        transaction.set_rollback(True)
    assert reload_result(result).return_value == LARGE


@pytest.mark.django_db(transaction=True)
def test_cleanup_deletes_unreferenced_payloads_and_survives_outage(files):
    debounced = with_options(tasks.measure, unique_key="k", debounce="1m")
    debounced.enqueue(LARGE)
    result = debounced.enqueue(LARGE * 2)
    files.failing = ["delete"]
    run_cleanup("2h")
    assert TaskInputPayload.objects.get(state="PURGING").cleanup_error == "OSError"
    files.failing = []
    run_cleanup("2h")
    assert list_stored_objects(files) == {get_row(result).input_payload.location}
    assert TaskInputPayload.objects.count() == 1


@pytest.mark.parametrize("how", ["cleanup", "purge"])
def test_old_workers_are_deleted_once_they_own_nothing(configure, how):
    def worker(**columns):
        now = clock.now_datetime()
        known = {"hostname": "h", "pid": 1, "mode": "sync", "concurrency": 1, "lease": 20}
        return Worker.objects.create(started_at=now, heartbeat_at=now, **known, **columns)

    worker(state="STOPPED", stopped_at=clock.now_datetime(), reclaimed=True)
    kept = {worker(), worker(state="DEAD", stopped_at=clock.now_datetime())}
    advance_clock("2d")
    kept.add(worker(state="STOPPED", stopped_at=clock.now_datetime(), reclaimed=True))
    configure(RETENTION="1d")
    run_cleanup() if how == "cleanup" else operations.purge("1d")
    assert set(Worker.objects.all()) == kept


def test_purge_has_one_cutoff_and_reports_each_batch():
    enqueue_many([call(with_options(echo, retention="365d"))] * 5)
    drain()
    advance_clock("31d")
    recent = echo.enqueue()
    drain()
    counts = []
    assert str(operations.purge("720h", 2, counts.append)) == "purged 5 finished tasks"
    assert counts == [2, 4, 5] and get_remaining_tasks() == {get_pk(recent)}
    assert "nothing to purge" in str(operations.purge("720h"))


@pytest.mark.parametrize("args", [("soon", 1), (-1, 1), (None, 1), ("1d", 0)])
def test_purge_rejects_invalid_values(args):
    with pytest.raises(operations.OperationError, match=r"older_than|batch_size"):
        operations.purge(*args)


def test_deleting_dead_letters_keeps_one_that_has_been_retried():
    dead, retried, succeeded = fail.enqueue(), fail.enqueue(), echo.enqueue()
    drain(raise_errors=False)
    operations.retry_task(retried.id)
    assert operations.delete_tasks(map(get_pk, (dead, retried, succeeded)), state="FAILED") == 1
    assert get_remaining_tasks() == {get_pk(retried), get_pk(succeeded)}


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_purge_neither_waits_for_nor_takes_task_that_is_being_retried():
    retried, _ = fail.enqueue(), fail.enqueue()
    drain(raise_errors=False)
    with open_transaction(lambda: operations.retry_task(retried.id)):
        assert operations.purge(0).count == 1
    assert get_row(retried).state == "QUEUED"


def test_purge_takes_same_memory_whatever_number_and_size_of_rows():
    def peak(count):
        add_finished(count)
        heavy = list(TaskExecution.objects.values_list("pk", flat=True)[:5])
        TaskExecution.objects.filter(pk__in=heavy).update(result="x" * 4_000_000)
        tracemalloc.start()
        try:
            assert operations.purge(0).count == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = peak(10_000), peak(40_000)
    assert many < few * 1.3 < 4_000_000


@pytest.mark.django_db(transaction=True)
def test_storage_that_hangs_does_not_block_other_periodic_jobs(files, monkeypatch):
    with_options(tasks.measure, retention=0).enqueue(LARGE)
    drain()
    answers, delete = threading.Event(), type(files).delete
    monkeypatch.setattr(type(files), "delete", lambda *args: answers.wait(60) and delete(*args))
    monkeypatch.setattr(passes, "BACKGROUND_WAIT_SECONDS", 0)
    run = passes.BackgroundCleanup(passes.delete_by_task_retention)
    assert (
        run()
        and wait_until(lambda: not get_remaining_tasks())
        and run()
        and list_stored_objects(files)
    )
    answers.set()
    monkeypatch.setattr(passes, "BACKGROUND_WAIT_SECONDS", 60)
    wait_until(lambda: not run())
    assert not list_stored_objects(files)


@pytest.mark.once
def test_worker_reads_writes_and_deletes_encrypted_payloads_on_s3(
    start_worker, s3, settings, configure
):
    configure(ENCRYPTION_KEYS=["key-" * 8], RETENTION=0)
    echo.enqueue(LARGE), with_options(echo, retention=0).enqueue(LARGE * 2)
    drain()
    kept = with_options(echo, retention="1d").enqueue(LARGE)
    start_worker("--sync", settings={"STORAGES": settings.STORAGES}, **settings.DJANGO_RAY)
    assert wait_result(kept, timeout=90).return_value == LARGE
    wait_until(
        lambda: get_remaining_tasks() == {get_pk(kept)} and len(list_stored_objects(s3)) == 2
    )
    assert reload_result(kept).args == [LARGE] and reload_result(kept).return_value == LARGE
