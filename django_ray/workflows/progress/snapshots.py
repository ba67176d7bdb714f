"""Build the next progress snapshot of runs, from the rows that differ from their stored detail."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import batched
from operator import itemgetter
from typing import Any, NamedTuple

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, unindex_text
from django_ray.models import WorkflowManifestPage, WorkflowRun
from django_ray.states import Kind
from django_ray.utils import clock, public_ids
from django_ray.workflows.graph import NodeSpec
from django_ray.workflows.progress import schema
from django_ray.workflows.progress.schema import Aggregates, NodeDetail, TopologyEntry
from django_ray.workflows.run_rows import (
    HAS_COMPENSATION,
    join_members,
    match_ids,
    match_parent_ids,
)

# A detail row is rebuilt when this expression differs from its stored `stamp`.
_STAMP = """t.state || ' ' || t.hold || ' ' || t.execution_generation || ' '
    || coalesce(t.phase, '') || ' ' || coalesce(t.remaining, -1) || ' '
    || coalesce(t.progress, '')"""


class RunRow(NamedTuple):
    """The columns of a run's task row that a snapshot needs."""

    id: int
    root: int
    run_id: str
    attempt_number: int
    execution_generation: int
    members: int
    unpublished: int | None


class FanOutRow(NamedTuple):
    """The columns of an expanded fan-out that a snapshot needs."""

    id: int
    key: str
    members: int
    unpublished: int | None


class ProgressSnapshot:
    """The rows that the next publication of one run writes."""

    def __init__(self, run_row: RunRow, record: WorkflowRun | None) -> None:
        self.run_row, self.record = run_row, record
        self.fan_outs: dict[int, FanOutRow] = {}
        # Detail rows reserved for the run's compensations.
        self.reserved_row_count = 0
        self.states: Counter[str] = Counter()
        self.item_states: dict[int, dict[str, int]] = defaultdict(dict)
        self.aggregates = Aggregates.from_run(record) if record else Aggregates.create_empty()
        self.version = record.topology_version if record else 0
        self.revision = (record.detail_revision if record else 0) + 1
        self.manifest_id = record.manifest_id if record else None
        self.manifest: dict[str, Any] | None = None
        self.pages: dict[str, str] = {}
        self.details: list[dict[str, Any]] = []

    @property
    def node_count(self) -> int:
        """The number of nodes and items in the run."""
        return self.run_row.members + sum(fan_out.members for fan_out in self.fan_outs.values())

    def allocate_detail_rows(self) -> Iterator[dict[str, Any]]:
        """Yield how many members of each container get a detail row.

        Fan-outs that were expanded earlier come first, so they keep their rows.
        """
        run_row = self.run_row
        free_row_count = schema.MAX_DETAIL_ROWS - run_row.members - self.reserved_row_count
        yield {"owner": run_row.id, "uuid": run_row.run_id, "share": run_row.members}
        for fan_out in self.fan_outs.values():
            row_count = min(fan_out.members, free_row_count)
            free_row_count -= row_count
            yield {"owner": fan_out.id, "uuid": run_row.run_id, "share": row_count}

    def build_summary(self) -> dict[str, Any]:
        """Return the summary that is stored in the run's task row."""
        return {
            "run_id": self.run_row.run_id,
            "attempt_number": self.run_row.attempt_number,
            "execution_generation": self.run_row.execution_generation,
            "topology_version": self.version,
            "detail_revision": self.revision,
            "manifest": self.manifest_id,
            "nodes": self.states.total(),
            "states": dict(sorted(self.states.items())),
            "truncated": self.states.total() > self.aggregates.rows,
            "retained": self.aggregates.as_dict(),
        }


def build_snapshots(run_ids: Collection[int], *, ended: bool) -> Iterator[list[ProgressSnapshot]]:
    """Yield snapshots in groups of bounded size.

    `ended` selects either the runs that have ended or those that have not.
    """
    group: list[ProgressSnapshot] = []
    node_count = 0
    for snapshot in _create_empty_snapshots(run_ids, ended):
        if group and node_count + snapshot.node_count > schema.MAX_DETAIL_ROWS:
            yield _fill_snapshots(group)
            group, node_count = [], 0
        group.append(snapshot)
        node_count += snapshot.node_count
    if group:
        yield _fill_snapshots(group)


