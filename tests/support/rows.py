"""Reads and waits for the database rows behind a `TaskResult`."""

from django_ray.models import TaskAttempt, TaskExecution
from tests.support.waiting import TIMEOUT_SECONDS, wait_until


def get_pk(result):
    return int(result.id.partition("-")[0])


def get_row(result):
    return TaskExecution.objects.get(pk=get_pk(result))


def get_attempts(result):
    return list(TaskAttempt.objects.filter(task_id=get_pk(result)).order_by("execution_generation"))


def get_endings(result):
    return [attempt.ending for attempt in get_attempts(result)]


def wait_for_finish(result, timeout=TIMEOUT_SECONDS):
    """Wait until the task has a final state, and return its row."""
    wait_until(lambda: get_row(result).finished_at, timeout, what=f"{result.task.name} finishing")
    result.refresh()
    return get_row(result)


def wait_for_value(result):
    """Wait until the task finishes, assert that it succeeded, and return its value."""
    row = wait_for_finish(result)
    assert row.state == "SUCCEEDED", [error.traceback for error in result.errors]
    return result.return_value


def wait_for_all(results, timeout=TIMEOUT_SECONDS):
    """Wait until all of the tasks have a final state, and return their rows."""
    rows = TaskExecution.objects.filter(pk__in=[get_pk(result) for result in results])
    wait_until(lambda: not rows.filter(finished_at=None).exists(), timeout, what="all finishing")
    return rows
