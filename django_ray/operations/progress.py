"""Read a run's progress snapshot, page by page. It lags by at most about a second."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet
from django.db.models.functions import Left

from django_ray import db
from django_ray.models import TaskAttempt, WorkflowManifestPage, WorkflowNodeDetail, WorkflowRun
from django_ray.operations.base import NotFound, Page, TaskId, build_page, validate_page_size
from django_ray.operations.run_queries import decode_progress, decrypt_column, find_run
from django_ray.operations.task_queries import parse_choice
from django_ray.queue import queries
from django_ray.states import State
from django_ray.utils import clock, garbage_collection
from django_ray.workflows.progress import schema
from django_ray.workflows.progress.schema import TopologyEntry

__all__ = ["attempts", "graph", "nodes", "overview", "summary"]


@dataclass(slots=True)
class GraphNode:
    """A node of a run's graph. `needs` holds the keys of its dependencies."""

    step_id: int
    key: str
    kind: str
    task: str
    needs: list[str]
    fan_out: str | None
    signal: str | None


@dataclass(slots=True)
class NodeDetail:
    """The latest published state of a node or fan-out item."""

    step_id: int
    id: str
    key: str
    kind: str
    state: str
    hold: str
    phase: str | None
    attempts: int
    error: str | None
    progress: dict[str, Any] | None
    items: dict[str, int] | None
    item_states: dict[str, int] | None
    started_at: datetime | None
    finished_at: datetime | None
    events: list[tuple[str, datetime]]


def attempts(run_id: TaskId) -> list[WorkflowRun]:
    """Return the run's attempts that have a snapshot, oldest first."""
    return list(
        _get_published_snapshots().filter(task_id=find_run(run_id).pk).order_by("attempt_number")
    )


def summary(run_id: TaskId, *, attempt: int | None = None) -> dict[str, Any] | None:
    """Return exact counts by state, or None until the run's first snapshot is published.

    The summary is kept after cleanup deletes the node details.
    """
    run = find_run(run_id)
    text = run.summary
    if attempt not in (None, queries.get_attempt_number(run)):
        ended_attempts = db.get_queryset(TaskAttempt).filter(
            task_id=run.pk, number=attempt, summary__isnull=False
        )
        if (text := ended_attempts.values_list("summary", flat=True).first()) is None:
            raise NotFound(f"Run {run.pk} has no attempt {attempt}.")
    return json.loads(text) if text else None


def graph(
    run_id: TaskId, *, attempt: int | None = None, cursor: int | None = None
) -> Page[GraphNode]:
    """Return up to 500 nodes with their edges: declared nodes, then items and compensations."""
    snapshot, page_index = _get_snapshot(run_id, attempt), cursor or 0
    digests = _get_page_digests(snapshot)
    if not snapshot or not 0 <= page_index < len(digests):
        return Page([], None)
    entries = _load_entries(
        snapshot, _get_manifest_pages(snapshot).filter(digest=digests[page_index])
    )
    keys = (
        _get_keys_by_position(_load_top_level_entries(snapshot))
        if any(entry.needs for entry in entries)
        else {}
    )
    next_cursor = page_index + 1 if page_index + 1 < len(digests) else None
    return Page([_build_graph_node(entry, keys) for entry in entries], next_cursor)


def nodes(
    run_id: TaskId,
    *,
    attempt: int | None = None,
    state: str | None = None,
    fan_out: str | None = None,
    limit: int = 100,
    cursor: int | None = None,
) -> Page[NodeDetail]:
    """Return the latest state of all nodes and items, or of the items of the node `fan_out`."""
    limit = validate_page_size(limit)
    rows = (
        _get_detail_rows(_get_snapshot(run_id, attempt))
        .filter(step_id__gt=cursor or 0)
        .order_by("step_id")
    )
    if state:
        rows = rows.filter(state=parse_choice(State, state))
    if fan_out is not None:
        # LIKE ignores case on SQLite, so the prefix is compared exactly.
        prefix = f"{fan_out}["
        rows = rows.alias(prefix=Left("key", len(prefix))).filter(prefix=prefix)
        rows = rows.exclude(key=f"{prefix}compensate]")
    details = [
        _decode_node_detail(*row) for row in rows.values_list("step_id", "payload")[: limit + 1]
    ]
    return build_page(details, limit, lambda detail: detail.step_id)


