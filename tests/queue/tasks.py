import os
import time
from datetime import timedelta

from django.db import transaction
from django.tasks import task
from django.utils import timezone

from django_ray import (
    Retry,
    current_task,
    fan_out,
    options,
    sleep,
    step,
    wait_for_signal,
    with_options,
    workflow,
)
from tests.app.models import Note
from tests.app.tasks import echo

# What tasks ask the test to do while they run.
hooks = []


def append(path, *fields):
    with open(path, "a") as log:
        log.write(" ".join(map(str, fields)) + "\n")


@task
def slot():
    return current_task().scheduled_for.isoformat()


@task
@options(unique_key=True)
def sync_user(user_id, full=False, **extra):
    return user_id


@task
@options(unique_key=lambda document, text: document, debounce="10s")
def reindex(document, text):
    if hooks:
        hooks.pop(0)()
    return text


@task
@options(concurrency_limit=2, limit_key=lambda tenant, number=0: tenant)
def export(tenant, number=0):
    return tenant


@task
def logged(path, seconds=0, hang_once=None):
    append(path, "start", os.getpid(), time.time())
    if hang_once and not os.path.exists(hang_once):
        append(hang_once, "start", os.getpid(), time.time())
        time.sleep(150)
    time.sleep(seconds)
    append(path, "end", os.getpid(), time.time())


@task
@options(max_attempts=4)
def fail_until(attempt):
    if current_task().attempt < attempt:
        raise ConnectionError("not yet")
    return current_task().attempt


@task
def report(failure):
    return failure["reason"]


@task
@options(max_attempts=2, on_failure=report)
def doomed():
    raise ValueError("no")


@task
def restless():
    raise Retry()


@task
def enqueue_on_commit(value):
    with transaction.atomic(durable=True):
        transaction.on_commit(lambda: echo.enqueue(value))


@task
def break_the_transaction():
    Note.objects.create(text=None)


@task
@options(unique_key=lambda divisor: 1 // divisor)
def bad_key(divisor):
    pass


@workflow
def slow_echo(value):
    return step(echo, value).after(sleep("1h"))


@workflow
def approval():
    return wait_for_signal("approval", timeout="1d", default="no")


@workflow
def export_all(tenants):
    return fan_out(with_options(export, rate_limit="2/m"), tenants)


@task
@options(unique_key="alert")
def alert_once(failure):
    return failure["id"]


@task
@options(unique_key="alert", debounce="30s")
def alert_when_quiet(failure):
    return failure["id"]


@workflow
def alerting():
    return step(alert_once, {"id": "step"})


@task
def poll():
    poll.using(run_after=timezone.now() + timedelta(minutes=1)).enqueue()


@task
@options(ordered=True, limit_key=lambda key, *rest: key, max_attempts=3, backoff=10)
def apply_event(key, number, failure_count=0):
    if current_task().attempt <= failure_count:
        raise ValueError(number)


@task
@options(rate_limit="100/m", rate_cost=lambda tokens: tokens)
def prompt_model(tokens):
    return tokens


@task
@options(concurrency_limit=3, limit_key=lambda tenant, *rest: tenant)
def call_api(tenant, is_throttled=False):
    if is_throttled and not current_task().checkpoint:
        current_task().save_checkpoint(True)
        raise Retry(after="1h", pause_key=True)


@task
@options(fairness_key=lambda tenant, *rest: tenant, fairness_weight=lambda tenant, weight=1: weight)
def render(tenant, weight=1):
    return tenant
