"""Schedules, and the task columns that link a task to its schedule."""

from django.db import models
from django.db.models import Q

from django_ray.models.base import ColumnGroup
from django_ray.models.fields import InstantField, define_foreign_key

__all__ = ["Schedule"]


class ScheduleColumns(ColumnGroup):
    """The schedule that enqueued a task, and the scheduled time."""

    schedule_name = models.TextField(null=True)
    scheduled_for = InstantField(null=True)

    class Meta:
        abstract = True


class Schedule(models.Model):
    """A task that is enqueued at set times. Change it through `django_ray.operations`."""

    name = models.TextField(unique=True)
    task_name = models.TextField()
    backend = models.TextField(default="default")
    queue_name = models.TextField(default="default")
    priority = models.SmallIntegerField(default=0)
    options = models.TextField(null=True, help_text="Per-call options.")
    input = models.TextField(null=True, help_text="[args, kwargs]")
    input_payload = define_foreign_key("django_ray.TaskInputPayload", null=True)
    cron = models.TextField(null=True)
    every = models.FloatField(null=True, help_text="Seconds.")
    timezone = models.TextField()
    overlap = models.BooleanField(default=False, help_text="May fire before its last task ends.")
    catch_up = models.IntegerField(default=1, help_text="Missed slots that fire after an outage.")

    # A schedule from code is fired only by workers whose own definition has this fingerprint.
    fingerprint = models.TextField(null=True)
    superseded = models.JSONField(default=list, help_text="Its earlier fingerprints.")
    seen_at = InstantField(null=True, help_text="When a worker last vouched for the fingerprint.")

    paused = models.BooleanField(default=False)
    starts_at = InstantField(help_text="Intervals count from here.")
    next_run_at = InstantField(null=True, help_text="Null while it is paused or retired.")
    owed_until = InstantField(
        null=True, help_text="Slots up to here wait for the last task; later ones are skipped."
    )
    last_run_at = InstantField(null=True)
    last_task = define_foreign_key("django_ray.TaskExecution", null=True)
    skipped = models.IntegerField(default=0, help_text="Times that its last task was in the way.")
    error = models.TextField(null=True, help_text="Why it could not fire, until it does.")
    failed_at = InstantField(null=True)

    class Meta:
        db_table = "django_ray_schedule"
        indexes = [models.Index(name="django_ray_schedule_due", fields=["next_run_at"])]
        constraints = [
            models.CheckConstraint(
                name="django_ray_schedule_timing",
                condition=Q(cron=None, every__isnull=False) | Q(cron__isnull=False, every=None),
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def is_declared(self) -> bool:
        """Whether it is defined by a `schedule()` call in code."""
        return self.fingerprint is not None
