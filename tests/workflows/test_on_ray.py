import pytest
from django.db import transaction

from django_ray import send_signal, wait_result
from django_ray.operations import find_task, progress, runs
from tests.support.waiting import wait_until
from tests.workflows import tasks
from tests.workflows.helpers import get_notes, run_audit


@pytest.mark.once
def test_runs_on_a_real_worker(start_worker, create_latch):
    start_worker("--local", "--concurrency=2", CANCEL_GRACE=0.2).ready()
    assert wait_result(tasks.squares.start(500), 60).return_value == sum(n * n for n in range(500))
    assert wait_result(tasks.nested.start(2), 60).return_value == "bottom"

    slow = tasks.gated.start(create_latch().path)
    (reporting_node,) = wait_until(
        lambda: [node for node in progress.nodes(slow.id, state="RUNNING").items if node.progress]
    )
    assert reporting_node.progress == {"current": 3, "total": 10, "message": "halfway"}
    runs.cancel_run(slow.id)
    wait_result(slow, 60)
    assert (find_task(slow.id).state, get_notes()[-2:]) == ("CANCELLED", ["first", "undo first"])
    assert {report["status"] for report in run_audit("--all")} == {"ok"}


@pytest.mark.postgres
def test_signal_in_open_transaction_does_not_block_steps(start_worker, create_latch):
    start_worker("--sync").ready()
    held = create_latch()
    run = tasks.gated_and_signalled.start(held.path)
    held.wait_for_starts()
    with transaction.atomic():
        send_signal(run.id, "go", "heard")
        held.open()
        wait_until(lambda: get_notes() == ["released"])
    assert wait_result(run, 60).return_value == ["released", "heard"]
