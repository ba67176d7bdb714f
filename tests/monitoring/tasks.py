from django.conf import settings
from django.tasks import task
from opentelemetry import baggage, trace

from django_ray import Retry, child, current_task, fan_out, sleep, step, workflow
from tests.app.tasks import add, echo, fail


@task
def enqueue_another():
    with trace.get_tracer("shop").start_as_current_span("own work"):
        echo.enqueue(baggage.get_baggage("tenant"))


@task
async def traced_async():
    with trace.get_tracer("shop").start_as_current_span("own async work"):
        pass


@task
def snooze_once():
    if not current_task().checkpoint:
        current_task().save_checkpoint(True)
        raise Retry()


@task
def leak():
    raise ConnectionError(f"refused: {settings.DJANGO_RAY['METRICS_TOKEN']}\0")


@workflow
def inner(number):
    return step(add, number, 1)


@workflow
def outer():
    numbers = step(echo, [1, 2]).named("numbers")
    copies = fan_out(echo, numbers).named("copies")
    return child(inner, copies[0]).named("inner")


@workflow
def of_runs():
    fan_out(inner, [5]).named("each")
    step(fail).after(sleep("1h").named("rest"))
