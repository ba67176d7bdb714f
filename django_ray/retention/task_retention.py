"""Deletion of finished tasks in short transactions. A run is deleted whole, with its root."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from django_ray import db
from django_ray.db.dialects import TASK_TABLE, build_not_exists
from django_ray.models import Action, Worker
from django_ray.payloads import cleanup
from django_ray.utils import clock
from django_ray.workflows.engine import step_queries

# The rows that one statement scans. Scanning by id avoids an index on `finished_at`, which would
# slow down every task.
SCAN_WINDOW_ROWS = 5000


class RetentionRule(NamedTuple):
    """An SQL condition on the task row `t` that allows its deletion, with its parameters."""

    condition: str
    params: dict[str, Any]


class ScanResult(NamedTuple):
    """The deletable tasks in one scan window."""

    ids: list[int]
    # The id after which the next scan starts; None at the end of the table.
    cursor: int | None
    # The earliest `enqueued_at` among the scanned rows, in epoch seconds.
    earliest_enqueue: float


ANY_FINISHED = RetentionRule("true", {})


def build_state_rule(state: str) -> RetentionRule:
    """Return a rule that matches the tasks in `state`."""
    return RetentionRule("t.state = %(state)s", {"state": state})


def build_cutoff_rule(cutoff: float) -> RetentionRule:
    """Return a rule for tasks finished by `cutoff`, ignoring their own `retention`."""
    sql = db.get_dialect()
    condition = (
        f"t.finished_at <= {sql.to_timestamp('%(cutoff)s')} AND {_build_key_released_condition()}"
    )
    return RetentionRule(condition, {"cutoff": cutoff, "now": clock.now()})


def build_retention_rule(default: float | None) -> RetentionRule:
    """Return a rule for tasks past their own `retention`, or else past `default` seconds.

    A run is also kept until the `retention` of each of its steps has passed.
    """
    finished = db.get_dialect().to_epoch_seconds
    step_is_kept = f"{finished('step.finished_at')} + step.retention > %(now)s"
    condition = f"""{finished("t.finished_at")} + coalesce(t.retention, %(default)s) <= %(now)s
        AND {_build_key_released_condition()} AND {_build_no_step_condition(step_is_kept)}"""
    return RetentionRule(condition, {"default": default, "now": clock.now()})


def find_deletable(rule: RetentionRule, after: int) -> ScanResult:
    """Return the tasks that `rule` matches among the SCAN_WINDOW_ROWS rows after id `after`."""
    sql = db.get_dialect()
    rows = (
        f"SELECT id, enqueued_at FROM {TASK_TABLE} WHERE id > %(after)s ORDER BY id "
        f"LIMIT {SCAN_WINDOW_ROWS}"
    )
    ((count, last, earliest),) = db.execute_with_index_scans(
        f"SELECT count(*), max(id), {sql.to_epoch_seconds('min(enqueued_at)')} "
        f"FROM ({rows}) AS seen",
        after=after,
    )
    if not count:
        return ScanResult([], None, clock.now())
    ids = db.execute_with_index_scans(
        f"""SELECT t.id FROM {TASK_TABLE} AS t WHERE t.id > %(after)s AND t.id <= %(last)s
        AND {_build_deletable_condition(rule)} ORDER BY t.id""",
        after=after,
        last=last,
        **rule.params,
    )
    return ScanResult([pk for (pk,) in ids], last if count == SCAN_WINDOW_ROWS else None, earliest)


def find_by_own_retention(rule: RetentionRule, most: int) -> list[int]:
    """Return up to `most` ids of tasks whose own `retention` has passed.

    A skip scan visits each distinct `retention` in the index, and takes the tasks due at each.
    """
    sql = db.get_dialect()
    indexed = "t.retention IS NOT NULL AND t.finished_at IS NOT NULL AND t.parent_id IS NULL"

    def shortest(where: str) -> str:
        return f"""(SELECT t.retention FROM {TASK_TABLE} AS t WHERE {indexed} {where}
            ORDER BY t.retention LIMIT 1)"""

    due = f"""SELECT t.id FROM {TASK_TABLE} AS t WHERE {indexed} AND t.retention = period.seconds
        AND t.finished_at <= {sql.to_timestamp("%(now)s - period.seconds")}
            AND {_build_deletable_condition(rule)}
        ORDER BY t.finished_at LIMIT %(most)s"""
    rows = db.execute_with_index_scans(
        f"""WITH RECURSIVE period(seconds) AS (
            SELECT {shortest("")} UNION ALL
            SELECT {shortest("AND t.retention > period.seconds")} FROM period
            WHERE period.seconds IS NOT NULL)
        {sql.select_ids_per_row("period", due)} LIMIT %(most)s""",
        most=most,
        **rule.params,
    )
    return [pk for (pk,) in rows]


def delete_tasks(ids: Sequence[int], rule: RetentionRule = ANY_FINISHED) -> int:
    """Delete the `ids` that `rule` still matches, with their steps, attempts and payloads."""
    count = 0
    for group in _group_by_step_count(ids):
        deleted, payload_keys = db.run_in_transaction(partial(_delete_allowed, group, rule))
        cleanup.delete_unreferenced(payload_keys)
        count += deleted
    return count


def delete_workers(cutoff: float, most: int) -> int:
    """Delete up to `most` workers that stopped by `cutoff` and own no task. Return the count."""
    ended = db.get_queryset(Worker).filter(
        reclaimed=True, stopped_at__lte=clock.to_datetime(cutoff)
    )
    if not ended.exists():
        return 0
    unlocked = ended.select_for_update(skip_locked=True).values_list("pk", flat=True)[:most]
    return db.run_in_transaction(lambda: ended.filter(pk__in=list(unlocked.all())).delete()[0])


def _group_by_step_count(ids: Sequence[int]) -> Iterator[list[int]]:
    """Split `ids` so that one transaction has about SCAN_WINDOW_ROWS steps, or one larger run."""
    if not ids:
        return
    some_steps = (
        f"SELECT 1 FROM {TASK_TABLE} AS step WHERE step.root_id = t.id LIMIT {SCAN_WINDOW_ROWS}"
    )
    sizes = db.execute_with_index_scans(
        f"""SELECT t.id, CASE WHEN t.kind IS NULL THEN 0
            ELSE (SELECT count(*) FROM ({some_steps}) AS steps) END
        FROM {TASK_TABLE} AS t WHERE {db.get_dialect().match_json_list("t.id", "ids")}""",
        ids=db.to_json(ids),
    )
    group, step_count = [], 0
    for pk, size in sizes:
        group.append(pk)
        if (step_count := step_count + size) >= SCAN_WINDOW_ROWS:
            yield group
            group, step_count = [], 0
    if group:
        yield group


def _delete_allowed(ids: list[int], rule: RetentionRule) -> tuple[int, set[str | None]]:
    sql = db.get_dialect()
    locked = db.execute_with_index_scans(
        f"""SELECT t.id, t.kind FROM {TASK_TABLE} AS t
        WHERE {sql.match_json_list("t.id", "ids")}
            AND {_build_deletable_condition(rule)} {sql.skip_locked}""",
        ids=db.to_json(ids),
        **rule.params,
    )
    payload_keys = set()
    if runs := [pk for pk, kind in locked if kind]:
        step_queries.delete_run_records(runs)
        of_runs = f"""SELECT id FROM {TASK_TABLE}
            WHERE root_id IS NOT NULL AND {sql.match_json_list("root_id", "runs")}
                LIMIT {SCAN_WINDOW_ROWS}"""
        while rows := db.execute_with_index_scans(of_runs, runs=db.to_json(runs)):
            payload_keys |= _delete_rows([pk for (pk,) in rows])
    return len(locked), payload_keys | _delete_rows([pk for pk, _ in locked])


def _delete_rows(ids: list[int]) -> set[str | None]:
    """Delete the tasks and their attempts, and return the payload keys that they referenced."""
    sql, ids_json = db.get_dialect(), db.to_json(ids)
    of_tasks = sql.match_json_list("task_id", "ids")
    db.execute_with_index_scans(f"DELETE FROM django_ray_attempt WHERE {of_tasks}", ids=ids_json)
    db.execute_with_index_scans(
        f"UPDATE {Action._meta.db_table} SET task_id = NULL WHERE {of_tasks}", ids=ids_json
    )
    rows = db.execute_with_index_scans(
        f"""DELETE FROM {TASK_TABLE} WHERE {sql.match_json_list("id", "ids")}
        RETURNING input_payload_id, result_payload_id, checkpoint_payload_id""",
        ids=ids_json,
    )
    return {key for keys in rows for key in keys}


def _build_deletable_condition(rule: RetentionRule) -> str:
    # CASE keeps the planner on the primary key, and the rule away from unfinished rows.
    return f"""CASE WHEN t.finished_at IS NOT NULL AND t.parent_id IS NULL
        THEN {rule.condition} AND {_build_no_step_condition("step.finished_at IS NULL")}
            ELSE false END"""


def _build_no_step_condition(condition: str) -> str:
    steps = f"{TASK_TABLE} AS step WHERE step.root_id = t.id AND {condition}"
    return f"(t.kind IS NULL OR {build_not_exists(steps)})"


def _build_key_released_condition() -> str:
    """Match rows whose `unique_for` has passed: until then, only the row prevents a duplicate."""
    finished = db.get_dialect().to_epoch_seconds("t.finished_at")
    return f"(t.unique_slot IS NULL OR {finished} + coalesce(t.unique_for, 0) <= %(now)s)"
