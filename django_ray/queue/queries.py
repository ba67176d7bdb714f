"""Reading tasks and attempts by id.

Views poll for results, so the queries for results build no model instances.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import cache

from django.db.models import Model
from msgspec import Struct

from django_ray import db, payloads, states
from django_ray.db.dialects import TASK_TABLE, Dialect, format_sql_list
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.models import TaskAttempt, TaskExecution
from django_ray.models.fields import InstantField
from django_ray.utils.public_ids import parse_public_id

MAX_LATEST_ATTEMPTS = 100
_BY_PUBLIC_ID = "id = %(id)s AND token = %(token)s"


class StoredTask(Struct, gc=False):
    """The columns of a task's row that a TaskResult needs."""

    id: int
    token: int
    name: str
    backend: str
    queue_name: str
    priority: int
    state: str
    attempts: int
    worker_id: int | None
    input: str | None
    input_payload_id: str | None
    result: str | None
    result_payload_id: str | None
    error_class: str | None
    error: str | None
    enqueued_at: float
    run_after: float | None
    claimed_at: float | None
    started_at: float | None
    finished_at: float | None


class CountedAttempt(Struct, gc=False):
    """The columns that a TaskResult needs of an attempt that counted against max_attempts."""

    task_id: int
    worker_id: int | None
    started_at: float
    error_class: str | None
    traceback: str | None


@cache
def build_select_list(sql: Dialect, model: type[Model], record: type[Struct]) -> str:
    """Return the SELECT list for the fields of `record`, with times as epoch seconds."""
    fields = {field.column: field for field in model._meta.concrete_fields}
    return ", ".join(
        sql.to_epoch_seconds(name) if isinstance(fields[name], InstantField) else name
        for name in record.__struct_fields__
    )


def get_task(public_id: object) -> StoredTask | None:
    """Return the task with this public id, or None if the id is unknown or malformed."""
    pk, token = parse_public_id(public_id)
    return next(iter(_select_tasks(_BY_PUBLIC_ID, id=pk, token=token)), None) if pk else None


def get_tasks(ids: Collection[int]) -> list[StoredTask]:
    """Return the tasks with these primary keys, in no particular order."""
    return _select_tasks(db.get_dialect().match_json_list("id", "ids"), ids=db.to_json(list(ids)))


def is_unfinished(public_id: str) -> bool:
    """Return whether the task exists and has no final state."""
    pk, token = parse_public_id(public_id)
    statement = f"SELECT 1 FROM {TASK_TABLE} WHERE {_BY_PUBLIC_ID} AND finished_at IS NULL"
    return bool(db.run_query(statement, id=pk, token=token))


def get_attempt_number(row: TaskExecution) -> int:
    """Return the number of the current attempt, or of the last one if the task has finished."""
    return row.attempts + (row.finished_at is None)


def get_counted_attempts(attempt_counts: dict[int, int]) -> dict[int, list[CountedAttempt]]:
    """Return the first `attempt_counts[id]` counted attempts of each task.

    Any further attempts ended after the task's row was read.
    """
    attempts_by_task: dict[int, list[CountedAttempt]] = defaultdict(list)
    if task_ids := [pk for pk, count in attempt_counts.items() if count]:
        sql = db.get_dialect()
        for row in db.run_query(
            f"""SELECT {build_select_list(sql, TaskAttempt, CountedAttempt)} FROM django_ray_attempt
            WHERE {sql.match_json_list("task_id", "ids")}
                AND ending IN {format_sql_list(states.COUNTED_ENDINGS)}
            ORDER BY task_id, execution_generation""",
            ids=db.to_json(task_ids),
        ):
            attempt = CountedAttempt(*row)
            attempt.traceback = attempt.traceback and payloads.decrypt_text(attempt.traceback)
            if len(earlier := attempts_by_task[attempt.task_id]) < attempt_counts[attempt.task_id]:
                earlier.append(attempt)
    return attempts_by_task


def get_latest_attempts(task_id: int) -> list[TaskAttempt]:
    """Return a task's attempts, newest first, including those that did not count."""
    rows = db.get_queryset(TaskAttempt).filter(task_id=task_id).defer("summary")
    attempts = list(rows.order_by("-execution_generation")[:MAX_LATEST_ATTEMPTS])
    for attempt in attempts:
        attempt.traceback = attempt.traceback and payloads.decrypt_text(attempt.traceback)
    return attempts


def decrypt_task(row: TaskExecution) -> TaskExecution:
    """Decrypt `error` and `progress` in place, for a reader. The row must not be saved afterwards.

    Progress that cannot be decrypted becomes None, because readers parse it as JSON.
    """
    row.error = row.error and payloads.decrypt_text(row.error)
    try:
        row.progress = row.progress and payloads.load_text(row.progress)
    except PayloadCorrupt, PayloadUnavailable:
        row.progress = None
    return row


def _select_tasks(where: str, **params: object) -> list[StoredTask]:
    statement = (
        f"SELECT {build_select_list(db.get_dialect(), TaskExecution, StoredTask)} "
        f"FROM {TASK_TABLE} WHERE {where}"
    )
    return [StoredTask(*row) for row in db.run_query(statement, **params)]
