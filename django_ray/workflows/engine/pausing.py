"""Pause and resume runs.

A paused run starts no step. Running steps finish, and timers and signals still work.
"""

from django_ray import db, states
from django_ray.db import notifications
from django_ray.db.dialects import TASK_TABLE, format_sql_list, unindex_text
from django_ray.queue import limits
from django_ray.utils import clock
from django_ray.workflows import run_rows
from django_ray.workflows.engine import node_transitions
from django_ray.workflows.run_rows import NodeRow


def pause_run(run: NodeRow) -> None:
    """Put the queued steps of `run` and its descendants on hold."""
    container_ids = _set_paused(run, "true")
    _set_holds(run, container_ids, "'paused'", f"{unindex_text('state')} = 'QUEUED'")


def resume_run(run: NodeRow) -> None:
    """Release the steps that `pause_run` put on hold."""
    container_ids = _set_paused(run, "NULL")
    _set_holds(
        run,
        container_ids,
        node_transitions.build_hold_sql("due_at"),
        f"{unindex_text('hold')} = 'paused'",
    )
    notifications.notify_queue_changed()


def _set_paused(run: NodeRow, paused: str) -> list[int]:
    """Set `paused` on the run and on its fan-outs and child runs, and return their ids."""
    container_ids, level = [], [run.id]
    while level:
        container_ids += level
        rows = db.execute_with_index_scans(
            f"""SELECT id FROM {TASK_TABLE} WHERE {run_rows.match_parent_ids()}
            AND finished_at IS NULL
            AND {unindex_text("kind")} IN {format_sql_list(run_rows.CONTAINER_KINDS)}
            AND coalesce(phase, '') NOT IN {format_sql_list(states.STOPPING_PHASES)}""",
            ids=db.to_json(level),
        )
        level = [pk for (pk,) in rows]
    run_rows.update_nodes(container_ids, f"paused = {paused}, {run_rows.MARK_UNPUBLISHED}")
    return container_ids


def _set_holds(run: NodeRow, container_ids: list[int], hold: str, condition: str) -> None:
    # A run whose nodes are not created yet is itself the QUEUED row.
    for scope in (f"{run_rows.match_parent_ids()} AND position >= 0", "id = %(id)s"):
        rows = db.execute_with_index_scans(
            f"""UPDATE {TASK_TABLE} SET hold = {hold} WHERE {scope} AND {condition}
            RETURNING limit_key""",
            ids=db.to_json(container_ids),
            id=run.id,
            now=clock.now(),
        )
        limits.wake_keys(key for (key,) in rows)