def _create_empty_snapshots(run_ids: Collection[int], ended: bool) -> list[ProgressSnapshot]:
    rows = db.execute_prepared(
        f"""SELECT summary IS NOT NULL, id, coalesce(root_id, id), run_uuid,
            attempts + {int(not ended)}, execution_generation, members, unpublished
        FROM {TASK_TABLE} WHERE {match_ids("id")} AND members IS NOT NULL
            AND finished_at IS {"NOT" if ended else ""} NULL""",
        ids=db.to_json(list(run_ids)),
    )
    was_published = {RunRow(*columns): has_summary for has_summary, *columns in rows}
    published = [run_row.run_id for run_row, is_published in was_published.items() if is_published]
    records = db.get_queryset(WorkflowRun).select_related("manifest").in_bulk(published)
    snapshots = {run.id: ProgressSnapshot(run, records.get(run.run_id)) for run in was_published}
    _load_fan_outs_and_compensations(snapshots)
    return list(snapshots.values())


def _load_fan_outs_and_compensations(snapshots: dict[int, ProgressSnapshot]) -> None:
    """Fan-outs are added in order of expansion, which is the id order of their first items."""
    first_item = f"SELECT id FROM {TASK_TABLE} WHERE parent_id = t.id AND position = 0"
    rows = db.execute_prepared(
        f"""SELECT coalesce(({first_item}), 0), parent_id, {HAS_COMPENSATION}, kind, id, node,
        members,
            unpublished
        FROM {TASK_TABLE} AS t WHERE {match_parent_ids()} AND position >= 0
            AND ({unindex_text("kind")} = '{Kind.FAN_OUT}' OR {HAS_COMPENSATION})""",
        ids=db.to_json(list(snapshots)),
    )
    for _, run_id, has_compensation, kind, pk, key, members, unpublished in sorted(
        rows, key=itemgetter(0)
    ):
        snapshots[run_id].reserved_row_count += bool(has_compensation)
        if kind == Kind.FAN_OUT and members is not None:
            snapshots[run_id].fan_outs[pk] = FanOutRow(pk, key, members, unpublished)


def _fill_snapshots(snapshots: list[ProgressSnapshot]) -> list[ProgressSnapshot]:
    sql = db.get_dialect()
    by_container_id = {pk: p for p in snapshots for pk in (p.run_row.id, *p.fan_outs)}
    for container_id, state, count in db.execute_prepared(
        f"""SELECT parent_id, state, count(*) FROM {TASK_TABLE}
        WHERE {match_parent_ids()} AND position IS NOT NULL GROUP BY 1, 2""",
        ids=db.to_json(list(by_container_id)),
    ):
        by_container_id[container_id].states[state] += count
        by_container_id[container_id].item_states[container_id][state] = count
    # A fan-out's items change while its own row does not, so it is always selected.
    detail_sql = "FROM django_ray_workflow_detail WHERE run_id = s.uuid AND step_id = t.id"
    changed = db.execute_prepared(
        f"""SELECT t.id, t.token, t.parent_id, t.node, t.kind, t.name, t.position, t.plan, t.state,
            t.hold, t.phase, t.attempts, t.error, t.progress, t.members,
            t.members - t.remaining - t.failures, {sql.to_epoch_seconds("t.started_at")},
            {sql.to_epoch_seconds("t.finished_at")}, {_STAMP}, (SELECT payload {detail_sql})
        FROM {sql.unpack_json_rows("shares", "s", owner="bigint", uuid="text", share="int")}
        CROSS JOIN {join_members("parent_id = s.owner AND position < s.share")}
        WHERE t.kind = '{Kind.FAN_OUT}' OR coalesce((SELECT stamp {detail_sql}), '') <> {_STAMP}""",
        shares=db.to_json(
            [share for snapshot in snapshots for share in snapshot.allocate_detail_rows()]
        ),
    )
    steps_by_snapshot: dict[ProgressSnapshot, list[_StepRow]] = {
        snapshot: [] for snapshot in snapshots
    }
    for step in map(_StepRow._make, sorted(changed)):
        steps_by_snapshot[by_container_id[step.parent]].append(step)
    for snapshot, steps in steps_by_snapshot.items():
        new_entries = [_build_entry(snapshot, step) for step in steps if step.old_payload is None]
        if new_entries or not snapshot.manifest_id:
            _extend_topology(snapshot, new_entries)
        _update_details(snapshot, steps)
    return snapshots


