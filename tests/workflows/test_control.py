"""Failure, compensation, deadlines, and what operators do to runs."""

import json

import pytest

from django_ray import child, fan_out, sleep, step, wait_for_signal
from django_ray.models import TaskExecution
from django_ray.operations import NotFound, OperationError, cancel, find_task, runs
from django_ray.queue import complete, transitions
from django_ray.testing import advance_clock, drain
from django_ray.worker.periodic_jobs.workflows import StrandedRunRepair
from tests.app.tasks import echo, succeed_on
from tests.workflows import tasks
from tests.workflows.helpers import (
    claim_tasks,
    drain_and_get_row,
    drain_and_get_value,
    enqueue_uncompiled,
    get_node_states,
    get_notes,
    get_step_row,
    register_graph,
    run_attempts,
    run_audit,
    run_tasks,
    start_graph,
)
from tests.workflows.tasks import flexible, fragile, note, undo

pytestmark = pytest.mark.django_db


def build_saga():
    first = step(note, "a").compensate(undo)
    kept = step(note, "b").after(first)
    second = step(note, "c").after(kept).compensate(undo)
    return step(fragile, "d").after(second, kept).compensate(undo)


def start_with_child(build_graph):
    inner = register_graph(build_graph)
    return start_graph(lambda: step(note, child(flexible, inner).named("inner")))


def get_events(run):
    return [(event.event, event.node) for event in runs.run_events(run.id).items]


class TestFailure:
    def test_run_fails_with_step_error_and_calls_handler_once(self):
        tasks.failing_values.add("x")
        run = tasks.watched.start("x")
        assert drain_and_get_row(run).reason == "retryable"
        run.refresh()
        (error,) = run.errors
        assert error.exception_class is ValueError
        assert error.traceback.startswith("risky failed: ValueError: x is broken\n\nTraceback")
        report = json.loads(TaskExecution.objects.get(name=echo.module_path).result)
        assert (report["id"], report["run_id"], report["node"]) == (run.id, run.id, "risky")

    def test_running_steps_finish_and_are_compensated_before_the_run_fails(self):
        tasks.failing_values.add("bad")
        run = start_graph(
            lambda: [step(note, "slow").compensate(undo), step(fragile, "bad"), step(note, "late")]
        )
        slow = claim_tasks()
        run_tasks()
        assert drain_and_get_row(run).state == "WAITING"
        complete.complete_claims(run_attempts(slow))
        assert (drain_and_get_row(run).state, get_notes()) == (
            "FAILED",
            ["bad", "slow", "undo slow"],
        )

    def test_compensations_run_in_reverse_and_retry_repeats_compensated_steps(self):
        tasks.failing_values.add("d")
        run = start_graph(build_saga)
        drain_and_get_row(run)
        assert get_notes() == ["a", "b", "c", "d", "undo c", "undo a"]
        tasks.failing_values.clear()
        runs.retry_run(run.id)
        assert [len(run_tasks(9)) for _ in range(3)] == [1, 1, 1]
        assert (drain_and_get_value(run), get_notes()[6:]) == ("d", ["a", "c", "d"])

    def test_failed_compensation_does_not_block_others_and_retries_alone(self):
        tasks.failing_values |= {"d", "undo c"}
        run = start_graph(build_saga)
        drain_and_get_row(run)
        assert get_node_states(run)["note_3[compensate]"] == "FAILED"
        tasks.failing_values.remove("undo c")
        assert runs.retry_runs([get_step_row("note_3[compensate]").pk]).retried == [run.id]
        assert drain_and_get_row(run).error == "fragile failed: ValueError: d is broken"
        assert get_notes()[4:] == ["undo c", "undo a", "undo c"]
        assert len(run_audit("--all")) == 2

    def test_deadline_turns_started_steps_into_dead_letters(self):
        def build_graph():
            return [step(note, 1), step(note, step(echo)), fan_out(echo, [1]), sleep("2h")]

        run = start_graph(build_graph, tasks.hurried)
        run_tasks()
        running = claim_tasks(2)
        advance_clock("61m")
        transitions.expire_overdue_tasks()
        assert get_node_states(run)["note"] == "CANCELLING"
        complete.complete_claims(run_attempts(running))
        assert (drain_and_get_row(run).state, find_task(run.id).reason) == ("FAILED", "deadline")
        stopped = TaskExecution.objects.filter(reason="deadline").values_list("node", flat=True)
        assert set(stopped) == {None, "note", "echo", "echo_2", "echo_2[0]", "sleep"}
        assert get_node_states(run)["note_2"] == "CANCELLED"
        runs.retry_run(run.id)
        assert drain_and_get_row(run, advance="59m").state == "WAITING"
        assert drain_and_get_row(run, advance="2m").reason == "deadline"


