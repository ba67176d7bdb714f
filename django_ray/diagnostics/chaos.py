"""Injects real faults into this deployment's workers.

Commands are sent through the database, so they reach a worker on any host.
"""

import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from django.db import Error

from django_ray import db, states
from django_ray.diagnostics import probes
from django_ray.exceptions import AdmissionRejected
from django_ray.operations.base import OperationError, find_task, format_count, record_action
from django_ray.operations.task_queries import list_tasks
from django_ray.operations.tasks import cancel
from django_ray.operations.workers import WorkerInfo, find_workers, list_workers
from django_ray.queue import commands
from django_ray.queue.enqueue import enqueue_rows
from django_ray.tasks import declarations, row_factory
from django_ray.utils import clock
from django_ray.utils.task_types import AnyTask

SEED_TIMEOUT_SECONDS = 60.0
MAX_SEED_TASKS = 20
MAX_WATCHED_TASKS = 20


@dataclass(frozen=True)
class InjectedFault:
    """The description of a fault that has been injected."""

    message: str
    #: The ids of the affected tasks and workers, for `--watch`.
    tasks: list[str] = field(default_factory=list)
    workers: list[int] = field(default_factory=list)


def kill_worker(name: str | None, seed_seconds: float | None) -> InjectedFault:
    """Tell worker `name`, or a random one, to SIGKILL itself.

    With `seed_seconds`, the worker is first given a task that runs for that long.
    """
    candidates = _find_targets(name)
    target = _seed_worker(candidates, seed_seconds) if seed_seconds else random.choice(candidates)
    tasks = _list_claimed_ids(target)
    commands.send_worker_command(target.row.pk, "kill")
    record_action("chaos worker-kill", str(target.row))
    return InjectedFault(f"told worker {target.row} to SIGKILL itself", tasks, [target.row.pk])


def partition_workers(name: str | None, seconds: float) -> InjectedFault:
    """Disconnect worker `name`, or all workers, from the database for `seconds`."""
    targets = _find_targets(name)
    tasks = [task for target in targets for task in _list_claimed_ids(target)]
    for target in targets:
        commands.send_worker_command(target.row.pk, f"partition:{seconds}")
        record_action("chaos network-partition", str(target.row))
    message = f"cut {format_count(len(targets), 'worker')} off from the database for {seconds:g} s"
    return InjectedFault(message, tasks[:MAX_WATCHED_TASKS], [target.row.pk for target in targets])


def run_load_spike(rate: int, seconds: float, progress: Callable[[float], None]) -> InjectedFault:
    """Enqueue `rate` empty tasks per second for `seconds`, subject to ADMISSION as in a view."""
    task = _route_task(probes.empty_probe, _find_targets(None))
    counts, last_ids = Counter[str](), []
    start = time.monotonic()
    for index in range(max(1, round(rate * seconds))):
        # An enqueue that is behind schedule runs immediately, but never after `seconds`.
        if index and time.monotonic() - start > seconds:
            break
        time.sleep(max(0, start + index / rate - time.monotonic()))
        try:
            last_ids = [task.enqueue().id]
            counts["accepted"] += 1
        except AdmissionRejected:
            counts["rejected"] += 1
        except Error:
            counts["errored"] += 1
            db.disconnect()
        progress(index + 1)
    actual_rate = counts.total() / max(seconds, time.monotonic() - start)
    record_action("chaos load-spike", task.queue_name, count=counts.total())
    summary = ", ".join(
        f"{outcome} {counts[outcome]}" for outcome in ("accepted", "rejected", "errored")
    )
    return InjectedFault(
        f"{summary} ({actual_rate:.0f} a second on queue {task.queue_name})", last_ids
    )


def enqueue_corrupt_task() -> InjectedFault:
    """Enqueue a task whose stored input is truncated."""
    task = _route_task(probes.empty_probe, _find_targets(None))
    row = row_factory.get_factory(task).build_row((), {}, clock.now())
    (stored,) = enqueue_rows([{**row, "input": row["input"][:-2]}])
    record_action("chaos task-corrupt", stored.public_id, task=stored.pk)
    message = f"enqueued task {stored.public_id} with a damaged input; expect reason `integrity`"
    return InjectedFault(message, [stored.public_id])


def enqueue_slow_task(seconds: float, timeout: float) -> InjectedFault:
    """Enqueue a task that sleeps for `seconds`, with a shorter `timeout`."""
    if timeout >= seconds:
        raise OperationError(
            f"--timeout ({timeout:g} s) must be less than --duration ({seconds:g} s)."
        )
    if not (ray_workers := [info for info in _find_targets(None) if info.row.mode != "sync"]):
        raise OperationError("A --sync worker cannot enforce a timeout; start one on Ray.")
    task = declarations.with_options(_route_task(probes.slow_probe, ray_workers), timeout=timeout)
    task_id = _enqueue_slow_probe(task, seconds)
    record_action("chaos slow-task", task_id, task=find_task(task_id).pk)
    message = f"enqueued task {task_id}, which sleeps {seconds:g} s with a timeout of {timeout:g} s"
    return InjectedFault(message, [task_id])


def _find_targets(name: str | None) -> list[WorkerInfo]:
    named_pks = None if name is None else {row.pk for row in find_workers(name)}
    workers = [
        info
        for info in list_workers()
        if info.takes_work
        and (info.row.queues != [] if named_pks is None else info.row.pk in named_pks)
    ]
    if not workers:
        raise OperationError(
            f"Worker {name!r} is not running." if named_pks else "No worker is running."
        )
    return workers


def _route_task(task: AnyTask, workers: list[WorkerInfo]) -> AnyTask:
    """Return `task` routed to a queue that one of `workers` serves."""
    for info in workers:
        for backend in probes.get_backends():
            for queue in info.row.queues or sorted(backend.queues) or ["default"]:
                if not backend.queues or queue in backend.queues:
                    return task.using(backend=backend.alias, queue_name=queue)
    raise OperationError("No worker serves a queue that TASKS allows.")


def _enqueue_slow_probe(task: AnyTask, seconds: float) -> str:
    return enqueue_rows([row_factory.get_factory(task).build_row([seconds], {}, clock.now())])[
        0
    ].public_id


def _seed_worker(candidates: list[WorkerInfo], seconds: float) -> WorkerInfo:
    """Enqueue slow tasks until one of `candidates` claims one, and return that worker."""
    task = declarations.with_options(_route_task(probes.slow_probe, candidates), prefetch=False)
    deadline = time.monotonic() + SEED_TIMEOUT_SECONDS
    unclaimed_ids: list[str] = []
    try:
        while len(unclaimed_ids) < MAX_SEED_TASKS and time.monotonic() < deadline:
            unclaimed_ids.append(_enqueue_slow_probe(task, seconds))
            while (
                row := find_task(unclaimed_ids[-1])
            ).worker_id is None and time.monotonic() < deadline:
                time.sleep(0.05)
            for info in candidates:
                if info.row.pk == row.worker_id and row.state in states.CLAIMED_STATES:
                    unclaimed_ids.pop()
                    return info
    finally:
        for task_id in unclaimed_ids:
            cancel(task_id, note="a seed for chaos that its victim did not claim")
    raise OperationError("The worker did not claim the seeded task, so it was not killed.")


def _list_claimed_ids(worker: WorkerInfo) -> list[str]:
    return [
        row.public_id for row in list_tasks(worker=worker.row.pk, limit=MAX_WATCHED_TASKS).items
    ]
