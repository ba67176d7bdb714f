"""Annotations are never evaluated, so they may name imports that exist only for type checkers."""

from typing import TYPE_CHECKING

import pytest
from django.tasks import TaskContext, task

from django_ray import fan_out, options, schedule, schedules, step, workflow
from django_ray.testing import assert_enqueued, drain

if TYPE_CHECKING:
    from collections.abc import Sequence
    from decimal import Decimal

pytestmark = [pytest.mark.django_db, pytest.mark.once]


@task(unique_key=True)
def add_all(amounts: Sequence[Decimal], start: Decimal | None = None) -> Decimal:
    return sum(amounts)


@task(takes_context=True)
@options(concurrency_limit=1, limit_key="constant")
def get_attempt(context: TaskContext[..., int], amount: Decimal) -> int:
    return context.attempt


@workflow
def add_attempts(amounts: Sequence[Decimal]):
    return step(add_all, fan_out(get_attempt, amounts))


def test_unique_key_from_arguments(run_until_finished):
    result = add_all.enqueue([1, 2])
    assert add_all.enqueue(amounts=[1, 2]).id == result.id
    assert_enqueued(add_all, [1, 2])
    assert run_until_finished(result).return_value == 3


def test_workflow_steps(run_until_finished):
    assert run_until_finished(add_attempts.start([5, 6, 7])).return_value == 3


def test_schedule(monkeypatch):
    monkeypatch.setattr(schedules, "_declared", {})
    schedule("sum", add_all, every="1h", args=[[1]])
    assert drain(advance="1h", schedules=True) == 1
