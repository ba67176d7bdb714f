"""Retry a run that has ended, keeping every recorded result that was not compensated."""

import json
import uuid
from collections.abc import Collection, Sequence
from typing import NamedTuple

from django.db import IntegrityError

from django_ray import db
from django_ray.db import bulk
from django_ray.db.dialects import TASK_TABLE, format_sql_list, unindex_text
from django_ray.models import TaskExecution
from django_ray.payloads import cleanup
from django_ray.queue import cancel_requests, hooks, lapsed_keys
from django_ray.queue.changes import RESET_FOR_RETRY
from django_ray.states import RETRYABLE_STATES, Kind, Phase, State
from django_ray.utils import clock
from django_ray.workflows import graph, run_rows
from django_ray.workflows.engine import compensation, start_nodes
from django_ray.workflows.engine.advance import PASSED_STATES
from django_ray.workflows.graph import NodeSpec
from django_ray.workflows.run_rows import NodeRow


class NotRetryable(Exception):
    """A retry was rejected. The message is the reason, which callers put after a colon."""


class MemberRow(NamedTuple):
    """The columns of a member that retry and repair need."""

    id: int
    position: int
    node: str
    state: str
    members: int | None
    stop_reason: str | None
    plan: str | None

    @property
    def was_cancelled_directly(self) -> bool:
        """Whether this is a container that a user cancelled directly, not through its parent."""
        return self.members is not None and self.stop_reason == "user"


def retry_runs(ids: Collection[int], attempts: int) -> list[int]:
    """Retry the root run of each row that belongs to a run, and return the ids of those rows.

    A compensation is retried alone. Rows that cannot be retried are omitted.
    """
    rows = db.execute_with_index_scans(
        f"""SELECT id, coalesce(root_id, id), kind FROM {TASK_TABLE}
        WHERE {run_rows.match_ids("id")}
        AND (root_id IS NOT NULL OR members IS NOT NULL)
        AND {unindex_text("state")} IN {format_sql_list(RETRYABLE_STATES)}""",
        ids=db.to_json(list(ids)),
    )
    targets = {pk: pk if kind == Kind.COMPENSATION else root_id for pk, root_id, kind in rows}
    retried_ids = set()
    for target_id in sorted(set(targets.values())):
        try:
            retry_node(target_id, attempts)
        except NotRetryable:
            continue
        retried_ids.add(target_id)
    return [pk for pk, target_id in targets.items() if target_id in retried_ids]


def retry_node(target_id: int, attempts: int, note: str | None = None) -> None:
    """Retry a run, node or item, with the nodes that were stopped or compensated along with it.

    Raise NotRetryable if that is impossible.
    """

    def retry_locked() -> None:
        run_rows.lock_root_of(target_id)
        path = _load_retry_path(target_id)
        root, target = path[0], path[-1]
        if cleanup.find_purged_inputs([root.id]):
            raise NotRetryable("an input of it was purged by django_ray_purge_inputs")
        if target.kind == Kind.COMPENSATION:
            _retry_compensation(path, attempts, note)
            return
        lapsed_keys.release_for_retry([root.id])
        _reset_rows([root.id], attempts)
        _reset_members(root, [node.id for node in path[1:]], attempts, note)
        _restart_root(root)
        hooks.run_transition_hooks(start_nodes.start_members(run_rows.load_nodes([root.id])[0]))

    try:
        db.run_in_transaction(retry_locked)
    except IntegrityError:
        raise NotRetryable("another run now holds its unique key") from None


def load_members(container: NodeRow) -> list[MemberRow]:
    """Return the members of `container`, including compensations, ordered by position."""
    rows = db.execute_with_index_scans(
        f"""SELECT {", ".join(MemberRow._fields)} FROM {TASK_TABLE}
        WHERE parent_id = %(id)s AND position IS NOT NULL ORDER BY position""",
        id=container.id,
    )
    return [MemberRow(*row) for row in rows]


