import json
import os
import signal
from decimal import Decimal

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_ray import (
    InvalidValue,
    PayloadTooLarge,
    current_task,
    operations,
    wait_result,
    with_options,
)
from django_ray.exceptions import Interrupted
from django_ray.models import TaskExecution, TaskInputPayload
from django_ray.queue import complete, task_updates
from django_ray.runtime import progress_writer
from django_ray.runtime.attempt import Attempt
from django_ray.runtime.context import CurrentTask
from django_ray.runtime.environment import ExecutionEnvironment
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
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def start_one():
    return Attempt(claim_one(), ExecutionEnvironment())


@pytest.mark.parametrize("value", [0, False, "", {"at": ["\0", 1.5]}, LARGE])
def test_checkpoint_survives_retry(small_rows, value):
    result = with_options(tasks.save_each, backoff=0).enqueue(["earlier", value], then_fail=True)
    drain()
    assert repr(reload_result(result).return_value) == repr(value)


def test_checkpoint_survives_release_of_dead_letter():
    result = tasks.save_each.enqueue([5], then_fail=True)
    drain(raise_errors=False)
    assert get_row(result).state == "FAILED"
    operations.retry_task(result.id)
    drain()
    assert reload_result(result).return_value == 5


def test_async_tasks_save_and_report_too():
    result = tasks.save_async.enqueue("half")
    drain()
    assert reload_result(result).return_value == "half"
    assert json.loads(get_row(result).metadata) == {"kind": "async"}
    assert json.loads(get_row(result).progress) == {"current": 1, "total": 2, "message": None}


def test_checkpoint_rolls_back_with_tasks_transaction():
    result = tasks.save_and_roll_back.enqueue()
    drain(raise_errors=False)
    assert get_row(result).checkpoint == '"committed"'


@pytest.mark.django_db(transaction=True)
def test_only_latest_large_checkpoint_is_kept(anywhere):
    echo.enqueue()
    context = start_one().context
    for number in (1, 2, 2, 3):
        context.save_checkpoint([number, LARGE])
        assert len(list_stored_objects(anywhere)) == TaskInputPayload.objects.count() == 1
    context.save_checkpoint("small")
    assert not list_stored_objects(anywhere)


def test_altered_checkpoint_fails_permanently(small_rows):
    result = with_options(tasks.save_each, backoff="1m").enqueue([LARGE], then_fail=True)
    drain()
    corrupt_payload(get_row(result).checkpoint_payload, None)
    drain(advance="2m", raise_errors=False)
    assert get_row(result).reason == "integrity"


def test_checkpoint_that_is_rejected_leaves_last_one(configure):
    configure(MAX_PAYLOAD_BYTES=100)
    result = echo.enqueue()
    context = start_one().context
    context.save_checkpoint(1)
    with pytest.raises(PayloadTooLarge, match="The checkpoint is 302 bytes"):
        context.save_checkpoint(LARGE)
    with pytest.raises(InvalidValue, match=r"the checkpoint\['seen'\] is a set"):
        context.save_checkpoint({"seen": {1}})
    assert (context.checkpoint, get_row(result).checkpoint) == (1, "1")


def test_superseded_attempt_changes_nothing():
    result = echo.enqueue()
    late = start_one()
    complete.complete_claims([(late.claim, late.claim.build_unstarted_outcome())])
    start_one().context.save_checkpoint("current")
    with pytest.raises(Interrupted):
        late.context.save_checkpoint("late")
    assert task_updates.save_reports([(late.claim, "{}", "{}")]) == set()
    assert (get_row(result).checkpoint, get_row(result).progress) == ('"current"', None)


def test_only_new_checkpoint_resets_reclaims():
    result = echo.enqueue()
    context = CurrentTask(start_one(), {"step": 1})
    TaskExecution.objects.update(reclaims=3)
    context.save_checkpoint({"step": 1})
    assert get_row(result).reclaims == 3
    context.checkpoint["step"] += 1
    context.save_checkpoint(context.checkpoint)
    assert get_row(result).reclaims == 0


