import json
import time
from datetime import timedelta

import pytest

from django_ray import __version__, operations
from django_ray.models import TaskExecution
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.app.tasks import add, echo, fail, succeed_on
from tests.management.tasks import keyed, needs_file, on_a_gpu, one_at_a_time
from tests.support.processes import run_manage_command

CONTROL_SEQUENCES = "\x1b]0;owned\x07\x1b[31m [bold red]x[/] :smile: \x9b2J\u202e"


def get_state(result):
    return operations.find_task(result.id).state


def get_ids(rows):
    return [row["id"] for row in rows]


def test_list_filters_and_pages(cli):
    done, failed = echo.enqueue(), fail.enqueue()
    drain(raise_errors=False)
    advance_clock("2h")
    mail, unique = echo.using(queue_name="mail").enqueue(), keyed.enqueue("k" * 300)

    def list_ids(*flags):
        return get_ids(cli.json("tasks", "list", *flags))

    assert list_ids() == [unique.id, mail.id, failed.id, done.id]
    assert list_ids("--task", "echo") == list_ids("--task", echo.module_path) == [mail.id, done.id]
    assert list_ids("--queue", "mail") == [mail.id]
    assert list_ids("--state", "Failed") == [failed.id]
    assert list_ids("--key", "k" * 300) == [unique.id]
    assert list_ids("--since", "1h30m") == [unique.id, mail.id]
    table = cli("tasks", "list", "--limit", 3)
    assert "ValueError: boom" in table
    assert list_ids("--cursor", table.split("--cursor ")[1].strip()) == [done.id]
    paged = cli.run("--format", "json", "tasks", "list", "--limit", 1)
    assert get_ids(json.loads(paged.out)) == [unique.id]
    assert "--cursor" in paged.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tasks list --state done", "'done' is not a state"),
        ("tasks list --since soon", "not a duration"),
        ("tasks list --limit 0", "--limit"),
        ("tasks list --cursor x", "not a cursor"),
        ("tasks list --format xml", "--format"),
        ("tasks list --task \udcff", "no task can have"),
        ("tasks lst", "lst"),
        ("tasks", "Missing command"),
        ("tasks inspect", "ID"),
        ("tasks inspect 99999999999999999999999", "No task or run"),
        ("tasks inspect 1-0000000000000000", "No task or run"),
        ("tasks cancel", "Give a task's id"),
        ("tasks cancel 1 --queue mail", "Give a task's id"),
        ("tasks cancel --queue default --task=", "it is empty"),
        ("tasks cancel --state failed", "cannot be cancelled"),
        ("tasks retry --state running", "cannot be retried"),
        ("tasks enqueue tests.app.tasks.ad", "Did you mean 'tests.app.tasks.add'"),
        ("tasks enqueue os.system", "No task is named"),
        ("tasks enqueue add --args [1,", "not JSON"),
        ("tasks enqueue add --kwargs [1]", "must be an object"),
        ("tasks enqueue add --args [1,2] --priority 1000", "priority"),
        ("purge", "--older-than"),
        ("purge --older-than old", "not a duration"),
        ("slo status --target 99.9", "between 0 and 1"),
        ("queues pause \x1b[2J", "not the name of a queue"),
    ],
)
def test_usage_error_is_one_line_on_stderr_and_changes_nothing(cli, arguments, cause):
    result = echo.enqueue()
    assert cause in cli.run_failing(*arguments.split())
    assert [row.state for row in TaskExecution.objects.all()] == [get_state(result)] == ["QUEUED"]


def test_version_and_help(cli):
    assert cli("--version") == f"{__version__}\n"
    assert "doctor" in cli()
    assert "--no-terminate" in cli("tasks", "cancel", "--help")


