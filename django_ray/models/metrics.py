"""Counts of attempts, which outlive their tasks."""

from django.db import models

from django_ray.models.fields import InstantField, define_foreign_key

__all__ = ["AttemptCount", "Rollup", "WorkerRollup"]


class AttemptCount(models.Model):
    """The count of similar attempts in one bulk write. Insert-only, so workers never block."""

    at = InstantField()
    queue_name = models.TextField()
    name = models.TextField()
    worker = define_foreign_key("django_ray.Worker", null=True)
    ending = models.TextField()
    state = models.TextField(help_text="What the tasks became.")
    bucket = models.SmallIntegerField(help_text="They ran for at most 2**bucket milliseconds.")
    count = models.IntegerField()
    run_seconds = models.FloatField()
    wait_seconds = models.FloatField()

    class Meta:
        db_table = "django_ray_tally"

    def __str__(self) -> str:
        return f"{self.count} {self.ending} {self.name}"


class Rollup(models.Model):
    """Aggregated attempt counts for one minute, one hour or all time."""

    tier = models.SmallIntegerField()
    start = models.BigIntegerField(help_text="Seconds since the epoch.")
    queue_name = models.TextField()
    name = models.TextField(blank=True, help_text="Empty in tiers that sum a whole queue.")
    ending = models.TextField()
    state = models.TextField()
    bucket = models.SmallIntegerField()
    count = models.BigIntegerField()
    run_seconds = models.FloatField()
    wait_seconds = models.FloatField()

    class Meta:
        db_table = "django_ray_rollup"
        constraints = [
            models.UniqueConstraint(
                name="django_ray_rollup_key",
                fields=["tier", "start", "queue_name", "name", "ending", "state", "bucket"],
            )
        ]

    def __str__(self) -> str:
        return f"{self.count} {self.ending} {self.name or self.queue_name}"


class WorkerRollup(models.Model):
    """One worker's attempt counts. A reset records the totals, so it cannot race aggregation."""

    worker_id = models.BigIntegerField(primary_key=True)
    succeeded = models.BigIntegerField(db_default=0)
    failed = models.BigIntegerField(db_default=0)
    succeeded_at_reset = models.BigIntegerField(db_default=0)
    failed_at_reset = models.BigIntegerField(db_default=0)

    class Meta:
        db_table = "django_ray_worker_rollup"

    def __str__(self) -> str:
        return f"Counts of worker {self.worker_id}"