class TestPause:
    def test_running_steps_finish_and_nothing_starts(self):
        run = start_graph(lambda: [step(note, step(echo, 1)), step(succeed_on, 2), step(note, 3)])
        running = claim_tasks(2)
        assert str(runs.pause(run.id)) == f"paused run {find_task(run.id).pk}"
        assert "already paused; nothing to pause" in str(runs.pause(run.id))
        complete.complete_claims(run_attempts(running))
        assert drain(advance="1m") == 0
        assert runs.list_runs(state="paused").items[0].id == run.id
        assert runs.resume(run.id)
        assert "is not paused; nothing to resume" in str(runs.resume(run.id))
        assert drain_and_get_value(run) == [1, 2, 3]
        assert "already terminal; nothing to pause" in str(runs.pause(run.id))

    def test_pause_applies_to_children_and_fan_outs_being_created(self):
        run = start_with_child(lambda: fan_out(note, [1, 2]))
        compiling = claim_tasks()
        runs.pause(run.id)
        complete.complete_claims(run_attempts(compiling))
        drain()
        assert get_notes() == []
        with pytest.raises(OperationError, match="paused with its parent"):
            runs.resume(get_step_row("inner").pk)
        runs.resume(run.id)
        assert drain_and_get_value(run) == [1, 2]

    def test_run_can_be_paused_before_it_is_compiled(self):
        run = enqueue_uncompiled(tasks.doubled, 2)
        runs.pause(run.id)
        assert drain() == 0
        runs.resume(run.id)
        assert drain_and_get_value(run) == 4


class TestCancel:
    def test_cancel_cascades_and_ends_after_steps_stop(self):
        run = start_with_child(lambda: [step(echo, step(note, 1).compensate(undo)), sleep("1h")])
        run_tasks(), run_tasks()
        running = claim_tasks()
        assert "once its steps have stopped" in str(runs.cancel_run(run.id))
        assert (find_task(run.id).state, get_step_row("echo").state) == ("WAITING", "CANCELLING")
        complete.complete_claims(run_attempts(running))
        assert drain_and_get_row(run).state == "CANCELLED"
        assert get_node_states(run) == {"inner": "CANCELLED", "note": "CANCELLED"}
        assert get_notes() == ["1", "undo 1"]
        assert "already terminal; nothing to cancel" in str(runs.cancel_run(run.id))

    def test_paused_run_still_compensates(self):
        run = tasks.approved.start("order")
        drain()
        runs.pause(run.id), runs.cancel_run(run.id)
        assert (drain_and_get_row(run).state, get_notes()) == ("CANCELLED", ["order", "undo order"])

    @pytest.mark.parametrize(
        "build_graph", [lambda: fan_out(note, [1]), lambda: child(tasks.doubled, 1)]
    )
    def test_expansion_or_compilation_in_progress_creates_no_rows(self, build_graph):
        run = start_graph(build_graph)
        in_progress = claim_tasks()
        runs.cancel_run(run.id)
        complete.complete_claims(run_attempts(in_progress))
        assert (drain_and_get_row(run).state, TaskExecution.objects.count()) == ("CANCELLED", 2)

    def test_cancelling_a_step_fails_its_run(self):
        run = start_graph(lambda: step(note, wait_for_signal("go")))
        cancel(get_step_row("go").pk)
        assert find_task(run.id).error == "go cancelled: The task was cancelled."


