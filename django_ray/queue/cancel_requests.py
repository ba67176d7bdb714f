"""Cancellations of tasks whose rows another transaction has locked.

A task that saves a checkpoint inside `atomic()` locks its own row until it commits. A request
counts as a cancellation at once, and `transitions.apply_cancel_requests` applies it later.
"""

from collections.abc import Collection

from django_ray import db
from django_ray.db import notifications
from django_ray.db.dialects import TASK_TABLE

TABLE = "django_ray_cancel_request"


def add_requests(task_ids: Collection[int], *, terminate: bool) -> list[int]:
    """Request the cancellation of the unfinished tasks among `task_ids`, and return their ids."""
    if not task_ids:
        return []
    rows = db.run_query(
        f"""INSERT INTO {TABLE} (task_id, terminate) SELECT id, %(terminate)s FROM {TASK_TABLE}
        WHERE {db.get_dialect().match_json_list("id", "ids")} AND finished_at IS NULL
            RETURNING task_id""",
        ids=db.to_json(list(task_ids)),
        terminate=terminate,
    )
    if rows:
        notifications.notify_command()
    return [task_id for (task_id,) in rows]


def get_requests() -> dict[int, bool]:
    """Return `terminate` by task id. The latest request for a task wins."""
    rows = db.run_query(f"SELECT task_id, terminate FROM {TABLE} ORDER BY id")
    return {task_id: bool(terminate) for task_id, terminate in rows}


def delete_requests(task_ids: Collection[int]) -> None:
    """Delete all requests for these tasks."""
    condition = db.get_dialect().match_json_list("task_id", "ids")
    db.run_query(f"DELETE FROM {TABLE} WHERE {condition}", ids=db.to_json(list(task_ids)))
