"""Unique and limit keys across a rotation of SECRET_KEY.

Under encryption a key is stored as an HMAC, which cannot be converted to a new secret. A key
therefore keeps the HMAC of a fallback secret for as long as tasks use that one.
"""

from collections.abc import Sequence
from itertools import batched

from django_ray import db
from django_ray.db import write_lock
from django_ray.db.dialects import TASK_TABLE
from django_ray.queue import unique
from django_ray.queue.limits.permits import PERMIT_TABLE
from django_ray.queue.records import TaskRow
from django_ray.utils import clock

# The entry of a TaskRow that lists its (column, value) pairs under SECRET_KEY_FALLBACKS.
FALLBACK_KEYS = "fallback_keys"
KEYS_PER_QUERY = 5000


def apply_fallback_keys(task_rows: Sequence[TaskRow]) -> None:
    """Remove FALLBACK_KEYS from each row, and switch to those of its values that are in use."""
    candidates = [
        (task_row, column, key)
        for task_row in task_rows
        for column, key in task_row.pop(FALLBACK_KEYS, ())
    ]
    if candidates:
        write_lock.acquire_write_lock()
    for chunk in batched(candidates, KEYS_PER_QUERY, strict=False):
        keys = [
            {"number": index, "name": task_row["name"], column: key}
            for index, (task_row, column, key) in enumerate(chunk)
        ]
        for (index,) in db.execute_with_index_scans(
            _build_query(), keys=db.to_json(keys), now=clock.now()
        ):
            task_row, column, key = chunk[index]
            task_row[column] = key


def _build_query() -> str:
    sql = db.get_dialect()
    keys = sql.unpack_json_rows(
        "keys", "old", number="int", name="text", unique_key="text", limit_key="text"
    )
    held_until = unique.build_key_expiry(sql)
    uses = (
        f"""{TASK_TABLE} WHERE name = old.name AND unique_key = old.unique_key
            AND unique_slot IS NOT NULL AND coalesce({held_until} > %(now)s, true)""",
        f"{TASK_TABLE} WHERE limit_key = old.limit_key AND finished_at IS NULL",
        f"{PERMIT_TABLE} WHERE key = old.limit_key",
    )
    is_used = " OR ".join(f"(SELECT 1 FROM {use} LIMIT 1) IS NOT NULL" for use in uses)
    return f"SELECT old.number FROM {keys} WHERE {is_used}"
