"""Periodic jobs that expire tasks, apply cancel requests and delete unused limit rows."""

from math import inf

from django_ray.queue import admission, limits, transitions
from django_ray.utils import clock
from django_ray.worker.periodic_jobs import PeriodicJob

JOBS = [
    PeriodicJob(
        "expire",
        0.2,
        transitions.expire_overdue_tasks,
        lambda snapshot: (snapshot.next_expiry or inf) <= clock.now(),
    ),
    PeriodicJob(
        "cancel requests",
        0.2,
        transitions.apply_cancel_requests,
        lambda snapshot: snapshot.has_cancel_requests,
    ),
    PeriodicJob("limit cleanup", 60, limits.delete_expired_records),
    PeriodicJob("admission cleanup", 60, admission.delete_expired_records),
]
