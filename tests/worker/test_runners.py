"""Tasks on one long-lived worker with local Ray."""

import json
import time
from collections import Counter
from pathlib import Path

import pytest
from django.db import connection

from django_ray import call, enqueue_many, operations, with_options
from django_ray.models import TaskAttempt, Worker
from tests.app.tasks import add, async_nap, echo, held, nap, succeed_on, write_note
from tests.queue.tasks import call_api
from tests.support.processes import WorkerProcess, is_running
from tests.support.rows import (
    get_attempts,
    get_endings,
    get_row,
    wait_for_all,
    wait_for_finish,
    wait_for_value,
)
from tests.support.shared import transactional_db  # noqa: F401
from tests.support.waiting import wait_until
from tests.worker import tasks

pytestmark = [pytest.mark.once, pytest.mark.ray]


@pytest.fixture(scope="module", autouse=True)
def worker(transactional_db):  # noqa: F811
    worker = WorkerProcess("--local", "--concurrency=20", CANCEL_GRACE=0.5)
    try:
        yield worker.ready()
    finally:
        worker.kill()
        print(worker.output[-8000:])


def enqueue_dispatch_with(tmp_path, fault, path=None, **options):
    """Enqueue one faulty call among many that the worker has measured as instant."""
    log = tmp_path / "calls"
    wait_for_all(enqueue_many(call(tasks.usually_quick, "/dev/null", n) for n in range(300)))
    calls = [call(tasks.usually_quick, str(log), n) for n in range(1000)]
    calls[400] = call(with_options(tasks.usually_quick, **options), str(log), 400, fault, path)
    results = enqueue_many(calls)
    return results.pop(400), results, lambda: Counter(map(int, log.read_text().split()))


def assert_ran_once_each(results, runs):
    rows = wait_for_all(results)
    assert set(rows.values_list("state", "attempts", "reclaims", "losses")) == {
        ("SUCCEEDED", 1, 0, 0)
    }
    assert TaskAttempt.objects.filter(task__in=rows).count() == len(results)
    assert {runs()[result.args[1]] for result in results} == {1}


def list_children(latch):
    return [int(pid) for pid in Path(f"{latch.path}.children").read_text().split()]


def test_tasks_run_in_another_process(worker):
    assert wait_for_value(add.enqueue(1, 2)) == 3
    assert wait_for_value(tasks.pid.enqueue()) in [process.pid for process in worker.descendants()]
    assert wait_for_value(succeed_on.enqueue(3)) == 3
    assert wait_for_value(tasks.async_note.enqueue("hello")) == "hello"


def test_values_larger_than_pipe_buffer_are_returned_intact():
    text = "\0é\ud800" * 12_000
    results = enqueue_many(call(echo, f"{n}{text}") for n in range(30))
    assert [wait_for_value(result) for result in results] == [f"{n}{text}" for n in range(30)]


def test_slow_call_does_not_delay_its_dispatch(tmp_path, create_latch):
    slow = create_latch()
    result, others, runs = enqueue_dispatch_with(tmp_path, "hold", slow.path)
    assert_ran_once_each(others, runs)
    assert get_row(result).state == "RUNNING"
    slow.open()
    assert wait_for_value(result) == 400


def test_timeout_does_not_affect_rest_of_dispatch(tmp_path, create_latch):
    stuck = create_latch()
    result, others, runs = enqueue_dispatch_with(tmp_path, "hold", stuck.path, timeout=0.03)
    row = wait_for_finish(result)
    assert (row.state, row.reason, get_endings(result)) == ("FAILED", "timeout", ["timed_out"])
    assert_ran_once_each(others, runs)


def test_segfault_does_not_affect_rest_of_dispatch(tmp_path):
    result, others, runs = enqueue_dispatch_with(tmp_path, "segfault", max_reclaims=1)
    assert wait_for_finish(result).reason == "reclaim_limit"
    assert runs()[400] == 2
    assert_ran_once_each(others, runs)


def test_forced_cancel_does_not_affect_rest_of_dispatch(tmp_path, create_latch):
    stuck = create_latch()
    result, others, runs = enqueue_dispatch_with(tmp_path, "hold", stuck.path)
    ((pid, _),) = stuck.wait_for_starts()
    operations.cancel(result.id)
    assert wait_for_finish(result).state == "CANCELLED"
    assert not is_running(pid)
    assert_ran_once_each(others, runs)


def test_task_that_always_kills_its_process_is_quarantined(create_latch):
    starts = create_latch()
    result = with_options(tasks.kills_itself, max_reclaims=2).enqueue(starts.path)
    row = wait_for_finish(result)
    assert (row.state, row.reason, row.attempts) == ("FAILED", "reclaim_limit", 0)
    assert get_endings(result) == ["crashed"] * 3
    assert len(starts.starts()) == 3


def test_forked_child_does_not_report_outcome():
    result = tasks.forks.enqueue()
    assert (wait_for_value(result), get_endings(result)) == (7, ["succeeded"])


