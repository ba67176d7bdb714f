"""Operators' instructions to workers: paused queues, and commands to one worker."""

from django_ray import db, states
from django_ray.db import commits, notifications
from django_ray.models import QueuePause, Worker
from django_ray.utils import clock


def pause_queue(name: str) -> bool:
    """Stop claims from a queue. Return False if it is already paused."""
    with db.atomic():
        defaults = {"paused_at": clock.now_datetime()}
        return db.get_queryset(QueuePause).get_or_create(defaults, queue_name=name)[1]


def resume_queue(name: str) -> bool:
    """Allow claims from a queue again. Return False if it was not paused."""
    deleted, _ = db.get_queryset(QueuePause).filter(queue_name=name).delete()
    notifications.notify_queue_changed()
    return bool(deleted)


def send_worker_command(worker_id: int, name: str) -> bool:
    """Send a command. Return False if the worker has ended or already has this command.

    The row is written after the caller's commit, because each heartbeat needs its lock.
    """
    alive = db.get_queryset(Worker).filter(pk=worker_id, state__in=states.LIVE_WORKER_STATES)
    if not alive.exclude(command=name).exists():
        return False

    def write_command() -> None:
        alive.update(command=name)
        notifications.notify_command()

    commits.run_after_commit(write_command)
    return True