@garbage_collection.pause_collection()
def overview(
    run_id: TaskId, *, attempt: int | None = None
) -> list[tuple[GraphNode, NodeDetail | None]]:
    """Return the whole graph without fan-out items, in four queries.

    A node's detail is None once cleanup has deleted it.
    """
    if (snapshot := _get_snapshot(run_id, attempt)) is None:
        return []
    entries = _load_top_level_entries(snapshot)
    keys = _get_keys_by_position(entries)
    # Declared nodes are created together, before any item. Compensations are created later.
    last_node_id = max((entry.step_id for entry in entries if entry.position >= 0), default=0)
    compensation_ids = [entry.step_id for entry in entries if entry.position < 0]
    rows = _get_detail_rows(snapshot).filter(
        Q(step_id__lte=last_node_id) | Q(step_id__in=compensation_ids)
    )
    details = {row[0]: _decode_node_detail(*row) for row in rows.values_list("step_id", "payload")}
    return [(_build_graph_node(entry, keys), details.get(entry.step_id)) for entry in entries]


def _get_published_snapshots() -> QuerySet[WorkflowRun]:
    return db.get_queryset(WorkflowRun).filter(manifest_id__isnull=False)


def _get_snapshot(run_id: TaskId, attempt: int | None) -> WorkflowRun | None:
    run = find_run(run_id)
    snapshots = _get_published_snapshots().select_related("manifest").filter(task_id=run.pk)
    if attempt in (None, queries.get_attempt_number(run)):
        return snapshots.filter(pk=run.run_uuid).first()
    if (snapshot := snapshots.filter(attempt_number=attempt).first()) is None:
        raise NotFound(f"Run {run.pk} has no attempt {attempt}.")
    return snapshot


def _get_page_digests(snapshot: WorkflowRun | None) -> list[str]:
    return schema.decode_digests(snapshot.manifest.pages) if snapshot else []


def _get_manifest_pages(snapshot: WorkflowRun) -> QuerySet[WorkflowManifestPage]:
    return db.get_queryset(WorkflowManifestPage).filter(
        run_id=snapshot.pk, digest__in=_get_page_digests(snapshot)
    )


def _get_detail_rows(snapshot: WorkflowRun | None) -> QuerySet[WorkflowNodeDetail]:
    return db.get_queryset(WorkflowNodeDetail).filter(run_id=snapshot.pk if snapshot else "")


def _load_entries(
    snapshot: WorkflowRun, pages: QuerySet[WorkflowManifestPage]
) -> list[TopologyEntry]:
    payloads = dict(pages.values_list("digest", "payload"))
    ordered = (payloads[digest] for digest in _get_page_digests(snapshot) if digest in payloads)
    return [entry for payload in ordered for entry in schema.decode_page(payload)]


def _load_top_level_entries(snapshot: WorkflowRun) -> list[TopologyEntry]:
    return [
        entry
        for entry in _load_entries(snapshot, _get_manifest_pages(snapshot))
        if entry.fan_out is None
    ]


def _get_keys_by_position(entries: list[TopologyEntry]) -> dict[int, str]:
    return {entry.position: entry.key for entry in entries}


def _build_graph_node(entry: TopologyEntry, keys: dict[int, str]) -> GraphNode:
    needs = [keys[position] for position in entry.needs]
    fields = entry.step_id, entry.key, entry.kind, entry.task
    return GraphNode(*fields, needs, entry.fan_out, entry.signal)


def _decode_node_detail(step_id: int, payload: str) -> NodeDetail:
    stored = schema.decode_detail(payload)
    return NodeDetail(
        step_id=step_id,
        id=stored.id,
        key=stored.key,
        kind=stored.kind,
        state=stored.state,
        hold=stored.hold,
        phase=stored.phase,
        attempts=stored.attempts,
        error=decrypt_column(stored.error),
        progress=decode_progress(stored.progress),
        items={"completed": stored.items[0], "total": stored.items[1]} if stored.items else None,
        item_states=stored.item_states,
        started_at=clock.to_datetime(stored.started) if stored.started else None,
        finished_at=clock.to_datetime(stored.finished) if stored.finished else None,
        events=[(state, clock.to_datetime(at)) for state, at in stored.events],
    )