@pytest.mark.postgres
def test_the_connections_of_a_tasks_own_threads_are_closed():
    def remaining():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pid FROM pg_stat_activity WHERE pid = ANY(%s)", [sessions])
            return cursor.fetchall()

    sessions = wait_for_value(tasks.queries_in_threads.enqueue())
    wait_until(lambda: not remaining())


def test_timeout_does_not_apply_after_function_returns(create_latch):
    encoding = create_latch()
    result = with_options(tasks.returns_slow_sequence, timeout=2).enqueue(encoding.path)
    encoding.wait_for_starts()
    wait_for_value(nap.enqueue(3))
    encoding.open()
    assert (wait_for_value(result), get_endings(result)) == (["released"], ["succeeded"])


def test_system_exit_is_a_failed_attempt():
    result = tasks.exits.enqueue()
    assert wait_for_finish(result).error_class == "builtins.SystemExit"
    assert get_endings(result) == ["failed"]


@pytest.mark.parametrize("stuck_task", [tasks.holds_the_gil, tasks.blocks_the_loop])
def test_timeout_stops_code_that_never_yields(create_latch, stuck_task):
    stuck = create_latch()
    result = with_options(stuck_task, timeout=0.3).enqueue(stuck.path)
    assert wait_for_finish(result).reason == "timeout"
    assert not is_running(stuck.starts()[0][0])


def test_async_timeout_leaves_concurrent_tasks_running(create_latch):
    concurrent_task, stuck = create_latch(), create_latch()
    waiting = tasks.async_held.enqueue(concurrent_task.path)
    ((pid, _),) = concurrent_task.wait_for_starts()
    result = with_options(tasks.async_held, timeout=0.2, max_attempts=2, backoff=0).enqueue(
        stuck.path
    )
    assert wait_for_finish(result).reason == "timeout"
    assert get_endings(result) == ["timed_out", "timed_out"]
    concurrent_task.open()
    assert (wait_for_value(waiting), get_endings(waiting)) == (pid, ["succeeded"])


def test_tasks_on_blocked_event_loop_rerun_without_counting_reclaim(create_latch):
    concurrent_task, stuck = create_latch(), create_latch()
    waiting = tasks.async_held.enqueue(concurrent_task.path)
    concurrent_task.wait_for_starts()
    wait_for_finish(with_options(tasks.blocks_the_loop, timeout=0.1).enqueue(stuck.path))
    concurrent_task.open()
    row = wait_for_finish(waiting)
    assert get_endings(waiting) == ["interrupted", "succeeded"]
    assert (row.attempts, row.reclaims) == (1, 0)


@pytest.mark.parametrize("cleanup_task", [tasks.cleans_up, tasks.async_cleans_up])
def test_soft_timeout_is_raised_inside_the_task(cleanup_task):
    assert wait_for_value(cleanup_task.enqueue()) == "cleaned up"


@pytest.mark.parametrize("parent", [tasks.has_children, tasks.async_has_children])
@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_no_child_process_survives_a_stopped_task(create_latch, parent, how):
    stuck = create_latch()
    result = with_options(parent, timeout=1.5 if how == "timeout" else None).enqueue(stuck.path)
    stuck.wait_for_starts()
    if how == "cancel":
        operations.cancel(result.id)
    assert wait_for_finish(result).state == {"cancel": "CANCELLED", "timeout": "FAILED"}[how]
    assert not any(map(is_running, list_children(stuck)))


def test_cancel_is_cooperative_first(create_latch):
    cooperative = create_latch()
    result = tasks.obeys_cancel.enqueue(cooperative.path)
    ((pid, _),) = cooperative.wait_for_starts()
    operations.cancel(result.id)
    assert wait_for_finish(result).state == "CANCELLED"
    assert Path(f"{cooperative.path}.noticed").exists()
    assert is_running(pid)


def test_cancel_without_terminate_waits_for_the_task(create_latch):
    running = create_latch()
    result = held.enqueue(running.path)
    ((pid, _),) = running.wait_for_starts()
    operations.cancel(result.id, terminate=False)
    # Twice the grace goes by.
    wait_for_value(async_nap.enqueue(1))
    assert get_row(result).state == "CANCELLING"
    running.open()
    assert wait_for_finish(result).state == "CANCELLED"
    assert is_running(pid)


def test_on_failure_runs_after_timeout(create_latch):
    result = with_options(held, timeout=0.1, on_failure=echo).enqueue(create_latch().path)
    wait_for_finish(result)
    handlers = type(get_row(result)).objects.filter(result__contains=result.id)
    assert json.loads(wait_until(handlers.first).result)["reason"] == "timeout"


