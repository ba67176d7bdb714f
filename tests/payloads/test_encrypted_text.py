"""With ENCRYPTION_KEYS, text from a task is stored encrypted, and every reader decrypts it."""

import json
from contextlib import contextmanager

import pytest
from django.core.management import call_command
from django.db import connection

from django_ray import operations, with_options
from django_ray.payloads import encryption
from django_ray.queue import task_updates
from django_ray.testing import drain
from tests.admin.helpers import ADMIN_URL, get_page_text, get_task_url
from tests.app.tasks import echo
from tests.payloads import flows, tasks
from tests.payloads.support import claim_one, get_row, reload_result

pytestmark = pytest.mark.django_db

OLD, NEW = "old-" * 8, "new-" * 8
PERSONAL = "patient 4711"
MESSAGE = f"ValueError: no record of {PERSONAL}"


class PatientMiddleware:
    def capture(self):
        return {"patient": PERSONAL}

    @contextmanager
    def around(self, context, captured):
        assert captured == {"patient": PERSONAL}
        yield


@pytest.fixture(autouse=True)
def encrypted(configure):
    configure(ENCRYPTION_KEYS=[NEW], TASK_MIDDLEWARE=[f"{__name__}.PatientMiddleware"])


def find_columns_with(needle):
    """Search every column of every table and view."""
    found = set()
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names(include_views=True):
            cursor.execute(f"SELECT * FROM {table}")
            names = [column[0] for column in cursor.description]
            for values in cursor.fetchall():
                cells = zip(names, values, strict=True)
                found |= {f"{table}.{name}" for name, value in cells if needle in str(value)}
    return found


def run_failing_work():
    result = with_options(tasks.fail_on_patient, on_failure=echo).enqueue(PERSONAL)
    run = flows.failing_on_patient.enqueue(PERSONAL)
    drain(raise_errors=False)
    operations.retry_task(result.id, note=f"asked by {PERSONAL}")
    drain(raise_errors=False)
    return result, run


def assert_readable(result, run):
    assert MESSAGE in reload_result(result).errors[-1].traceback
    assert MESSAGE in reload_result(run).errors[-1].traceback
    details = operations.inspect_task(result.id)
    assert details["error"] == MESSAGE and MESSAGE in details["history"][0]["traceback"]
    assert details["progress"]["message"] == details["metadata"]["patient"] == PERSONAL
    assert details["actions"][0]["note"] == f"asked by {PERSONAL}"


def test_no_table_or_view_holds_text_from_task():
    assert_readable(*run_failing_work())
    assert find_columns_with(PERSONAL) == set()


def test_views_show_error_class_and_no_ciphertext():
    run_failing_work()
    assert not [name for name in find_columns_with("e1:") if name.startswith("django_ray_v_")]
    assert "django_ray_v_tasks.error_class" in find_columns_with("ValueError")


def test_live_reports_are_encrypted():
    result = echo.enqueue()
    progress = {"current": 1, "total": 2, "message": PERSONAL}
    task_updates.save_reports(
        [(claim_one(), json.dumps(progress), json.dumps({"patient": PERSONAL}))]
    )
    assert find_columns_with(PERSONAL) == set()
    assert operations.inspect_task(result.id)["progress"] == progress


def test_listings_cli_and_admin_show_text(admin_client, capsys):
    result, _ = run_failing_work()
    assert {group.error for group in operations.dead_letter_groups()} == {MESSAGE}
    assert {task.error for task in operations.list_dead_letters().items} == {MESSAGE}
    for verb in (["tasks", "list"], ["dlq", "list"], ["tasks", "logs", result.id], ["actions"]):
        call_command("django_ray", *verb, "--format", "json")
        output = capsys.readouterr().out
        assert PERSONAL in output and "e1:" not in output
    for url in (get_task_url(result), f"{ADMIN_URL}/taskexecution/", f"{ADMIN_URL}/deadletter/"):
        page = get_page_text(admin_client.get(url))
        assert MESSAGE in page and "e1:" not in page


def test_reader_without_key_reports_missing_key(admin_client, configure):
    result, _ = run_failing_work()
    configure(ENCRYPTION_KEYS=[])
    details = operations.inspect_task(result.id)
    assert details["progress"] is None
    for shown in (
        details["error"],
        details["metadata"],
        get_page_text(admin_client.get(get_task_url(result))),
    ):
        assert "ENCRYPTION_KEYS" in shown


@pytest.mark.parametrize("former_keys", [[], [OLD]], ids=["plain", "old key"])
def test_reencrypt_covers_all_text(configure, former_keys):
    configure(ENCRYPTION_KEYS=former_keys)
    result, run = run_failing_work()
    queued = echo.enqueue(1)
    configure(ENCRYPTION_KEYS=[NEW, OLD])
    assert_readable(result, run)
    assert operations.reencrypt()
    assert not operations.reencrypt()

    configure(ENCRYPTION_KEYS=[NEW])
    assert (
        find_columns_with(PERSONAL) | find_columns_with(encryption.EncryptionKey(OLD).id) == set()
    )
    assert_readable(result, run)
    call_command("django_ray_audit_workflow_progress", "--all")
    drain()
    assert reload_result(queued).return_value == 1


def test_reencrypt_keeps_text_whose_key_is_missing(configure):
    configure(ENCRYPTION_KEYS=[OLD])
    result, _ = run_failing_work()
    stored = get_row(result).error
    configure(ENCRYPTION_KEYS=[NEW])
    with pytest.raises(operations.OperationError, match="not in this process's ENCRYPTION_KEYS"):
        operations.reencrypt()
    assert get_row(result).error == stored
