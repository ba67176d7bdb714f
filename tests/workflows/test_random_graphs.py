import os
import random
import signal

import pytest

from django_ray.models import TaskExecution
from django_ray.operations import runs
from django_ray.queue import complete, transitions
from django_ray.runtime import outcomes
from django_ray.states import Ending
from django_ray.testing import advance_clock
from django_ray.workflows import queue_hooks
from django_ray.workflows.progress import publishing
from tests.support.waiting import wait_until
from tests.workflows import random_graphs
from tests.workflows.helpers import claim_tasks, run_attempts

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 10)))
FAULT_ROUNDS, MAX_ROUNDS = 60, 1000


def build_lost_outcomes(claims):
    return [
        (c, outcomes.build_lost_outcome(c, Ending.WORKER_LOST, "gone", alone=False)[0])
        for c in claims
    ]


@pytest.mark.django_db
@pytest.mark.parametrize("seed", SEEDS)
def test_result_matches_interpreter_under_faults(seed, monkeypatch):
    monkeypatch.setattr(queue_hooks, "ROUNDS_BEFORE_SKIPPING_AHEAD", 1 + seed % 3)
    rng, run = random.Random(seed), random_graphs.start_run(seed)
    held, late = [], []
    for round_index in range(MAX_ROUNDS):
        injects_faults = round_index < FAULT_ROUNDS
        held += claim_tasks(rng.randint(1, 4))
        rng.shuffle(held)
        selected, held = held[:3], held[3:]
        random_value = rng.random() if injects_faults else 1
        if random_value < 0.15:
            random_graphs.apply_random_operation(run.id, rng)
        if rng.random() < 0.15 and injects_faults:
            # Their worker is declared dead, but continues to run them.
            complete.complete_claims(build_lost_outcomes(selected))
            late += selected
        else:
            complete.complete_claims(run_attempts(selected))
        if late and rng.random() < 0.3:
            complete.complete_claims(run_attempts([late.pop()]))
        advance_clock(0.3)
        transitions.promote_due_tasks(), transitions.expire_overdue_tasks()
        if rng.random() < 0.2:
            publishing.publish_progress()
        assert runs.count_stranded() == 0
        if (not selected or rng.random() < 0.2) and random_graphs.recover_run(run.id, rng):
            break
    random_graphs.verify_run(run.id)


def test_graphs_survive_workers_that_are_killed(start_worker):
    def start_sync_worker():
        return start_worker("--sync", LEASE=2, TASK_MODULES=[random_graphs.__name__])

    rng = random.Random(5)
    workers = [start_sync_worker().ready(), start_sync_worker().ready()]
    started = [random_graphs.start_run(seed, seconds=0.01).id for seed in range(100, 106)]
    finished = TaskExecution.objects.filter(state="SUCCEEDED")

    def recover_all():
        return all([random_graphs.recover_run(run_id, rng) for run_id in started])  # noqa: C419

    for target_count in (10, 25):
        wait_until(lambda: recover_all() or finished.count() >= target_count)  # noqa: B023
        for run_id in started:
            random_graphs.apply_random_operation(run_id, rng)
        workers.pop(0).send(signal.SIGKILL, group=True)
        workers.append(start_sync_worker())
    wait_until(recover_all, timeout=120)
    for run_id in started:
        random_graphs.verify_run(run_id)
    assert not any("was stranded" in worker.output for worker in workers)
