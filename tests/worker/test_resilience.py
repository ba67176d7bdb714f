"""No row, error or open transaction stops a worker or delays other tasks."""

import psutil
import pytest
from django.db import connection, connections, transaction

from django_ray import call, db, enqueue_many, operations, with_options
from django_ray.models import TaskExecution
from django_ray.queue import claim
from tests.app.tasks import add, echo, fail, held
from tests.support.faults import execute_sql
from tests.support.processes import build_database_url, run_manage_command
from tests.support.rows import get_pk, get_row, wait_for_all, wait_for_finish, wait_for_value
from tests.support.waiting import wait_until
from tests.worker import isolation_tasks as tasks

JSON_COLUMNS = ("input", "options", "captured", "metadata", "checkpoint", "pool", "on_failure")


def run_in_other_session(function):
    """Call `function` with a second connection as the default one."""
    own, connections["default"] = connections["default"], connections.create_connection("default")
    try:
        return function()
    finally:
        connection.close()
        connections["default"] = own


@pytest.mark.postgres
def test_uncommitted_cancel_delays_only_its_own_task(start_worker, create_latch):
    start_worker("--sync")
    running = create_latch()
    cancelled = held.enqueue(running.path)
    running.wait_for_starts()
    with transaction.atomic():
        operations.cancel(cancelled.id)
        running.open()
        assert run_in_other_session(lambda: wait_for_value(add.enqueue(1, 2))) == 3
    assert wait_for_finish(cancelled).state == "CANCELLED"


@pytest.mark.postgres
def test_cancel_of_a_locked_queued_task_is_applied_later(start_worker):
    start_worker("--sync", "--queue=other")
    result = echo.enqueue()
    with transaction.atomic():
        TaskExecution.objects.select_for_update().get()
        assert run_in_other_session(lambda: operations.cancel(result.id))
    assert wait_for_finish(result).state == "CANCELLED"


@pytest.mark.parametrize("mode", ["--sync", pytest.param("--local", marks=pytest.mark.once)])
def test_unreadable_rows_fail_alone(start_worker, mode):
    corrupt = {}
    for column in JSON_COLUMNS:
        for text in ("{", "7"):
            corrupt[column, text] = result = fail.enqueue()
            TaskExecution.objects.filter(pk=get_pk(result)).update(**{column: text})
    ordinary = enqueue_many(call(add, 1, number) for number in range(20))
    worker = start_worker(mode)
    assert [wait_for_value(result) for result in ordinary] == list(range(1, 21))
    rows = wait_for_all(corrupt.values())
    assert all(row.state == "FAILED" and row.reason and row.error for row in rows)
    assert (wait_for_value(add.enqueue(1, 2)), worker.has_ended) == (3, False)
    assert "unavailable" not in worker.output


@pytest.mark.django_db
def test_more_ready_queues_than_sqlite_allows_subqueries():
    queues = [f"queue{index}" for index in range(501)]
    enqueue_many(call(echo.using(queue_name=queue)) for queue in queues)
    assert len(claim.claim_tasks(7, queues, "", claim.ClaimCapacity(10, 10))) == 10


@pytest.mark.postgres
def test_error_that_the_databases_encoding_lacks_is_stored_escaped(transactional_db):
    execute_sql("DROP DATABASE IF EXISTS latin")
    execute_sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    env = {"DATABASE_URL": build_database_url().rpartition("/")[0] + "/latin"}
    program = """
from django.core.management import call_command
from django.tasks import task
from tests.worker import tasks
call_command("migrate", verbosity=0)
result = tasks.raises_code_point.enqueue(0x2019)
call_command("django_ray_worker", "--sync", "--burst")
result.refresh()
print(result.errors[0].traceback)"""
    assert "ValueError: \\u2019" in run_manage_command("shell", "-c", program, env=env).stdout


@pytest.mark.postgres
def test_repeatable_read_allows_progress_before_a_checkpoint(start_worker, create_latch):
    options = {"isolation_level": 3, "options": r"-c default_transaction_isolation=serializable"}
    database = {**connection.settings_dict, "OPTIONS": options}
    worker = start_worker("--local", settings={"DATABASES": {"default": database}})
    in_transaction, reporting = create_latch(), create_latch()
    result = tasks.report_then_checkpoint.enqueue(in_transaction.path)
    in_transaction.wait_for_starts()
    # This one reports later, so the first report would have been stored by then.
    later = tasks.report_and_wait.enqueue(reporting.path)
    wait_until(lambda: get_row(later).progress)
    in_transaction.open(), reporting.open()
    assert (wait_for_value(result), get_row(result).checkpoint) == (None, "1")
    limited = with_options(add, concurrency_limit=2)
    rows = wait_for_all(enqueue_many(call(limited, 1, 2) for _ in range(50)))
    assert ({row.state for row in rows}, "unavailable" in worker.output) == ({"SUCCEEDED"}, False)


@pytest.mark.postgres
def test_large_results_of_fast_task_do_not_accumulate_in_driver(start_worker):
    worker = start_worker("--local", "--concurrency=1")
    wait_for_all(enqueue_many(call(tasks.return_text, 1) for _ in range(3000)))
    (driver,) = psutil.Process(worker.pid).children()
    sizes = [driver.memory_info().rss]
    enqueue_many(call(tasks.return_text, 250_000) for _ in range(800))

    def sample_until_finished():
        sizes.append(driver.memory_info().rss)
        return not TaskExecution.objects.filter(finished_at=None).exists()

    wait_until(sample_until_finished)
    assert max(sizes) - sizes[0] < 100 * 2**20


@pytest.mark.postgres
def test_forced_index_scan_restores_caller_planner_settings(transactional_db):
    with transaction.atomic():
        execute_sql("SET LOCAL max_parallel_workers_per_gather = 7")
        assert db.execute_with_index_scans("SHOW max_parallel_workers_per_gather") == [("0",)]
        assert db.run_query("SHOW max_parallel_workers_per_gather") == [("7",)]


@pytest.mark.postgres
def test_threaded_runner_isolates_sessions_and_cancels_queries(start_worker):
    start_worker("--local", "--threads", "--concurrency=2")
    expected = wait_for_value(tasks.report_state.enqueue())
    for name in tasks.CHANGES:
        wait_for_finish(tasks.change_state.enqueue(name))
        assert wait_for_value(tasks.report_state.enqueue()) == expected, name
    assert wait_for_value(
        with_options(tasks.recover_from_slow_query, soft_timeout=0.5).enqueue()
    ) == [1]
