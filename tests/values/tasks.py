from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal

from django.tasks import task

from django_ray import (
    Retry,
    current_task,
    fan_out,
    options,
    register_type,
    save_artifact,
    step,
    wait_for_signal,
    workflow,
)
from tests.app.models import Note
from tests.app.tasks import echo

received = []


@dataclass
class Price:
    amount: Decimal
    subject: object = None

    def __bool__(self):
        return bool(self.amount)


register_type(
    Price,
    name="tests.price",
    encode=lambda price: [price.amount, price.subject],
    decode=lambda data: Price(*data),
)


class NoteRenamer:
    """Changes every note on entry, as a tenant's middleware changes what a query returns."""

    @contextmanager
    def around(self, ctx, captured):
        Note.objects.update(text="inside middleware")
        yield


@task
def record(value):
    received.append(value)


@task
async def async_record(value):
    received.append(value)


@task
@options(max_attempts=3, on_failure=record)
def echo_with_handler(value):
    return value


@task
def resume_from_checkpoint(value):
    context = current_task()
    if context.checkpoint is None:
        context.save_checkpoint({"value": value})
        received.append(context.checkpoint["value"])
        raise Retry
    received.append(context.checkpoint["value"])


@task
@options(concurrency_limit=5, limit_key=lambda note: note.text)
def read_text(note):
    return note.text


@workflow
def pass_through(value):
    first = step(echo, {"nested": [value]})
    return step(echo, first["nested"][0])


@workflow
def echo_items(items):
    return fan_out(echo, step(echo, items))


@workflow
def read_texts(notes):
    first = step(echo, notes)
    return [step(read_text, first[0]), fan_out(read_text, first), notes[0].text]


@workflow
def echo_if(condition):
    return step(echo, "ran").when(step(echo, condition))


@workflow
def return_signal():
    return wait_for_signal("value")


@task
def save_text(text):
    return save_artifact(text.encode())


@task
def load_text(artifact, suffix=None):
    return (artifact.load() + (suffix.load() if suffix else b"")).decode()


@task
def save_then_snooze():
    if not received:
        received.append(save_artifact(b"kept"))
        raise Retry(after="1d")
    return received[0].load().decode()


@workflow
def pass_artifacts(texts):
    saved = fan_out(save_text, texts)
    return fan_out(load_text, saved, kwargs={"suffix": wait_for_signal("suffix")})
