"""Artifacts: binary content of any size, stored in parts, and the payloads that refer to it."""

from django.db import models

from django_ray.models.fields import InstantField, define_foreign_key

__all__ = ["ArtifactPart", "ArtifactReference", "StoredArtifact"]


class StoredArtifact(models.Model):
    """An artifact whose parts are all in the storage. A new reference locks this row."""

    id = models.TextField(primary_key=True)
    creator = define_foreign_key(
        "django_ray.TaskExecution", null=True, help_text="It is kept while this task is unfinished."
    )
    created_at = InstantField()

    class Meta:
        db_table = "django_ray_artifact"
        default_permissions = ()

    def __str__(self) -> str:
        return self.id


class ArtifactPart(models.Model):
    """A byte range of an artifact. Its payload is one binary object in the storage."""

    pk = models.CompositePrimaryKey("artifact_id", "start")
    artifact_id = models.TextField()
    start = models.BigIntegerField(help_text="The offset of its first byte.")
    payload = define_foreign_key("django_ray.TaskInputPayload")

    class Meta:
        db_table = "django_ray_artifact_part"
        default_permissions = ()
        indexes = [models.Index(name="django_ray_part_payload", fields=["payload"])]

    def __str__(self) -> str:
        return f"Part of {self.artifact_id} at {self.start}"


class ArtifactReference(models.Model):
    """Records that the value in a payload holds an artifact. It is deleted with the payload."""

    pk = models.CompositePrimaryKey("payload_key", "artifact_id")
    payload_key = models.TextField()
    artifact_id = models.TextField()

    class Meta:
        db_table = "django_ray_artifact_reference"
        default_permissions = ()
        indexes = [models.Index(name="django_ray_artifact_referrers", fields=["artifact_id"])]

    def __str__(self) -> str:
        return f"{self.payload_key} refers to {self.artifact_id}"