class _StepRow(NamedTuple):
    id: int
    token: int
    parent: int
    key: str
    kind: str
    name: str
    position: int
    plan: str | None
    state: str
    hold: str
    phase: str | None
    attempts: int
    error: str | None
    progress: str | None
    members: int | None
    completed: int
    started: float | None
    finished: float | None
    stamp: str
    old_payload: str | None


def _build_entry(snapshot: ProgressSnapshot, step: _StepRow) -> TopologyEntry:
    common_fields = step.id, step.key, step.kind, step.name, step.position
    if fan_out := snapshot.fan_outs.get(step.parent):
        return TopologyEntry(*common_fields, [], fan_out.key, None)
    spec = NodeSpec.loads(step.plan)
    needs = spec.needs or [source.position for source in spec.get_sources()]
    return TopologyEntry(*common_fields, needs, None, spec.signal)


def _extend_topology(snapshot: ProgressSnapshot, entries: list[TopologyEntry]) -> None:
    """Append `entries` as a new topology version, which shares every full page of the last."""
    run_id, digests, count = snapshot.run_row.run_id, [], len(entries)
    if current := snapshot.record and snapshot.record.manifest:
        digests, count = schema.decode_digests(current.pages), count + current.node_count
        if current.node_count % schema.NODES_PER_PAGE:
            last_page = db.get_queryset(WorkflowManifestPage).get(
                run_id=run_id, digest=digests.pop()
            )
            entries = schema.decode_page(last_page.payload) + entries
    for page_entries in batched(entries, schema.NODES_PER_PAGE, strict=False):
        page = schema.encode_json(page_entries)
        digests.append(schema.compute_digest(page))
        snapshot.pages[digests[-1]] = page
    snapshot.version += 1
    snapshot.manifest_id, pages = str(uuid.uuid4()), schema.encode_json(digests)
    snapshot.manifest = {
        "id": snapshot.manifest_id,
        "run_id": run_id,
        "topology_version": snapshot.version,
        "node_count": count,
        "pages": pages,
        "digest": schema.compute_manifest_digest(run_id, snapshot.version, count, pages),
    }


def _update_details(snapshot: ProgressSnapshot, steps: list[_StepRow]) -> None:
    run_id, version, revision = snapshot.run_row.run_id, snapshot.version, snapshot.revision
    now = round(clock.now(), 3)
    for step in steps:
        detail = NodeDetail(
            step.key,
            step.state,
            public_ids.format_public_id(step.id, step.token),
            step.kind,
            [],
            hold=step.hold,
            phase=step.phase,
            attempts=step.attempts,
            error=step.error,
            progress=step.progress,
            items=None if step.members is None else (step.completed, step.members),
            started=step.started,
            finished=step.finished,
        )
        if step.id in snapshot.fan_outs:
            detail.item_states = dict(sorted(snapshot.item_states[step.id].items()))
        if step.old_payload is not None:
            old = schema.decode_detail(step.old_payload)
            snapshot.aggregates.add_detail(old, step.old_payload, -1)
            detail.events, detail.dropped_events = old.events, old.dropped_events
        if not detail.events or detail.events[-1][0] != step.state:
            detail.dropped_events += len(detail.events) >= schema.MAX_RECENT_EVENTS
            detail.events = [*detail.events[1 - schema.MAX_RECENT_EVENTS :], (step.state, now)]
        payload = schema.encode_json(detail)
        snapshot.aggregates.add_detail(detail, payload)
        if payload == step.old_payload and step.kind == Kind.FAN_OUT:
            continue
        snapshot.details.append(
            {
                "run_id": run_id,
                "step_id": step.id,
                "key": step.key,
                "state": step.state,
                "payload": payload,
                "digest": schema.compute_detail_digest(run_id, step.id, version, revision, payload),
                "stamp": step.stamp,
                "topology_version": version,
                "detail_revision": revision,
            }
        )
