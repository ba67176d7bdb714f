"""Every page of the admin over two million tasks, with runs of 25,000 items and 10,000 steps."""

import statistics
import time

from django.contrib.auth.models import User
from django.tasks import task
from django.test import Client

from benchmarks import harness, history
from django_ray import fan_out, operations, step, workflow
from django_ray.models import TaskExecution, TaskInputPayload, Worker, WorkflowManifest

ROUNDS = 5
ITEMS, STEPS = 24_999, 9_999


@task(queue_name="pictures")
def nothing(value=None):
    pass


@workflow(queue_name="pictures")
def many_items():
    fan_out(nothing, list(range(ITEMS))).named("items")


@workflow(queue_name="pictures")
def many_steps():
    step(nothing).after(*(step(nothing) for _ in range(STEPS)))


def prepare_pages():
    """Fill the tables, and return the address of each page by its label."""
    history.insert_history()
    with harness.run_worker("--local", "--queue=pictures", "--concurrency=2"):
        nothing.enqueue("x" * 1_000_000)
        runs = many_items.start(), many_steps.start()
        while not all(operations.find_task(run.id).finished_at for run in runs):
            time.sleep(0.1)
    operations.save_schedule("nightly", nothing, cron="0 2 * * *")
    harness.execute_sql("ANALYZE")
    items, steps = (operations.find_task(run.id).pk for run in runs)
    assert TaskExecution.objects.filter(pk__in=[items, steps], state="SUCCEEDED").count() == 2
    return {
        "dashboard": "dashboard/",
        "dashboard, 7 days": "dashboard/?window=7d",
        "tasks": "taskexecution/",
        "tasks, a million deep": "taskexecution/?cursor=1000000",
        "tasks, queued": "taskexecution/?state=QUEUED",
        "tasks, in a state that none has": "taskexecution/?state=EXPIRED",
        "tasks, by a rare name": f"taskexecution/?task={history.RARE_TASK}",
        "tasks, by queue and time": "taskexecution/?queue=mail&since=1h",
        "tasks, by reason and time": "taskexecution/?reason=permanent&since=24h",
        "task that failed": "taskexecution/41/change/",
        "task with a megabyte result": "taskexecution/5/change/",
        "dead letters": "deadletter/",
        "queues": "queue/",
        "workers": "worker/",
        "worker": f"worker/{Worker.objects.first().pk}/change/",
        "schedules": "schedule/",
        "schedule": "schedule/nightly/change/",
        "payloads": "taskinputpayload/",
        "payload": f"taskinputpayload/{TaskInputPayload.objects.first().pk}/change/",
        "manifests": "workflowmanifest/",
        "manifest": f"workflowmanifest/{WorkflowManifest.objects.first().pk}/change/",
        "runs": "run/",
        "run of 25,000 items": f"run/{items}/change/",
        "its items": f"run/{items}/steps/?fan_out=items",
        "its failed items": f"run/{items}/steps/?fan_out=items&state=FAILED",
        "run of 10,000 steps": f"run/{steps}/change/",
        "its steps": f"run/{steps}/steps/",
    }


def run():
    pages = prepare_pages()
    client = Client()
    client.force_login(
        User.objects.get_or_create(username="b", is_staff=True, is_superuser=True)[0]
    )
    for label, path in pages.items():
        url, times = f"/admin/django_ray/{path}", []
        assert client.get(url).status_code == 200, url
        for _ in range(ROUNDS):
            started = time.perf_counter()
            client.get(url)
            times.append(time.perf_counter() - started)
        yield label, 1000 * statistics.median(times), "ms"
