"""The task table, its attempts and its pending cancel requests."""

from django.db import models
from django.db.models import Q

from django_ray import states
from django_ray.models import audit_log
from django_ray.models.base import LeadingColumns
from django_ray.models.fields import InstantField, define_foreign_key
from django_ray.models.limits import ControlColumns, FlowColumns
from django_ray.models.payload import PayloadColumns
from django_ray.models.schedule import ScheduleColumns
from django_ray.models.workflow import StepColumns
from django_ray.states import Ending, FailureReason, Hold, State, StopReason
from django_ray.utils import public_ids

COLUMN_GROUPS = (ControlColumns, PayloadColumns, ScheduleColumns, StepColumns, FlowColumns)


class TaskExecution(
    LeadingColumns, ControlColumns, PayloadColumns, ScheduleColumns, StepColumns, FlowColumns
):
    """One call of a task. Change it through `django_ray.operations`, never with `save()`.

    JSON is stored as ASCII text, because jsonb rejects NUL and NaN and rewrites floats.
    """

    version = models.IntegerField(db_default=1)
    backend = models.TextField(db_default="default")
    # The task is not prefetched: it is sent to a runner on its own.
    solo = models.BooleanField(db_default=False, help_text="Never sent in a batch.")
    options = models.TextField(null=True, help_text="Per-call options.")
    # The middleware context. For a workflow step it also holds the id of the run.
    captured = models.TextField(null=True, help_text="What TASK_MIDDLEWARE captured.")
    on_failure = models.TextField(null=True)

    stop_reason = models.TextField(choices=states.get_choices(StopReason), null=True)
    terminate = models.BooleanField(db_default=True, help_text="A cancel may use force.")
    reason = models.TextField(choices=states.get_choices(FailureReason), null=True)
    error_class = models.TextField(null=True)
    error = models.TextField(null=True, help_text="The latest error, in one line.")
    progress = models.TextField(null=True)
    metadata = models.TextField(null=True)

    worker = define_foreign_key("django_ray.Worker", "tasks", null=True)
    # The fencing token: a write for a claim applies only if it matches. It increases at each
    # claim, and at each retry of a run.
    execution_generation = models.IntegerField(db_default=0)
    attempts = models.IntegerField(db_default=0, help_text="Attempts spent.")
    max_attempts = models.IntegerField(db_default=1)
    reclaims = models.IntegerField(db_default=0, help_text="Crashes charged to it.")
    max_reclaims = models.IntegerField(db_default=5)
    # Crashes shared with other tasks, which do not count against `max_reclaims`.
    losses = models.IntegerField(db_default=0, help_text="Times lost along with other tasks.")

    enqueued_at = InstantField()
    run_after = InstantField(null=True)
    # The `expires` time of a queued task. Workflows reuse it as a timer: a run's deadline, the end
    # of a sleep, a signal's timeout, or when an unfinished WorkflowStop continues.
    expires_at = InstantField(null=True)
    unknown_since = InstantField(null=True)
    claimed_at = InstantField(null=True)
    started_at = InstantField(null=True, help_text="The start of its first attempt.")

    class Meta:
        db_table = "django_ray_task"
        verbose_name = "task"
        permissions = tuple(audit_log.TASK_PERMISSIONS)
        # Every index is partial: a task pays only for the features that it uses.
        indexes = [
            models.Index(
                name="django_ray_ready",
                fields=["queue_name", "pool", "-priority", "id"],
                condition=Q(state=State.QUEUED, hold=Hold.NONE),
            ),
            models.Index(
                name="django_ray_deferred", fields=["due_at"], condition=Q(hold=Hold.DEFERRED)
            ),
            models.Index(
                name="django_ray_running", fields=["worker"], condition=Q(state=State.RUNNING)
            ),
            models.Index(
                name="django_ray_cancelling", fields=["worker"], condition=Q(state=State.CANCELLING)
            ),
            models.Index(
                name="django_ray_expiring",
                fields=["expires_at"],
                condition=Q(expires_at__isnull=False),
            ),
            *audit_log.TASK_INDEXES,
            *(index for group in COLUMN_GROUPS for index in group.INDEXES),
        ]
        constraints = [
            models.CheckConstraint(
                name="django_ray_task_state",
                condition=Q(state=State.QUEUED, finished_at=None)
                | Q(state=State.WAITING, hold=Hold.NONE, finished_at=None)
                | Q(
                    state__in=states.CLAIMED_STATES,
                    hold=Hold.NONE,
                    finished_at=None,
                    worker__isnull=False,
                )
                | Q(state__in=states.FINAL_STATES, hold=Hold.NONE, finished_at__isnull=False),
            ),
            *(constraint for group in COLUMN_GROUPS for constraint in group.CONSTRAINTS),
        ]

    def __str__(self) -> str:
        return f"{self.name} {self.pk}"

    @property
    def public_id(self) -> str:
        """The `id` of its TaskResult."""
        return public_ids.format_public_id(self.pk, self.token)

    @property
    def runner_pool(self) -> str:
        """The pool of the runners that can run it."""
        return self.pool.removesuffix(states.FAIR_POOL_SUFFIX)


class TaskAttempt(models.Model):
    """One execution of a task, written when it ends. A crash or a snooze reuses `number`."""

    pk = models.CompositePrimaryKey("task_id", "execution_generation")
    task = define_foreign_key("django_ray.TaskExecution", "attempt_set")
    execution_generation = models.IntegerField()
    number = models.IntegerField()
    ending = models.TextField(choices=states.get_choices(Ending))
    worker = define_foreign_key("django_ray.Worker", null=True)
    runner = models.TextField(null=True, help_text="Host and process id.")
    started_at = InstantField()
    finished_at = InstantField()
    error_class = models.TextField(null=True)
    traceback = models.TextField(null=True)
    summary = models.TextField(null=True, help_text="A workflow run's summary at its end.")

    class Meta:
        db_table = "django_ray_attempt"
        verbose_name = "attempt"

    def __str__(self) -> str:
        return f"Attempt {self.number} of task {self.task_id}"


class CancelRequest(models.Model):
    """A cancellation that could not be written to its task's row, because the row was locked."""

    task = define_foreign_key("django_ray.TaskExecution")
    terminate = models.BooleanField(help_text="The cancellation may use force.")

    class Meta:
        db_table = "django_ray_cancel_request"
        default_permissions = ()
        indexes = [models.Index(name="django_ray_cancel_task", fields=["task"])]

    def __str__(self) -> str:
        return f"Cancel request for task {self.task_id}"
