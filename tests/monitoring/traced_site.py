from django.http import HttpResponse
from django.urls import path

from tests.monitoring import tasks


def order(request):
    tasks.enqueue_another.enqueue()
    tasks.traced_async.enqueue()
    return HttpResponse(tasks.outer.start().id)


urlpatterns = [path("order/", order)]
