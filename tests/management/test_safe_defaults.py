"""Ages need a unit, ids from text need their token, and growing history is reported."""

from datetime import timedelta

import pytest

from django_ray import operations
from django_ray.models import TaskExecution
from django_ray.operations import health_checks, progress
from django_ray.testing import drain
from tests.app.tasks import echo, fail
from tests.payloads.flows import thrice
from tests.payloads.support import add_finished, get_pk


@pytest.mark.parametrize("age", [30, 0.5, "30", " 30 "])
def test_age_without_a_unit_deletes_nothing(cli, age):
    echo.enqueue()
    drain()
    drain(advance="1h")
    assert "needs a unit" in cli.run_failing("purge", "--older-than", age)
    for purge in (operations.purge, operations.purge_inputs):
        with pytest.raises(operations.OperationError, match=r"older_than: .* needs a unit"):
            purge(age)
    assert operations.purge(timedelta(seconds=30)).count == 1


@pytest.mark.parametrize(
    "operation",
    [
        operations.find_task,
        operations.inspect_task,
        operations.cancel,
        operations.retry_task,
        operations.find_dead_letter,
        operations.inspect_run,
        operations.run_steps,
        operations.cancel_run,
        operations.pause,
        progress.summary,
        lambda task_id: operations.list_actions(task=task_id),
        lambda task_id: operations.delete_tasks([task_id]),
        lambda task_id: operations.find_purged_inputs([task_id]),
    ],
)
def test_row_number_as_text_is_rejected(db, operation):
    number = get_pk(thrice.enqueue(1))
    for text in (str(number), f" {number} ", f"{number}-{0:016x}"):
        with pytest.raises(operations.NotFound, match="No task or run has the id"):
            operation(text)


def test_row_number_works_as_an_int_and_in_the_cli(cli):
    result, run = fail.enqueue(), thrice.enqueue(1)
    drain(raise_errors=False)
    assert operations.inspect_task(get_pk(result))["id"] == result.id
    assert cli.json("dlq", "inspect", get_pk(result))["id"] == result.id
    assert cli.json("runs", "steps", get_pk(run))
    assert '"ok"' in cli(get_pk(run), command="django_ray_audit_workflow_progress")
    assert "requeued" in cli("tasks", "retry", get_pk(result))
    assert operations.delete_tasks([run.id]) == 1
    for wrong in (True, 2**70, -1, None):
        with pytest.raises(operations.NotFound):
            operations.find_task(wrong)


def test_doctor_warns_when_history_grows_without_retention(db, settings, monkeypatch):
    def get_finding():
        (check_result,) = (
            each for each in operations.run_health_checks() if each.check == "retention"
        )
        return check_result

    add_finished(5)
    assert get_finding().level == "ok" and "RETENTION" in get_finding().message
    monkeypatch.setattr(health_checks, "LARGE_HISTORY_TASK_COUNT", 5)
    assert get_finding().level == "warning" and "RETENTION" in get_finding().advice
    settings.DJANGO_RAY = {"RETENTION": "30d"}
    assert get_finding().level == "ok" and TaskExecution.objects.count() == 5
