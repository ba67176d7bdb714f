import uuid

from django.db import models
from django.urls import reverse


def stored_name(document: Document, filename: str) -> str:
    return f"texts/{document.pk}"


class Document(models.Model):
    """A copy of a text file. Its URL cannot be guessed, so only its uploader finds it."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.TextField()
    file = models.FileField(upload_to=stored_name)
    result_id = models.TextField(blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("document", args=[self.pk])
