"""Writes to a task that stays claimed. Each passes through the fence."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from django.db import transaction

from django_ray import db, payloads
from django_ray.db.dialects import TASK_TABLE, Dialect, unindex_number, unindex_text
from django_ray.payloads import cleanup
from django_ray.queue import fence
from django_ray.queue.records import Claim


def save_checkpoint(claim: Claim, text: str, *, is_new: bool) -> bool:
    """Store a checkpoint. Return False if the claim has been superseded.

    A new checkpoint proves that the task makes progress, so it resets the crash counts.
    """
    reset_counts = ", reclaims = 0, losses = 0" if is_new else ""
    assignments = f"checkpoint = %(inline)s, checkpoint_payload_id = %(payload)s {reset_counts}"
    if payloads.is_plain(text):
        stored: payloads.StoredValue = text, None
        saved = _update_claimed_row(claim, assignments, stored)
    else:
        with db.atomic():
            saved = _update_claimed_row(claim, assignments, stored := payloads.save_json(text))
    if saved:
        previous_payload_id, claim.checkpoint_payload_id = claim.checkpoint_payload_id, stored[1]
        if previous_payload_id and previous_payload_id != stored[1]:
            transaction.on_commit(partial(_discard_payload, previous_payload_id), db.get_alias())
    return saved


def save_result(claim: Claim, text: str) -> payloads.StoredValue:
    """Store a result, and return its inline text and payload id.

    The row refers to a large result immediately, so that payload cleanup cannot delete it before
    the outcome is stored.
    """
    if payloads.fits_inline(text):
        return payloads.save_json(text)
    with db.atomic():
        stored = payloads.save_json(text)
        _update_claimed_row(claim, "result_payload_id = %(payload)s", stored)
    return stored


def save_reports(reports: Sequence[tuple[Claim, str | None, str | None]]) -> set[int]:
    """Store (claim, progress, metadata) reports, and return the ids of the updated tasks.

    Rows that the task's own transaction has locked are skipped.
    """
    sql = db.get_dialect()
    given = sql.unpack_json_rows("reports", "r", **fence.TYPES, progress="text", meta="text")
    unlocked = f"""SELECT t.id FROM {given} CROSS JOIN {TASK_TABLE} AS t
        WHERE {sql.match_by_index("t.id", "r.id")} {sql.skip_locked}"""
    rows = db.execute_with_index_scans(
        f"""UPDATE {TASK_TABLE} AS mine SET progress = coalesce(r.progress, mine.progress),
            metadata = coalesce(r.meta, mine.metadata)
        FROM {given} WHERE {sql.match_by_index("mine.id", "r.id")}
            AND {fence.build_join_condition("mine", "r")}
            AND {sql.match_subquery(unindex_number("mine.id"), unlocked)}
        RETURNING {"mine.id" if db.is_postgresql() else "id"}""",
        reports=db.to_json(
            [
                {
                    **fence.get_params(claim),
                    "progress": progress and payloads.encrypt_text(progress),
                    "meta": metadata and payloads.encrypt_text(metadata),
                }
                for claim, progress, metadata in reports
            ]
        ),
    )
    return {pk for (pk,) in rows}


def mark_stopping(claims: Sequence[Claim], reason: str) -> None:
    """Move RUNNING tasks to CANCELLING, for a timeout or a shutdown.

    A task that a user has cancelled keeps its `stop_reason`.
    """
    sql = db.get_dialect()
    running = f"{_select_current(sql)} AND {unindex_text('t.state')} = 'RUNNING' {sql.skip_locked}"
    db.execute_with_index_scans(
        f"""UPDATE {TASK_TABLE} SET state = 'CANCELLING', stop_reason = %(reason)s
        WHERE {sql.match_subquery("id", running)}""",
        claims=db.to_json([*map(fence.get_params, claims)]),
        reason=reason,
    )


def find_superseded(claims: Sequence[Claim], worker_id: int) -> list[Claim]:
    """Return the claims that no longer pass the fence, or that belong to another worker."""
    rows = db.execute_with_index_scans(
        f"{_select_current(db.get_dialect())} AND {unindex_number('t.worker_id')} = %(worker)s",
        claims=db.to_json([*map(fence.get_params, claims)]),
        worker=worker_id,
    )
    current_ids = {pk for (pk,) in rows}
    return [claim for claim in claims if claim.id not in current_ids]


def _select_current(sql: Dialect) -> str:
    """Select the ids of the `claims` parameter that pass the fence."""
    return f"""SELECT t.id FROM {sql.unpack_json_rows("claims", "c", **fence.TYPES)} CROSS
        JOIN {TASK_TABLE} AS t
        WHERE {sql.match_by_index("t.id", "c.id")} AND {fence.build_join_condition("t", "c")}"""


def get_crash_counts(claim: Claim) -> tuple[int, int]:
    """Return the current `reclaims` and `losses`, which a checkpoint may have reset."""
    statement = f"SELECT reclaims, losses FROM {TASK_TABLE} WHERE {fence.CONDITION}"
    rows = db.run_query(statement, **fence.get_params(claim))
    return (rows[0][0], rows[0][1]) if rows else (claim.reclaims, claim.losses)


def _update_claimed_row(claim: Claim, assignments: str, stored: payloads.StoredValue) -> bool:
    return bool(
        db.run_query(
            f"UPDATE {TASK_TABLE} SET {assignments} WHERE {fence.CONDITION} RETURNING id",
            inline=stored[0],
            payload=stored[1],
            **fence.get_params(claim),
        )
    )


def _discard_payload(payload_key: str) -> None:
    # The new checkpoint is stored, and payload cleanup deletes the old one later.
    with suppress(*db.OUTAGE_ERRORS):
        cleanup.delete_unreferenced([payload_key])