def test_real_process_prints_json_and_does_not_import_ray(transactional_db):
    result = echo.enqueue()
    completed = run_manage_command(
        "django_ray", "tasks", "list", "--format=json", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert get_ids(json.loads(completed.stdout)) == [result.id]
    assert "ray" not in {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}


def test_inspect_shows_values_and_attempts(cli):
    result = succeed_on.enqueue(2)
    drain()
    shown = json.loads(cli("tasks", "inspect", result.id.partition("-")[0]))
    assert (shown["id"], shown["args"], shown["result"]) == (result.id, [2], 2)
    assert [attempt["ending"] for attempt in shown["history"]] == ["failed", "succeeded"]
    assert "ValueError: attempt 1" in shown["history"][0]["traceback"]


def test_json_is_strict_for_nan_and_surrogates(cli):
    result = echo.enqueue([float("nan"), "\ud800", "\0é😀"])
    assert cli.json("tasks", "inspect", result.id)["args"] == [["NaN", "?", "\0é😀"]]


def test_inspect_shows_wait_reason(cli, add_worker):
    def get_wait_reason(result):
        return cli.json("tasks", "inspect", result.id)["waiting"]

    plain, placed, limited = echo.enqueue(), on_a_gpu.enqueue(), one_at_a_time.enqueue()
    later = echo.using(run_after=clock.now_datetime() + timedelta(days=1)).enqueue()
    assert get_wait_reason(plain) == "No worker serves queue default."
    add_worker(status={"unplaceable": {operations.find_task(placed.id).pool: "no node has a GPU"}})
    assert "free runner" in get_wait_reason(plain)
    assert "no node has a GPU" in get_wait_reason(placed)
    assert "1 at once" in get_wait_reason(limited)
    assert "is due at" in get_wait_reason(later)
    cli("queues", "pause", "default")
    assert get_wait_reason(plain) == "Queue default is paused."


@pytest.mark.parametrize("color_flags", [[], ["--force-color"]])
def test_text_from_tasks_is_escaped(cli, color_flags):
    result = fail.enqueue(CONTROL_SEQUENCES)
    drain(raise_errors=False)
    cli("tasks", "retry", result.id, "--note", CONTROL_SEQUENCES)
    drain(raise_errors=False)
    for verb in ("tasks list", "dlq list --group", f"tasks logs {result.id}", "actions"):
        shown = cli(*color_flags, *verb.split())
        assert r"\x1b]0;owned\x07\x1b[31m [bold red]x[/] :smile: \x9b2J\u202e" in shown
    shown = cli(*color_flags, "tasks", "inspect", result.id)
    assert not any(code in shown for code in ("\x1b]", "\x07", "\x9b", "\u202e"))


def test_logs_lists_transitions(cli):
    result = succeed_on.enqueue(2)
    drain()
    events = [event["event"] for event in cli.json("tasks", "logs", result.id)]
    assert events == ["enqueued", "started", "failed", "started", "succeeded", "SUCCEEDED"]
    assert "    ValueError: attempt 1" in cli("tasks", "logs", result.id)


def test_logs_follow_stops_when_task_finishes(cli, monkeypatch):
    result = echo.enqueue()
    monkeypatch.setattr(time, "sleep", lambda seconds: drain())
    lines = cli("tasks", "logs", "-f", result.id, "--format", "json").splitlines()
    events = [json.loads(line)["event"] for line in lines]
    assert events == ["enqueued", "QUEUED", "started", "succeeded", "SUCCEEDED"]


def test_inflight_and_top(cli, add_worker):
    add.enqueue(1, 2)
    drain()
    for _ in range(3):
        echo.enqueue()
    busy, idle = add_worker(claims=2), add_worker(hostname="web-2")
    shown = cli.json("tasks", "inflight")
    assert (shown["inflight"], shown["queue_depth"]) == (2, 1)
    assert shown["p95_seconds"] is not None
    assert get_ids(cli.json("tasks", "inflight", "--worker", "web-2")["workers"]) == [idle]
    assert "tests.app.tasks.echo x2" in cli("tasks", "inflight")
    top = cli.json("tasks", "top")
    assert (get_ids(top["workers"]), top["tasks"][0]["task"]) == ([busy, idle], add.module_path)
    assert add.module_path in cli("tasks", "top")


@pytest.mark.parametrize("color_flags", [[], ["--force-color"]])
def test_live_view_refreshes_until_interrupted(cli, monkeypatch, color_flags):
    def fake_sleep(seconds):
        if TaskExecution.objects.exists():
            raise KeyboardInterrupt
        echo.enqueue()

    monkeypatch.setattr(time, "sleep", fake_sleep)
    completed = cli.run(*color_flags, "tasks", "inflight", "--follow")
    assert completed.code == 130
    assert completed.out.index("queue depth 0") < completed.out.index("queue depth 1")


def test_enqueue(cli):
    flags = ["--args", "[1]", "--kwargs", '{"b": 2}', "--queue", "mail", "--priority", 5]
    task_id = cli("tasks", "enqueue", "add", *flags).strip()
    drain()
    result = add.get_result(task_id)
    assert (result.return_value, result.task.queue_name, result.task.priority) == (3, "mail", 5)


def test_cancel_is_recorded_and_can_be_repeated(cli):
    result = echo.enqueue()
    assert "cancelled task" in cli("tasks", "cancel", result.id, "--note", "wrong customer")
    assert get_state(result) == "CANCELLED"
    assert "nothing to cancel" in cli("tasks", "cancel", result.id)
    (action,) = cli.json("actions")
    assert (action["verb"], action["target"], action["note"]) == (
        "cancel",
        result.id,
        "wrong customer",
    )
    assert "@" in action["by"]
    assert "wrong customer" in cli("tasks", "logs", result.id)


def test_cancel_without_terminate_can_be_escalated(cli, add_worker):
    result = echo.enqueue()
    add_worker(claims=1)
    assert "asked task" in cli("tasks", "cancel", "--no-terminate", result.id)
    assert (get_state(result), operations.find_task(result.id).terminate) == ("CANCELLING", False)
    cli("tasks", "cancel", result.id)
    assert operations.find_task(result.id).terminate
    assert "nothing to cancel" in cli("tasks", "cancel", result.id)


def test_cancel_and_retry_by_filter(cli, add_worker, monkeypatch):
    monkeypatch.setattr(operations.task_queries, "MAX_PAGE_SIZE", 2)
    mail = [echo.using(queue_name="mail").enqueue() for _ in range(6)]
    other = echo.enqueue()
    add_worker(["mail"], claims=1)
    assert cli("tasks", "cancel", "--queue", "mail") == "cancelled 6 tasks\n"
    assert [get_state(each) for each in (*mail, other)] == [
        "CANCELLING",
        *["CANCELLED"] * 5,
        "QUEUED",
    ]
    assert cli("tasks", "retry", "--queue", "mail") == "nothing to retry\n"
    assert cli("tasks", "retry", "--queue", "mail", "--state", "cancelled") == "requeued 5 tasks\n"
    assert drain() == 6


def test_retry(cli, tmp_path):
    result = needs_file.enqueue(str(tmp_path / "file"))
    drain(raise_errors=False)
    assert "requeued task" in cli("tasks", "retry", result.id, "--attempts", 3)
    assert operations.find_task(result.id).max_attempts == 4
    (tmp_path / "file").write_text("here")
    drain()
    assert get_state(result) == "SUCCEEDED"
    assert "nothing to retry" in cli("tasks", "retry", result.id)


def test_retry_respects_unique_key(cli):
    failed = keyed.enqueue("k", fail=True)
    drain(raise_errors=False)
    keyed.enqueue("k")
    assert "holds its unique key" in cli.run_failing("tasks", "retry", failed.id)
    assert "left 1" in cli("dlq", "retry", "--all")
    assert get_state(failed) == "FAILED"


@pytest.fixture
def dead(db, tmp_path):
    old = fail.enqueue("old")
    drain(raise_errors=False)
    advance_clock("2d")
    results = [old, fail.enqueue("new"), needs_file.enqueue(str(tmp_path / "file"))]
    echo.enqueue()
    drain(raise_errors=False)
    return [result.id for result in results]


def test_dlq_list_and_inspect(cli, dead):
    assert get_ids(cli.json("dlq", "list")) == dead[::-1]
    assert get_ids(cli.json("dlq", "list", "--kind", "fail", "--since", "24h")) == [dead[1]]
    assert cli.json("dlq", "list", "--reason", "timeout") == []
    assert "retryable" in cli("dlq", "list", "--reason", "retryable")
    groups = cli.json("dlq", "list", "--group")
    assert [(group["count"], group["latest_id"]) for group in groups] == [
        (2, dead[1]),
        (1, dead[2]),
    ]
    assert cli.json("dlq", "inspect", dead[0])["args"] == ["old"]
    assert "not a dead letter" in cli.run_failing("dlq", "inspect", echo.enqueue().id)


def test_dlq_release_and_retry(cli, dead):
    assert "requeued task" in cli("dlq", "release", dead[0])
    assert "not a dead letter" in cli.run_failing("dlq", "release", dead[0])
    assert "--all" in cli.run_failing("dlq", "retry")
    assert cli("dlq", "retry", "--task", "fail", "--attempts", 2) == "requeued 1 task\n"
    assert operations.find_task(dead[1]).max_attempts == 3
    assert get_ids(cli.json("dlq", "list")) == [dead[2]]
    assert cli("dlq", "retry", "--all") == "requeued 1 task\n"


def test_dlq_purge_needs_confirmation(cli, dead):
    assert "3 dead letters; add --confirm" in cli.run_failing("dlq", "purge")
    assert cli("dlq", "purge", "--confirm", "--task", "fail") == "deleted 2 dead letters\n"
    assert cli("dlq", "purge", "--confirm") == "deleted 1 dead letter\n"
    assert [row.state for row in TaskExecution.objects.all()] == ["SUCCEEDED"]


def test_purge_deletes_only_old_finished_tasks(cli, dead):
    assert cli("purge", "--older-than", "24h", "--batch-size", 1) == "purged 1 finished task\n"
    assert get_ids(cli.json("dlq", "list")) == dead[:0:-1]
    assert "nothing to purge" in cli("purge", "--older-than", "24h")


def test_long_operation_shows_a_progress_bar_on_a_terminal(cli, dead):
    completed = cli.run("--force-color", "dlq", "retry", "--all")
    assert "Retrying" in completed.err
    assert completed.out == "requeued 3 tasks\n"


def test_reencrypt(cli, settings):
    result = echo.enqueue("private")
    assert "ENCRYPTION_KEYS" in cli.run_failing("reencrypt")
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["a" * 43 + "="]}
    assert "encrypted 1 value" in cli("reencrypt")
    assert "private" not in operations.find_task(result.id).input
    assert cli.json("tasks", "inspect", result.id)["args"] == ["private"]


