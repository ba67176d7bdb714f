"""The table of worker processes."""

from django.db import models
from django.db.models import Q

from django_ray import states
from django_ray.models.fields import InstantField
from django_ray.states import WorkerState


class Worker(models.Model):
    """One `django_ray_worker` process. Its timestamps come from the database's clock."""

    hostname = models.TextField()
    pid = models.IntegerField()
    mode = models.TextField(help_text="local, cluster, job-api or sync.")
    address = models.TextField(blank=True, help_text="The cluster, without credentials.")
    queues = models.JSONField(null=True, help_text="Null for all queues.")
    concurrency = models.IntegerField()
    versions = models.JSONField(default=dict)
    lease = models.FloatField()

    state = models.TextField(choices=states.get_choices(WorkerState), default=WorkerState.RUNNING)
    command = models.TextField(null=True, help_text="An operator's request: drain or restart.")
    status = models.TextField(null=True, help_text="JSON: its runners, and Ray as it sees it.")
    wants = models.TextField(null=True, help_text="Ray resources that it waits for.")
    # Set only if the end of this PostgreSQL session proves that the worker's tasks have stopped.
    session_pid = models.IntegerField(null=True)
    started_at = InstantField()
    heartbeat_at = InstantField()
    stopped_at = InstantField(null=True)
    reclaimed = models.BooleanField(default=False, help_text="It has ended and owns no task.")

    class Meta:
        db_table = "django_ray_worker"
        indexes = [
            models.Index(name="django_ray_worker_open", fields=["id"], condition=Q(reclaimed=False))
        ]

    def __str__(self) -> str:
        return f"{self.pk} ({self.hostname}:{self.pid})"

    def serves_queue(self, queue_name: str) -> bool:
        """Return whether this worker claims tasks from `queue_name`."""
        return self.queues is None or queue_name in self.queues
