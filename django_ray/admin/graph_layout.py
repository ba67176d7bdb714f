"""Conversion of a run's progress snapshot to the boxes of its graph and bars of its timeline."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django_ray import states
from django_ray.operations.progress import GraphNode, NodeDetail
from django_ray.states import Kind, Phase, State
from django_ray.templatetags import django_ray_admin as filters
from django_ray.utils import clock

#: The detail is None once cleanup has deleted it.
type NodeWithDetail = tuple[GraphNode, NodeDetail | None]

# A larger graph is unreadable, and takes the browser seconds to lay out.
MAX_BOXES, MAX_EDGES = 120, 400
# This many steps of one task at the same depth are collapsed into one box.
MIN_GROUP_SIZE = 8

UNKNOWN, PENDING = "UNKNOWN", "PENDING"
# A box shows the first of these states that any of its steps is in.
STATE_PRECEDENCE = (
    *(State.FAILED, *states.CLAIMED_STATES, State.QUEUED, State.WAITING, PENDING),
    *(State.CANCELLED, State.EXPIRED, State.SUCCEEDED, State.SKIPPED, UNKNOWN),
)
# The segments of a box's progress bar, from left to right.
SEGMENT_STATES = (State.SUCCEEDED, State.FAILED, *states.CLAIMED_STATES)
WAIT_KINDS = (Kind.SLEEP, Kind.SIGNAL)


def get_display_state(detail: NodeDetail | None) -> str:
    """Return the state to show for a node.

    A stored WAITING is split into PENDING (not reached yet), RUNNING (in progress) and WAITING
    (for a timer or a signal).
    """
    if detail is None:
        return UNKNOWN
    if detail.state != State.WAITING:
        return detail.state
    if detail.phase is None:
        return PENDING
    is_waiting = detail.kind in WAIT_KINDS and detail.phase == Phase.RUNNING
    return State.WAITING if is_waiting else State.RUNNING


def build_boxes(
    steps: Sequence[NodeWithDetail], get_url: Callable[[list[NodeWithDetail]], str]
) -> list[dict[str, Any]]:
    """Return the boxes that graph.js draws. A box's `after` holds its dependencies' indexes."""
    for groups in _iter_groupings(steps):
        index_by_key = {node.key: index for index, group in enumerate(groups) for node, _ in group}
        edges = [
            sorted({index_by_key[key] for node, _ in group for key in node.needs} - {index})
            for index, group in enumerate(groups)
        ]
        if len(groups) <= MAX_BOXES and sum(map(len, edges)) <= MAX_EDGES:
            break
    return [
        {**_build_box(group), "after": after, "url": get_url(group)}
        for group, after in zip(groups, edges, strict=True)
    ]


def get_common_task(group: list[NodeWithDetail]) -> str | None:
    """Return the task name that all nodes in `group` have, or None if they differ."""
    task_names = {node.task for node, _ in group}
    return task_names.pop() if len(task_names) == 1 else None


def _iter_groupings(steps: Sequence[NodeWithDetail]) -> Iterator[list[list[NodeWithDetail]]]:
    """Yield increasingly coarse groupings. The last always fits MAX_BOXES and MAX_EDGES."""
    # Nodes are in creation order. The depth of one that depends on a later node is underestimated,
    # which only affects the group that it joins.
    depth: Counter[str] = Counter()
    for node, _ in steps:
        depth[node.key] = 1 + max(map(depth.__getitem__, node.needs), default=0)
    sibling_counts = Counter((node.task, node.kind, depth[node.key]) for node, _ in steps)

    def group_by(get_key: Callable[[GraphNode], Hashable]) -> list[list[NodeWithDetail]]:
        groups = defaultdict(list)
        for step in steps:
            groups[get_key(step[0])].append(step)
        return list(groups.values())

    def get_sibling_key(node: GraphNode) -> Hashable:
        key = node.task, node.kind, depth[node.key]
        return key if sibling_counts[key] >= MIN_GROUP_SIZE else node.key

    yield group_by(get_sibling_key)
    yield (by_task := group_by(lambda node: (node.task, node.kind)))
    max_groups = math.isqrt(MAX_EDGES) - 1
    yield [*by_task[:max_groups], [step for group in by_task[max_groups:] for step in group]]


def _build_box(group: list[NodeWithDetail]) -> dict[str, Any]:
    node, detail = group[0]
    state_counts = Counter(get_display_state(detail) for _, detail in group)
    state = min(state_counts, key=STATE_PRECEDENCE.index)
    label, caption = node.key, filters.format_label(state)
    segments: list[tuple[str, float]] = []
    if group[1:]:
        task_name = get_common_task(group)
        label = "Other steps" if task_name is None else filters.shorten_name(task_name)
        caption, segments = _summarize_states(state_counts)
    elif detail and detail.item_states:
        caption, segments = _summarize_states(Counter(detail.item_states))
    elif detail and detail.hold:
        caption = filters.format_label(detail.hold)
    elif detail and state == State.RUNNING and (progress := _get_progress(detail)):
        caption = progress["text"]
        segments = [("busy", float(progress["fraction"]))] if progress["fraction"] else []
    elif detail and state == State.SUCCEEDED and detail.started_at:
        seconds = filters.get_seconds_until(detail.started_at, detail.finished_at)
        caption = f"Took {filters.format_duration(seconds)}"
    return {
        "label": label,
        "detail": caption,
        "state": state,
        "status_class": filters.get_status_class(state),
        "segments": segments,
        "is_collapsed": bool(group[1:]) or node.kind in (Kind.FAN_OUT, Kind.RUN),
        "is_wait": node.kind in WAIT_KINDS,
        "is_reached": state not in (PENDING, State.SKIPPED),
    }


def _get_progress(detail: NodeDetail) -> dict[str, str] | None:
    if detail.items:
        return filters.format_progress(detail.items["completed"], detail.items["total"], None)
    return filters.format_progress(**detail.progress) if detail.progress else None


def _summarize_states(counts: Counter[str]) -> tuple[str, list[tuple[str, float]]]:
    """Return a box's caption, and (status class, fraction) for each segment of its bar."""
    total = counts.total()
    caption = f"{counts[State.SUCCEEDED]:,} of {total:,}"
    if counts[State.FAILED]:
        caption += f", {counts[State.FAILED]:,} failed"
    return caption, [
        (filters.get_status_class(state), counts[state] / total)
        for state in SEGMENT_STATES
        if counts[state]
    ]


