import hashlib
import os
import signal

from django.conf import settings
from django.db import connection, transaction
from django.tasks import task

from django_ray import Retry, current_task, options
from tests.app.models import Note
from tests.support.waiting import record_start, wait_for_file


@task
def measure(value):
    Note.objects.create(text="ran")
    return len(value)


@task
def repeat(text, times):
    return text * times


@task
def reverse_with_digest(text):
    return [hashlib.sha256(text.encode()).hexdigest(), text[::-1]]


@task
def refuse(value):
    raise ValueError("refused")


@task
def save_each(values, then_fail=False):
    """Returns the checkpoint that it started from."""
    context = current_task()
    found = context.checkpoint
    for value in values:
        context.save_checkpoint(value)
    if then_fail and context.attempt == 1:
        raise ValueError("failed after saving")
    return found


@task
async def save_async(value):
    context = current_task()
    if context.checkpoint is None:
        await context.asave_checkpoint(value)
        await context.areport_progress(1, 2)
        await context.aset_metadata(kind="async")
        raise Retry()
    return context.checkpoint


@task
def save_and_roll_back():
    context = current_task()
    context.save_checkpoint("committed")
    with transaction.atomic():
        context.save_checkpoint("rolled back")
        raise ValueError("undo")


@task
def ten_steps(path):
    """Its process is killed after the fifth checkpoint."""
    context = current_task()
    first = (context.checkpoint or 0) + 1
    for step in range(first, 11):
        Note.objects.create(text=str(step))
        context.save_checkpoint(step)
        if step == 5:
            record_start(path)
            wait_for_file(path)
    return first


@task
@options(max_reclaims=1)
def crash_after_saving(advance):
    context = current_task()
    if (done := context.checkpoint or 0) == 3:
        return done
    context.save_checkpoint(done + advance)
    os.kill(os.getpid(), signal.SIGKILL)


@task
def report(count):
    context = current_task()
    context.set_metadata({"source": "upload"}, rows=0)
    for done in range(1, count + 1):
        context.report_progress(done, count, message=f"row {done}")
    context.set_metadata(rows=count)


@task
def report_and_wait(path):
    current_task().report_progress(1, 4, message="waiting")
    current_task().set_metadata(stage="one")
    wait_for_file(path)


@task
def leak(*names):
    known = [connection.settings_dict["PASSWORD"], *(os.environ[name] for name in names)]
    raise ValueError(f"cannot log in with {known} or {settings.DJANGO_RAY}")


@task
@options(name="sales.invoice", aliases=["store.tasks.send_invoice", "invoice-v0"])
def invoice(order):
    return f"invoice {order}"


def _to_cents(from_version, args, kwargs):
    if args == ["broken"]:
        return None
    amount = args[0] * 100 if from_version < 2 else args[0]
    return [amount], {"currency": "EUR", **kwargs}


@task
@options(version=3, upgrade=_to_cents)
def charge(cents, currency=None):
    return [cents, currency]


@task
def fail_on_patient(patient):
    current_task().report_progress(1, 2, message=patient)
    current_task().set_metadata(patient=patient)
    raise ValueError(f"no record of {patient}")
