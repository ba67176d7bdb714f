"""django_ray_worker's flags, messages and exit codes."""

import logging
import sys
import textwrap

import pytest
from django.core.management import CommandError, call_command

from django_ray import call, enqueue_many, operations, with_options
from django_ray.models import TaskAttempt, Worker
from django_ray.queue import workers
from tests.app.tasks import add, echo, held, nap
from tests.support.processes import ROOT, Process, build_environment, run_manage_command
from tests.support.rows import get_endings, get_row, wait_for_all, wait_for_finish, wait_for_value
from tests.support.waiting import wait_until
from tests.worker import tasks


@pytest.mark.parametrize(
    ("flags", "served"),
    [
        ([], {"default"}),
        (["--queue= a, b,"], {"a", "b"}),
        (["--queues", "a", "default"], {"a", "default"}),
        (["--all-queues"], {"default", "a", "b"}),
    ],
)
def test_burst_serves_selected_queues_and_warns_about_others(start_worker, flags, served):
    results = {name: echo.using(queue_name=name).enqueue() for name in ("default", "a", "b")}
    worker = start_worker("--sync", "--burst", *flags)
    assert worker.wait() == 0
    assert {name for name, result in results.items() if get_row(result).finished_at} == served
    for name in results:
        assert (f"Queue {name!r} has ready tasks" in worker.output) == (name not in served)
    assert Worker.objects.get().state == "STOPPED"


def test_priority_orders_tasks_across_queues(start_worker):
    results = [
        nap.using(queue_name=queue, priority=priority).enqueue(0)
        for queue, priority in (("a", -5), ("b", 0), ("a", 0), ("b", 9))
    ]
    assert start_worker("--sync", "--burst", "--all-queues").wait() == 0
    assert sorted(range(4), key=lambda index: wait_for_value(results[index])) == [3, 1, 2, 0]


@pytest.mark.once
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--concurrency=0"], "'0' is not a whole number of at least 1"),
        (["--shutdown-timeout=soon"], "'soon' is not a duration"),
        (["--local", "--sync"], "not allowed with"),
        (["--queue=,"], "Name at least one queue"),
        (["--cluster=http://head:8265"], "use it with --job-api"),
        (["--job-api=head:8265"], "needs a URL"),
    ],
)
def test_invalid_flags_are_rejected(db, flags, message, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr("django_ray.runtime.output.set_up_logging", lambda: None)
    with pytest.raises(CommandError, match=message):
        call_command("django_ray_worker", *flags)


@pytest.mark.once
def test_errors_are_one_line_and_exit_1(transactional_db, tmp_path):
    usage = run_manage_command("django_ray_worker", "--concurrency=many")
    assert (usage.returncode, usage.stderr.count("\n")) == (1, 1)
    empty = run_manage_command(
        "django_ray_worker", env={"DATABASE_URL": f"sqlite:///{tmp_path}/db"}
    )
    assert empty.returncode == 1
    assert "Run `manage.py migrate`" in empty.stderr


@pytest.mark.once
def test_sync_warns_about_unenforced_options(start_worker):
    result = with_options(nap, timeout=0.01).enqueue(0.05)
    worker = start_worker("--sync", "--burst")
    assert worker.wait() == 0
    assert get_row(result).state == "SUCCEEDED"
    assert "--sync ignores the timeouts and placement of tests.app.tasks.nap" in worker.output


@pytest.mark.postgres
def test_notification_wakes_worker_with_long_poll_interval(start_worker):
    start_worker("--sync", POLL_INTERVAL=600, POLL_MAX_INTERVAL=600).ready()
    for number in range(3):
        assert wait_for_value(add.enqueue(number, 1)) == number + 1
        assert (
            wait_for_value(with_options(add, concurrency_limit=1).enqueue(number, 2)) == number + 2
        )


@pytest.mark.once
def test_project_logging_emits_each_message_once(start_worker):
    logging_settings = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"mine": {"format": "MINE %(ray_task_id)s %(message)s"}},
        "handlers": {"out": {"class": "logging.StreamHandler", "formatter": "mine"}},
        "root": {"handlers": ["out"], "level": "INFO"},
    }
    result = tasks.speaks.enqueue("plugh")
    worker = start_worker("--local", "--burst", settings={"LOGGING": logging_settings})
    assert worker.wait() == 0
    lines = worker.output.splitlines()
    assert [line for line in lines if "logged plugh" in line] == [f"MINE {result.id} logged plugh"]
    assert lines.count(f"[task {result.id}] printed plugh") == 1
    assert lines.count("ValueError: raised plugh") == 1
    assert worker.output.count("state=RUNNING") == 1


