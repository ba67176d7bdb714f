"""Inputs, results and checkpoints, stored inline or as payloads, and their retention."""

from typing import Final

from django.db import models
from django.db.models import Q

from django_ray import states
from django_ray.models.base import ColumnGroup
from django_ray.models.fields import InstantField, define_foreign_key

__all__ = ["PayloadChunk", "PayloadState", "TaskInputPayload"]


class PayloadColumns(ColumnGroup):
    """The task columns for values. Each is inline text, or a reference to a payload."""

    # A fan-out item may set both: `input` ends in a comma, and the shared payload holds the rest.
    input = models.TextField(null=True, help_text="[args, kwargs]")
    input_payload = define_foreign_key("django_ray.TaskInputPayload", null=True)
    result = models.TextField(null=True)
    result_payload = define_foreign_key("django_ray.TaskInputPayload", null=True)
    checkpoint = models.TextField(null=True)
    checkpoint_payload = define_foreign_key("django_ray.TaskInputPayload", null=True)
    retention = models.FloatField(null=True, help_text="Seconds, in place of RETENTION.")

    INDEXES = [
        *(
            models.Index(
                name=f"django_ray_{value}_payload",
                fields=[f"{value}_payload"],
                condition=Q(**{f"{value}_payload__isnull": False}),
            )
            for value in ("input", "result", "checkpoint")
        ),
        models.Index(
            name="django_ray_retained",
            fields=["retention", "finished_at"],
            condition=Q(retention__isnull=False, finished_at__isnull=False, parent=None),
        ),
    ]

    class Meta:
        abstract = True


class PayloadState:
    """The lifecycle state of a payload."""

    ACTIVE: Final = "ACTIVE"
    # Marked for deletion, but its object may still be in the storage.
    PURGING: Final = "PURGING"
    PURGED: Final = "PURGED"


class TaskInputPayload(models.Model):
    """A value too large for a task's row, shared by tasks with the same content.

    The digest is not unique. If it were, two transactions that store the same new content would
    block each other, and a purge could delete the object that an enqueue has just written.
    """

    key = models.TextField(primary_key=True, help_text="The digest, and what tells copies apart.")
    digest = models.TextField(help_text="SHA-256; an HMAC if the content is encrypted.")
    size = models.BigIntegerField(help_text="Bytes stored.")
    encryption_key = models.TextField(blank=True, help_text="The id of its key, if it has one.")
    storage = models.TextField(blank=True, help_text="A STORAGES alias; empty for the database.")
    location = models.TextField(blank=True, help_text="Its name in the storage.")
    state = models.TextField(choices=states.get_choices(PayloadState), default=PayloadState.ACTIVE)
    created_at = InstantField()
    purged_at = InstantField(null=True)
    cleanup_error = models.TextField(blank=True, help_text="Why its object was not deleted.")

    class Meta:
        db_table = "django_ray_payload"
        verbose_name = "payload"
        indexes = [models.Index(name="django_ray_payload_digest", fields=["digest"])]

    def __str__(self) -> str:
        return self.key


class PayloadChunk(models.Model):
    """A chunk of a payload stored in the database. Chunks keep statements and listings small."""

    pk = models.CompositePrimaryKey("payload_key", "number")
    payload_key = models.TextField()
    number = models.IntegerField()
    text = models.TextField()

    class Meta:
        db_table = "django_ray_payload_chunk"
        default_permissions = ()

    def __str__(self) -> str:
        return f"Piece {self.number} of {self.payload_key}"
