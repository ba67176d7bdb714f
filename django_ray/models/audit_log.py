"""The audit log, and the task indexes and permissions that operators' listings need."""

from django.db import models
from django.db.models import Q

from django_ray.models.fields import InstantField, define_foreign_key
from django_ray.states import State

# True of every row. Only listing queries include it, so workers' statements cannot use these
# indexes.
_LISTING_CONDITION = Q(token__gte=0)

TASK_INDEXES: list[models.Index] = [
    # All but ready and claimed tasks, so a plain task enters it once, as it finishes.
    models.Index(
        name="django_ray_listed",
        fields=["state", "hold", "name", "queue_name", "id"],
        condition=_LISTING_CONDITION
        & (Q(finished_at__isnull=False) | Q(state=State.WAITING) | Q(hold__gt="")),
    ),
    models.Index(
        name="django_ray_dead",
        fields=["id", "name", "queue_name", "reason", "error_class", "finished_at", "cause"],
        condition=_LISTING_CONDITION & Q(state=State.FAILED),
    ),
    models.Index(
        name="django_ray_keyed",
        fields=["unique_key", "id"],
        condition=_LISTING_CONDITION & Q(unique_key__isnull=False),
    ),
    models.Index(
        name="django_ray_scheduled",
        fields=["schedule_name", "id"],
        condition=_LISTING_CONDITION & Q(schedule_name__isnull=False),
    ),
]
TASK_PERMISSIONS = [
    ("view_task_data", "Can see arguments, results and tracebacks"),
    ("operate", "Can retry, cancel, pause and resume"),
]


class Action(models.Model):
    """An audit log entry: an operator's action from code, the shell or the admin."""

    at = InstantField()
    by = models.TextField()
    verb = models.TextField()
    target = models.TextField()
    task = define_foreign_key("django_ray.TaskExecution", null=True)
    count = models.IntegerField(help_text="How many things it changed.")
    note = models.TextField(blank=True, help_text="Why.")

    class Meta:
        db_table = "django_ray_action"
        indexes = [models.Index(name="django_ray_action_task", fields=["task"])]

    def __str__(self) -> str:
        return f"{self.verb} {self.target}"
