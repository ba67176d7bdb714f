"""Abstract bases of the task model. Its columns are created in definition order."""

from typing import ClassVar

from django.db import models

from django_ray import states
from django_ray.models.fields import InstantField
from django_ray.states import Hold, State


class LeadingColumns(models.Model):
    """The indexed columns that every task fills.

    At each update PostgreSQL scans from the start of the row to each of them, so they come first.
    """

    token = models.BigIntegerField()
    # Reused for the next recheck of a task that waits for another holder of its unique key.
    due_at = InstantField(help_text="When it became, or becomes, ready.")
    priority = models.SmallIntegerField(db_default=0)
    state = models.TextField(choices=states.get_choices(State), db_default=State.QUEUED)
    hold = models.TextField(choices=states.get_choices(Hold), db_default=Hold.NONE, blank=True)
    pool = models.TextField(db_default="", help_text="The placement that its runner needs.")
    queue_name = models.TextField(db_default="default")
    name = models.TextField()
    finished_at = InstantField(null=True)

    class Meta:
        abstract = True


class ColumnGroup(models.Model):
    """The columns that one feature adds to the task table, with their indexes and constraints."""

    INDEXES: ClassVar[list[models.Index]] = []
    CONSTRAINTS: ClassVar[list[models.BaseConstraint]] = []

    class Meta:
        abstract = True