def reset_counters(
    container: NodeRow, members: Sequence[MemberRow], unfinished: Collection[int]
) -> None:
    """Set the counters of `container`, given the positions of the members that will run."""
    done = {
        member.position
        for member in members
        if member.state in PASSED_STATES and member.position not in unfinished
    }
    if container.kind == Kind.RUN:
        pending_counts, dependents = graph.link_dependencies(_get_dependencies(members), done)
        updates = [
            {
                "id": member.id,
                "blockers": pending_counts[position],
                "unlocks": json.dumps(dependents.get(position, [])),
            }
            for member in members
            if (position := member.position) in unfinished
        ]
        bulk.update_rows(TaskExecution, updates, "id")
    run_rows.update_nodes(
        [container.id],
        f"remaining = %(remaining)s, failures = %(failures)s, {run_rows.MARK_UNPUBLISHED}",
        remaining=len(unfinished),
        failures=(container.members or 0) - len(done) - len(unfinished),
    )


def _get_dependencies(members: Sequence[MemberRow]) -> dict[int, list[int]]:
    return {member.position: NodeSpec.loads(member.plan).needs for member in members}


def _load_retry_path(target_id: int) -> list[NodeRow]:
    """Return the rows from the root to the target. Raise NotRetryable unless all can be retried."""
    path: list[NodeRow] = []
    pk: int | None = target_id
    while pk:
        if (node := run_rows.get_node(pk)) is None or (node.parent_id and node.position is None):
            raise NotRetryable("it is no longer part of a run")
        if node.state not in RETRYABLE_STATES:
            status = "has not ended" if node.state not in PASSED_STATES else node.state.lower()
            raise NotRetryable(f"{node.node or 'the run'} {status}")
        path.insert(0, node)
        pk = node.parent_id
    return path


def _reset_members(container: NodeRow, path: list[int], attempts: int, note: str | None) -> None:
    """Reset members recursively. With a `path`, failed members that are not on it stay failed."""
    _accept_late_results(container)
    all_members = load_members(container)
    members = [member for member in all_members if member.position >= 0]
    if len(members) != container.members:
        raise NotRetryable(f"some steps of {container.node or 'the run'} have been deleted")
    compensations = [member for member in all_members if member.position < 0]
    compensated = {
        compensation.mirror_position(row.position)
        for row in compensations
        if row.state == State.SUCCEEDED
    }
    to_repeat = _select_positions_to_repeat(
        container, members, compensated, path[0] if path else None
    )
    run_rows.update_nodes([member.id for member in compensations], "position = NULL")
    _clear_compensated([member.id for member in members if member.position in compensated])
    _reset_rows([member.id for member in members if member.position in to_repeat], attempts)
    reset_counters(container, members, to_repeat)
    nested_ids = [
        m.id for m in members if m.members is not None and m.position in to_repeat - compensated
    ]
    for nested in run_rows.load_nodes(nested_ids):
        _reset_members(nested, path[1:] if nested.id in path else [], attempts, note)
    if container.kind == Kind.RUN:
        target_name = next((member.node for member in members if member.id in path), None)
        _start_run_attempt(container, target_name, note)


def _accept_late_results(container: NodeRow) -> None:
    """Mark steps that returned after they were stopped as SUCCEEDED, so they do not run again.

    A step is excluded if the stop request reached its code: its attempt then has an error, and its
    result may be partial.
    """
    db.execute_with_index_scans(
        f"""UPDATE {TASK_TABLE} AS t SET state = 'SUCCEEDED', reason = NULL, error = NULL,
            error_class = NULL, stop_reason = NULL
        WHERE parent_id = %(id)s AND position >= 0
            AND {unindex_text("state")} IN {format_sql_list(RETRYABLE_STATES)}
            AND {run_rows.HAS_RESULT} AND (SELECT last.error_class IS NULL FROM django_ray_attempt
                AS last WHERE last.task_id = t.id
                AND last.execution_generation = t.execution_generation)""",
        id=container.id,
    )