class TestRetry:
    def test_retry_grants_attempts_keeps_results_and_logs_note(self):
        tasks.failing_values.add("x")
        run = start_graph(lambda: step(fragile, step(note, "x")))
        drain_and_get_row(run)
        done = runs.retry_run(run.id, "fragile", attempts=3, note="gateway\0 restored")
        assert str(done) == f"retried node fragile in run {find_task(run.id).pk}"
        assert (get_step_row("fragile").max_attempts, find_task(run.id).error) == (4, None)
        tasks.failing_values.clear()
        assert (drain_and_get_value(run), get_notes()) == ("x", ["x", "x", "x"])
        assert get_events(run) == [
            ("started", None),
            ("succeeded", "note"),
            ("failed", "fragile"),
            ("failing", None),
            ("failed", None),
            ("retried", "fragile"),
            ("succeeded", "fragile"),
            ("succeeded", None),
        ]
        assert runs.run_events(run.id).items[5].note == "gateway\\x00 restored"

    def test_retry_of_one_node_skips_other_failures_and_their_dependents(self):
        tasks.failing_values |= {1, 2}
        run = start_graph(lambda: [step(note, step(fragile, n)) for n in (1, 2)])
        run_tasks(2)
        tasks.failing_values.clear()
        runs.retry_run(run.id, "fragile_2")
        assert drain_and_get_row(run).state == "FAILED"
        assert list(get_node_states(run).values()) == [
            "FAILED",
            "CANCELLED",
            "SUCCEEDED",
            "SUCCEEDED",
        ]
        runs.retry_run(run.id)
        assert drain_and_get_value(run) == [1, 2]

    def test_retry_of_child_step_reopens_all_ancestors(self):
        tasks.failing_values.add("x")
        run = start_with_child(lambda: step(fragile, "x"))
        drain_and_get_row(run)
        tasks.failing_values.clear()
        pk = get_step_row("fragile").pk
        assert transitions.requeue_tasks([pk]) == [pk]
        assert drain_and_get_value(run) == "x"

    def test_bulk_retry_skips_and_reports_runs_with_unretryable_child(self):
        tasks.failing_values.add("x")
        cancelled, damaged = (
            start_with_child(lambda: sleep(5)),
            start_with_child(lambda: step(fragile, "x")),
        )
        plain = tasks.watched.start("x")
        drain(raise_errors=False)
        runs.cancel_run(runs.run_steps(cancelled.id).items[0].child_run_id)
        get_step_row("fragile").delete()
        report = runs.retry_runs([cancelled.id, damaged.id, plain.id, get_step_row("risky").pk])
        assert report.retried == [plain.id]
        assert "inner was cancelled on its own" in report.skipped[cancelled.id]
        assert "steps of inner have been deleted" in report.skipped[damaged.id]
        assert (find_task(cancelled.id).state, find_task(damaged.id).state) == ("FAILED", "FAILED")
        runs.retry_run(cancelled.id, "inner")
        assert drain_and_get_row(cancelled, advance=6).state == "SUCCEEDED"

    def test_bulk_retry_rejects_single_id(self):
        run = start_graph(lambda: sleep(5))
        runs.cancel_run(run.id)
        with pytest.raises(OperationError, match="a list of ids"):
            runs.retry_runs(run.id)
        assert find_task(run.id).state == "CANCELLED"

    def test_retry_of_compensating_run_reports_that_it_is_stopping(self):
        run = start_graph(lambda: sleep(5).after(step(echo).compensate(echo)))
        drain()
        runs.cancel_run(run.id)
        assert "retry it once it has ended" in str(runs.retry_run(run.id))
        drain()
        assert runs.retry_run(run.id)

    def test_rejected_retry_reports_reason(self):
        run = start_graph(lambda: [fan_out(tasks.square, [-1], max_failures=1), sleep(5)])
        drain_and_get_row(run)
        assert "is WAITING; nothing to retry" in str(runs.retry_run(run.id))
        with pytest.raises(OperationError, match="cannot be retried: square succeeded"):
            runs.retry_run(run.id, "square[0]")
        with pytest.raises(NotFound, match="Did you mean 'square'"):
            runs.retry_run(run.id, "sqare")
        with pytest.raises(NotFound, match="is a task, not a run"):
            runs.pause(echo.enqueue().id)


def lose_dependency_update(run):
    TaskExecution.objects.filter(node="echo").update(
        state="SUCCEEDED", result="1", finished_at=find_task(run.id).enqueued_at
    )


def delete_system_task(run):
    run_tasks()
    TaskExecution.objects.filter(kind="chore").delete()


def corrupt_remaining_count(run):
    run_tasks(), run_tasks()
    TaskExecution.objects.filter(kind="fan_out").update(remaining=5)
    run_tasks()


@pytest.mark.parametrize(
    "corrupt", [lose_dependency_update, delete_system_task, corrupt_remaining_count]
)
@pytest.mark.parametrize("by_command", [True, False])
def test_stranded_run_is_counted_and_repaired(corrupt, by_command):
    start_graph(lambda: wait_for_signal("healthy"))
    run = start_graph(lambda: fan_out(note, [step(echo, 1)]))
    corrupt(run)
    assert runs.repair_runs(dry_run=True) == runs.RepairResult(stranded=1, repaired=0)
    if by_command:
        assert runs.repair_runs() == runs.RepairResult(stranded=1, repaired=1)
    else:
        assert StrandedRunRepair()() == 1
    assert (drain_and_get_value(run), get_notes(), runs.count_stranded()) == ([1], ["1"], 0)
    assert ("repaired", None) in get_events(run)


def test_runs_are_listed_newest_first_with_their_parents():
    parent = start_graph(lambda: fan_out(tasks.approved, ["a"]))
    done = tasks.doubled.start(1)
    drain()
    first = runs.list_runs(limit=2)
    inner, finished = first.items
    assert (inner.parent_run_id, inner.parent_node) == (parent.id, "approved[0]")
    assert (inner.state, inner.steps_completed, inner.steps_total) == ("running", 1, 6)
    assert (finished.id, finished.state) == (done.id, "completed")
    assert [run.id for run in runs.list_runs(cursor=first.cursor).items] == [parent.id]
    assert runs.list_runs(state=" Completed", workflow="doubled").items == [finished]
    assert runs.run_steps(inner.id).items[1].waiting_for == "the signal approval"
    with pytest.raises(OperationError, match="Did you mean 'failed'"):
        runs.list_runs(state="faild")


def test_steps_are_paginated_with_items_after_their_node():
    run = tasks.squares.start(3)
    run_tasks(), run_tasks(), run_tasks(), claim_tasks()
    all_steps = runs.run_steps(run.id).items
    items = [f"square[{n}]" for n in range(3)]
    assert [s.node for s in all_steps] == ["numbers", "square", *items, "total"]
    assert all_steps[1].items == {"completed": 1, "total": 3}
    assert [s.lease_expired for s in all_steps] == [False, False, False, True, False, False]
    paged, cursor = [], 0
    while cursor is not None:
        page = runs.run_steps(run.id, limit=2, cursor=cursor)
        paged, cursor = paged + page.items, page.cursor
    assert paged == all_steps
