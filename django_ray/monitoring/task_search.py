"""Search tasks for operators. No query here gets slower as the history grows."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from django_ray import db, states
from django_ray.db.dialects import CLAIMED_SQL, READY_SQL, TASK_TABLE, unindex_number, unindex_text
from django_ray.db.skip_scan import MAX_BIGINT, build_ordered_equality, build_skip_scan
from django_ray.states import State

# The conditions of the partial indexes in models/audit_log.py. SQLite uses such an index only if
# the query repeats its condition exactly.
LISTED_CONDITION = "token >= 0 AND (finished_at IS NOT NULL OR state = 'WAITING' OR hold > '')"
FAILED_CONDITION = "token >= 0 AND state = 'FAILED'"
# A search first scans the newest `limit * SCAN_WINDOW_FACTOR` rows, which fills the page for common
# filters.
SCAN_WINDOW_FACTOR = 50

_GROUP_COLUMNS = ("state", "hold", "name", "queue_name")
_COLUMN_BY_FIELD = {"task": "name", "queue": "queue_name", "schedule": "schedule_name"}
_WINDOW_COLUMNS = """id, state, name, queue_name, schedule_name, reason, error_class, worker_id,
    cause_id, unique_key, limit_key, finished_at"""
# Planner hints: an expression matches no index, so the planner uses the index of another term.
_UNINDEXED_ID, _UNINDEXED_STATE = unindex_number("id"), unindex_text("state")


@dataclass(frozen=True, kw_only=True)
class SearchCriteria:
    """The conditions of a task search. A field that is None matches every task."""

    task: str | None = None
    queue: str | None = None
    state: str | None = None
    #: A unique key as it is stored, and the limit key of unfinished tasks. Either may match.
    key: tuple[str, str] | None = None
    schedule: str | None = None
    #: The worker that has claimed them.
    worker: int | None = None
    # The rest are for FAILED tasks.
    #: Leave out runs and fan-outs that failed only because one of their steps did.
    dead_letters: Literal[True] | None = None
    reason: str | None = None
    error_class: str | None = None
    failed_after: float | None = None


class DeadLetterGroupRow(NamedTuple):
    """The size, newest id and last failure time of a group of dead letters."""

    task: str
    reason: str | None
    error_class: str | None
    size: int
    newest: int
    last_failed: float


def search_task_ids(criteria: SearchCriteria, before: int | None, limit: int) -> list[int]:
    """Return the ids of up to `limit` matching tasks with ids below `before`, newest first."""
    params = {**_get_params(criteria), "before": before or MAX_BIGINT, "limit": limit}
    source = f"FROM {TASK_TABLE} WHERE id < %(before)s ORDER BY id DESC"
    if criteria == SearchCriteria():
        return [
            pk
            for (pk,) in db.execute_with_index_scans(
                f"SELECT id {source} LIMIT %(limit)s", **params
            )
        ]
    window = f"SELECT {_WINDOW_COLUMNS} {source} LIMIT {SCAN_WINDOW_FACTOR * limit}"
    rows = db.execute_with_index_scans(
        f"""SELECT id FROM ({window}) AS recent WHERE {_build_where(criteria)}
        ORDER BY id DESC LIMIT %(limit)s""",
        **params,
    )
    if len(rows) < limit:
        sources = " UNION ".join(
            f"SELECT id FROM ({source}) AS source{number}"
            for number, source in enumerate(_build_index_queries(criteria))
        )
        rows = db.execute_with_index_scans(f"{sources} ORDER BY id DESC LIMIT %(limit)s", **params)
    return [pk for (pk,) in rows]


def group_dead_letters(criteria: SearchCriteria, limit: int) -> list[DeadLetterGroupRow]:
    """Group the matching FAILED tasks by name, reason and error class, largest group first."""
    rows = db.execute_with_index_scans(
        f"""SELECT name, reason, error_class, count(*), max(id),
            {db.get_dialect().to_epoch_seconds("max(finished_at)")}
        FROM {TASK_TABLE} WHERE {FAILED_CONDITION} AND {_build_where(criteria)}
        GROUP BY name, reason, error_class ORDER BY 4 DESC, 5 DESC LIMIT %(limit)s""",
        **_get_params(criteria),
        limit=limit,
    )
    return [DeadLetterGroupRow(*row) for row in rows]


def list_name_queue_pairs() -> list[tuple[str, str]]:
    """Return the distinct (name, queue) pairs of all tasks except ready and claimed ones."""
    return db.execute_with_index_scans(
        f"SELECT DISTINCT name, queue_name FROM ({_build_groups_query(None)}) AS kind"
    )


def _get_params(criteria: SearchCriteria) -> dict[str, Any]:
    key, limit_key = criteria.key or (None, None)
    return {**asdict(criteria), "key": key, "limit_key": limit_key}


def _build_where(criteria: SearchCriteria) -> str:
    fields = {field for field, value in asdict(criteria).items() if value is not None}
    special_terms = {
        "dead_letters": "cause_id IS NULL",
        "key": "(unique_key = %(key)s OR limit_key = %(limit_key)s AND finished_at IS NULL)",
        "worker": f"worker_id = %(worker)s AND {_UNINDEXED_STATE} IN {CLAIMED_SQL}",
        "failed_after": f"finished_at >= {db.get_dialect().to_timestamp('%(failed_after)s')}",
    }
    terms = [
        special_terms.get(field) or f"{_COLUMN_BY_FIELD.get(field, field)} = %({field})s"
        for field in sorted(fields)
    ]
    return " AND ".join(terms) or "true"


def _build_index_queries(criteria: SearchCriteria) -> list[str]:
    """Return queries, each on one index, whose union contains the page."""

    def select_ids(index_condition: str, order: str = "id") -> str:
        return f"""SELECT id FROM {TASK_TABLE} WHERE {index_condition} AND {_build_where(criteria)}
            AND {order} < %(before)s ORDER BY {order} DESC LIMIT %(limit)s"""

    # These indexes are not ordered by id, so the planner would prefer the primary key.
    unfinished = {
        State.QUEUED: select_ids(READY_SQL, _UNINDEXED_ID),
        **{
            state: select_ids(f"state = '{state}'", _UNINDEXED_ID)
            for state in states.CLAIMED_STATES
        },
    }
    if criteria.worker is not None:
        return [unfinished[state] for state in states.CLAIMED_STATES]
    if criteria.key is not None:
        limited = select_ids("limit_key = %(limit_key)s AND finished_at IS NULL", _UNINDEXED_ID)
        return [select_ids("token >= 0 AND unique_key = %(key)s"), limited]
    if criteria.schedule is not None:
        return [select_ids("token >= 0")]
    if criteria.dead_letters or criteria.reason or criteria.error_class or criteria.failed_after:
        return [select_ids(FAILED_CONDITION)]
    sources = [source for state, source in unfinished.items() if criteria.state in (None, state)]
    return [*sources, _build_listed_query(criteria)]


def _build_listed_query(criteria: SearchCriteria) -> str:
    """Return a query for the newest tasks of each matching (state, hold, name, queue) group."""
    same_queue = build_ordered_equality("queue_name", "kind.queue_name")
    newest = f"""SELECT id FROM {TASK_TABLE} WHERE {LISTED_CONDITION} AND state = kind.state
        AND hold = kind.hold
        AND name = kind.name AND {same_queue} AND id < %(before)s
        ORDER BY queue_name DESC, id DESC LIMIT %(limit)s"""
    groups = (
        f"(SELECT * FROM ({_build_groups_query(criteria.state)}) AS known "
        f"WHERE {_build_where(criteria)}) AS kind"
    )
    return db.get_dialect().select_ids_per_row(groups, newest)


def _build_groups_query(state: str | None) -> str:
    condition = f"{LISTED_CONDITION} AND state = %(state)s" if state else LISTED_CONDITION
    return build_skip_scan(TASK_TABLE, condition, _GROUP_COLUMNS, fixed=bool(state))
