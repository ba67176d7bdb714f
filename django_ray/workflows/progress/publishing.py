"""Store progress snapshots: periodically during a run, and in the transaction that ends it."""

import logging
from collections.abc import Collection, Sequence
from functools import partial

from django.core.exceptions import ObjectDoesNotExist
from django.db import IntegrityError

from django_ray import conf, db, payloads
from django_ray.db import bulk
from django_ray.db.dialects import TASK_TABLE, unindex_text
from django_ray.models import (
    WorkflowManifest,
    WorkflowManifestPage,
    WorkflowNodeDetail,
    WorkflowRun,
)
from django_ray.queue import row_locks
from django_ray.states import Kind
from django_ray.utils import clock
from django_ray.workflows import run_rows
from django_ray.workflows.progress import schema
from django_ray.workflows.progress.snapshots import ProgressSnapshot, build_snapshots

logger = logging.getLogger("django_ray")

RUNS_PER_PASS = 500
# Raised when stored progress is corrupt. The run must still continue and end.
_CORRUPTION_ERRORS = (ValueError, TypeError, IndexError, ObjectDoesNotExist, IntegrityError)
_REPLACE_DETAIL = "ON CONFLICT (run_id, step_id) DO UPDATE SET " + ", ".join(
    f"{column} = excluded.{column}"
    for column in ("state", "payload", "digest", "stamp", "topology_version", "detail_revision")
)


def publish_progress(spare: float = 0) -> int:
    """Publish up to RUNS_PER_PASS runs that changed or have running steps, and return the count.

    Runs that started or were published in the last `spare` seconds are skipped, so that a shorter
    run is published only once.
    """
    sql = db.get_dialect()
    running = f"SELECT DISTINCT parent_id FROM {TASK_TABLE} WHERE state = 'RUNNING'"
    runs = f"""SELECT CASE WHEN kind = '{Kind.RUN}' THEN id ELSE parent_id END FROM (
        SELECT id, kind, parent_id FROM {TASK_TABLE} WHERE unpublished IS NOT NULL
        UNION ALL SELECT id, kind, parent_id FROM {TASK_TABLE}
            WHERE {sql.match_subquery("id", running)}
        ) AS changed"""
    rows = db.execute_prepared(
        f"""SELECT id, coalesce((SELECT {sql.to_epoch_seconds("published_at")}
        FROM django_ray_workflow_run
            WHERE run_id = run_uuid), {sql.to_epoch_seconds("started_at")})
        FROM {TASK_TABLE} WHERE {sql.match_subquery("id", runs)}
            AND members IS NOT NULL AND finished_at IS NULL"""
    )
    oldest_first = sorted(
        (published_at, pk)
        for pk, published_at in rows
        if not spare or published_at <= clock.now() - spare
    )
    ids = [pk for _, pk in oldest_first[:RUNS_PER_PASS]]
    _publish_runs(ids, ended=False)
    return len(ids)


def record_ended_runs(run_ids: Collection[int]) -> None:
    """Store the final snapshot, the attempt row and the last event of runs that just ended."""
    if not run_ids:
        return
    sql, ids = db.get_dialect(), db.to_json(list(run_ids))
    _publish_runs(list(run_ids), ended=True)
    from_clause = f"FROM {TASK_TABLE} AS t WHERE {run_rows.match_ids('id')} AND members IS NOT NULL"
    traceback = """(SELECT traceback FROM django_ray_attempt WHERE task_id = t.cause_id
        ORDER BY execution_generation DESC LIMIT 1)"""
    retried_at = f"""(SELECT {sql.greatest}(t.started_at, coalesce(max(at), t.started_at))
        FROM django_ray_workflow_event WHERE run_id = t.id AND event = 'retried')"""
    failed = db.execute_prepared(
        f"SELECT id, error, {traceback} {from_clause} AND error IS NOT NULL", ids=ids
    )
    texts = {pk: _join_texts(error, trace) for pk, error, trace in failed}
    db.execute_prepared(
        f"""INSERT INTO django_ray_attempt (task_id, execution_generation, number, ending,
            started_at, finished_at, error_class, traceback, summary)
        SELECT id, execution_generation, attempts, lower(state),
            CASE WHEN attempts > 1 THEN {retried_at} ELSE started_at END, finished_at, error_class,
            given.text, summary
        FROM {sql.unpack_json_rows("texts", "given", pk="bigint", text="text")} CROSS
            JOIN {TASK_TABLE} AS t
        WHERE {sql.match_by_index("t.id", "given.pk")} AND members IS NOT NULL""",
        texts=db.to_json([{"pk": pk, "text": texts.get(pk)} for pk in run_ids]),
    )
    db.execute_prepared(
        f"""INSERT INTO django_ray_workflow_event (run_id, at, event, note)
        SELECT id, finished_at, lower(state), error {from_clause}""",
        ids=ids,
    )


