"""What retention, purging and encryption do with workflow runs."""

import pytest
from django.apps import apps

from django_ray import operations, send_signal
from django_ray.models import TaskExecution
from django_ray.operations.runs import retry_run
from django_ray.payloads import encryption
from django_ray.queue import complete, transitions
from django_ray.retention import task_retention
from django_ray.testing import advance_clock, drain
from django_ray.worker.periodic_jobs.retention import delete_unreferenced_payloads
from tests.payloads import flows
from tests.payloads.support import (
    LARGE,
    claim_one,
    dump_stored_data,
    get_pk,
    reload_result,
    run_attempt,
    run_cleanup,
)

pytestmark = pytest.mark.django_db


def tables_with_rows():
    models = apps.get_app_config("django_ray").get_models()
    ours = (m for m in models if m.__name__.startswith(("Task", "Workflow", "Payload")))
    return {model.__name__ for model in ours if model._default_manager.exists()}


def test_finished_steps_stay_with_their_inputs_while_run_waits(small_rows, configure):
    configure(RETENTION=0)
    run = flows.approved.start(LARGE)
    drain()
    steps = list(TaskExecution.objects.values_list("pk", flat=True))
    run_cleanup("400d")
    assert not operations.purge(0) and not operations.delete_tasks(steps)
    assert operations.purge_inputs(0, delete=True).eligible == 0
    send_signal(run.id, "approval", "yes")
    drain()
    assert reload_result(run).return_value == [[LARGE] * 3, "yes"]


@pytest.mark.parametrize("how", ["cleanup", "purge"])
def test_finished_run_is_deleted_completely(small_rows, configure, monkeypatch, how):
    configure(RETENTION="1d")
    monkeypatch.setattr(task_retention, "SCAN_WINDOW_ROWS", 3)
    for _ in range(2):
        run = flows.approved.start(LARGE)
        send_signal(run.id, "approval", LARGE)
        send_signal(run.id, "approval", LARGE * 2)
    drain()
    assert {"TaskInputPayload", "WorkflowRun"} < tables_with_rows()
    advance_clock("2d")
    if how == "purge":
        assert operations.purge("1d").count == 2
    run_cleanup() if how == "cleanup" else delete_unreferenced_payloads()
    assert not tables_with_rows()


def test_cleanup_waits_for_steps_longer_retention(configure):
    configure(RETENTION="1d")
    run = flows.audited.start()
    run_cleanup()
    run_cleanup("6d")
    assert reload_result(run).return_value == "kept"
    run_cleanup("2d")
    assert not TaskExecution.objects.exists()


def test_run_with_purged_step_cannot_be_retried(small_rows):
    run = flows.doomed.start()
    drain(raise_errors=False)
    assert operations.purge_inputs(0, delete=True).purged
    with pytest.raises(operations.OperationError, match=r"input.* was purged"):
        operations.retry_task(run.id)
    with pytest.raises(operations.OperationError, match=r"input.* was purged"):
        retry_run(get_pk(run))


def test_run_stores_no_plaintext_and_survives_rotation(small_rows, configure):
    old, new = "old-" * 8, "new-" * 8
    configure(ENCRYPTION_KEYS=[old])
    waiting = {value: flows.approved.start(value) for value in ("patient 4711", LARGE)}
    drain()
    unstarted = {value: flows.approved.start(value) for value in waiting}
    for value, run in unstarted.items():
        send_signal(run.id, "approval", value)
    configure(ENCRYPTION_KEYS=[new, old])
    assert operations.reencrypt()
    configure(ENCRYPTION_KEYS=[new])
    for value, run in waiting.items():
        send_signal(run.id, "approval", value)
    drain()
    for value, run in (*waiting.items(), *unstarted.items()):
        assert reload_result(run).return_value == [[value] * 3, value]
    stored = dump_stored_data()
    assert "patient" not in stored and LARGE[:20] not in stored
    assert encryption.EncryptionKey(old).id not in stored


@pytest.mark.parametrize("value", ["small", LARGE], ids=["small", "large"])
def test_workers_that_lack_key_delay_run_and_do_not_fail_it(small_rows, configure, value):
    """Every task meets a worker without the key first, and has its outcome stored by one."""
    key = ["new-" * 8]
    configure(ENCRYPTION_KEYS=key)
    run = flows.approved.start(value)
    send_signal(run.id, "approval", "yes")
    for _ in range(40):
        configure(ENCRYPTION_KEYS=[])
        drain()
        advance_clock("2m")
        transitions.promote_due_tasks()
        configure(ENCRYPTION_KEYS=key)
        if reload_result(run).is_finished:
            break
        claim = claim_one()
        outcome = run_attempt(claim)
        configure(ENCRYPTION_KEYS=[])
        complete.complete_claims([(claim, outcome)])
        configure(ENCRYPTION_KEYS=key)
    assert reload_result(run).return_value == [[value] * 3, "yes"]
