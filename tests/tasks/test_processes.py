"""Behaviour that needs real processes."""

import pytest
from django.db import transaction

from django_ray import call, enqueue_many, wait_result
from tests.app.models import Note
from tests.app.tasks import add
from tests.support.processes import run_manage_command
from tests.tasks import tasks

CONNECTION_STATES = ["nothing", "atomic", "autocommit", "begin"]
UNUSUAL_ERRORS = ["exit", "interrupt", "cancelled", "stop", "falsy", "lock", "odd text"]
WEB_PROCESS = """
import sys
from django.contrib.auth.models import User
from django.core.wsgi import get_wsgi_application
from django.test import Client
import django_ray
from tests.app.tasks import add

get_wsgi_application()
for name in django_ray.__all__:
    getattr(django_ray, name)
result = add.enqueue(1, 2)
assert add.get_result(result.id).status == "READY"
client = Client()
client.force_login(User.objects.create_superuser("admin"))
for page in ["", "django_ray/taskexecution/", "django_ray/worker/"]:
    assert client.get(f"/admin/{page}").status_code == 200, page
assert "ray" not in sys.modules
"""


@pytest.mark.parametrize("mode", ["--sync", pytest.param("--local", marks=pytest.mark.once)])
def test_worker_resets_connection_state_between_tasks(start_worker, mode):
    worker = start_worker(mode, "--concurrency=1").ready()

    for thrower in (tasks.throw, tasks.async_throw):
        results = enqueue_many(call(thrower, kind) for kind in UNUSUAL_ERRORS)
        for kind, result in zip(UNUSUAL_ERRORS, results, strict=True):
            errors = [error.exception_class for error in wait_result(result, 90).errors]
            assert errors == [type(tasks.ERRORS[kind]())]

    pairs = [
        enqueue_many([call(tasks.make_a_mess, m), call(tasks.report_state)])
        for m in CONNECTION_STATES
    ]
    states = [wait_result(report, 90).return_value for _, report in pairs]
    messes = [wait_result(mess, 90) for mess, _ in pairs]
    clean = {"language": "en-us", "zone": "UTC", "precision": 28, "in transaction": False}
    assert states == [{"pid": messes[0].return_value, **clean}] * len(CONNECTION_STATES)
    # Writes that were rolled back must not be reported as a success.
    assert all("left a transaction open" in mess.errors[0].traceback for mess in messes[1:])
    assert sorted(Note.objects.values_list("text", flat=True)) == ["clean"] * 4 + ["nothing"]
    assert worker.stop() == 143


@pytest.mark.postgres
def test_worker_sees_a_task_only_after_the_commit(start_worker):
    start_worker("--sync").ready()
    with transaction.atomic():
        result = add.enqueue(1, 2)
        with pytest.raises(TimeoutError, match="transaction commits"):
            wait_result(result, 0.7)
    assert wait_result(result, 60).return_value == 3


@pytest.mark.once
@pytest.mark.django_db(transaction=True)
def test_web_process_works_without_ray_and_never_imports_it():
    done = run_manage_command("shell", "-c", WEB_PROCESS, CLUSTER="127.0.0.1:1")
    assert done.returncode == 0, done.stderr
