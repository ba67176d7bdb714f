from typing import Any

from django.core.files import File
from django.db import transaction
from django.tasks import task

from django_ray import PermanentError
from example_project.texts import words
from example_project.texts.models import Document


@task(retry_on=OSError, timeout="10m")
def analyse(document_id: str) -> dict[str, Any]:
    with Document.objects.get(pk=document_id).file.open("rb") as file:
        data = file.read()
    try:
        return words.analyse(words.decode(data))
    except words.NotTextError as error:
        raise PermanentError(str(error)) from None


def submit_document(name: str, file: File) -> Document:
    """Keep a copy of the file and enqueue its analysis. The row and the task commit together."""
    document = Document(name=name)
    document.file.save(name, file, save=False)
    with transaction.atomic():
        document.result_id = analyse.enqueue(str(document.pk)).id
        document.save()
    return document


def get_error_message(result: Any) -> str:
    """Return the message of a failed task's last error."""
    return result.errors[-1].traceback.strip().splitlines()[-1].split(": ", 1)[-1]
