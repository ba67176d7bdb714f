import pytest

from django_ray import operations
from django_ray.models import TaskExecution
from django_ray.testing import drain
from django_ray.utils import clock
from tests.app.tasks import echo
from tests.management.tasks import approve, delegate, read_all
from tests.management.test_doctor import get_doctor_problems
from tests.workflows.helpers import run_tasks


def get_state(run):
    return operations.find_task(run.id).state


@pytest.fixture
def failed(db, tmp_path):
    """A run whose second item has failed, and will succeed when it is tried again."""
    (tmp_path / "a").write_text("a")
    run = read_all.start([str(tmp_path / "a"), str(tmp_path / "b")])
    drain(raise_errors=False)
    (tmp_path / "b").write_text("b")
    assert get_state(run) == "FAILED"
    return run


def test_list(cli, failed):
    parent = delegate.start()
    drain()
    child, *others = cli.json("runs", "list")
    assert (child["parent_run_id"], child["parent_node"]) == (parent.id, "ask")
    assert [run["id"] for run in others] == [parent.id, failed.id]
    assert [run["id"] for run in cli.json("runs", "list", "--state=failed")] == [failed.id]
    table = cli("runs", "list", "--limit", 2)
    assert f"{parent.id}/ask" in table
    assert failed.id in cli("runs", "list", "--cursor", table.split("--cursor ")[1].strip())
    assert "running, paused" in cli.run_failing("runs", "list", "--state", "stuck")


def test_steps_and_inspect(cli, failed):
    steps = cli.json("runs", "steps", failed.id)
    assert [step["node"] for step in steps] == [
        "needs_file",
        "needs_file[0]",
        "needs_file[1]",
        "tell",
    ]
    assert "FileNotFoundError" in steps[2]["traceback"]
    table = cli("runs", "steps", failed.id, "--limit", 2)
    assert "1/2" in table
    rest = cli.json("runs", "steps", failed.id, "--cursor", table.split("--cursor ")[1].strip())
    assert rest == steps[2:]
    shown = cli.json("runs", "inspect", failed.id)
    assert (shown["state"], len(shown["run_uuid"])) == ("failed", 36)
    assert "not a run" in cli.run_failing("runs", "inspect", echo.enqueue().id)


def test_signal_pause_and_resume(cli):
    run_id = cli("tasks", "enqueue", "approve").strip()
    drain()
    assert "the signal approval" in cli("runs", "steps", run_id)
    assert "1 signal awaited" in cli("doctor")
    assert "paused run" in cli("runs", "pause", run_id)
    assert "nothing to pause" in cli("runs", "pause", run_id)
    assert "runs resume" in get_doctor_problems(cli, 0)
    assert "Did you mean 'approval'" in cli.run_failing("runs", "signal", run_id, "aproval")
    cli("runs", "signal", run_id, "approval", '{"ok": true}')
    drain()
    assert operations.find_task(run_id).state == "WAITING"
    assert "resumed run" in cli("runs", "resume", run_id)
    assert "nothing to resume" in cli("runs", "resume", run_id)
    drain()
    assert cli.json("tasks", "inspect", run_id)["result"] == {"ok": True}


@pytest.mark.parametrize(
    "arguments", ["runs cancel {}", "tasks cancel {}", "tasks cancel --task approve"]
)
def test_cancel(cli, arguments):
    run = approve.start()
    drain()
    assert "cancelled" in cli(*arguments.format(run.id).split())
    assert not TaskExecution.objects.filter(finished_at=None).exists()
    assert "already terminal; nothing to cancel" in cli("runs", "cancel", run.id)


@pytest.mark.parametrize(
    ("arguments", "expected_output"),
    [
        ("runs retry {run} --all --reason=restored", "retried all exhausted nodes"),
        ("runs retry {run} needs_file[1] --attempts 3", "retried node needs_file[1]"),
        ("tasks retry {run}", "retried all exhausted nodes"),
        ("dlq release {step}", "retried node needs_file[1]"),
        ("dlq retry --task needs_file", "requeued 1 run\n"),
        ("dlq retry --all", "requeued 1 run\n"),
    ],
)
def test_every_retry_command_keeps_completed_steps(cli, failed, arguments, expected_output):
    (step,) = cli.json("dlq", "list")
    assert expected_output in cli(*arguments.format(run=failed.id, step=step["id"]).split())
    drain()
    assert cli.json("tasks", "inspect", failed.id)["result"] == ["a", "b"]
    assert TaskExecution.objects.get(node="needs_file[0]").attempts == 1


def test_failed_run_is_one_dead_letter_and_is_purged_whole(cli, failed):
    assert cli.json("stats")["dead_letters"] == 1
    assert cli("dlq", "purge", "--confirm") == "deleted 1 dead letter\n"
    assert not TaskExecution.objects.exists()


def test_stranded_run_is_found_and_repaired(cli, add_worker):
    add_worker()
    run = approve.start()
    drain()
    by_hand = {"state": "SUCCEEDED", "result": "1", "finished_at": clock.now_datetime()}
    TaskExecution.objects.filter(kind="signal").update(**by_hand)
    assert "runs repair" in get_doctor_problems(cli, 1)
    assert cli("runs", "repair", "--dry-run") == "found 1 stranded run\n"
    assert cli.json("stats")["stranded_runs"] == 1
    assert "repaired 1" in cli("runs", "repair", "--batch", 5)
    drain()
    assert (get_state(run), get_doctor_problems(cli, 0)) == ("SUCCEEDED", "")


def test_signal_with_a_repeated_idempotency_key_is_ignored(cli):
    arguments = "runs", "signal", approve.start().id, "approval", "--idempotency-key=click-1"
    assert "sent signal" in cli(*arguments)
    assert "already received" in cli(*arguments)


@pytest.mark.parametrize(("flags", "expected"), [([], "FAILED"), (["--all"], "SUCCEEDED")])
def test_retry_of_a_step_with_all_retries_the_whole_run(cli, tmp_path, flags, expected):
    paths = [tmp_path / name for name in "ab"]
    run = read_all.start([str(path) for path in paths])
    run_tasks(), run_tasks(2)
    for path in paths:
        path.touch()
    cli("runs", "retry", TaskExecution.objects.get(node="needs_file[0]").public_id, *flags)
    drain()
    assert get_state(run) == expected
