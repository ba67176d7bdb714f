"""Uniqueness, limits, admission and queue pauses."""

from django.db import models
from django.db.models import Q

from django_ray.models.base import ColumnGroup
from django_ray.models.fields import InstantField, define_foreign_key
from django_ray.states import Hold, State

__all__ = [
    "AdmissionRecord",
    "LimitLock",
    "LimitOverride",
    "LimitWakeup",
    "QueuePause",
    "RateLimitPermit",
]


class ControlColumns(ColumnGroup):
    """The task columns for unique keys, concurrency limits and rate limits."""

    unique_key = models.TextField(null=True)
    # NULL once the key is released. Otherwise 0, or for a debounced successor the id of its
    # predecessor.
    unique_slot = models.BigIntegerField(null=True)
    unique_for = models.FloatField(null=True)
    limit_key = models.TextField(null=True)
    concurrency_limit = models.IntegerField(null=True)
    rate_limit = models.TextField(null=True)

    INDEXES = [
        models.Index(
            name="django_ray_limited",
            fields=["limit_key", "-priority", "id"],
            condition=Q(hold=Hold.LIMITED),
        ),
        models.Index(
            name="django_ray_gated",
            fields=["limit_key", "hold", "id"],
            condition=Q(limit_key__isnull=False, finished_at=None),
        ),
        models.Index(
            name="django_ray_admitted",
            fields=["queue_name", "pool", "priority", "id"],
            condition=Q(limit_key__isnull=False, state=State.QUEUED, hold=Hold.NONE),
        ),
    ]
    CONSTRAINTS = [
        models.UniqueConstraint(
            name="django_ray_unique",
            fields=["name", "unique_key", "unique_slot"],
            condition=Q(unique_slot__isnull=False),
        )
    ]

    class Meta:
        abstract = True


class FlowColumns(ColumnGroup):
    """The task columns for fairness, order, rate costs and shared concurrency slots."""

    fairness_key = models.TextField(null=True)
    fairness_weight = models.FloatField(null=True)
    ordered = models.BooleanField(null=True)
    rate_cost = models.FloatField(null=True)
    # Set at admission. Claimed tasks with the same value run one after another, in one slot.
    slot = models.BigIntegerField(null=True)

    INDEXES = [
        models.Index(
            name="django_ray_fair_ready",
            fields=["queue_name", "pool", "-priority", "fairness_key", "id"],
            condition=Q(fairness_key__isnull=False, state=State.QUEUED, hold=Hold.NONE),
        ),
        models.Index(
            name="django_ray_fair_limited",
            fields=["limit_key", "-priority", "fairness_key", "id"],
            condition=Q(fairness_key__isnull=False, hold=Hold.LIMITED),
        ),
    ]

    class Meta:
        abstract = True


class LimitLock(models.Model):
    """The limits of one `limit_key`. Its row lock serializes admission by workers."""

    key = models.TextField(primary_key=True)
    concurrency_limit = models.IntegerField(null=True)
    rate_limit = models.TextField(null=True)
    set_by = models.BigIntegerField(db_default=0, help_text="The newest task to state them.")
    yields_to = define_foreign_key("django_ray.TaskExecution", null=True)
    is_yielding = models.BooleanField(null=True, help_text="It waits only for `yields_to`.")
    paused_until = InstantField(null=True)
    wake_at = InstantField(null=True, help_text="When time alone may free a slot.")

    class Meta:
        db_table = "django_ray_gate"
        indexes = [
            models.Index(
                name="django_ray_gate_timer", fields=["wake_at"], condition=Q(wake_at__isnull=False)
            ),
            models.Index(
                name="django_ray_gate_yielding",
                fields=["yields_to"],
                condition=Q(is_yielding__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return self.key


class LimitWakeup(models.Model):
    """A request to admit the tasks of a key. Insert-only, so an enqueue waits for no lock."""

    key = models.TextField()
    priority = models.SmallIntegerField()

    class Meta:
        db_table = "django_ray_limit_wakeup"
        default_permissions = ()
        indexes = [models.Index(name="django_ray_wakeup_order", fields=["-priority", "id"])]

    def __str__(self) -> str:
        return self.key


class LimitOverride(models.Model):
    """An operator's limits for one key, or for every key of a task or group."""

    key = models.TextField(primary_key=True)
    is_prefix = models.BooleanField(default=False, help_text="`key` names a task or group.")
    concurrency_limit = models.IntegerField(null=True)
    rate_limit = models.TextField(null=True)
    is_paused = models.BooleanField(default=False)
    expires_at = InstantField(null=True)

    class Meta:
        db_table = "django_ray_limit_override"
        default_permissions = ()

    def __str__(self) -> str:
        return self.key


class RateLimitPermit(models.Model):
    """A rate limit permit, which counts from admission until `period` after the start."""

    key = models.TextField()
    task = define_foreign_key("django_ray.TaskExecution")
    period = models.FloatField()
    cost = models.FloatField(null=True, help_text="The task's rate_cost, if it has one.")
    expires_at = InstantField(null=True)

    class Meta:
        db_table = "django_ray_permit"
        indexes = [
            models.Index(name="django_ray_permit_key", fields=["key", "expires_at"]),
            models.Index(name="django_ray_permit_task", fields=["task"]),
        ]

    def __str__(self) -> str:
        return f"{self.key} for task {self.task_id}"


class AdmissionRecord(models.Model):
    """One enqueue under ADMISSION's rate limit. Ids count them, so no counter row is locked."""

    at = InstantField()

    class Meta:
        db_table = "django_ray_ticket"

    def __str__(self) -> str:
        return f"AdmissionRecord {self.pk}"


class QueuePause(models.Model):
    """A paused queue, whose tasks workers do not claim."""

    queue_name = models.TextField(primary_key=True)
    paused_at = InstantField()

    class Meta:
        db_table = "django_ray_queue_pause"

    def __str__(self) -> str:
        return self.queue_name
