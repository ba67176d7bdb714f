"""LZ4 compression of long values, which is much faster than PostgreSQL's default, and as small."""

from typing import Any

from django.db import connections

from django_ray.db.dialects import TASK_TABLE
from django_ray.models import PayloadChunk

VALUE_COLUMNS = {
    TASK_TABLE: ["input", "result", "checkpoint"],
    PayloadChunk._meta.db_table: ["text"],
}
# Returns no rows on a server that was built without LZ4.
_UNCONFIGURED_COLUMNS_SQL = """SELECT attname FROM pg_attribute, pg_settings
    WHERE attrelid = to_regclass(%s) AND attname::text = ANY(%s) AND attcompression = ''
        AND name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"""


def enable_lz4(using: str, **kwargs: Any) -> None:
    """Set LZ4 compression on VALUE_COLUMNS after `migrate`, since a model cannot declare it.

    ALTER TABLE locks the table, so each column is altered only once.
    """
    if connections[using].vendor != "postgresql":
        return
    with connections[using].cursor() as cursor:
        for table, columns in VALUE_COLUMNS.items():
            cursor.execute(_UNCONFIGURED_COLUMNS_SQL, [table, columns])
            for (column,) in cursor.fetchall():
                cursor.execute(f"ALTER TABLE {table} ALTER {column} SET COMPRESSION lz4")
