from django.http import HttpResponse
from django.urls import path

from tests.app.models import Note
from tests.app.tasks import echo


def save_and_enqueue(request, outcome):
    result = echo.enqueue(Note.objects.create(text=outcome).pk)
    if outcome == "raise":
        raise RuntimeError("after the enqueue")
    return HttpResponse(result.id)


urlpatterns = [path("<outcome>/", save_and_enqueue)]