def test_last_report_is_stored_with_outcome_and_runs_no_extra_statement():
    def statements(count):
        result = tasks.report.enqueue(count)
        with CaptureQueriesContext(connection) as queries:
            drain()
        return get_row(result), len(queries)

    (_, few), (stored, many) = statements(1), statements(20_000)
    assert many <= few
    assert json.loads(stored.progress) == {"current": 20000, "total": 20000, "message": "row 20000"}
    assert json.loads(stored.metadata) == {"source": "upload", "rows": 20000}


@pytest.fixture
def quick_reporter(monkeypatch, transactional_db):
    """The reports of each statement that it makes."""
    statements, save = [], task_updates.save_reports
    monkeypatch.setattr(progress_writer, "WRITE_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(progress_writer, "IDLE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(
        task_updates, "save_reports", lambda all: statements.append(all) or save(all)
    )
    yield statements
    wait_until(lambda: progress_writer.progress_writer._thread is None)


def test_tight_loops_of_many_tasks_are_stored_by_few_statements(quick_reporter):
    results = [echo.enqueue() for _ in range(10)]
    contexts = [start_one().context for _ in results]
    for done in range(1, 5001):
        for context in contexts:
            context.report_progress(done, message="\0\ud800")
    wait_until(
        lambda: all('"current":5000' in (get_row(result).progress or "") for result in results)
    )
    assert len(quick_reporter) < 500 and max(map(len, quick_reporter)) == 10


@pytest.mark.postgres
def test_task_that_locks_its_row_delays_only_its_own_progress(quick_reporter):
    locking, other = echo.enqueue(), echo.enqueue()
    contexts = [start_one().context for _ in range(2)]
    with open_transaction(lambda: contexts[0].save_checkpoint(1)):
        for context in contexts:
            context.report_progress(1)
        wait_until(lambda: get_row(other).progress)
        assert get_row(locking).progress is None
    wait_until(lambda: get_row(locking).progress)


@pytest.mark.once
def test_context_outside_task_stores_nothing(django_assert_num_queries):
    with django_assert_num_queries(0):
        assert tasks.save_each.call([1, 2]) is None
        tasks.report.call(3)
    context = current_task()
    assert (context.id, context.attempt, context.run_id, context.scheduled_for) == (
        None,
        1,
        None,
        None,
    )
    assert not context.cancel_requested and not context.stop_requested


@pytest.mark.once
def test_invalid_progress_and_metadata_are_rejected():
    context = current_task()
    context.report_progress(Decimal("0.5"), 1)
    for wrong in ("half", None, float("nan"), float("inf")):
        with pytest.raises(InvalidValue, match="finite numbers"):
            context.report_progress(wrong)
    context.set_metadata(kept=1)
    with pytest.raises(InvalidValue, match="limited to 65,536 bytes"):
        context.set_metadata(log="x" * 70_000)
    assert context.metadata == {"kept": 1}


@pytest.mark.once
def test_checkpoints_and_progress_on_ray(start_worker, create_latch):
    """Three scenarios share one cluster, because starting Ray takes longer than they do."""
    start_worker("--local", "--concurrency=2").ready()

    # Killed after its fifth checkpoint, a task resumes at the sixth step.
    fifth = create_latch()
    result = tasks.ten_steps.enqueue(fifth.path)
    ((runner, _),) = fifth.wait_for_starts()
    os.kill(runner, signal.SIGKILL)
    assert wait_result(result, timeout=90).return_value == 6
    assert [int(note.text) for note in Note.objects.order_by("pk")] == list(range(1, 11))
    assert get_row(result).attempts == 1

    # Progress shows while the task runs.
    release = create_latch()
    result = tasks.report_and_wait.enqueue(release.path)
    wait_until(lambda: get_row(result).metadata == '{"stage":"one"}')
    assert json.loads(get_row(result).progress) == {"current": 1, "total": 4, "message": "waiting"}
    assert get_row(result).state == "RUNNING"
    release.open()

    # Crashes do not count against `max_reclaims` while the checkpoint advances.
    moving, stuck = tasks.crash_after_saving.enqueue(1), tasks.crash_after_saving.enqueue(0)
    assert wait_result(moving, timeout=90).return_value == 3
    wait_result(stuck, timeout=90)
    assert get_row(stuck).reason == "reclaim_limit"
