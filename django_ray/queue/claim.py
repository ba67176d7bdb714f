"""QUEUED to RUNNING: finding ready tasks, and claiming as many as will start soon."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice, starmap
from operator import attrgetter
from typing import Any

from django_ray import conf, db
from django_ray.db.dialects import READY_SQL, TASK_TABLE, Dialect, unindex_number, unindex_text
from django_ray.models import TaskExecution, WorkflowStop
from django_ray.queue import cancel_requests, fairness, limits, queries
from django_ray.queue.records import ISOLATION_CRASH_COUNT, Claim
from django_ray.states import FAIR_POOL_SUFFIX, Kind
from django_ray.utils import clock

ORDER = "priority DESC, id"
# An input of this size weighs as much as a whole batch.
BATCH_BYTES = 4 * 2**20
# One statement reads this many queues, the most urgent first. SQLite's limit is 500 subqueries.
MAX_QUEUES_PER_CLAIM = 100
# Followers are not weighed, so their inputs must be small.
MAX_FOLLOWER_BYTES = 4096
#: The `pool` column of the tasks with a fairness key, given the parameter `pool`.
FAIR_POOL_SQL = f"%(pool)s || '{FAIR_POOL_SUFFIX}'"
_IS_ISOLATED = f"losses >= {ISOLATION_CRASH_COUNT}"
# The negation of `Claim.is_prefetchable`.
_RUNS_ALONE = f"solo OR {_IS_ISOLATED} OR input IS NULL"
_IS_WORKER_ALIVE = """NOT EXISTS (
    SELECT 1 FROM django_ray_worker AS w WHERE w.id = %(worker)s AND w.state = 'DEAD')"""
_LIMIT_COLUMNS = ("concurrency_limit", "rate_limit", "ordered")


@dataclass
class ClaimCapacity:
    """How much to claim. A weight of 1 occupies one runner."""

    budget: float
    max_rows: int
    # By task name. Tasks that are not listed, and those without prefetch, weigh 1.
    weights: Mapping[str, float] = field(default_factory=dict)
    takes_isolated: bool = True
    # See `find_exclusive`.
    takes_exclusive: bool = True
    # By queue, the priority and id to start from, when the index is slow to scan from its top.
    starts: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # One runner takes several tasks in turn, so they can share a concurrency slot.
    runs_in_sequence: bool = False
    # If given, only these numbers of tasks are claimed, from these backlogs.
    quotas: Mapping[fairness.Backlog, int] | None = None

    def is_met_by(self, claims: Sequence[Claim]) -> bool:
        """Return whether `claims` used this capacity. If not, the queue is probably empty."""
        if len(claims) >= self.max_rows:
            return True
        return sum(self.weights.get(each.name, 1) for each in claims) > self.budget / 2


def count_ready(queues: Sequence[str], pool: str, most: int) -> int:
    """Return the number of ready tasks on `queues`, up to `most`."""
    rows = db.execute_with_index_scans(
        f"""SELECT count(*) FROM (SELECT 1 FROM {TASK_TABLE} WHERE {READY_SQL}
        AND pool IN (%(pool)s, {FAIR_POOL_SQL})
        AND {db.get_dialect().match_json_list("queue_name", "queues", "text")}
            LIMIT %(most)s) AS ready""",
        queues=db.to_json(queues),
        pool=pool,
        most=most,
    )
    return int(rows[0][0])


def claim_tasks(
    worker_id: int, queues: Sequence[str], pool: str, capacity: ClaimCapacity
) -> list[Claim]:
    """Claim the most urgent ready tasks of `queues`, and return them in order.

    Tasks that share a concurrency slot are adjacent, and must run one after another.
    """
    claims = _claim_within_queue_limits(worker_id, queues, pool, capacity)
    return _add_followers(claims, capacity) if capacity.runs_in_sequence else claims


def _claim_within_queue_limits(
    worker_id: int, queues: Sequence[str], pool: str, capacity: ClaimCapacity
) -> list[Claim]:
    if not capacity.takes_exclusive:
        queues = [queue for queue in queues if queue not in _list_exclusive_queues()]
    limited = [queue for queue in queues if queue in conf.get_config().queue_limits]
    if not limited:
        return _claim_rows(worker_id, dict.fromkeys(queues, capacity.max_rows), pool, capacity)

    def take_within_limits() -> list[Claim]:
        allowed = dict.fromkeys(queues, capacity.max_rows) | limits.lock_queues(limited)
        # A limited queue's slots are for tasks that start at once, not for prefetched ones.
        most = {
            queue: min(count, max(1, int(capacity.budget))) if queue in limited else count
            for queue, count in allowed.items()
            if count > 0
        }
        claims = _claim_rows(worker_id, most, pool, capacity)
        limits.record_claims([claim for claim in claims if claim.queue_name in limited])
        return claims

    return db.run_in_transaction(take_within_limits)


def _claim_rows(
    worker_id: int, most: dict[str, int], pool: str, capacity: ClaimCapacity
) -> list[Claim]:
    if not (most := dict(islice(most.items(), MAX_QUEUES_PER_CLAIM))):
        return []
    sql, sources = db.get_dialect(), dict[str, object]()
    filters = _build_filters(sql, capacity.takes_isolated, capacity.takes_exclusive)
    if capacity.quotas is None:
        for index, (queue, count) in enumerate(most.items()):
            sources[f"queue{index}"], sources[f"most{index}"] = queue, count
            if queue in capacity.starts:
                sources[f"priority{index}"], sources[f"id{index}"] = capacity.starts[queue]
        statement = _build_queue_claim_sql(
            sql, tuple(queue in capacity.starts for queue in most), filters
        )
    else:
        statement = _build_quota_claim_sql(sql, filters)
        sources = _encode_quotas(capacity.quotas, most)
    rows = db.execute_prepared(
        statement,
        worker=worker_id,
        pool=pool,
        now=clock.now(),
        budget=float(capacity.budget),
        max_rows=capacity.max_rows,
        weights=db.to_json(capacity.weights),
        **sources,
    )
    return build_claims(rows)


def _encode_quotas(
    quotas: Mapping[fairness.Backlog, int], most: dict[str, int]
) -> dict[str, object]:
    """Return the parameters of `_build_quota_claim_sql`, within `most` tasks for each queue."""
    rows: dict[str, list[object]] = {"keyed": [], "unkeyed": []}
    for backlog, planned in quotas.items():
        if quota := min(planned, most.get(backlog.source, 0)):
            most[backlog.source] -= quota
            row = {"queue": backlog.source, "priority": backlog.priority, "quota": quota}
            rows["unkeyed" if backlog.key is None else "keyed"].append(
                row | {"fairness_key": backlog.key}
            )
    max_quota = max(quotas.values(), default=0)
    return {name: db.to_json(each) for name, each in rows.items()} | {"max_quota": max_quota}


def _add_followers(claims: list[Claim], capacity: ClaimCapacity) -> list[Claim]:
    """Fill `capacity` with held tasks that run after a quick task of their key, in its slot."""
    weights = capacity.weights
    leaders = {
        claim.limit_key: claim
        for claim in claims
        if claim.limit_key and claim.slot and claim.name in weights and claim.is_prefetchable
    }
    if not leaders:
        return claims
    used = sum(weights.get(claim.name, 1) if claim.is_prefetchable else 1 for claim in claims)
    share = min((capacity.budget - used) / len(leaders), 1)
    claim_counts = Counter(claim.limit_key for claim in claims)
    quotas = {
        key: min(
            int(share / weights[leader.name]) - 1, limits.MAX_READY_PER_KEY - claim_counts[key]
        )
        for key, leader in leaders.items()
    }
    rows = [{"key": key, "quota": quota} for key, quota in quotas.items() if quota > 0]
    if not rows:
        return claims
    followers = defaultdict(list)
    for follower in build_claims(
        db.execute_prepared(
            _build_follower_claim_sql(db.get_dialect()),
            quotas=db.to_json(rows),
            max_quota=max(quotas.values()),
            leaders=db.to_json({key: leader.id for key, leader in leaders.items()}),
            worker=claims[0].worker_id,
            now=clock.now(),
        )
    ):
        followers[follower.slot].append(follower)
    return [each for claim in claims for each in (claim, *followers.get(claim.slot, ()))]


def find_exclusive(claims: Sequence[Claim]) -> list[int]:
    """Return the indexes of the claims that a concurrency limit or a unique key applies to.

    These must have stopped before another worker may run them again.
    """
    queues = _list_exclusive_queues()
    return [
        index
        for index, each in enumerate(claims)
        if each.concurrency_limit or each.unique_slot is not None or each.queue_name in queues
    ]


def _list_exclusive_queues() -> set[str]:
    configured = conf.get_config().queue_limits.items()
    return {queue for queue, limit in configured if limit and limit.get("concurrency_limit")}


def build_claims(rows: list[Any]) -> list[Claim]:
    """Convert rows of `get_claim_columns` to claims, the most urgent first."""
    claims = [*starmap(Claim, rows)]
    if not db.is_postgresql():
        for claim in claims:
            claim.solo = bool(claim.solo)
    # Two stable sorts with C keys are faster than one with a tuple.
    claims.sort(key=attrgetter("id"))
    claims.sort(key=attrgetter("priority"), reverse=True)
    return claims


def get_claim_columns(sql: Dialect) -> str:
    """Return the SELECT list that fills a Claim."""
    columns = queries.build_select_list(sql, TaskExecution, Claim)
    return columns.replace(", pool,", f", rtrim(pool, '{FAIR_POOL_SUFFIX}'),")


def build_unpaused_condition(queue: str) -> str:
    """Return the SQL condition that `queue` is not paused."""
    return f"NOT EXISTS (SELECT 1 FROM django_ray_queue_pause p WHERE p.queue_name = {queue})"


def build_weight(sql: Dialect) -> str:
    """Return SQL for the part of a budget that a task takes, given the parameter `weights`."""
    return f"""CASE WHEN {_RUNS_ALONE} THEN 1
        ELSE {sql.greatest}(coalesce({sql.extract_json_number("weights", "name")}, 1),
            {sql.least}(CAST({sql.count_bytes("input")} AS float) / {BATCH_BYTES}, 1)) END"""


@cache
def _build_filters(sql: Dialect, takes_isolated: bool, takes_exclusive: bool) -> str:
    # Cancelled tasks whose rows do not say so yet: see cancel_requests and stop_requests.
    requested = f"SELECT task_id FROM {cancel_requests.TABLE}"
    stopping = f"{requested} UNION SELECT run_id FROM {WorkflowStop._meta.db_table}"
    filters = f"""({sql.match_subquery(unindex_number("id"), requested)}
        OR root_id IS NOT NULL
            AND {sql.match_subquery(unindex_number("root_id"), stopping)}) IS NOT TRUE"""
    if not takes_isolated:
        filters += f" AND NOT {_IS_ISOLATED}"
    if not takes_exclusive:
        filters += " AND concurrency_limit IS NULL AND unique_slot IS NULL"
    return filters


def _build_candidate_source(sql: Dialect) -> str:
    return f"""SELECT {sql.row_locator} AS address, id, priority, {build_weight(sql)} AS weight,
        {_IS_ISOLATED} AS is_isolated FROM {TASK_TABLE}"""


def _build_claimable_condition(queue: str, pool: str, filters: str) -> str:
    return f"""{READY_SQL} AND queue_name = {queue} AND pool = {pool}
        AND {build_unpaused_condition(queue)} AND {filters}"""


@lru_cache(maxsize=256)
def _build_queue_claim_sql(sql: Dialect, resumed: tuple[bool, ...], filters: str) -> str:
    def list_ranges(index: int) -> list[str]:
        if not resumed[index]:
            return ["true"]
        priority = f"%(priority{index})s"
        return [f"priority = {priority} AND id >= %(id{index})s", f"priority < {priority}"]

    return _build_claim_sql(
        sql,
        " UNION ALL ".join(
            f"""SELECT * FROM ({_build_candidate_source(sql)}
                WHERE {_build_claimable_condition(f"%(queue{index})s", "%(pool)s", filters)}
                    AND {part}
                ORDER BY {ORDER} LIMIT %(most{index})s {sql.skip_locked}) AS queue{index}"""
            for index in range(len(resumed))
            for part in list_ranges(index)
        ),
    )


@cache
def _build_quota_claim_sql(sql: Dialect, filters: str) -> str:
    keyed = _build_claimable_condition("given.queue", FAIR_POOL_SQL, filters)
    unkeyed = _build_claimable_condition("given.queue", "%(pool)s", filters)
    queries = {
        "keyed": fairness.build_backlog_query(keyed),
        "unkeyed": f"""SELECT id FROM {TASK_TABLE} WHERE {unkeyed}
            AND priority BETWEEN given.priority AND given.priority ORDER BY {ORDER}""",
    }
    ids = " UNION ALL ".join(
        sql.select_quota_ids(
            sql.unpack_json_rows(name, "given", queue="text", **fairness.QUOTA_TYPES), query
        )
        for name, query in queries.items()
    )
    return _build_claim_sql(
        sql, f"{_build_candidate_source(sql)} WHERE {sql.match_subquery('id', ids)}"
    )


def _build_claim_sql(sql: Dialect, candidates: str) -> str:
    # Of the candidates in order, take those that fit the budget, with one isolated task at most.
    chosen = f"""
        SELECT address FROM (
            SELECT address, sum(weight) OVER earlier AS load,
                count(*) FILTER (WHERE is_isolated) OVER earlier AS isolated_count
            FROM candidate WINDOW earlier AS (ORDER BY {ORDER} ROWS UNBOUNDED PRECEDING)
        ) AS weighed WHERE load <= %(budget)s + 1e-6 AND isolated_count <= 1 LIMIT %(max_rows)s"""
    return f"""
        WITH candidate AS MATERIALIZED ({candidates})
        UPDATE {TASK_TABLE} SET {_build_assignments(sql)}
        WHERE {sql.match_subquery(sql.row_locator, chosen)} AND {_IS_WORKER_ALIVE}
        RETURNING {get_claim_columns(sql)}"""


@cache
def _build_follower_claim_sql(sql: Dialect) -> str:
    given = sql.unpack_json_rows("quotas", "given", key="text", quota="int")
    held = f"hold = 'limited' AND limit_key = given.key ORDER BY {ORDER}"
    ids = sql.select_quota_ids(given, f"SELECT id FROM {TASK_TABLE} WHERE {held}")
    # Only a task like its leader, with the same limits, is known to be quick and allowed.
    is_alike = " AND ".join(
        f"leader.{column} IS NOT DISTINCT FROM t.{column}"
        for column in ("name", "queue_name", "pool", "priority", "fairness_key", *_LIMIT_COLUMNS)
    )
    leader_id = f"CAST({sql.extract_json_number('leaders', 't.limit_key')} AS bigint)"
    slot = f"""(SELECT leader.slot FROM {TASK_TABLE} AS leader WHERE leader.id = {leader_id}
        AND {unindex_text("leader.state")} = 'RUNNING'
            AND {unindex_number("leader.worker_id")} = %(worker)s AND {is_alike})"""
    # A workflow run keeps its slot after its claim has ended, so it cannot share one.
    return f"""
        UPDATE {TASK_TABLE} AS t SET {_build_assignments(sql)}, hold = '', slot = {slot}
        WHERE {sql.match_subquery("id", ids)} AND {slot} IS NOT NULL AND NOT ({_RUNS_ALONE})
            AND {sql.count_bytes("input")} <= {MAX_FOLLOWER_BYTES}
            AND coalesce(kind, '') <> '{Kind.RUN}'
            AND {_build_filters(sql, True, True)} AND {_IS_WORKER_ALIVE}
        RETURNING {get_claim_columns(sql)}"""


def _build_assignments(sql: Dialect) -> str:
    return f"""state = 'RUNNING', worker_id = %(worker)s,
        execution_generation = execution_generation + 1,
        claimed_at = {sql.to_timestamp("%(now)s")}"""
