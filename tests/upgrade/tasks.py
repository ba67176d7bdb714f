"""Tasks that both the released code and the current code run. The fixtures store their names."""

import os
import signal

from django.tasks import task
from django.utils import translation

from django_ray import (
    Retry,
    child,
    current_task,
    fan_out,
    options,
    sleep,
    step,
    wait_for_signal,
    workflow,
)

LARGE_TEXT = "0123456789" * 60
#: True while the fixtures are generated. Tasks then stop halfway.
is_generating = False
#: The arguments of each completed call of `record` in this process.
recorded = []


def get_config(variant):
    """Return the DJANGO_RAY setting of a fixture."""
    return {
        "LEASE": 2,
        "MAX_INLINE_BYTES": 500,
        "TASK_MODULES": [__name__],
        "TASK_MIDDLEWARE": [f"{__name__}.LanguageMiddleware"],
        "ENCRYPTION_KEYS": ["only-for-the-upgrade-test-fixtures"] * (variant == "encrypted"),
    }


def get_storages(directory):
    backend = "django.core.files.storage.FileSystemStorage"
    return {"payloads": {"BACKEND": backend, "OPTIONS": {"location": str(directory)}}}


class LanguageMiddleware:
    isolates_keys = False

    def capture(self):
        return {"code": "de"} if translation.get_language() == "de" else {}

    def around(self, context, captured):
        return translation.override(captured.get("code", "en"))


@task
def record(value):
    recorded.append(value)
    return value


@task
def record_later(value):
    if is_generating and value != "first":
        raise Retry(after="1h")
    return record.func(value)


@task
def get_language():
    return translation.get_language()


@task
def fail_while_generating(message):
    if is_generating:
        raise ValueError(message)
    return message


@task
@options(max_attempts=2, backoff="1h")
def succeed_on_retry():
    if current_task().attempt == 1:
        raise ValueError("first attempt")
    return current_task().attempt


@task
def resume_from_checkpoint(value):
    context = current_task()
    if is_generating:
        context.save_checkpoint(value)
        context.report_progress(1, 2, message="halfway")
        raise Retry(after="1h")
    return {"resumed": context.checkpoint}


@task(queue_name="crash")
def kill_worker():
    if is_generating:
        os.kill(os.getpid(), signal.SIGKILL)
    return "recovered"


@task
@options(unique_key=True, unique_for="1d")
def run_once(value):
    return record.func(value)


@task
@options(concurrency_limit=1, limit_key=lambda customer: customer)
def limit_concurrency(customer):
    return customer


@task
@options(rate_limit="1/h")
def limit_hourly(value):
    return value


@task
@options(rate_limit="1000/30d")
def limit_monthly(value):
    return value


@workflow
def fan_out_flow():
    return step(record, fan_out(record_later, ["first", "second", "third"], limit=1))


@workflow
def signal_flow():
    approval = wait_for_signal("approval").after(step(record, "asked"))
    return step(record, value=approval["answer"])


@workflow
def parent_flow():
    return {"child": child(signal_flow)}


@workflow(deadline="1d")
def sleep_flow():
    return wait_for_signal("early").after(sleep("1h"))


@workflow
def saga_flow():
    reserved = step(record, "reserved").compensate(record)
    paid = step(record, "paid").after(reserved).compensate(record_later)
    return step(fail_while_generating, "out of stock").after(paid)
