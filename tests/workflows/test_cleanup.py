import threading

import pytest
from django.core.management import CommandError
from django.db import IntegrityError, connection
from django.test.utils import CaptureQueriesContext

from django_ray import db
from django_ray.models import (
    TaskAttempt,
    TaskExecution,
    WorkflowManifest,
    WorkflowManifestPage,
    WorkflowNodeDetail,
    WorkflowRun,
)
from django_ray.operations import find_task, progress
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from django_ray.workflows.progress import cleanup, publishing, schema, snapshots
from django_ray.workflows.progress.publishing import publish_progress
from tests.workflows import tasks
from tests.workflows.helpers import call_progress_command, drain_and_get_value, run_audit, run_tasks

pytestmark = pytest.mark.django_db
TABLES = WorkflowRun, WorkflowManifest, WorkflowManifestPage, WorkflowNodeDetail


def count_rows():
    return [model.objects.count() for model in TABLES]


def get_summaries():
    return [list(model.objects.values_list("summary")) for model in (TaskExecution, TaskAttempt)]


def stage_snapshot(run):
    """Simulate a worker that dies between staging a snapshot and making it current."""
    (group,) = snapshots.build_snapshots([find_task(run.id).pk], ended=False)
    publishing._stage_topology(group)
    return group


def test_expired_detail_is_deleted_only_with_flag_and_summaries_remain(settings):
    run = tasks.squares.start(2)
    drain()
    before, kept = count_rows(), get_summaries()
    advance_clock("6d")
    settings.DJANGO_RAY = {"PROGRESS_RETENTION": "1s"}
    assert "Deleted 0 of 0 eligible items" in call_progress_command("cleanup", "--delete")
    advance_clock("2d")
    assert "expired_detail: 1 eligible\n" in call_progress_command("cleanup")
    assert count_rows() == before
    assert "Deleted 1 of 1 eligible item" in call_progress_command("cleanup", "--delete")
    assert "Deleted 0 of 0 eligible items" in call_progress_command("cleanup", "--delete")
    assert (count_rows(), sorted(map(str, get_summaries()[0]))) == (
        [1, 1, 1, 0],
        sorted(map(str, kept[0])),
    )
    assert get_summaries()[1] == kept[1]
    assert (progress.nodes(run.id).items, progress.summary(run.id)["nodes"]) == ([], 5)
    assert run_audit(run.id)[0]["detail_cleaned"]


@pytest.mark.parametrize("part", ["attempts", "execution_generation", "run_uuid"])
def test_expired_run_is_protected_while_its_whole_identity_is_active(part):
    tasks.doubled.start(1)
    publish_progress()
    WorkflowRun.objects.update(expires_at=clock.now_datetime())
    call_progress_command("cleanup", "--delete")
    assert count_rows() == [1, 1, 1, 1]
    TaskExecution.objects.filter(kind="run").update(**{part: 7})
    call_progress_command("cleanup", "--delete")
    assert count_rows() == [1, 1, 1, 0]


def test_orphans_are_deleted_after_an_hour_and_empty_runs_once_inactive():
    run = tasks.doubled.start(1)
    stage_snapshot(run)
    advance_clock("59m")
    call_progress_command("cleanup", "--delete")
    assert count_rows() == [1, 1, 1, 0]
    advance_clock("2m")
    call_progress_command("cleanup", "--delete")
    assert count_rows() == [1, 0, 0, 0]
    TaskExecution.objects.all().delete()
    assert "empty_runs: 1 eligible, 1 deleted" in call_progress_command("cleanup", "--delete")


def test_old_page_is_kept_if_new_manifest_references_it():
    run = tasks.doubled.start(1)
    stage_snapshot(run)
    advance_clock("2h")
    group = stage_snapshot(run)
    call_progress_command("cleanup", "--delete")
    publishing._make_current_if_fresh(group)
    assert (count_rows(), run_audit(run.id)[0]["topology_nodes"]) == ([1, 1, 1, 1], 1)


def test_publication_restarts_after_cleanup_deleted_its_manifest():
    run = tasks.doubled.start(1)
    group = stage_snapshot(run)
    advance_clock("2h")
    call_progress_command("cleanup", "--delete")
    publishing._make_current_if_fresh(group)
    assert count_rows() == [1, 0, 0, 0]
    publish_progress()
    assert run_audit(run.id)[0]["topology_nodes"] == 1


