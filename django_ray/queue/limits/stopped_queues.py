"""Queues that no worker claims from: paused ones, and those that no running worker serves."""

import json

from django_ray import db
from django_ray.db.dialects import Dialect, unindex_text
from django_ray.states import WorkerState


def get_filter_params() -> dict[str, object]:
    """Return the parameters of `build_live_filter`."""
    rows = db.execute_prepared(
        f"""SELECT CAST(queues AS text) FROM django_ray_worker
        WHERE NOT reclaimed AND state = '{WorkerState.RUNNING}'"""
    )
    lists = [json.loads(queues or "null") for (queues,) in rows]
    # With no worker, the caller is `testing.drain`, which serves every queue.
    serves_all = not lists or None in lists
    served = [] if serves_all else list(set().union(*lists))
    return {"serves_all": serves_all, "served": db.to_json(served)}


def build_live_filter(sql: Dialect) -> str:
    """Return the SQL condition that workers claim from the queue of a task row."""
    queue = unindex_text("queue_name")
    return f"""({queue} NOT IN (SELECT pause.queue_name FROM django_ray_queue_pause AS pause)
        AND (%(serves_all)s OR {sql.match_json_list(queue, "served", "text")}))"""