def test_each_print_message_and_traceback_shows_once_with_the_task_id(worker):
    result = tasks.speaks.enqueue("xyzzy")
    worker.wait_for_output("ValueError: raised xyzzy")
    for verb in ("printed", "complained", "logged"):
        (line,) = [line for line in worker.output.splitlines() if f"{verb} xyzzy" in line]
        assert result.id in line
    assert worker.output.count("raised xyzzy") == 1
    assert f"id={result.id} path=tests.worker.tasks.speaks state=FAILED" in worker.output


@pytest.mark.postgres
def test_the_database_password_is_not_stored():
    result = tasks.leaks_the_password.enqueue()
    password = connection.settings_dict["PASSWORD"]
    assert password not in wait_for_finish(result).error + get_attempts(result)[0].traceback
    assert password not in str(list(Worker.objects.values()))


@pytest.mark.postgres
def test_closed_connections_do_not_count_as_attempts(create_latch):
    def close_other_sessions():
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                "WHERE datname = current_database() AND pid <> pg_backend_pid()"
            )

    long = create_latch()
    during = tasks.queries_after.enqueue(long.path)
    long.wait_for_starts()
    wait_for_value(write_note.enqueue("before"))
    close_other_sessions()
    long.open()
    after = [write_note.enqueue("after") for _ in range(4)]
    assert [get_endings(result) for result in [during, *after] if wait_for_value(result)] == [
        ["succeeded"]
    ] * 5
    assert Worker.objects.get().state == "RUNNING"


def test_unschedulable_task_blocks_nothing_and_does_not_time_out():
    waiting = enqueue_many(call(with_options(echo, num_gpus=64, timeout=0.1)) for _ in range(30))
    status = wait_until(lambda: json.loads(Worker.objects.get().status)["unplaceable"])
    assert list(status.values()) == ["no Ray node offers num_gpus=64.0"]
    assert wait_for_value(with_options(add, num_cpus=1).enqueue(2, 2)) == 4
    assert {(get_row(r).state, get_row(r).execution_generation) for r in waiting} == {("QUEUED", 0)}
    for result in waiting:
        operations.cancel(result.id)


def test_parallel_map_accepts_annotations_that_cannot_be_evaluated():
    assert wait_for_value(tasks.map_annotated_function.enqueue([1, 2])) == [2, 4]


def test_parallel_map_keeps_order_and_reports_progress():
    result = tasks.squares.enqueue(list(range(100)))
    own_pid, values = wait_for_value(result)
    assert [value[:2] for value in values] == [[n * n, "app.Note"] for n in range(100)]
    assert own_pid not in {value[2] for value in values}
    assert json.loads(get_row(result).progress)["current"] == 100
    assert wait_for_finish(tasks.squares.enqueue([1, -1])).error == "ValueError: negative"


def test_hundreds_of_async_tasks_wait_concurrently(create_latch):
    concurrent = create_latch()
    results = enqueue_many(call(tasks.async_held, concurrent.path) for _ in range(300))
    concurrent.wait_for_starts(300)
    concurrent.open()
    assert wait_for_all(results).values("result").distinct().count() == 1


def test_exactly_twenty_tasks_run_concurrently_on_any_machine(create_latch):
    concurrent = create_latch()
    results = enqueue_many(call(held, concurrent.path) for _ in range(21))
    # Starting 20 Ray processes is slow while other tests share the cores.
    concurrent.wait_for_starts(20, timeout=240)
    wait_for_value(async_nap.enqueue(0.3))
    opened = time.time()
    concurrent.open()
    wait_for_all(results)
    assert sum(at < opened for _, at in concurrent.starts()) == 20
    assert wait_for_value(tasks.uses_ray.enqueue()) == 42


def test_pause_key_returns_prefetched_tasks_unstarted():
    limited = with_options(call_api, concurrency_limit=1, limit_group="paused")
    wait_for_all(enqueue_many([call(limited, "a")] * 300))
    _, *others = enqueue_many([call(limited, "a", True), *[call(limited, "a")] * 20])
    wait_until(
        lambda: (
            [each.waiting for each in operations.list_limits(task=limited) if each.is_paused]
            == [20]
        )
    )
    assert not [ending for result in others for ending in get_endings(result)]
    operations.clear_limit_override(limited)
    assert {row.state for row in wait_for_all(others)} == {"SUCCEEDED"}


def test_slow_task_in_a_shared_slot_keeps_the_others_waiting(tmp_path, create_latch):
    slow = create_latch()
    limited = with_options(tasks.usually_quick, concurrency_limit=1)
    wait_for_all(enqueue_many(call(limited, "/dev/null", n) for n in range(300)))
    log = str(tmp_path / "calls")
    first, *others = enqueue_many(
        [call(limited, log, 0, "hold", slow.path), *(call(limited, log, n) for n in range(1, 21))]
    )
    slow.wait_for_starts()
    wait_until(lambda: all(get_row(result).hold == "limited" for result in others))
    assert get_row(others[0]).execution_generation == 1
    assert not [ending for result in others for ending in get_endings(result)]
    slow.open()
    assert {row.state for row in wait_for_all([first, *others])} == {"SUCCEEDED"}
