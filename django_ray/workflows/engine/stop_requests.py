"""Stops that have not reached all the members of their run or fan-out yet.

A transaction stops a bounded number of rows. What remains is recorded here, and the container's
timer (`expires_at`) makes a worker continue. No step is claimed while its root has such a record.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, unindex_text
from django_ray.utils import clock
from django_ray.workflows import run_rows
from django_ray.workflows.run_rows import STOP_TABLE

ROWS_PER_TRANSACTION = 1000


@dataclass
class RowBudget:
    """How many more rows the current transaction may stop."""

    remaining: int


class StopRequest(NamedTuple):
    """A WorkflowStop row. Each field is a column."""

    container_id: int
    next_position: int
    interrupt: bool
    terminate: bool
    is_overdue: bool


def add_requests(ids: Collection[int], *, interrupt: bool, terminate: bool, overdue: bool) -> None:
    """Request a stop from each container's first member. An earlier request is never weakened."""
    db.execute_prepared(
        f"""INSERT INTO {STOP_TABLE} AS stop (run_id, {", ".join(StopRequest._fields)})
        SELECT coalesce(root_id, id), id, 0, %(interrupt)s, %(terminate)s, %(overdue)s
        FROM {TASK_TABLE} WHERE {run_rows.match_ids("id")} AND {unindex_text("state")} = 'WAITING'
        ON CONFLICT (container_id) DO UPDATE SET next_position = 0,
            interrupt = stop.interrupt OR excluded.interrupt,
            terminate = CASE WHEN excluded.interrupt THEN excluded.terminate
                ELSE stop.terminate END,
            is_overdue = stop.is_overdue OR excluded.is_overdue""",
        ids=db.to_json(list(ids)),
        interrupt=interrupt,
        terminate=terminate,
        overdue=overdue,
    )
    sync_timers(ids)


def get_requests(ids: Collection[int]) -> dict[int, StopRequest]:
    """Return the pending requests of these containers, by container id."""
    if not ids:
        return {}
    rows = db.execute_prepared(
        f"""SELECT {", ".join(StopRequest._fields)} FROM {STOP_TABLE}
        WHERE {run_rows.match_ids("container_id")}""",
        ids=db.to_json(list(ids)),
    )
    return {pk: StopRequest(pk, position, *map(bool, flags)) for pk, position, *flags in rows}


def save_position(container_id: int, next_position: int, delay: float = 0) -> None:
    """Continue at `next_position` in `delay` seconds."""
    db.execute_prepared(
        f"UPDATE {STOP_TABLE} SET next_position = %(position)s WHERE container_id = %(id)s",
        id=container_id,
        position=next_position,
    )
    sync_timers([container_id], delay)


def delete_request(container_id: int) -> None:
    """Delete the container's request and clear its timer."""
    db.execute_prepared(f"DELETE FROM {STOP_TABLE} WHERE container_id = %(id)s", id=container_id)
    sync_timers([container_id])


def sync_timers(ids: Collection[int], delay: float = 0) -> None:
    """Set the timers of the stopping containers that have a request, and clear the others."""
    due = db.get_dialect().to_timestamp("%(due)s")
    assignment = f"expires_at = (SELECT {due} FROM {STOP_TABLE} WHERE container_id = id)"
    run_rows.update_nodes(ids, assignment, due=clock.now() + delay)
