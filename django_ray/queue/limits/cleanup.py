"""Deleting the limit records that no longer count."""

from django_ray import db
from django_ray.db.dialects import TASK_TABLE
from django_ray.models import LimitOverride
from django_ray.queue.limits import locks, permits
from django_ray.utils import clock


def delete_expired_records(batch_size: int = 5000) -> int:
    """Delete expired permits and overrides, and LimitLock rows that no task needs.

    Return their count if more may remain, else 0.
    """
    sql = db.get_dialect()
    permits.spend_orphaned_permits()
    db.get_queryset(LimitOverride).filter(expires_at__lte=clock.now_datetime()).delete()
    needed = (
        f"SELECT 1 FROM {TASK_TABLE} WHERE limit_key = stored.key AND finished_at IS NULL LIMIT 1"
    )
    unused = f"""SELECT key FROM {locks.TABLE} AS stored
        WHERE key NOT LIKE '{permits.QUEUE_PREFIX}%%' AND ({needed}) IS NULL
            AND coalesce({sql.to_epoch_seconds("paused_until")}, 0) <= %(now)s
        LIMIT %(batch)s {sql.skip_locked}"""
    statement = f"DELETE FROM {locks.TABLE} WHERE {sql.match_subquery('key', unused)} RETURNING key"
    deleted_counts = (
        len(db.execute_with_index_scans(statement, batch=batch_size, now=clock.now())),
        permits.delete_expired_permits(batch_size),
    )
    return sum(deleted_counts) if batch_size in deleted_counts else 0
