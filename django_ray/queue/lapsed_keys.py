"""Unique keys that finished tasks still hold, although their `unique_for` has passed."""

from collections.abc import Collection

from django_ray import db
from django_ray.db.dialects import TASK_TABLE
from django_ray.queue import unique
from django_ray.utils import clock


def release_for_retry(ids: Collection[int]) -> None:
    """Release the expired keys that these tasks need. Otherwise only an enqueue releases them."""
    sql = db.get_dialect()
    holders = db.run_query(
        f"""SELECT holder.id FROM {TASK_TABLE} AS t CROSS JOIN {TASK_TABLE} AS holder
        WHERE {sql.match_json_list("t.id", "ids")} AND holder.name = t.name
            AND holder.unique_key = t.unique_key AND holder.unique_slot IS NOT NULL
            AND {unique.build_key_expiry(sql, "holder.")} <= %(now)s""",
        ids=db.to_json(list(ids)),
        now=clock.now(),
    )
    if holders:
        unique.release_keys([pk for (pk,) in holders])
