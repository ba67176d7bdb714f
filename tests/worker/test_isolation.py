"""On long-lived local runners, each task starts with clean state and stopped code really stops."""

import os
import random
import signal
from pathlib import Path

import pytest
from django.db import connection
from django.utils import translation

from django_ray import call, enqueue_many, operations, with_options
from tests.app.models import Note
from tests.app.tasks import add, async_nap
from tests.support.processes import WorkerProcess, is_running
from tests.support.rows import get_endings, get_row, wait_for_all, wait_for_finish, wait_for_value
from tests.support.shared import transactional_db  # noqa: F401
from tests.support.waiting import wait_until
from tests.worker import isolation_tasks as tasks

pytestmark = [pytest.mark.ray, pytest.mark.postgres, pytest.mark.once]
MIDDLEWARE = {"TASK_MIDDLEWARE": [f"{tasks.__name__}.LanguageMiddleware"]}
CONFIG = {**MIDDLEWARE, "CANCEL_GRACE": 0.2, "ASYNC_CONNECTIONS": 3}


@pytest.fixture(scope="module", autouse=True)
def worker(transactional_db):  # noqa: F811
    settings = {"FORCE_SCRIPT_NAME": "/app"}
    worker = WorkerProcess("--local", "--concurrency=1", settings=settings, **CONFIG)
    try:
        yield worker.ready()
    finally:
        worker.kill()
        print(worker.output[-8000:])


def count_sleeping_sessions():
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
        return cursor.fetchone()[0]


@pytest.mark.parametrize("name", tasks.CHANGES)
@pytest.mark.parametrize(
    ("change", "report"),
    [
        pytest.param(tasks.change_state, tasks.report_state, id="def"),
        pytest.param(tasks.change_state_async, tasks.report_state_async, id="async"),
    ],
)
def test_next_task_does_not_see_a_change(change, report, name):
    expected = wait_for_value(report.enqueue())
    assert wait_for_finish(change.enqueue(name)).state == (
        "FAILED" if name == "transaction" else "SUCCEEDED"
    )
    assert wait_for_value(report.enqueue()) == expected


def test_runner_and_connection_are_kept():
    expected = [wait_for_value(each.enqueue()) for each in (tasks.get_pid, tasks.get_backend_pid)]
    results = enqueue_many(
        [call(tasks.change_state, "session"), call(tasks.change_state, "environ")]
        + [call(each) for each in (tasks.get_backend_pid, tasks.get_pid, tasks.get_backend_pid)]
    )
    first_session, pid, second_session = map(wait_for_value, results[2:])
    assert (pid, first_session) == (expected[0], second_session)


def test_lock_taken_in_a_shared_thread_is_released_with_its_task():
    wait_for_value(tasks.change_state.enqueue("shared thread"))
    locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
    wait_until(lambda: tasks.query(locks) == [0], timeout=5)


def test_signals_umask_and_random_seed_are_restored():
    expected = wait_for_value(tasks.report_signals_and_seed.enqueue())
    wait_for_value(tasks.change_signals_and_seed.enqueue())
    assert wait_for_value(tasks.report_signals_and_seed.enqueue()) == expected


def test_effects_of_an_import_outlast_the_task(tmp_path):
    (tmp_path / "sets_environ.py").write_text("import os; os.environ['LIBRARY_MODE'] = 'on'")
    wait_for_value(tasks.import_module_from.enqueue(str(tmp_path)))
    assert wait_for_value(tasks.read_environ.enqueue("LIBRARY_MODE", "TENANT")) == ["on", None]


def test_script_prefix_is_set():
    assert wait_for_value(tasks.report_script_prefix.enqueue()) == "/app/"


def test_forked_children_open_their_own_connections():
    wait_for_value(tasks.get_backend_pid.enqueue())
    assert wait_for_value(tasks.query_in_forked_pool.enqueue()) == [list(range(30)), False]


@pytest.mark.parametrize(
    "slow", [tasks.recover_from_slow_query, tasks.recover_from_slow_query_async]
)
def test_soft_timeout_cancels_the_query_and_leaves_the_connection_usable(slow):
    assert wait_for_value(with_options(slow, soft_timeout=0.5).enqueue()) == [1]
    assert count_sleeping_sessions() == 0


@pytest.mark.parametrize("slow", [tasks.insert_slowly, tasks.insert_slowly_async])
def test_timeout_stops_the_statement_before_the_row_changes(slow):
    result = with_options(slow, timeout=0.5).enqueue()
    assert wait_for_finish(result).reason == "timeout"
    assert (count_sleeping_sessions(), Note.objects.filter(text="late").count()) == (0, 0)


def test_timeout_stops_the_thread_of_an_async_task(create_latch):
    running = create_latch()
    result = with_options(tasks.wait_in_thread, timeout=0.5).enqueue(running.path)
    assert wait_for_finish(result).reason == "timeout"
    wait_until(lambda: not is_running(running.starts()[0][0]), timeout=1)


def test_timeout_cancels_asyncio_subtasks(tmp_path):
    result = with_options(tasks.leave_subtask, timeout=0.2).enqueue(str(tmp_path / "cancelled"))
    assert (wait_for_finish(result).reason, (tmp_path / "cancelled").exists()) == ("timeout", True)