@dataclass(frozen=True)
class TimelineBar:
    """One step's row in parts/timeline.html."""

    step_id: int
    key: str
    kind: str
    state: str
    error: str | None = None
    seconds: float | None = None
    #: Position and length as SVG percentages, such as "12.50%". Empty if the step has not started.
    left: str = ""
    width: str = ""


def build_timeline(details: Sequence[NodeDetail]) -> tuple[list[TimelineBar], float | None]:
    """Return one bar for each step, on a common scale, and the length of that scale in seconds."""
    intervals = {
        detail.step_id: interval for detail in details if (interval := _get_interval(detail))
    }
    origin = min((start for start, _ in intervals.values()), default=0.0)
    total_seconds = max((end - origin for _, end in intervals.values()), default=None)

    def build_bar(detail: NodeDetail) -> TimelineBar:
        fields = detail.step_id, detail.key, detail.kind, get_display_state(detail), detail.error
        if detail.step_id not in intervals:
            return TimelineBar(*fields)
        start, end = intervals[detail.step_id]
        left, width = (100 * part / (total_seconds or 1) for part in (start - origin, end - start))
        # A minimum width of 1% keeps the bar of a very short step visible.
        return TimelineBar(*fields, end - start, f"{min(left, 99):.2f}%", f"{max(width, 1):.2f}%")

    return [build_bar(detail) for detail in details], total_seconds


def get_start_time(detail: NodeDetail) -> float:
    """Return the step's start as a Unix timestamp, or infinity if it has not started."""
    # `started_at` is written when the attempt ends; until then, use the snapshot's claim event.
    claim_times = (at for state, at in reversed(detail.events) if state in states.CLAIMED_STATES)
    start = detail.started_at or next(claim_times, None)
    return clock.to_seconds(start) if start else math.inf


def _get_interval(detail: NodeDetail) -> tuple[float, float] | None:
    if (start := get_start_time(detail)) == math.inf:
        return None
    end = clock.to_seconds(detail.finished_at) if detail.finished_at else clock.now()
    return start, max(start, end)
