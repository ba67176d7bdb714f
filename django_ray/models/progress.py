"""Bounded progress snapshots of workflow runs, for operators. Recovery never reads them."""

from django.db import models
from django.db.models import Q

from django_ray.models.fields import InstantField, define_foreign_key


class Cleanable(models.Model):
    """A progress row that records when it was created and why its cleanup last failed."""

    created_at = InstantField()
    cleanup_error = models.TextField(null=True)
    cleanup_failed_at = InstantField(null=True)

    class Meta:
        abstract = True


class WorkflowRun(Cleanable):
    """One attempt of a run. A retry creates another row, and leaves this one unchanged."""

    run_id = models.TextField(primary_key=True, help_text="A UUID.")
    task = define_foreign_key("django_ray.TaskExecution", "workflow_runs")
    attempt_number = models.IntegerField()
    execution_generation = models.IntegerField()

    manifest = define_foreign_key("django_ray.WorkflowManifest", null=True)
    topology_version = models.IntegerField(db_default=0)
    detail_revision = models.IntegerField(db_default=0)

    detail_rows = models.IntegerField(db_default=0)
    detail_bytes = models.BigIntegerField(db_default=0)
    detail_states = models.TextField(db_default="{}", help_text="Rows by state.")
    detail_truncated = models.IntegerField(db_default=0, help_text="Rows that dropped events.")
    detail_events = models.IntegerField(db_default=0)
    truncated = models.BooleanField(db_default=False, help_text="Some nodes have no row.")

    published_at = InstantField(null=True)
    expires_at = InstantField(null=True, help_text="Set when the attempt ends.")
    cleaned_at = InstantField(null=True, help_text="When its expired detail was deleted.")

    class Meta:
        db_table = "django_ray_workflow_run"
        indexes = [
            models.Index(name="django_ray_run_task", fields=["task"]),
            models.Index(
                name="django_ray_run_expiry",
                fields=["expires_at"],
                condition=Q(expires_at__isnull=False, cleaned_at=None),
            ),
        ]

    def __str__(self) -> str:
        return self.run_id


class WorkflowManifest(Cleanable):
    """One version of a run's graph, as the digests of its pages."""

    PENDING, CURRENT = "PENDING", "CURRENT"

    id = models.TextField(primary_key=True)
    run = define_foreign_key("django_ray.WorkflowRun", "manifests")
    state = models.TextField(choices=[(PENDING, "Pending"), (CURRENT, "Current")])
    topology_version = models.IntegerField()
    node_count = models.IntegerField()
    pages = models.TextField()
    digest = models.TextField()

    class Meta:
        db_table = "django_ray_workflow_manifest"
        indexes = [models.Index(name="django_ray_manifest_run", fields=["run"])]

    def __str__(self) -> str:
        return self.id


class WorkflowManifestPage(Cleanable):
    """A page of a graph's nodes. It is immutable, so versions of a manifest share it."""

    pk = models.CompositePrimaryKey("run_id", "digest")
    run = define_foreign_key("django_ray.WorkflowRun", "pages")
    digest = models.TextField()
    payload = models.TextField()

    class Meta:
        db_table = "django_ray_workflow_page"

    def __str__(self) -> str:
        return self.digest


class WorkflowNodeDetail(models.Model):
    """The latest state of one node or item."""

    pk = models.CompositePrimaryKey("run_id", "step_id")
    run = define_foreign_key("django_ray.WorkflowRun", "details")
    step = define_foreign_key("django_ray.TaskExecution")
    key = models.TextField()
    state = models.TextField()
    payload = models.TextField()
    digest = models.TextField()
    stamp = models.TextField(help_text="Differs from the step's once the step has changed.")
    topology_version = models.IntegerField()
    detail_revision = models.IntegerField()

    class Meta:
        db_table = "django_ray_workflow_detail"

    def __str__(self) -> str:
        return self.key
