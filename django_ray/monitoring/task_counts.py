"""Count the stored tasks by state, at a cost that is bounded for any table size."""

from collections import Counter

from django_ray import db, states
from django_ray.db.dialects import READY_SQL, TASK_TABLE
from django_ray.monitoring.task_search import LISTED_CONDITION
from django_ray.states import State

EXACT_BELOW = 50_000
SAMPLED_PAGES, SAMPLED_ROWS = 1000, 20_000

# Each condition is that of a partial index, and together they cover the table.
_INDEX_CONDITIONS = [
    (State.QUEUED, READY_SQL),
    *((state, f"state = '{state}'") for state in states.CLAIMED_STATES),
    *(
        (state, f"{LISTED_CONDITION} AND state = '{state}'")
        for state in (State.QUEUED, State.WAITING, *states.FINAL_STATES)
    ),
]


def count_by_state() -> tuple[dict[str, int], frozenset[str]]:
    """Return the count of every state, and the states whose counts are estimated from a sample."""
    counts = Counter(dict.fromkeys(states.get_values(State), 0))
    queries = (
        f"""SELECT '{state}', count(*)
        FROM (SELECT 1 FROM {TASK_TABLE} WHERE {condition} LIMIT {EXACT_BELOW}) AS part"""
        for state, condition in _INDEX_CONDITIONS
    )
    for state, count in db.execute_with_index_scans(" UNION ALL ".join(queries)):
        counts[state] += count
    estimated_states = frozenset(state for state, count in counts.items() if count >= EXACT_BELOW)
    sampled = _estimate_counts() if estimated_states else {}
    for state in estimated_states:
        counts[state] = max(counts[state], sampled.get(state, 0))
    return dict(counts), estimated_states


def _estimate_counts() -> dict[str, int]:
    if db.is_postgresql():
        ((page_count,),) = db.run_query(
            f"SELECT pg_relation_size('{TASK_TABLE}') / current_setting('block_size')::int"
        )
        stride: float = max(1, page_count // SAMPLED_PAGES)
        # Evenly spaced pages: TABLESAMPLE would take a random number of them, and be less exact.
        source = f"""unnest(ARRAY(SELECT generate_series(0, {page_count}, {stride}))) AS page,
            LATERAL (
            SELECT state FROM {TASK_TABLE} WHERE ctid > ('(' || page || ',0)')::tid
            AND ctid < ('(' || page + 1 || ',0)')::tid OFFSET 0) AS sampled"""
    else:
        ((min_id, max_id),) = db.run_query(
            f"SELECT (SELECT min(id) FROM {TASK_TABLE}), max(id) FROM {TASK_TABLE}"
        )
        stride = max(1, (max_id - min_id + 1) / SAMPLED_ROWS)
        source = f"""(WITH RECURSIVE sample (at) AS (SELECT {min_id} UNION ALL
            SELECT at + {stride} FROM sample WHERE at + {stride} <= {max_id}) SELECT at FROM sample)
            CROSS JOIN {TASK_TABLE} ON id = CAST(at AS integer)"""
    rows = db.run_query(f"SELECT state, count(*) FROM {source} GROUP BY state")
    return {state: round(count * stride) for state, count in rows}