def test_function_name_matches_unregistered_tasks(cli):
    fail.enqueue()
    drain(raise_errors=False)
    TaskExecution.objects.update(name="shop.tasks.old_report")
    assert cli("dlq", "purge", "--task", "old_report", "--confirm") == "deleted 1 dead letter\n"


@pytest.mark.parametrize(
    "verb", ["tasks list", "tasks cancel", "dlq list", "dlq retry", "dlq purge --confirm"]
)
def test_misspelled_task_gets_suggestion(cli, verb):
    assert "Did you mean 'on_a_gpu'?" in cli(*verb.split(), "--task", "on_a_gup")
    assert "Did you mean" not in cli(*verb.split(), "--task", "on_a_gpu")


def test_misspelled_queue_gets_suggestion(cli):
    echo.enqueue()
    assert "Did you mean 'default'?" in cli("queues", "resume", "defualt")
    assert cli("queues", "pause", "defualt") == "paused queue defualt. Did you mean 'default'?\n"
    assert cli("queues", "pause", "default") == "paused queue default\n"


def test_enqueue_rejects_arguments_that_do_not_match_signature(cli):
    assert "do not fit on_a_gpu()" in cli.run_failing(
        "tasks", "enqueue", "on_a_gpu", "--args", "[1]"
    )
    assert not TaskExecution.objects.exists()


def test_running_task_counts_current_attempt(cli, add_worker):
    echo.enqueue()
    assert " 0/1 " in cli("tasks", "list")
    add_worker(claims=1)
    assert " 1/1 " in cli("tasks", "list")
