from pathlib import Path

from django.tasks import task

from django_ray import child, current_task, fan_out, options, step, wait_for_signal, workflow
from tests.app.tasks import add, echo
from tests.support.waiting import record_start, wait_for_file


@task
def stumble(secret):
    context = current_task()
    context.save_checkpoint({"seen": f"{secret}-checkpoint"})
    context.set_metadata(customer=f"{secret}-metadata")
    raise LookupError(f"{secret}-error")


@task
@options(num_gpus=1)
def train():
    pass


@task
def awaits_file(path):
    return Path(path).read_text()


@task
def halfway(path):
    current_task().report_progress(1, 2, message="<b>halfway</b>")
    record_start(path)
    wait_for_file(path)


@task
def square(number):
    return number * number


@workflow
def release(path, last_name):
    squares = fan_out(square, list(range(5))).after(step(halfway, path)).named("squares")
    return step(echo, wait_for_signal("approval").after(squares)).named(last_name)


@workflow
def inner():
    return step(echo, "inner")


@workflow
def outer(path, items=3):
    first = step(echo, list(range(items))).compensate(echo)
    return step(awaits_file, path).after(fan_out(square, first), child(inner))


@workflow
def gated():
    return step(echo, wait_for_signal("go"))


@workflow
def secretive(secret):
    return step(stumble, secret)


@workflow
def wide(count):
    first = step(echo, 1)
    return step(echo).after(*(step(add, first, n) for n in range(count))).named("last")