def _join_texts(*stored: str | None) -> str:
    """Join column values that may be encrypted into one such value."""
    parts = (payloads.decrypt_text(text) for text in stored if text is not None)
    return payloads.encrypt_text("\n\n".join(parts))


def _publish_runs(run_ids: list[int], *, ended: bool) -> None:
    if not run_ids:
        return
    try:
        if ended:
            with db.atomic():
                for snapshots in build_snapshots(run_ids, ended=True):
                    _stage_topology(snapshots)
                    _make_current(snapshots, expires=_compute_expiry())
        else:
            for snapshots in build_snapshots(run_ids, ended=False):
                db.run_in_transaction(partial(_stage_topology, snapshots))
                db.run_in_transaction(partial(_make_current_if_fresh, snapshots))
    except _CORRUPTION_ERRORS as error:
        if len(run_ids) > 1:
            for run_id in run_ids:
                _publish_runs([run_id], ended=ended)
            return
        logger.warning("The stored progress of run %s is damaged: %r", run_ids[0], error)
        _abandon_publication(run_ids[0], ended=ended)


def _compute_expiry() -> float:
    return clock.now() + conf.get_config().progress_retention


def _abandon_publication(run_id: int, *, ended: bool) -> None:
    """Leave corrupt progress for the audit to report, and let it expire as usual."""
    with db.atomic():
        run_rows.lock_root_of(run_id)
        fan_outs = run_rows.select_nodes(
            f"parent_id = %(id)s AND {unindex_text('kind')} = '{Kind.FAN_OUT}'", id=run_id
        )
        run_rows.update_nodes([run_id, *(fan_out.id for fan_out in fan_outs)], "unpublished = NULL")
        if ended:
            expiry = clock.to_datetime(_compute_expiry())
            db.get_queryset(WorkflowRun).filter(task_id=run_id, expires_at=None).update(
                expires_at=expiry
            )


def _stage_topology(snapshots: Sequence[ProgressSnapshot]) -> None:
    """Write new topology as PENDING. The lock on each run stops cleanup from deleting its pages."""
    now = clock.now()
    unrecorded_runs = [snapshot.run_row for snapshot in snapshots if not snapshot.record]
    identities = [
        {
            "run_id": run_row.run_id,
            "task_id": run_row.id,
            "attempt_number": run_row.attempt_number,
            "execution_generation": run_row.execution_generation,
            "created_at": now,
        }
        for run_row in sorted(unrecorded_runs)
    ]
    bulk.insert_rows(WorkflowRun, identities, "ON CONFLICT DO NOTHING")
    if not (extended := [snapshot for snapshot in snapshots if snapshot.manifest]):
        return
    _lock_runs(extended)
    pending = {"state": WorkflowManifest.PENDING, "created_at": now}
    bulk.insert_rows(
        WorkflowManifest, [{**(snapshot.manifest or {}), **pending} for snapshot in extended]
    )
    pages = [
        {"run_id": snapshot.run_row.run_id, "digest": digest, "payload": page, "created_at": now}
        for snapshot in extended
        for digest, page in snapshot.pages.items()
    ]
    bulk.insert_rows(WorkflowManifestPage, pages, "ON CONFLICT DO NOTHING")


