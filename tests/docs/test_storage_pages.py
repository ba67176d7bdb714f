"""Run the examples of the how-to pages about stored data."""

import pytest

from django_ray.models import TaskExecution
from django_ray.testing import advance_clock, drain
from django_ray.worker.periodic_jobs import retention
from tests.app.tasks import echo
from tests.docs.pages import run_commands
from tests.payloads.support import LARGE, get_row, list_stored_objects, reload_result

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def test_large_input_is_stored_and_purged(load_examples):
    result = load_examples("how-to/payloads", 0).result
    drain()
    assert reload_result(result).return_value == 1_000_000
    advance_clock("31d")
    run_commands("how-to/payloads")
    assert get_row(result).input_payload.state == "PURGED" and reload_result(result).args == []


def test_payloads_on_s3(load_examples, s3, settings):
    page = load_examples("how-to/payloads", 1)
    options = page.STORAGES["payloads"]["OPTIONS"]
    options.update(settings.STORAGES["blobs"]["OPTIONS"] | options)
    bucket = s3.connection.create_bucket(Bucket=options["bucket_name"])
    settings.STORAGES, settings.DJANGO_RAY = page.STORAGES, page.DJANGO_RAY
    result = echo.enqueue(LARGE * 1000)
    assert reload_result(result).args == [LARGE * 1000] and not list_stored_objects(None)
    assert get_row(result).input_payload.location in {each.key for each in bucket.objects.all()}


def test_encryption(load_examples, settings, monkeypatch):
    monkeypatch.setenv("TASK_KEY", "k" * 43)
    settings.DJANGO_RAY = load_examples("how-to/payloads", 2).DJANGO_RAY
    result = echo.enqueue("a secret")
    assert "a secret" not in get_row(result).input and reload_result(result).args == ["a secret"]


def test_retention(load_examples, settings):
    page = load_examples("how-to/retention")
    settings.DJANGO_RAY = page.DJANGO_RAY
    page.ping.enqueue(), echo.enqueue()
    drain()
    advance_clock("2h")
    assert (retention.delete_by_task_retention(), page.purge_old_tasks()) == (1, 0)
    advance_clock("30d")
    assert page.purge_old_tasks() == 1
    echo.enqueue()
    drain()
    advance_clock("31d")
    run_commands("how-to/retention")
    assert not TaskExecution.objects.exists()


def test_checkpoints(load_examples):
    page, sent = load_examples("how-to/checkpoints"), []

    def send_page(number):
        sent.append(number)
        if sent == [0, 1, 2]:
            raise OSError("connection lost")

    page.send_page = send_page
    result = page.export.enqueue(4)
    drain(advance="1m")
    assert sent == [0, 1, 2, 2, 3] and get_row(result).metadata == '{"pages":4}'


def test_versions(load_examples):
    page = load_examples("how-to/versions")
    renamed, older = echo.enqueue(7), echo.enqueue(1.5)
    TaskExecution.objects.filter(pk=get_row(renamed).pk).update(name="shop.tasks.send_invoice")
    TaskExecution.objects.filter(pk=get_row(older).pk).update(name="billing.charge", version=3)
    drain(advance="16m", raise_errors=False)
    TaskExecution.objects.update(version=1)
    run_commands("how-to/versions")
    drain()
    assert page.invoice.get_result(renamed.id).return_value == "invoice 7"
    assert page.charge.get_result(older.id).return_value == "150 EUR"