@pytest.mark.once
def test_threads_share_a_process_and_can_be_stopped_alone(start_worker, create_latch):
    start_worker("--local", "--threads", "--concurrency=8")
    concurrent, stuck = create_latch(), create_latch()
    results = enqueue_many(call(tasks.thread_of, concurrent.path) for _ in range(6))
    concurrent.wait_for_starts(6)
    assert wait_for_finish(with_options(held, timeout=0.2).enqueue(stuck.path)).reason == "timeout"
    assert wait_for_value(tasks.cleans_up.enqueue()) == "cleaned up"
    concurrent.open()
    pids, threads = zip(*map(wait_for_value, results), strict=True)
    assert (len(set(pids)), len(set(threads))) == (1, 6)
    assert {tuple(get_endings(result)) for result in results} == {("succeeded",)}


@pytest.mark.once
def test_runners_are_recycled(start_worker):
    flags = "--concurrency=1", "--max-tasks-per-runner=40", "--max-memory-per-runner=500MB"
    # As a project that ships itself to its cluster has it in development.
    shipped = {"working_dir": str(ROOT), "pip": "requirements-of-the-cluster.txt"}
    start_worker("--local", *flags, RUNTIME_ENV=shipped)
    assert wait_for_value(tasks.get_working_directory.enqueue()) == str(ROOT)
    wait_for_all(enqueue_many(call(tasks.pid) for _ in range(90)))
    runners = list(TaskAttempt.objects.values_list("runner", flat=True))
    assert sorted(runners.count(runner) for runner in set(runners)) == [11, 40, 40]
    small, large, after = (wait_for_value(tasks.hoards.enqueue(size)) for size in (1, 500, 1))
    assert small == large != after


@pytest.mark.once
def test_operator_can_restart_and_drain_a_worker(start_worker):
    worker = start_worker("--sync").ready()
    Worker.objects.update(command="restart")
    worker.wait_for_output("is ready", count=2)
    (second,) = workers.list_alive_workers()
    assert second.pid == worker.pid
    Worker.objects.filter(pk=second.pk).update(command="drain")
    assert worker.wait() == 0


@pytest.mark.once
def test_reload_picks_up_changed_code_and_survives_broken_code(transactional_db, tmp_path):
    def write(body):
        source = f"""
            from django.tasks import task

            @task
            def answer():
                return {body}
        """
        (tmp_path / "changing.py").write_text(textwrap.dedent(source))

    def get_answer():
        result = echo.using(queue_name="elsewhere").enqueue()
        row = type(get_row(result)).objects.filter(pk=get_row(result).pk)
        row.update(name="changing.answer", queue_name="default", input="[[],{}]")
        return wait_until(lambda: row.get().result)

    write("1")
    env = build_environment(TASK_MODULES=["changing"], env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    command = [sys.executable, "-B", "-m", "django", "django_ray_worker", "--sync", "--reload"]
    worker = Process(command, env)
    try:
        assert get_answer() == "1"
        write("(")
        worker.wait_for_output("the project does not load")
        write("22")
        worker.wait_for_output("is ready", count=2)
        assert get_answer() == "22"
    finally:
        worker.kill()


@pytest.mark.once
def test_sync_tasks_see_a_cancel(start_worker, create_latch):
    start_worker("--sync")
    cooperative = create_latch()
    result = tasks.obeys_cancel.enqueue(cooperative.path)
    cooperative.wait_for_starts()
    operations.cancel(result.id)
    assert wait_for_finish(result).state == "CANCELLED"