def _make_current_if_fresh(snapshots: Sequence[ProgressSnapshot]) -> None:
    """Make staged snapshots current, unless they are stale or their run is locked.

    Another worker's publication, the end of the run, or cleanup makes a snapshot stale.
    """
    locked_root_ids = row_locks.lock_available_roots(
        {snapshot.run_row.root for snapshot in snapshots}
    )
    rows = db.execute_prepared(
        f"SELECT run_uuid FROM {TASK_TABLE} WHERE {run_rows.match_ids('id')} "
        f"AND finished_at IS NULL",
        ids=db.to_json(
            [each.run_row.id for each in snapshots if each.run_row.root in locked_root_ids]
        ),
    )
    revisions, unfinished_ids = _lock_runs(snapshots), {run_id for (run_id,) in rows}
    manifests = db.get_queryset(WorkflowManifest)
    staged_ids = [snapshot.manifest_id for snapshot in snapshots if snapshot.manifest]
    existing_ids = set(manifests.filter(pk__in=staged_ids).values_list("pk", flat=True))
    fresh = [
        snapshot
        for snapshot in snapshots
        if snapshot.run_row.run_id in unfinished_ids
        and revisions.get(snapshot.run_row.run_id) == snapshot.revision - 1
        and (not snapshot.manifest or snapshot.manifest_id in existing_ids)
    ]
    if unused_ids := existing_ids - {snapshot.manifest_id for snapshot in fresh}:
        manifests.filter(pk__in=unused_ids).delete()
    _make_current(fresh, expires=None)


def _make_current(snapshots: Sequence[ProgressSnapshot], *, expires: float | None) -> None:
    if not snapshots:
        return
    summaries = [snapshot.build_summary() for snapshot in snapshots]
    runs = [
        {
            "run_id": snapshot.run_row.run_id,
            "manifest_id": snapshot.manifest_id,
            "topology_version": snapshot.version,
            "detail_revision": snapshot.revision,
            "truncated": summary["truncated"],
            "published_at": clock.now(),
            "expires_at": expires,
            **snapshot.aggregates.as_columns(),
        }
        for snapshot, summary in zip(snapshots, summaries, strict=True)
    ]
    bulk.update_rows(WorkflowRun, runs, "run_id")
    extended = [snapshot for snapshot in snapshots if snapshot.manifest]
    replaced_ids = [p.record.manifest_id for p in extended if p.record and p.record.manifest_id]
    if replaced_ids:
        db.get_queryset(WorkflowManifest).filter(pk__in=replaced_ids).delete()
    current = [{"id": p.manifest_id, "state": WorkflowManifest.CURRENT} for p in extended]
    bulk.update_rows(WorkflowManifest, current, "id")
    bulk.insert_rows(
        WorkflowNodeDetail, [row for p in snapshots for row in p.details], _REPLACE_DETAIL
    )

    # A change made after the snapshot was built keeps `unpublished` set, for the next publication.
    task_updates = [
        {"pk": p.run_row.id, "seen": p.run_row.unpublished, "text": schema.encode_json(summary)}
        for p, summary in zip(snapshots, summaries, strict=True)
    ]
    task_updates += [
        {"pk": f.id, "seen": f.unpublished} for p in snapshots for f in p.fan_outs.values()
    ]
    db.execute_prepared(
        f"""UPDATE {TASK_TABLE} AS t SET summary = m.text, unpublished = nullif(unpublished, m.seen)
        FROM {db.get_dialect().unpack_json_rows("marks", "m", pk="bigint", seen="int", text="text")}
        WHERE {db.get_dialect().match_by_index("t.id", "m.pk")}
            AND coalesce(m.text, CAST(m.seen AS text)) IS NOT NULL""",
        marks=db.to_json(task_updates),
    )


def _lock_runs(snapshots: Sequence[ProgressSnapshot]) -> dict[str, int]:
    """Lock the runs' progress records, and return their detail revisions by run UUID."""
    mode = db.get_dialect().for_update
    rows = db.execute_prepared(
        f"""SELECT run_id, detail_revision FROM django_ray_workflow_run
        WHERE {db.get_dialect().match_json_list("run_id", "ids", "text")} ORDER BY run_id {mode}""",
        ids=db.to_json([snapshot.run_row.run_id for snapshot in snapshots]),
    )
    return dict(rows)
