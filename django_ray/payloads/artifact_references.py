"""Which payloads refer to which artifacts, and deletion of the artifacts that none refers to.

A value that holds an artifact is always stored as a payload, so the artifact lives as long as any
row references that payload. A new reference locks the artifact's row, and deletion skips locked
rows.
"""

import re
from collections.abc import Collection
from typing import Any

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, build_not_exists
from django_ray.exceptions import InvalidValue
from django_ray.models import ArtifactPart, ArtifactReference, StoredArtifact
from django_ray.payloads import codec, markers

ARTIFACT_TABLE, PART_TABLE, REFERENCE_TABLE = (
    model._meta.db_table for model in (StoredArtifact, ArtifactPart, ArtifactReference)
)
SCAN_WINDOW_ROWS = 1000
DELETED_MESSAGE = (
    "no longer exists. An artifact is deleted with the last task that refers to it, or after an "
    "hour if no task does."
)
_PREFIX = f'{markers.TYPE_PREFIX}"artifact",'
_ID_PATTERN = re.compile(re.escape(f'{_PREFIX}"value":["') + "([0-9a-f]+)")
_REFERENCES = f"{REFERENCE_TABLE} AS r WHERE r.artifact_id = a.id"
_RUNNING_CREATOR = f"{TASK_TABLE} AS t WHERE t.id = a.creator_id AND t.finished_at IS NULL"
_IS_UNUSED = f"{build_not_exists(_REFERENCES)} AND {build_not_exists(_RUNNING_CREATOR)}"


def has_artifacts(text: str) -> bool:
    """Return whether the encoded value `text` holds an artifact."""
    return codec.has_types(text) and _PREFIX in text


def add_references(payload_key: str, text: str) -> None:
    """Record the artifacts in `text`, in the transaction that stored it as `payload_key`.

    Raises InvalidValue if one of them has been deleted.
    """
    artifact_ids, sql = set(_ID_PATTERN.findall(text)), db.get_dialect()
    select = f"SELECT id FROM {ARTIFACT_TABLE} WHERE {sql.match_json_list('id', 'ids', 'text')}"
    ids_json = db.to_json(list(artifact_ids))
    lock = "FOR KEY SHARE" if db.is_postgresql() else ""
    if deleted_ids := artifact_ids - {*_query_column(f"{select} {lock}", ids=ids_json)}:
        raise InvalidValue(f"Artifact {min(deleted_ids)} {DELETED_MESSAGE}")
    db.execute_with_index_scans(
        f"""INSERT INTO {REFERENCE_TABLE} (payload_key, artifact_id)
        SELECT %(key)s, id FROM ({select}) AS found WHERE true ON CONFLICT DO NOTHING""",
        key=payload_key,
        ids=ids_json,
    )


def delete_references(payload_keys: Collection[str]) -> list[str]:
    """Delete the references of these payloads, and return the ids of their artifacts."""
    among = db.get_dialect().match_json_list("payload_key", "keys", "text")
    statement = f"DELETE FROM {REFERENCE_TABLE} WHERE {among} RETURNING artifact_id"
    return _query_column(statement, keys=db.to_json(list(payload_keys)))


def find_unused(after: str, before: float) -> list[str]:
    """Return the unused artifacts created by `before`, in the scan window after the id `after`."""
    return _query_column(
        f"""SELECT a.id FROM (SELECT id, creator_id, created_at FROM {ARTIFACT_TABLE}
            WHERE id > %(after)s ORDER BY id LIMIT {SCAN_WINDOW_ROWS}) AS a
        WHERE a.created_at <= {db.get_dialect().to_timestamp("%(before)s")} AND {_IS_UNUSED}""",
        after=after,
        before=before,
    )


def delete_unused(artifact_ids: Collection[str]) -> list[str]:
    """Delete the rows of the unused artifacts among these, and return their parts' payload keys.

    Call it in a transaction. Those payloads are then unreferenced, so cleanup deletes them.
    """
    sql = db.get_dialect()
    unused = f"""SELECT a.id FROM {ARTIFACT_TABLE} AS a
        WHERE {sql.match_json_list("a.id", "ids", "text")} AND {_IS_UNUSED}"""
    if not artifact_ids or not (
        locked_ids := _query_column(f"{unused} {sql.skip_locked}", ids=db.to_json([*artifact_ids]))
    ):
        return []
    # A second statement sees references committed by a transaction that just released its lock.
    deleted_ids = _query_column(
        f"DELETE FROM {ARTIFACT_TABLE} WHERE {sql.match_subquery('id', unused)} RETURNING id",
        ids=db.to_json(locked_ids),
    )
    among = sql.match_json_list("artifact_id", "ids", "text")
    statement = f"DELETE FROM {PART_TABLE} WHERE {among} RETURNING payload_id"
    return _query_column(statement, ids=db.to_json(deleted_ids))


def _query_column(statement: str, **params: Any) -> list[str]:
    return [value for (value,) in db.execute_with_index_scans(statement, **params)]
