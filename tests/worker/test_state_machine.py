"""Compares the queue with an in-memory model, under late, duplicate and lost outcomes."""

from dataclasses import dataclass

import pytest
from django.db import transaction
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from django_ray import states, with_options
from django_ray.exceptions import Retry
from django_ray.models import TaskAttempt, TaskExecution
from django_ray.queue import claim, complete, limits, task_updates, transitions
from django_ray.runtime import outcomes
from django_ray.utils import clock
from tests.app.tasks import echo
from tests.support.rows import get_pk

LIMIT = 2


@dataclass
class ExpectedTask:
    priority: int
    max_attempts: int
    max_reclaims: int
    is_limited: bool
    state: str = "QUEUED"
    is_deferred: bool = False
    generation: int = 0
    attempts: int = 0
    reclaims: int = 0
    result: str | None = None
    checkpoint: str | None = None


class QueueStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.atomic = transaction.atomic()
        self.atomic.__enter__()
        self.tasks = {}
        # Every claim ever made, so that superseded ones write too.
        self.claims = []

    def teardown(self):
        transaction.set_rollback(True)
        self.atomic.__exit__(None, None, None)

    def select_claim(self, index):
        """Return a claim, and its expected task unless the claim has been superseded."""
        selected = self.claims[-1 - index % len(self.claims)]
        task = self.tasks[selected.id]
        is_current = (
            task.generation == selected.execution_generation and task.state in states.CLAIMED_STATES
        )
        return selected, task if is_current else None

    @rule(
        priority=st.integers(-1, 1),
        max_attempts=st.integers(1, 3),
        max_reclaims=st.integers(0, 2),
        is_limited=st.booleans(),
    )
    def enqueue(self, priority, max_attempts, max_reclaims, is_limited):
        limit = LIMIT if is_limited else None
        options = {"max_attempts": max_attempts, "max_reclaims": max_reclaims}
        task = with_options(echo, concurrency_limit=limit, **options).using(priority=priority)
        self.tasks[get_pk(task.enqueue())] = ExpectedTask(
            priority, **options, is_limited=is_limited
        )

    @precondition(lambda self: self.tasks)
    @rule(worker=st.integers(1, 3), count=st.integers(1, 4))
    def claim_tasks(self, worker, count):
        limits.admit_tasks()
        claims = claim.claim_tasks(worker, ["default"], "", claim.ClaimCapacity(count, count))
        order = [(-each.priority, each.id) for each in claims]
        assert order == sorted(order)
        for each in claims:
            task = self.tasks[each.id]
            assert (task.state, task.is_deferred) == ("QUEUED", False)
            task.state, task.generation = "RUNNING", task.generation + 1
        for pk, task in self.tasks.items():
            if task.state == "QUEUED" and not task.is_deferred and not task.is_limited:
                assert len(claims) == count and (-task.priority, pk) > order[-1]
        self.claims += claims

    @precondition(lambda self: self.claims)
    @rule(
        index=st.integers(0, 5),
        scenario=st.sampled_from(["succeeds", "raises", "snoozes", "crashes", "is unstarted"]),
    )
    def complete_claim(self, index, scenario):
        selected, task = self.select_claim(index)
        result = str(selected.execution_generation)
        selected.reclaims = task.reclaims if task else selected.reclaims
        outcome = {
            "succeeds": lambda: selected.build_outcome(
                "SUCCEEDED", ending="succeeded", result=result
            ),
            "raises": lambda: outcomes.build_error_outcome(selected, ValueError()),
            "snoozes": lambda: outcomes.build_error_outcome(selected, Retry(60)),
            "crashes": lambda: outcomes.build_lost_outcome(selected, "crashed", "", alone=True)[0],
            "is unstarted": selected.build_unstarted_outcome,
        }[scenario]()
        complete.complete_claims([(selected, outcome)])
        if not task:
            return
        was_cancelled = task.state == "CANCELLING"
        task.attempts += scenario in ("succeeds", "raises") or (
            was_cancelled and scenario != "is unstarted"
        )
        task.result = result if scenario == "succeeds" else None
        task.state = "SUCCEEDED" if scenario == "succeeds" else "QUEUED"
        if scenario == "raises" and task.attempts >= task.max_attempts:
            task.state = "FAILED"
        elif scenario == "crashes":
            task.state = "FAILED" if task.reclaims >= task.max_reclaims else "QUEUED"
            task.reclaims += task.state == "QUEUED"
        task.state = "CANCELLED" if was_cancelled else task.state
        task.is_deferred = task.state == "QUEUED" and scenario != "is unstarted"

    @precondition(lambda self: self.claims)
    @rule(index=st.integers(0, 5), value=st.integers(0, 9))
    def save_checkpoint(self, index, value):
        selected, task = self.select_claim(index)
        assert task_updates.save_checkpoint(selected, str(value), is_new=True) == bool(task)
        if task:
            task.checkpoint, task.reclaims = str(value), 0

    @precondition(lambda self: self.tasks)
    @rule(index=st.integers(0, 20), operation=st.sampled_from(["cancel", "retry"]))
    def cancel_or_retry(self, index, operation):
        pk, task = list(self.tasks.items())[index % len(self.tasks)]
        if operation == "cancel":
            transitions.cancel_tasks([pk])
            task.state = {"QUEUED": "CANCELLED", "RUNNING": "CANCELLING"}.get(
                task.state, task.state
            )
            task.is_deferred = False
        elif transitions.requeue_tasks([pk]):
            assert task.state in ("FAILED", "CANCELLED")
            task.state, task.max_attempts, task.reclaims = "QUEUED", task.attempts + 1, 0
        else:
            assert task.state not in ("FAILED", "CANCELLED")

    @rule()
    def advance_clock(self):
        clock.offset += 7200
        transitions.promote_due_tasks()
        for task in self.tasks.values():
            task.is_deferred = False

    @invariant()
    def check_rows_match_model(self):
        rows = TaskExecution.objects.in_bulk()
        assert rows.keys() == self.tasks.keys()
        counted = TaskAttempt.objects.filter(ending__in=states.COUNTED_ENDINGS)
        counted_task_ids = list(counted.values_list("task_id", flat=True))
        for pk, task in self.tasks.items():
            row = rows[pk]
            assert (row.state, row.hold == "deferred") == (task.state, task.is_deferred)
            assert (row.execution_generation, row.reclaims) == (task.generation, task.reclaims)
            assert row.attempts == task.attempts == counted_task_ids.count(pk)
            assert row.checkpoint == task.checkpoint
            assert row.state != "SUCCEEDED" or row.result == task.result == str(task.generation)
        active = [
            t for t in self.tasks.values() if t.is_limited and t.state in states.CLAIMED_STATES
        ]
        assert len(active) <= LIMIT


@pytest.mark.django_db
def test_queue_matches_model():
    hypothesis_settings = settings(
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        deadline=None,
        max_examples=25,
        stateful_step_count=40,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(QueueStateMachine, settings=hypothesis_settings)
