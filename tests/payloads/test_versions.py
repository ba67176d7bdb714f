import json
import sys

import pytest
from django.urls import reverse
from django.utils import timezone

from django_ray import InvalidOption, InvalidWorkflow, operations, options, with_options
from django_ray.models import TaskExecution
from django_ray.testing import drain
from tests.app.tasks import echo
from tests.payloads import tasks
from tests.payloads.support import get_row, reload_result

pytestmark = pytest.mark.django_db


def update_task_row(result, **columns):
    TaskExecution.objects.filter(pk=get_row(result).pk).update(**columns)
    return result


def test_row_stores_declared_name_and_version():
    assert get_row(tasks.invoice.enqueue(7)).name == "sales.invoice"
    assert get_row(tasks.charge.enqueue(1, "USD")).version == 3


@pytest.mark.parametrize(
    "name",
    ["sales.invoice", "store.tasks.send_invoice", "invoice-v0", "tests.payloads.tasks.invoice"],
)
def test_task_resolves_by_its_name_aliases_and_import_path(name):
    result = update_task_row(tasks.invoice.enqueue(7), name=name)
    drain()
    assert tasks.invoice.get_result(result.id).return_value == "invoice 7"


@pytest.mark.once
def test_two_tasks_cannot_share_name():
    with pytest.raises(InvalidOption, match="both named 'invoice-v0'"):
        options(name="invoice-v0")(lambda: None)


@pytest.mark.parametrize(("version", "cents"), [(1, 500), (2, 5)])
def test_older_input_is_upgraded_as_it_runs_and_is_not_rewritten(version, cents):
    result = update_task_row(tasks.charge.enqueue(0, ""), version=version, input="[[5],{}]")
    drain()
    assert (reload_result(result).return_value, reload_result(result).args) == ([cents, "EUR"], [5])


def test_current_input_is_not_upgraded():
    result = tasks.charge.enqueue("broken", "USD")
    drain()
    assert reload_result(result).return_value == ["broken", "USD"]


@pytest.mark.parametrize(
    ("amount", "error"), [("broken", "must return (args, kwargs)"), (None, "TypeError")]
)
def test_failing_upgrade_leaves_dead_letter_with_its_input(amount, error):
    result = with_options(tasks.charge, max_attempts=3).enqueue(0, "")
    update_task_row(result, version=1, input=json.dumps([[amount], {}]))
    drain(raise_errors=False)
    assert get_row(result).reason == "permanent" and error in get_row(result).error
    assert reload_result(result).args == [amount]


@pytest.mark.parametrize(
    ("newer", "known", "why"),
    [
        ({"version": 2}, {"version": 1}, "has version 2; this code has 1"),
        ({"name": "tests.app.tasks.new"}, {"name": "tests.app.tasks.echo"}, "No task is named"),
        ({"name": "gone.tasks.echo"}, {"name": "tests.app.tasks.echo"}, "cannot be imported"),
        ({"options": '{"jitter":1}'}, {"options": None}, "the option jitter"),
    ],
)
def test_row_from_other_code_waits_then_fails_and_can_be_retried(newer, known, why):
    result = update_task_row(echo.enqueue(7), **newer)
    other = echo.enqueue(8)
    drain()
    drain(advance="14m")
    assert (get_row(result).state, get_row(result).attempts) == ("QUEUED", 0)
    assert why in get_row(result).error
    assert reload_result(other).return_value == 8 and reload_result(result).status == "READY"

    drain(advance="2m", raise_errors=False)
    assert (get_row(result).state, get_row(result).reason) == ("FAILED", "unknown_task")
    assert (
        reload_result(result).args == [7]
        and "UnknownTask" in reload_result(result).errors[-1].exception_class_path
    )

    update_task_row(result, **known)
    assert operations.retry_task(result.id)
    drain()
    assert reload_result(result).return_value == 7


def test_task_runs_once_deploy_adds_its_code(tmp_path, monkeypatch, request):
    result = update_task_row(echo.enqueue(7), name="deployed.tasks.double")
    drain()
    (tmp_path / "deployed").mkdir()
    (tmp_path / "deployed/tasks.py").write_text(
        "from django.tasks import task\n@task\ndef double(n): return 2 * n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("deployed", "deployed.tasks")])
    drain(advance="1m")
    assert (
        reload_result(result).return_value,
        reload_result(result).attempts,
        reload_result(result).errors,
    ) == (14, 1, [])


@pytest.mark.parametrize("name", ["os.getcwd", "tests.app.tasks.record_start", "this.s", "", "a b"])
def test_row_can_only_reference_task(name):
    result = update_task_row(echo.enqueue(), name=name)
    drain()
    assert "No task is named" in get_row(result).error and "this" not in sys.modules


def test_pages_of_deleted_task_render(admin_client):
    result = update_task_row(echo.enqueue(7), name="gone.tasks.echo")
    drain(advance="16m", raise_errors=False)
    for page, args in (("changelist", []), ("change", [get_row(result).pk])):
        url = reverse(f"admin:django_ray_taskexecution_{page}", args=args)
        assert "gone.tasks.echo" in admin_client.get(url).content.decode()


def test_error_class_stored_under_a_former_path_still_loads():
    result = update_task_row(
        echo.enqueue(),
        state="FAILED",
        finished_at=timezone.now(),
        error_class="django_ray.graph.InvalidWorkflow",
    )
    assert reload_result(result).errors[0].exception_class is InvalidWorkflow
