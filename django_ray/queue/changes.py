"""The result of a transition, and the two transitions that cancellation consists of."""

from collections.abc import Collection
from typing import NamedTuple

from django_ray import db
from django_ray.db import notifications
from django_ray.db.dialects import CLAIMED_SQL, TASK_TABLE, unindex_text
from django_ray.exceptions import get_class_path
from django_ray.queue import cancel_requests
from django_ray.utils import clock

#: What a manual retry resets on any task row, in a run or not.
RESET_FOR_RETRY = """reason = NULL, stop_reason = NULL, terminate = true, reclaims = 0, losses = 0,
    unknown_since = NULL, paused = NULL, finished_at = NULL"""
CANCELLED_MESSAGE = "The task was cancelled."


class StateChange(NamedTuple):
    """A task as it is after a transition. Each field is a column."""

    id: int
    state: str
    parent_id: int | None
    root_id: int | None
    on_failure: str | None = None
    limit_key: str | None = None
    queue_name: str = ""
    kind: str | None = None
    position: int | None = None
    phase: str | None = None
    unlocks: str | None = None


STATE_CHANGE_COLUMNS = ", ".join(StateChange._fields)


def mark_cancelling(ids: Collection[int], *, terminate: bool = True) -> list[int]:
    """Move the claimed tasks among `ids` to CANCELLING, and return their ids.

    They become CANCELLED when their outcome is stored, after they have stopped.
    """
    sql = db.get_dialect()
    claimed = (
        f"SELECT id FROM {TASK_TABLE} WHERE {sql.match_json_list('id', 'ids')} "
        f"AND {unindex_text('state')} IN {CLAIMED_SQL}"
    )
    rows = db.run_query(
        f"""UPDATE {TASK_TABLE} SET state = 'CANCELLING', stop_reason = 'user',
        terminate = %(force)s
        WHERE {sql.match_subquery("id", f"{claimed} {sql.skip_locked}")} RETURNING id""",
        ids=db.to_json(list(ids)),
        force=terminate,
    )
    if updated_ids := [pk for (pk,) in rows]:
        notifications.notify_command()
    # A running task may hold its own row's lock for as long as it runs.
    skipped_ids = list({*ids} - {*updated_ids})
    locked_ids = (
        [pk for (pk,) in db.run_query(claimed, ids=db.to_json(skipped_ids))] if skipped_ids else []
    )
    return updated_ids + cancel_requests.add_requests(locked_ids, terminate=terminate)


def finish_unclaimed(
    ids: Collection[int], state: str, error: Exception | None, reason: str | None = None
) -> list[StateChange]:
    """Move the QUEUED and WAITING tasks among `ids` to the final `state`."""
    if not ids:
        return []
    sql = db.get_dialect()
    rows = db.run_query(
        f"""UPDATE {TASK_TABLE} SET state = %(state)s, hold = '', reason = %(reason)s,
            error_class = %(error_class)s, error = %(error)s, unique_slot = NULL,
            expires_at = NULL, finished_at = {sql.to_timestamp("%(now)s")}
        WHERE {sql.match_json_list("id", "ids")}
            AND {unindex_text("state")} IN ('QUEUED', 'WAITING')
        RETURNING {STATE_CHANGE_COLUMNS}""",
        ids=db.to_json(list(ids)),
        state=state,
        reason=reason,
        error_class=error and get_class_path(type(error)),
        error=error and str(error),
        now=clock.now(),
    )
    return [StateChange(*row) for row in rows]
