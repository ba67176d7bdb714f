"""Check one attempt's stored progress for consistency with itself and its task. Read-only."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from django_ray import db
from django_ray.models import (
    TaskExecution,
    WorkflowManifest,
    WorkflowManifestPage,
    WorkflowNodeDetail,
    WorkflowRun,
)
from django_ray.workflows.progress import locking, schema
from django_ray.workflows.progress.schema import Aggregates

ROWS_PER_READ = 1000


class AttemptIdentity(NamedTuple):
    """One attempt of a run. The field names are keys of the audit's JSON output."""

    task_execution_pk: int
    attempt_number: int
    execution_generation: int
    run_id: str


class AuditError(Exception):
    """The first inconsistency found. The message names rows, and never quotes their content."""


class NoSuchAttempt(AuditError):
    """No stored progress has the given identity."""


def audit_attempt(identity: AttemptIdentity) -> dict[str, Any]:
    """Verify the attempt and return a deterministic report. Raise AuditError on a mismatch."""
    return db.run_in_transaction(lambda: _audit_locked(identity))


def _audit_locked(identity: AttemptIdentity) -> dict[str, Any]:
    task, run = locking.lock_attempt(identity.task_execution_pk, identity.run_id)
    if run is None or identity[:3] != (run.task_id, run.attempt_number, run.execution_generation):
        raise NoSuchAttempt("no stored progress has this identity")
    _require_invariant(task is not None, "its task is missing")
    keys = _check_topology(run)
    computed = _check_details(run, keys)
    try:
        recorded = Aggregates.from_run(run).as_dict()
    except ValueError, TypeError:
        raise AuditError("the aggregate of states is unreadable") from None
    for name, value in computed.items():
        _require_invariant(
            recorded[name] == value, f"the aggregate of {name} differs from the rows"
        )
    if run.cleaned_at:
        _require_invariant(not computed["rows"], "detail remains after its cleanup")
    else:
        _require_invariant(computed["rows"] == len(keys), "a node of the topology has no detail")
    if is_current := locking.is_current_attempt(run, task):
        assert task
        _check_summary(task, run, computed, len(keys))
    return {
        **identity._asdict(),
        "topology_version": run.topology_version,
        "detail_revision": run.detail_revision,
        "topology_nodes": len(keys),
        "detail": computed,
        "detail_cleaned": run.cleaned_at is not None,
        "truncated": run.truncated,
        "bound_to_task_summary": is_current,
    }


def _check_topology(run: WorkflowRun) -> dict[int, str]:
    """Verify the manifest and its pages, and return the node keys by step id."""
    manifests = db.get_queryset(WorkflowManifest).filter(run_id=run.pk)
    current = list(manifests.filter(state=WorkflowManifest.CURRENT)[:2])
    if not (current or run.manifest_id or run.topology_version or run.detail_revision):
        return {}
    _require_invariant(
        [m.pk for m in current] == [run.manifest_id], "the current manifest is not the run's"
    )
    manifest = current[0]
    version, count = manifest.topology_version, manifest.node_count
    _require_invariant(version == run.topology_version, "the manifest has another topology version")
    expected = schema.compute_manifest_digest(run.pk, version, count, manifest.pages)
    _require_invariant(manifest.digest == expected, "the manifest does not match its digest")
    _require_invariant(count <= schema.MAX_DETAIL_ROWS, "the manifest has too many nodes")
    pages = db.get_queryset(WorkflowManifestPage).filter(run_id=run.pk)
    entries = []
    try:
        for number, digest in enumerate(schema.decode_digests(manifest.pages)):
            page = pages.filter(digest=digest).values_list("payload", flat=True).first()
            _require_invariant(page is not None, f"page {number} is missing")
            _require_invariant(
                schema.compute_digest(page or "") == digest,
                f"page {number} does not match its digest",
            )
            entries += schema.decode_page(page or "")
    except ValueError:
        raise AuditError("the topology is unreadable") from None
    keys = {entry.step_id: entry.key for entry in entries}
    _require_invariant(len(entries) == count, "the pages do not hold the manifest's count of nodes")
    _require_invariant(len(set(keys.values())) == count, "the topology repeats a node")
    positions = {entry.position for entry in entries if not entry.fan_out}
    _require_invariant(
        all(positions.issuperset(e.needs) for e in entries), "an edge leads to no node"
    )
    return keys


def _check_details(run: WorkflowRun, keys: dict[int, str]) -> dict[str, Any]:
    """Verify the detail rows, and return their aggregates."""
    total = Aggregates.create_empty()
    for row in _iterate_details(run):
        _require_invariant(
            total.rows < schema.MAX_DETAIL_ROWS,
            f"there are more than {schema.MAX_DETAIL_ROWS:,} rows of detail",
        )
        label = f"the detail of step {row.step_id}"
        try:
            detail = schema.decode_detail(row.payload)
        except ValueError:
            raise AuditError(f"{label} has an unreadable payload") from None
        _require_invariant(schema.encode_json(detail) == row.payload, f"{label} is not canonical")
        _require_invariant(
            detail.key == row.key == keys.get(row.step_id), f"{label} has a wrong key"
        )
        _require_invariant(detail.state == row.state, f"{label} has a wrong state")
        _require_invariant(
            0 < len(detail.events) <= schema.MAX_RECENT_EVENTS, f"{label} has wrong events"
        )
        version, revision = row.topology_version, row.detail_revision
        _require_invariant(
            0 < version <= run.topology_version and 0 < revision <= run.detail_revision,
            f"{label} refers to a version or revision that was never published",
        )
        expected = schema.compute_detail_digest(run.pk, row.step_id, version, revision, row.payload)
        _require_invariant(row.digest == expected, f"{label} does not match its digest")
        total.add_detail(detail, row.payload)
    return total.as_dict()


def _iterate_details(run: WorkflowRun) -> Iterator[WorkflowNodeDetail]:
    """Yield up to MAX_DETAIL_ROWS + 1 rows, by key range: PgBouncer breaks server-side cursors."""
    rows = unread = db.get_queryset(WorkflowNodeDetail).filter(run_id=run.pk).order_by("step_id")
    remaining_count = schema.MAX_DETAIL_ROWS + 1
    while page := list(unread[: min(remaining_count, ROWS_PER_READ)]):
        yield from page
        remaining_count, unread = (
            remaining_count - len(page),
            rows.filter(step_id__gt=page[-1].step_id),
        )


def _check_summary(
    task: TaskExecution, run: WorkflowRun, aggregates: dict[str, Any], node_count: int
) -> None:
    if task.summary is None and not run.detail_revision:
        return
    try:
        summary = dict(json.loads(task.summary or ""))
        total_count = sum(summary["states"].values())
    except ValueError, TypeError, LookupError, AttributeError:
        raise AuditError("the task's summary is missing or unreadable") from None
    expected = {
        "run_id": run.run_id,
        "attempt_number": run.attempt_number,
        "execution_generation": run.execution_generation,
        "topology_version": run.topology_version,
        "detail_revision": run.detail_revision,
        "manifest": run.manifest_id,
        "nodes": total_count,
        "truncated": run.truncated,
        # Cleanup leaves the summary as it was.
        "retained": summary.get("retained") if run.cleaned_at else aggregates,
    }
    for name, value in expected.items():
        _require_invariant(summary.get(name) == value, f"the task's summary differs in {name}")
    _require_invariant(
        run.truncated == (total_count > node_count),
        "the truncated flag does not match the node count",
    )


def _require_invariant(condition: bool, message: str) -> None:
    if not condition:
        raise AuditError(message)
