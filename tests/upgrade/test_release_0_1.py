"""What release 0.1.0 stored opens and finishes. These tests use only documented APIs."""

from collections import Counter

from django.core.management import call_command
from django.tasks import default_task_backend

from django_ray import operations, send_signal, wait_result
from django_ray.operations import progress, runs
from django_ray.testing import drain
from tests.upgrade import tasks
from tests.upgrade.tasks import LARGE_TEXT

get_result = default_task_backend.get_result


def get_values(ids, expected):
    return {name: get_result(ids[name]).return_value for name in expected}


def test_results_and_dead_letters_open(ids):
    expected = {"finished": {"é": [1.5, None]}, "finished_large": LARGE_TEXT}
    assert get_values(ids, expected) == expected
    dead_letter = get_result(ids["dead_letter"])
    (error,) = dead_letter.errors
    assert (dead_letter.args, error.exception_class) == (["broken"], ValueError)
    assert "ValueError: broken" in error.traceback
    assert operations.retry_task(dead_letter.id)
    drain()
    assert get_result(dead_letter.id).return_value == "broken"


def test_tasks_finish_when_they_are_due(ids):
    assert tasks.run_once.enqueue("unique").id == ids["unique_queued"]
    assert tasks.run_once.enqueue("finished").id == ids["unique_finished"]
    due_now = {
        "queued": "queued",
        "limited": "acme",
        "monthly": "monthly",
        "unique_queued": "unique",
        "large_in_database": f"database {LARGE_TEXT}",
        "large_in_storage": f"storage {LARGE_TEXT}",
        "with_context": "de",
    }
    due_later = {
        "deferred": "deferred",
        "retrying": 2,
        "rate_limited": 2,
        "checkpoint": {"resumed": 7},
        "large_checkpoint": {"resumed": LARGE_TEXT},
    }
    drain()
    assert get_values(ids, due_now) == due_now
    assert [name for name in due_later if get_result(ids[name]).is_finished] == []
    drain(advance="2h")
    assert get_values(ids, due_later) == due_later
    assert "scheduled" not in tasks.recorded
    drain(advance="1d")
    assert tasks.recorded.count("scheduled") == 1


def test_workflows_finish_without_repeating_steps(ids):
    assert progress.summary(ids["fan_out"])["states"]["SUCCEEDED"] == 1
    (child,) = runs.run_steps(ids["parent"]).items
    send_signal(child.child_run_id, "approval", {"answer": "to child"})
    send_signal(ids["new_parent"], "approval", {"answer": "to root"})
    send_signal(ids["signal"], "approval", {"answer": "yes"})
    drain(advance="2h")
    expected = {
        "fan_out": ["first", "second", "third"],
        "signal": "yes",
        "parent": {"child": "to child"},
        "new_parent": {"child": "to root"},
        "sleeping": "sent early",
    }
    assert get_values(ids, expected) == expected
    assert runs.inspect_run(ids["compensating"]).error.endswith("ValueError: out of stock")
    counts = Counter(map(str, tasks.recorded))
    # "asked" is the step of the new parent's child; "paid" and "reserved" are compensations.
    assert [counts[value] for value in ("first", "asked", "paid", "reserved")] == [0, 1, 1, 1]
    assert runs.retry_run(ids["compensating"])
    drain()
    assert get_result(ids["compensating"]).return_value == "out of stock"
    call_command("django_ray_audit_workflow_progress", "--all")


def test_run_can_be_cancelled(ids):
    assert runs.cancel_run(ids["parent"])
    assert runs.inspect_run(ids["parent"]).state == "cancelled"


def test_claim_of_a_dead_worker_is_recovered(ids, settings, start_worker):
    claimed = get_result(ids["claimed"])
    assert claimed.status == "RUNNING"
    start_worker(
        "--sync", "--queue=crash", settings={"STORAGES": settings.STORAGES}, **settings.DJANGO_RAY
    )
    assert wait_result(claimed, timeout=60).return_value == "recovered"
