import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from django.db import connection

from django_ray.models import TaskAttempt, TaskExecution
from django_ray.queue import claim, complete, limits, transitions, workers
from django_ray.runtime import outcomes
from django_ray.states import Ending, State
from django_ray.utils import clock
from tests.support.processes import Process, build_environment


def get_row(result):
    return TaskExecution.objects.get(pk=result.id.partition("-")[0])


def get_return_value(result):
    result.refresh()
    return result.return_value


def set_clock(moment):
    clock.offset += datetime.fromisoformat(moment).timestamp() - clock.now()


def claim_tasks(most=100, queues=("default",), worker=1):
    """Claim as a worker with `most` free runners would."""
    transitions.promote_due_tasks()
    limits.admit_tasks()
    return claim.claim_tasks(worker, queues, "", claim.ClaimCapacity(most, most))


def complete_claims(*claims):
    now = clock.now()
    details = {"ending": Ending.SUCCEEDED, "result": "null", "started": now, "finished": now}
    complete.complete_claims(
        [(each, each.build_outcome(State.SUCCEEDED, **details)) for each in claims]
    )


def run_in_processes(code, count, directory, **config):
    """Run `code` in `count` processes that start it simultaneously, and return their output."""
    program = f"""
import django
django.setup()
from django.db import connection, transaction
from django_ray import call, enqueue_many
from tests.queue.tasks import *
from tests.support.waiting import wait_for_file
connection.ensure_connection()
print("waiting")
wait_for_file({str(directory / "go")!r})
{code}"""
    processes = [
        Process([sys.executable, "-c", program], build_environment(**config)) for _ in range(count)
    ]
    try:
        for process in processes:
            process.wait_for_output("waiting")
        (directory / "go").touch()
        for process in processes:
            assert process.wait() == 0, process.output
        return [process.output.split()[1:] for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_on_other_connection(func):
    """Call `func` on another connection, and fail if it blocks."""

    def run():
        try:
            return func()
        finally:
            connection.close()

    pool = ThreadPoolExecutor(1)
    future = pool.submit(run)
    pool.shutdown(wait=False)
    return future.result(30)


def get_first_arguments(claims):
    return [json.loads(claim.input)[0][0] for claim in claims]


def list_started_arguments():
    """Return the arguments of each attempt, in the order of their starts."""
    inputs = TaskAttempt.objects.order_by("started_at").values_list("task__input", flat=True)
    return [json.loads(text)[0] for text in inputs]


def recover_worker(worker=1):
    """Recover a worker's tasks from their rows, as its peers do."""
    owned = workers.lock_owned_claims(worker, 1000)
    complete.complete_claims(
        [(c, outcomes.build_lost_outcome(c, Ending.WORKER_LOST, "", alone=False)[0]) for c in owned]
    )
