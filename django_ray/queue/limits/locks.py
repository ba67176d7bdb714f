"""The LimitLock rows, whose row locks serialize the admission of each key."""

from collections.abc import Collection

from django_ray import db
from django_ray.db.dialects import build_not_exists

TABLE = "django_ray_gate"


def lock_keys(keys: Collection[str], lock_clause: str) -> list[str]:
    """Create and lock the rows of `keys` until the transaction ends, and return those locked."""
    sql = db.get_dialect()
    # The WHERE is needed, because ON CONFLICT would wait for the worker that has locked the row.
    db.execute_prepared(
        f"""INSERT INTO {TABLE} (key) SELECT key
        FROM {sql.unpack_json_rows("keys", "new", key="text")}
        WHERE {build_not_exists(f"{TABLE} AS stored WHERE stored.key = new.key")}
        ON CONFLICT DO NOTHING""",
        keys=db.to_json([{"key": key} for key in sorted(keys)]),
    )
    condition = sql.match_json_list("key", "keys", "text")
    statement = f"SELECT key FROM {TABLE} WHERE {condition} ORDER BY key {lock_clause}"
    return [key for (key,) in db.execute_prepared(statement, keys=db.to_json(list(keys)))]