def _select_positions_to_repeat(
    container: NodeRow, members: Sequence[MemberRow], compensated: set[int], target_id: int | None
) -> set[int]:
    to_repeat, blocked = set(compensated), set()
    for member in members:
        if member.position in compensated or member.state == State.SUCCEEDED:
            continue
        if member.state == State.SKIPPED:
            # A repeated step may return another result, which may change the condition.
            to_repeat |= {member.position} if compensated else set()
        elif target_id is None and member.was_cancelled_directly:
            raise NotRetryable(
                f"{member.node} was cancelled on its own, so it gives no result; "
                "retry that node by name to run it after all"
            )
        elif target_id in (None, member.id) or (
            member.state == State.CANCELLED and not member.was_cancelled_directly
        ):
            to_repeat.add(member.position)
        else:
            blocked.add(member.position)
    if blocked and container.kind == Kind.RUN:
        needs = _get_dependencies(members)
        for position in graph.sort_topologically(needs):
            if not blocked.isdisjoint(needs[position]):
                blocked.add(position)
    # A compensated step that is still blocked has lost its result, so it counts as cancelled.
    blocked_ids = [m.id for m in members if m.position in compensated & blocked]
    run_rows.update_nodes(blocked_ids, "state = 'CANCELLED'")
    return to_repeat - blocked


def _clear_compensated(ids: Collection[int]) -> None:
    """Clear the results of compensated nodes. Their former members are detached, as history."""
    if ids:
        detach = f"UPDATE {TASK_TABLE} SET position = NULL WHERE {run_rows.match_parent_ids()}"
        db.execute_with_index_scans(detach, ids=db.to_json(list(ids)))
    run_rows.update_nodes(
        ids,
        """result = NULL, result_payload_id = NULL, checkpoint = NULL, checkpoint_payload_id = NULL,
        progress = NULL, members = NULL, remaining = NULL, failures = NULL, run_uuid = NULL,
        summary = NULL, unique_slot = NULL""",
    )


def _reset_rows(ids: Collection[int], attempts: int) -> None:
    # A step that was stopped, and did not fail, keeps its unused attempts.
    max_attempts = f"""CASE WHEN state = 'FAILED' THEN attempts + %(attempts)s
        ELSE {db.get_dialect().greatest}(max_attempts, attempts + %(attempts)s) END"""
    run_rows.update_nodes(
        ids,
        f"""state = 'WAITING', phase = NULL, max_attempts = {max_attempts}, {RESET_FOR_RETRY},
        error = NULL, error_class = NULL, cause_id = NULL, released = NULL, result = NULL,
        result_payload_id = NULL""",
        attempts=attempts,
    )
    cancel_requests.delete_requests(ids)


def _start_run_attempt(run: NodeRow, node: str | None, note: str | None) -> None:
    run_rows.update_nodes(
        [run.id],
        f"""execution_generation = execution_generation + 1, run_uuid = %(uuid)s, summary = NULL,
        {run_rows.MARK_UNPUBLISHED}""",
        uuid=str(uuid.uuid4()),
    )
    run_rows.log_event(run.id, "retried", node, note)


def _restart_root(root: NodeRow) -> None:
    seconds = root.get_spec().seconds
    run_rows.update_nodes(
        [root.id],
        f"""phase = %(phase)s, expires_at = {db.get_dialect().to_timestamp("%(deadline)s")},
        unique_slot = CASE WHEN unique_key IS NOT NULL THEN 0 END""",
        phase=Phase.RUNNING,
        deadline=seconds and clock.now() + seconds,
    )


def _retry_compensation(path: Sequence[NodeRow], attempts: int, note: str | None) -> None:
    """Retry the last row of `path`. Its containers resume stopping, and end in the same state."""
    *containers, target = path
    _reset_rows([target.id], attempts)
    run_rows.update_nodes([target.id], "blockers = 0, unlocks = NULL")
    for container, member in zip(containers, path[1:], strict=True):
        run_rows.update_nodes(
            [container.id],
            """state = 'WAITING', finished_at = NULL, remaining = 1,
            failures = failures - %(reopened)s""",
            reopened=int(member is not target),
        )
        if container.kind == Kind.RUN:
            _start_run_attempt(container, member.node, note)
    hooks.run_transition_hooks(start_nodes.start_ready_nodes(run_rows.load_nodes([target.id])))
