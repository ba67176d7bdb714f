"""Reclaims the tasks of dead workers. Every worker does this, and it is safe to do concurrently."""

import logging
from collections.abc import Collection

from django_ray import db
from django_ray.db import runner_sessions
from django_ray.executors import ray_jobs
from django_ray.executors.base import Executor
from django_ray.queue import workers
from django_ray.queue.claim import find_exclusive
from django_ray.runtime import lost_attempts
from django_ray.runtime.outcome_store import store_outcomes
from django_ray.states import Ending, WorkerState
from django_ray.worker.worker_config import WorkerConfig

logger = logging.getLogger("django_ray")

# Bounds one call, so that the tasks of many dead workers are recovered in steps, between claims.
RECLAIM_BATCH_SIZE = 1000


def recover_tasks(
    peers: list[workers.Peer], worker_id: int, config: WorkerConfig, executor: Executor
) -> int:
    """Declare overdue `peers` dead, and reclaim or adopt their tasks. Return the task count."""
    task_count = 0
    for peer in peers:
        if task_count >= RECLAIM_BATCH_SIZE:
            break
        if peer.state not in (WorkerState.DEAD, WorkerState.STOPPED):
            if not (peer.is_overdue and workers.declare_dead(peer.id)):
                continue
            logger.warning("Worker %s is dead. Its tasks will be recovered.", peer.id)
        if peer.mode != ray_jobs.MODE:
            task_count += _reclaim_tasks(peer, RECLAIM_BATCH_SIZE - task_count)
        elif executor.outlives_worker and peer.address == executor.address:
            adopted = workers.adopt_claims(peer.id, worker_id, config.queues)
            executor.adopt_claims(adopted)
            task_count += len(adopted)
        workers.mark_reclaimed_if_empty(peer.id)
    return task_count


def release_orphaned_claims(
    worker_id: int, active_ids: Collection[int], executor: Executor
) -> None:
    """Requeue or adopt the tasks that this worker owns in the database but is not running.

    They exist when a claim commits and its response is lost.
    """
    if orphaned_claims := workers.lock_owned_claims(
        worker_id, RECLAIM_BATCH_SIZE * 10, besides=active_ids
    ):
        if executor.outlives_worker:
            executor.adopt_claims(orphaned_claims, may_be_unsent=True)
        else:
            store_outcomes([(claim, claim.build_unstarted_outcome()) for claim in orphaned_claims])


def _reclaim_tasks(dead_worker: workers.Peer, limit: int) -> int:
    claims = workers.lock_owned_claims(dead_worker.id, limit)
    if not dead_worker.is_fenced:
        exclusive_indexes = {*find_exclusive(claims)}
        claims = [claim for index, claim in enumerate(claims) if index not in exclusive_indexes]
    # Its runners' statements may outlive them, and may hold their rows' locks.
    if runner_sessions.terminate_sessions(
        runner_sessions.get_worker_prefix(dead_worker.id), db.get_connection()
    ):
        return 0
    cause = f"Its worker ({dead_worker.id}) died or was cut off from the database."
    completed = [
        (
            claim,
            lost_attempts.finish_lost_attempt(claim, Ending.WORKER_LOST, cause, None, alone=False),
        )
        for claim in claims
    ]
    # Tasks whose rows are locked stay with the dead worker until the next call.
    return len(completed) - len(store_outcomes(completed))
