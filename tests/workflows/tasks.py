"""Tasks and workflows for the tests of workflows."""

from django.tasks import task

from django_ray import (
    PermanentError,
    child,
    current_task,
    fan_out,
    first_of,
    options,
    sleep,
    step,
    wait_for_signal,
    workflow,
)
from tests.app.models import Note
from tests.app.tasks import add, echo, held
from tests.support.waiting import record_start, wait_until

#: The workflow functions that `flexible` calls, by name. Tests register them.
graph_builders = {}
#: The arguments for which `fragile` raises.
failing_values = set()


@workflow
def flexible(name, *args):
    return graph_builders[name](*args)


@workflow(deadline="1h")
def hurried(name):
    return graph_builders[name]()


@task
def note(value):
    """Record the call as a Note row, and return `value`."""
    Note.objects.create(text=str(value))
    return value


@task
def fragile(value):
    Note.objects.create(text=str(value))
    if value in failing_values:
        raise ValueError(f"{value} is broken")
    return value


@task
def undo(value):
    return fragile.func(f"undo {value}")


@task
def square(number):
    if number < 0:
        raise PermanentError("negative")
    return number * number


@task
def total(numbers):
    Note.objects.create(text=f"total {numbers!r}"[:100])
    return sum(numbers)


@task
def numbers(count):
    return list(range(count))


@task
def whose():
    return current_task().run_id


@task
async def whose_async():
    return current_task().run_id


@task
def reporting(path):
    current_task().report_progress(3, 10, message="halfway")
    return held.func(path)


@task
@options(concurrency_limit=1, limit_key=lambda customer: customer)
def per_customer(customer):
    return customer


@task
@options(unique_key=True)
def once(value):
    return note.func(value)


@workflow(on_failure=echo)
def watched(value):
    return step(fragile, value).named("risky")


@workflow
def doubled(number):
    return step(add, number, number)


@workflow
def squares(count, limit=None):
    return step(total, fan_out(square, step(numbers, count), limit=limit))


@workflow
def nested(depth):
    return child(nested, depth - 1) if depth else step(echo, "bottom")


@workflow
def approved(order):
    paid = step(note, order).compensate(undo)
    approval = wait_for_signal("approval", timeout="1h", default={"ok": False}).after(paid)
    declined = step(echo, "declined").unless(approval["ok"])
    shipped = step(echo, "shipped").when(approval["ok"]).after(sleep("10m").after(paid))
    return first_of(declined, shipped)


@workflow
def gated(path):
    return step(note, step(reporting, path).after(step(note, "first").compensate(undo)))


@workflow
def gated_and_signalled(path):
    return [step(note, step(held, path)), wait_for_signal("go")]


@task
def report_and_fail(message):
    current_task().report_progress(1, 2, message=message)
    raise ValueError(message)


@task
def charge_until_cancelled(path):
    record_start(path)
    wait_until(lambda: current_task().cancel_requested)
    return note.func("paid")


@workflow
def refundable(path):
    return step(charge_until_cancelled, path).compensate(undo)
