"""An operation inside a user's open transaction leaves no lock that a worker waits for."""

import pytest
from django.db import connection, transaction

from django_ray import operations, with_options
from django_ray.models import Worker, WorkerRollup
from django_ray.queue import claim, complete, workers
from django_ray.testing import advance_clock, drain
from django_ray.worker.maintenance import PERIODIC_JOBS
from django_ray.worker.periodic_jobs import retention
from tests.app.tasks import echo, fail
from tests.payloads.conftest import configure, files, small_rows, use_storage  # noqa: F401
from tests.payloads.flows import thrice
from tests.payloads.support import (
    LARGE,
    open_transaction,
    reload_result,
    run_and_roll_back,
    run_attempt,
)

pytestmark = pytest.mark.django_db(transaction=True)

OPERATIONS = {
    "drain_worker": operations.drain_worker,
    "restart_worker": operations.restart_worker,
    "reset_worker": operations.reset_worker,
    "reset_worker_counts": operations.reset_worker_counts,
    "pause_queue": lambda _: operations.pause_queue("default"),
    "resume_queue": lambda _: operations.resume_queue("mail"),
    "purge": lambda _: operations.purge(0),
    "purge_inputs": lambda _: operations.purge_inputs(0, delete=True),
    "purge_dead_letters": lambda _: operations.purge_dead_letters(),
    "purge_locks": lambda _: operations.purge_locks(),
    "retry_tasks": lambda _: operations.retry_tasks(),
    "reset_admission": lambda _: operations.reset_admission(),
}


def send_heartbeat(worker_id):
    (identity,) = Worker.objects.filter(pk=worker_id).values("id", "hostname", "pid")
    return workers.send_heartbeat(identity, "RUNNING", None, None, dies_with_session=False)


@pytest.mark.postgres
@pytest.mark.usefixtures("small_rows")
@pytest.mark.parametrize("name", OPERATIONS)
def test_heartbeat_claims_and_maintenance_do_not_wait(add_worker, settings, name):
    settings.DJANGO_RAY |= {"RETENTION": "1h", "ADMISSION": {"rate_limit": "1000/d"}}
    worker_id, ended_id = add_worker(), add_worker()
    workers.mark_stopped(ended_id)
    operations.pause_queue("mail")
    (
        fail.enqueue(),
        thrice.enqueue(LARGE),
        with_options(echo, unique_key="k", unique_for="9d").enqueue(),
    )
    drain(raise_errors=False)
    with_options(echo, unique_key="deferred", debounce="1h").using(queue_name="mail").enqueue()
    advance_clock("8d")
    echo.enqueue()
    with open_transaction(lambda: OPERATIONS[name](worker_id)), connection.cursor() as cursor:
        cursor.execute("SET lock_timeout = '2s'")
        try:
            assert send_heartbeat(worker_id)
            (claimed,) = claim.claim_tasks(worker_id, ["default"], "", claim.ClaimCapacity(1, 1))
            complete.complete_claims([(claimed, run_attempt(claimed))])
            for run in (*(each.run for each in PERIODIC_JOBS), retention.RetentionCleanup()):
                run()
        finally:
            cursor.execute("RESET lock_timeout")


def test_command_and_a_reset_take_effect_at_commit(add_worker):
    worker_id = add_worker()
    WorkerRollup.objects.create(worker_id=worker_id, succeeded=3)

    def operate():
        assert operations.drain_worker(worker_id) and operations.reset_worker(worker_id)

    run_and_roll_back(operate)
    assert (Worker.objects.get().command, WorkerRollup.objects.get().succeeded_at_reset) == (
        None,
        0,
    )
    with transaction.atomic():
        operate()
    assert (send_heartbeat(worker_id).command, WorkerRollup.objects.get().succeeded_at_reset) == (
        "drain",
        3,
    )


@pytest.mark.usefixtures("files")
def test_purging_inputs_deletes_no_object_before_the_commit():
    result = fail.enqueue(LARGE)
    drain(raise_errors=False)
    run_and_roll_back(lambda: operations.purge_inputs(0, delete=True))
    assert reload_result(result).args == [LARGE]


def test_reencrypt_is_rejected_inside_a_transaction(settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["key-" * 8]}
    with transaction.atomic(), pytest.raises(operations.OperationError, match="transaction"):
        operations.reencrypt()