def test_item_is_checked_again_under_its_locks(monkeypatch):
    run = tasks.doubled.start(1)
    group, lock = stage_snapshot(run), cleanup.locking.lock_attempt
    advance_clock("2h")

    def publish_then_lock(*identity):
        publishing._make_current_if_fresh(group)
        return lock(*identity)

    monkeypatch.setattr(cleanup.locking, "lock_attempt", publish_then_lock)
    assert "pending_manifests: 1 eligible, 0 deleted, 0 failed" in call_progress_command(
        "cleanup", "--delete"
    )
    assert count_rows() == [1, 1, 1, 1]


@pytest.mark.postgres
def test_lock_order_is_task_run_manifest():
    stage_snapshot(tasks.doubled.start(1))
    advance_clock("2h")
    with CaptureQueriesContext(connection) as queries:
        call_progress_command("cleanup", "--delete")
    locked = [q["sql"].split('"')[1] for q in queries if q["sql"].endswith("FOR UPDATE")]
    assert [table.rpartition("_")[2] for table in locked] == [
        *("task", "run", "manifest"),
        *("task", "run", "page"),
    ]


def fail_deletion(pk):
    def raise_on_delete(execute, sql, params, many, context):
        if sql.startswith("DELETE") and pk in params:
            raise IntegrityError("the password is hunter2")
        return execute(sql, params, many, context)

    return connection.execute_wrapper(raise_on_delete)


def test_failed_deletion_is_redacted_and_retried_last():
    for number in range(4):
        drain_and_get_value(tasks.doubled.start(number))
    advance_clock("8d")
    oldest = WorkflowRun.objects.order_by("expires_at").first()
    with fail_deletion(oldest.pk):
        with pytest.raises(CommandError, match="1 item failed"):
            call_progress_command("cleanup", "--delete", "--batch-size=2")
        assert WorkflowNodeDetail.objects.count() == 3
        call_progress_command("cleanup", "--delete", "--batch-size=1")
        call_progress_command("cleanup", "--delete", "--batch-size=1")
    oldest.refresh_from_db()
    assert oldest.cleanup_error == "django.db.utils.IntegrityError: message redacted"
    assert WorkflowNodeDetail.objects.get().run_id == oldest.pk
    call_progress_command("cleanup", "--delete")
    assert not WorkflowRun.objects.exclude(cleanup_error=None).exists()


def test_pending_manifest_keeps_its_own_error():
    stage_snapshot(tasks.doubled.start(1))
    advance_clock("2h")
    with fail_deletion(WorkflowManifest.objects.get().pk), pytest.raises(CommandError):
        call_progress_command("cleanup", "--delete")
    assert "redacted" in WorkflowManifest.objects.get().cleanup_error
    assert count_rows() == [1, 1, 1, 0]


@pytest.mark.parametrize("size", ["0", "10001"])
def test_batch_size_is_bounded(size):
    with pytest.raises(CommandError, match="between 1 and 10,000"):
        call_progress_command("cleanup", f"--batch-size={size}")


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_cleanup_that_races_publication_removes_nothing_in_use(monkeypatch):
    # Every staged manifest and page counts as old, so only the locks and checks protect them.
    monkeypatch.setattr(cleanup, "MIN_ORPHAN_AGE_SECONDS", -60)
    monkeypatch.setattr(schema, "NODES_PER_PAGE", 2)
    done, passes = threading.Event(), []

    def keep_cleaning():
        while not done.is_set():
            passes.append(cleanup.clean_up_progress(100, delete=True))
        db.disconnect()

    cleaner = threading.Thread(target=keep_cleaning)
    cleaner.start()
    try:
        for count in range(1, 7):
            run = tasks.squares.start(count)
            while publish_progress() + len(run_tasks(3)):
                run_audit("--all")
            assert run_audit(run.id)[0]["detail"]["states"] == {"SUCCEEDED": count + 3}
    finally:
        done.set()
        cleaner.join()
    all_counts = [category_counts for each in passes for category_counts in each.values()]
    assert (
        sum(category_counts.deleted for category_counts in all_counts)
        > 0
        == sum(category_counts.failed for category_counts in all_counts)
    )
