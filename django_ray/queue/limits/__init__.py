"""Concurrency limits, rate limits and order.

A limited task is held out of the ready index until `keys` admits it to a slot. A slot is not a
separate record: ready and claimed tasks occupy them, so a crash cannot leak one. Tasks on a queue
that no worker claims from are not admitted, and return their slot if another task needs it.

Workers claim the oldest ready task, so a key with a large backlog could starve other keys' newer
tasks. A key therefore yields: it is not admitted again until the tasks that were ready in its last
round are claimed.
"""

from django_ray.queue.limits.capacity import MAX_READY_PER_KEY
from django_ray.queue.limits.cleanup import delete_expired_records
from django_ray.queue.limits.keys import AdmitResult, admit_tasks, admit_woken_tasks
from django_ray.queue.limits.overrides import pause_keys
from django_ray.queue.limits.permits import spend_permits
from django_ray.queue.limits.queues import (
    get_next_queue_permit_time,
    is_limited,
    lock_queues,
    record_claims,
)
from django_ray.queue.limits.wakeups import wake_keys

__all__ = [
    "MAX_READY_PER_KEY",
    "AdmitResult",
    "admit_tasks",
    "admit_woken_tasks",
    "delete_expired_records",
    "get_next_queue_permit_time",
    "is_limited",
    "lock_queues",
    "pause_keys",
    "record_claims",
    "spend_permits",
    "wake_keys",
]
