"""Passwords from the settings reach no row, log or admin page."""

import pytest
from django.db import connection
from django.urls import reverse

from django_ray import operations, wait_result, with_options
from tests.payloads import tasks
from tests.payloads.support import dump_stored_data, get_pk

pytestmark = pytest.mark.once

TOKEN, URL_PASSWORD, KEY = "api-token-4711", "url-password-4711", "encryption-key-4711-" * 2


def test_task_error_does_not_leak_secrets_on_ray(start_worker, admin_client, settings, monkeypatch):
    # A server that trusts local connections takes any password.
    password = connection.settings_dict["PASSWORD"] or "db-password-4711"
    monkeypatch.setitem(connection.settings_dict, "PASSWORD", password)
    variables = {"API_TOKEN": TOKEN, "WAREHOUSE_URL": f"postgres://etl:{URL_PASSWORD}@localhost/w"}
    settings.DJANGO_RAY = {
        "RUNTIME_ENVS": {"etl": {"env_vars": variables}},
        "ENCRYPTION_KEYS": [KEY],
    }
    worker = start_worker("--local", **settings.DJANGO_RAY)
    result = with_options(tasks.leak, runtime_env="etl").enqueue(*variables)
    worker.ready()
    wait_result(result, timeout=90)
    worker.wait_for_output("cannot log in")
    assert "cannot log in" in operations.find_task(result.id).error

    pages = [
        admin_client.get(url)
        for url in (
            reverse("admin:django_ray_taskexecution_change", args=[get_pk(result)]),
            reverse("admin:django_ray_taskexecution_changelist"),
            reverse("admin:django_ray_worker_changelist"),
        )
    ]
    assert "cannot log in" in pages[0].content.decode()
    outputs = {"rows": dump_stored_data(), "log": worker.output}
    outputs |= {page.request["PATH_INFO"]: page.content.decode() for page in pages}
    secrets = (password, TOKEN, URL_PASSWORD, KEY)
    assert not [(source, s) for source, text in outputs.items() for s in secrets if s in text]
