"""The task columns for workflows, and the signals, stop requests and events of a run."""

from django.db import models
from django.db.models import Q

from django_ray import states
from django_ray.models.base import ColumnGroup
from django_ray.models.fields import InstantField, define_foreign_key
from django_ray.models.progress import (
    WorkflowManifest,
    WorkflowManifestPage,
    WorkflowNodeDetail,
    WorkflowRun,
)
from django_ray.states import Kind, Phase, State

__all__ = [
    "WorkflowEvent",
    "WorkflowManifest",
    "WorkflowManifestPage",
    "WorkflowNodeDetail",
    "WorkflowRun",
    "WorkflowSignal",
    "WorkflowSignalKey",
    "WorkflowStop",
]


class StepColumns(ColumnGroup):
    """The task columns for workflows. A run's children (`members`) are nodes, a fan-out's items."""

    kind = models.TextField(choices=states.get_choices(Kind), null=True)
    parent = define_foreign_key("django_ray.TaskExecution", null=True)
    root = define_foreign_key("django_ray.TaskExecution", null=True)
    node = models.TextField(null=True)
    # The index among its siblings. Negative for a compensation. NULL for a system task, and for a
    # row that a retry has replaced.
    position = models.IntegerField(null=True)
    plan = models.TextField(null=True)
    phase = models.TextField(choices=states.get_choices(Phase), null=True)
    blockers = models.IntegerField(null=True, help_text="Nodes that it still waits for.")
    unlocks = models.TextField(null=True, help_text="The positions of nodes that wait for it.")

    members = models.IntegerField(null=True, help_text="Null until it is laid out or expanded.")
    remaining = models.IntegerField(null=True, help_text="Members that have not ended.")
    failures = models.IntegerField(null=True, help_text="Members that ended badly.")
    released = models.IntegerField(null=True, help_text="The position of the next item to start.")
    paused = models.BooleanField(null=True)
    cause = define_foreign_key("django_ray.TaskExecution", null=True)

    run_uuid = models.TextField(null=True, help_text="Names the current attempt of a run.")
    # A run's progress summary, as JSON.
    summary = models.TextField(null=True)
    unpublished = models.IntegerField(null=True, help_text="Changes since progress was stored.")

    INDEXES = [
        models.Index(name="django_ray_rooted", fields=["root"], condition=Q(root__isnull=False)),
        models.Index(name="django_ray_runs", fields=["id"], condition=Q(kind=Kind.RUN)),
        models.Index(
            name="django_ray_unsuccessful_runs",
            fields=["id"],
            condition=Q(kind=Kind.RUN) & (Q(finished_at=None) | ~Q(state=State.SUCCEEDED)),
        ),
        models.Index(
            name="django_ray_begun",
            fields=["id"],
            condition=Q(state=State.WAITING, phase__isnull=False),
        ),
        models.Index(
            name="django_ray_unpublished", fields=["id"], condition=Q(unpublished__isnull=False)
        ),
    ]
    CONSTRAINTS = [
        # Prevents creating a run's nodes or a fan-out's items twice.
        models.UniqueConstraint(
            name="django_ray_member",
            fields=["parent", "position"],
            condition=Q(parent__isnull=False),
        )
    ]

    class Meta:
        abstract = True


class WorkflowSignal(models.Model):
    """A signal that no node has consumed yet."""

    run = define_foreign_key("django_ray.TaskExecution")
    name = models.TextField()
    value = models.TextField(null=True)
    value_payload = define_foreign_key("django_ray.TaskInputPayload", null=True)
    sent_at = InstantField()

    class Meta:
        db_table = "django_ray_workflow_signal"
        indexes = [
            models.Index(name="django_ray_signal_run", fields=["run", "id"]),
            models.Index(
                name="django_ray_signal_payload",
                fields=["value_payload"],
                condition=Q(value_payload__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.name} for run {self.run_id}"


class WorkflowSignalKey(models.Model):
    """An `idempotency_key` that a run has received. It is kept as long as the run."""

    pk = models.CompositePrimaryKey("run_id", "digest")
    run = define_foreign_key("django_ray.TaskExecution")
    digest = models.TextField(help_text="Of the run's token, the signal's name and the key.")

    class Meta:
        db_table = "django_ray_workflow_signal_key"
        default_permissions = ()

    def __str__(self) -> str:
        return f"Signal key {self.digest} of run {self.run_id}"


class WorkflowStop(models.Model):
    """A stop request that has not yet been applied to all children of a run or fan-out."""

    container_id = models.BigIntegerField(primary_key=True, help_text="The run or fan-out.")
    run_id = models.BigIntegerField(help_text="Its root run.")
    next_position = models.IntegerField(help_text="The first member that is not stopped yet.")
    interrupt = models.BooleanField(help_text="Running steps are asked to stop.")
    terminate = models.BooleanField(help_text="That may use force.")
    is_overdue = models.BooleanField(help_text="The cause is a deadline.")

    class Meta:
        db_table = "django_ray_workflow_stop"
        default_permissions = ()
        indexes = [models.Index(name="django_ray_stop_run", fields=["run_id"])]

    def __str__(self) -> str:
        return f"Stop of task {self.container_id}"


class WorkflowEvent(models.Model):
    """One line of a run's log."""

    run = define_foreign_key("django_ray.TaskExecution")
    at = InstantField()
    event = models.TextField()
    node = models.TextField(null=True)
    note = models.TextField(null=True)

    class Meta:
        db_table = "django_ray_workflow_event"
        indexes = [models.Index(name="django_ray_event_run", fields=["run", "id"])]

    def __str__(self) -> str:
        return f"{self.node or 'run'} {self.event}"
