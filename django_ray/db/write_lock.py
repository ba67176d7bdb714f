"""Early acquisition of SQLite's write lock."""

from django_ray import db
from django_ray.db.dialects import TASK_TABLE


def acquire_write_lock() -> None:
    """Take SQLite's write lock before the first read of an open transaction.

    SQLite lets a transaction wait for another writer only if it has not read anything yet.
    """
    connection = db.get_connection()
    if connection.vendor == "sqlite" and connection.in_atomic_block:
        db.run_query(f"DELETE FROM {TASK_TABLE} WHERE id IS NULL")
