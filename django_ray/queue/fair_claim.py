"""Claiming for a pool in which tasks have fairness keys, and charging keys for their run time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from django.tasks.base import TASK_MAX_PRIORITY

from django_ray import conf, db
from django_ray.db.dialects import READY_SQL, TASK_TABLE
from django_ray.queue import claim, fairness
from django_ray.queue.claim import ClaimCapacity
from django_ray.queue.records import Claim, ClaimKey, CompletedClaim
from django_ray.states import FAIR_POOL_SUFFIX
from django_ray.utils import clock

# A new key waits behind what is already claimed, so dispatches are this many times shorter.
DISPATCH_DIVISOR = 2.5
# Charged at the claim for a task that has never run, and corrected as it runs.
INITIAL_ESTIMATE_SECONDS = 0.1
# A claim that is older than this is charged for its age, so long tasks count before they end.
LONG_RUNNING_SECONDS = 0.25
MAX_ESTIMATES = 1000


@dataclass(slots=True)
class _Charge:
    key: str | None
    claimed_at: float
    seconds: float


class FairClaimer:
    """Claims the tasks of one pool, so that fairness keys share its runners by their weights."""

    def __init__(self, pool: str, *, measures_time: bool = True) -> None:
        """Without `measures_time`, all tasks cost the same, so the order is deterministic."""
        self._pool, self._measures_time = pool, measures_time
        self._shares = fairness.FairShares()
        self._estimates: dict[str, float] = {}
        # In the order of claiming.
        self._charges: dict[ClaimKey, _Charge] = {}

    def claim_tasks(
        self, worker_id: int, queues: Sequence[str], capacity: ClaimCapacity
    ) -> list[Claim]:
        """Like `claim.claim_tasks`. The weights in `capacity` are replaced."""
        scaled = {name: weight * DISPATCH_DIVISOR for name, weight in capacity.weights.items()}
        capacity.weights = {name: weight for name, weight in scaled.items() if weight < 1}
        self._charge_running_tasks()
        max_priority = TASK_MAX_PRIORITY
        while backlogs := [
            each for queue in queues for each in self._list_backlogs(queue, max_priority, capacity)
        ]:
            priority = max(backlog.priority for backlog in backlogs)
            urgent = [backlog for backlog in backlogs if backlog.priority == priority]
            if (claims := self._claim_backlogs(worker_id, urgent, capacity)) is not None:
                self._charge_claims(claims)
                return claims
            max_priority = priority - 1
        # A damaged row may be in the fair pool without a key, which no backlog lists.
        capacity.quotas, capacity.starts = None, {}
        return claim.claim_tasks(worker_id, queues, self._pool + FAIR_POOL_SUFFIX, capacity)

    def record_outcomes(self, completed: Sequence[CompletedClaim]) -> None:
        """Correct the charges for these claims with the time that they ran."""
        if not self._charges:
            return
        corrections: dict[str | None, float] = {}
        for finished, outcome in completed:
            if charge := self._charges.pop(finished.key, None):
                seconds = 0.0
                if outcome.started and outcome.finished:
                    seconds = outcome.finished - outcome.started
                    estimate = self._estimates.get(finished.name, seconds)
                    self._estimates[finished.name] = estimate + (seconds - estimate) / 10
                corrections[charge.key] = corrections.get(charge.key, 0) + seconds - charge.seconds
        for key, seconds in corrections.items():
            self._shares.charge(key, seconds)
        if len(self._estimates) > MAX_ESTIMATES:
            self._estimates.clear()

    def _claim_backlogs(
        self, worker_id: int, backlogs: list[fairness.Backlog], capacity: ClaimCapacity
    ) -> list[Claim] | None:
        """Claim from the backlogs that are next. Return None if none has a claimable task."""
        while backlogs:
            capacity.quotas = quotas = self._shares.plan_quotas(
                backlogs,
                capacity.budget,
                capacity.max_rows,
                lambda backlog: self._get_estimate(backlog.name),
            )
            if not quotas:
                return []
            queues = {backlog.source for backlog in quotas}
            if claims := claim.claim_tasks(worker_id, [*queues], self._pool, capacity):
                return claims
            if not (full_queues := queues & conf.get_config().queue_limits.keys()):
                # Their rows are locked, or their runs are stopping.
                self._shares.move_to_back([backlog.key for backlog in quotas])
            backlogs = [
                each for each in backlogs if each not in quotas and each.source not in full_queues
            ]
        return None

    def _get_estimate(self, name: str) -> float:
        return max(self._estimates.get(name, INITIAL_ESTIMATE_SECONDS), 1e-6)

    def _charge_claims(self, claims: Sequence[Claim]) -> None:
        now = clock.now()
        groups = Counter((each.fairness_key, each.name) for each in claims)
        estimates = {name: self._get_estimate(name) for _, name in groups}
        for each in claims if self._measures_time else ():
            self._charges[each.key] = _Charge(each.fairness_key, now, estimates[each.name])
        for (key, name), count in groups.items():
            self._shares.charge(key, count * estimates[name])

    def _charge_running_tasks(self) -> None:
        now = clock.now()
        for charge in self._charges.values():
            if (age := now - charge.claimed_at) < LONG_RUNNING_SECONDS:
                return
            if age > charge.seconds:
                self._shares.charge(charge.key, age - charge.seconds)
                charge.seconds = age

    def _list_backlogs(
        self, queue: str, max_priority: int, capacity: ClaimCapacity
    ) -> list[fairness.Backlog]:
        size = claim.build_weight(db.get_dialect())
        ready = f"{READY_SQL} AND queue_name = %(queue)s AND priority <= %(max_priority)s"
        params = {
            "queue": queue,
            "pool": self._pool,
            "weights": db.to_json(capacity.weights),
            "max_priority": max_priority,
        }
        unkeyed = db.execute_prepared(
            f"""SELECT {fairness.build_backlog_columns(size)} FROM {TASK_TABLE}
            WHERE {ready} AND pool = %(pool)s ORDER BY {claim.ORDER} LIMIT 1""",
            **params,
        )
        keyed = f"{ready} AND pool = {claim.FAIR_POOL_SQL}"
        return [
            *(fairness.Backlog(queue, *row) for row in unkeyed),
            *self._shares.list_backlogs(queue, keyed, size, **params),
        ]