def test_cancel_stops_a_thread_that_the_task_left(create_latch):
    running = create_latch()
    result = tasks.leave_thread.enqueue(running.path, waits_for_cancel=True)
    ((pid, _),) = running.wait_for_starts()
    operations.cancel(result.id, terminate=False)
    assert wait_for_finish(result).state == "CANCELLED"
    wait_until(lambda: not is_running(pid), timeout=1)


def test_runner_with_a_leftover_thread_is_replaced_and_lets_it_finish(create_latch):
    running = create_latch()
    pid = wait_for_value(tasks.leave_thread.enqueue(running.path))
    assert wait_for_value(tasks.get_pid.enqueue()) != pid
    running.open()
    wait_until(lambda: not is_running(pid))
    assert Path(f"{running.path}.finished").exists()


def test_detached_child_ends_with_a_killed_runner(create_latch):
    running = create_latch()
    result = with_options(tasks.start_detached_child, max_reclaims=0).enqueue(running.path)
    ((pid, _),) = running.wait_for_starts()
    os.kill(pid, signal.SIGKILL)
    assert (wait_for_finish(result).state, get_endings(result)) == ("FAILED", ["crashed"])
    child_pid = int(Path(f"{running.path}.child").read_text())
    wait_until(lambda: not is_running(child_pid), timeout=1)


def test_async_tasks_have_separate_threads_and_sessions(create_latch):
    blocking, running = create_latch(), create_latch()
    blocked = tasks.wait_in_sync_to_async.enqueue(blocking.path)
    blocking.wait_for_starts()
    results = [tasks.keep_tenant_across_calls.enqueue(name, running.path) for name in "ab"]
    running.wait_for_starts(2)
    running.open()
    assert [wait_for_value(result) for result in results] == ["a", "b"]
    blocking.open()
    wait_for_value(blocked)


def test_async_tasks_hold_no_connection_between_orm_calls(create_latch):
    running = create_latch()
    results = enqueue_many(call(tasks.query_then_wait, running.path) for _ in range(12))
    running.wait_for_starts(12)
    running.open()
    assert {row.state for row in wait_for_all(results)} == {"SUCCEEDED"}


def test_shared_runner_is_replaced_when_a_change_cannot_be_undone(create_latch):
    running = create_latch()
    concurrent_task = tasks.wait_in_thread.enqueue(running.path)
    running.wait_for_starts()
    wait_for_value(tasks.change_state_async.enqueue("environ"))
    assert wait_for_value(tasks.report_state_async.enqueue())["environ"] is None
    running.open()
    assert (wait_for_value(concurrent_task), get_endings(concurrent_task)) == (None, ["succeeded"])


def test_cancel_does_not_wait_for_the_tasks_own_row_lock(create_latch):
    running = create_latch()
    result = tasks.checkpoint_in_transaction.enqueue(running.path)
    running.wait_for_starts()
    assert operations.cancel(result.id)
    assert (wait_for_finish(result).state, get_row(result).checkpoint) == ("CANCELLED", None)


def test_parallel_map_applies_middleware_and_isolates_calls(settings):
    settings.DJANGO_RAY = MIDDLEWARE
    session = wait_for_value(tasks.report_state.enqueue())["session"]
    with translation.override("de"):
        result = tasks.map_weekday.enqueue()
    assert wait_for_value(result) == [["Montag", session]] * 3


def test_parallel_map_uses_the_cores_that_its_caller_has_reserved():
    caller = with_options(tasks.map_with_reservation, num_cpus=os.process_cpu_count())
    assert wait_for_value(caller.enqueue(num_cpus=1)) == [1, 2, 3]


def test_wait_that_holds_the_only_slot_reports_deadlock():
    row = wait_for_finish(tasks.wait_for_child.enqueue())
    assert "can never finish: every slot that could run it" in row.error


def test_ordinary_tasks_are_unaffected_by_state_leaking_tasks():
    generator = random.Random(13)
    ordinary = [(tasks.report_state,), (tasks.report_state_async,), (add, 1, 2)]
    expected = {each[0].name: wait_for_value(each[0].enqueue(*each[1:])) for each in ordinary}
    # These change the whole process, which async tasks that run at the same time share.
    per_task = ["session", "driver", "connection", "transaction", "variable", "thread local"]
    leaking_tasks = [
        *(call(tasks.change_state, name) for name in tasks.CHANGES),
        *(call(tasks.change_state_async, name) for name in [*per_task, "closed stream"]),
        call(tasks.change_signals_and_seed),
        call(tasks.query_in_forked_pool),
    ] * 4 + [
        call(with_options(tasks.insert_slowly, soft_timeout=0.1)),
        call(with_options(tasks.insert_slowly, timeout=0.1)),
        call(with_options(tasks.insert_slowly_async, timeout=0.1)),
        call(with_options(async_nap, timeout=0.1), 60),
    ]
    calls = leaking_tasks + [call(*generator.choice(ordinary)) for _ in range(300)]
    generator.shuffle(calls)
    results = enqueue_many(calls)
    wait_for_all(results)
    for result in results:
        if result.task.name in expected:
            assert wait_for_value(result) == expected[result.task.name]
