"""What a checkpoint and a progress report cost a task, at two sizes."""

import time

from django.tasks import task

from benchmarks import harness
from django_ray import current_task, wait_result


@task
def save(count, size):
    context, filler = current_task(), "x" * size
    started = time.perf_counter()
    for step in range(count):
        context.save_checkpoint([step, filler])
    return (time.perf_counter() - started) / count


@task
def report(count):
    context = current_task()
    started = time.perf_counter()
    for done in range(count):
        context.report_progress(done, count)
    return (time.perf_counter() - started) / count


def run():
    with harness.run_worker("--local", "--concurrency=1"):
        for label, count, size in (("100 bytes", 1000, 100), ("1 MB", 50, 10**6)):
            seconds = wait_result(save.enqueue(count, size), timeout=120).return_value
            yield f"a checkpoint of {label}", seconds * 1e3, "ms"
        for count in (100_000, 2_000_000):
            seconds = wait_result(report.enqueue(count), timeout=120).return_value
            yield f"a progress report, of {count:,} in a loop", seconds * 1e6, "µs"
