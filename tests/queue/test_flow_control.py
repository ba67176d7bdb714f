"""Order, rate costs, pauses, overrides, and the wake-ups that admit a key."""

import json
from io import StringIO
from types import SimpleNamespace

import pytest
from django.core.management import call_command

from django_ray import call, enqueue_many, operations, options, with_options
from django_ray.exceptions import InvalidOption
from django_ray.models import LimitOverride, LimitWakeup, Worker
from django_ray.queue import claim, limits, transitions
from django_ray.queue.snapshot import read_snapshot
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.app.tasks import echo
from tests.queue.support import (
    claim_tasks,
    complete_claims,
    get_first_arguments,
    get_row,
    list_started_arguments,
    recover_worker,
)
from tests.queue.tasks import apply_event, call_api, export, prompt_model

pytestmark = pytest.mark.django_db


def get_wait_reason(result):
    """Return the task's reason for waiting, as if a worker served its queue."""
    worker = SimpleNamespace(takes_work=True, is_connected=True, unplaceable={}, row=Worker())
    return operations.get_wait_reason(get_row(result), [worker])


def claim_woken_tasks(count=100):
    """Claim without the sweep, which would make up for a missing wake-up."""
    transitions.promote_due_tasks()
    if (wakeup := read_snapshot().next_wakeup) is not None and wakeup <= clock.now():
        limits.admit_woken_tasks()
    return claim.claim_tasks(1, ["default"], "", claim.ClaimCapacity(count, count))


def test_retry_blocks_later_tasks_of_its_key_only():
    apply_event.enqueue("a", 0, 1)
    blocked = apply_event.using(priority=50).enqueue("a", 1)
    apply_event.enqueue("b", 0)
    assert drain() == 2
    assert "An earlier ordered task" in get_wait_reason(blocked)
    assert drain(advance=11) == 2
    assert list_started_arguments() == [["a", 0, 1], ["b", 0], ["a", 0, 1], ["a", 1]]


def test_order_continues_after_a_final_failure_or_a_cancel():
    apply_event.enqueue("a", 0, 9)
    waiting = apply_event.enqueue("a", 1, 1)
    apply_event.enqueue("a", 2)
    assert drain(advance=25, raise_errors=False) == 4
    operations.cancel(waiting.id)
    assert [json.loads(each.input)[0] for each in claim_woken_tasks()] == [["a", 2]]


def test_order_survives_a_lost_worker():
    enqueue_many(call(apply_event, "a", number) for number in range(3))
    (first,) = claim_tasks()
    recover_worker()
    advance_clock(1)
    assert [each.id for each in claim_tasks()] == [first.id]


def test_ordered_task_on_a_paused_queue_is_not_overtaken():
    apply_event.using(queue_name="mail").enqueue("a", 0)
    apply_event.enqueue("a", 1)
    limits.admit_tasks()
    operations.pause_queue("mail")
    assert drain() == 0
    operations.resume_queue("mail")
    drain()
    assert list_started_arguments() == [["a", 0], ["a", 1]]


def test_costs_fill_each_period_and_a_cheap_task_does_not_overtake():
    results = enqueue_many(call(prompt_model, tokens) for tokens in (60, 30, 20, 1, 79, 0.5))
    assert drain(advance=59) == 2
    assert "Its rate is used up until" in get_wait_reason(results[2])
    assert drain(advance=59) == 3
    assert drain(advance=59) == 1


def test_fractional_costs_use_the_whole_rate():
    enqueue_many([call(with_options(echo, rate_limit="3/m", rate_cost=0.1))] * 31)
    assert drain() == 30


def test_cost_above_a_lowered_limit_gets_a_period_to_itself():
    enqueue_many([call(prompt_model, 80)] * 2)
    operations.override_limit(prompt_model, rate_limit="10/m")
    assert (drain(advance=59), drain(advance=2)) == (1, 1)


@pytest.mark.once
@pytest.mark.parametrize(
    ("tokens", "message"),
    [(101, r"rate_cost \(101\) must be at most"), (-1, "rate_cost"), (None, "not a number")],
)
def test_invalid_cost_is_refused_at_enqueue(tokens, message):
    with pytest.raises(InvalidOption, match=message):
        prompt_model.enqueue(tokens)
    assert drain() == 0


@pytest.mark.once
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ordered": True, "concurrency_limit": 2}, "concurrency_limit must be 1, got 2"),
        ({"rate_limit": "5/s", "rate_cost": 6}, "must be at most the whole rate_limit"),
        ({"fairness_key": "a", "fairness_weight": 0}, "between 0.001 and"),
    ],
)
def test_contradictory_options_are_refused_where_declared(given, message):
    with pytest.raises(InvalidOption, match=message):
        options(**given)(lambda: None)
    with pytest.raises(InvalidOption, match=message):
        with_options(echo, **given)


@pytest.mark.once
@pytest.mark.parametrize("option", ["rate_cost", "fairness_weight"])
def test_option_without_its_partner_is_refused(option):
    with pytest.raises(InvalidOption, match=f"{option} needs a"):
        with_options(echo, **{option: 2}).enqueue()


def test_pause_key_holds_every_task_of_the_key():
    call_api.enqueue("a", True)
    waiting, _, _ = enqueue_many(call(call_api, tenant) for tenant in "aab")
    assert drain(advance="59m") == 2
    assert "A task paused it until" in get_wait_reason(waiting)
    assert drain(advance="2m") == 3


def test_operator_ends_a_tasks_pause():
    enqueue_many([call(call_api, "a", True), call(call_api, "a")])
    assert drain() == 1
    assert operations.clear_limit_override(call_api).count == 1
    assert len(claim_woken_tasks()) == 1


def test_pause_key_without_a_limit_delays_only_its_call(caplog):
    unlimited = with_options(call_api, concurrency_limit=None, limit_key=None)
    enqueue_many([call(unlimited, "a", True), call(unlimited, "a")])
    assert (drain(), drain(advance="61m")) == (2, 1)
    assert "needs a concurrency_limit or rate_limit" in caplog.text


def test_override_of_a_key_outranks_that_of_its_task_and_expires():
    enqueue_many(call(export, tenant) for tenant in "ab" * 9)
    limits.admit_tasks()
    operations.override_limit(export, concurrency_limit=1, expires_in="1m")
    operations.override_limit(export.module_path, key="b", concurrency_limit=4)
    assert sorted(get_first_arguments(claim_woken_tasks())) == [*"abbbb"]
    advance_clock(61)
    assert get_first_arguments(claim_woken_tasks()) == ["a"]
    limits.delete_expired_records()
    assert LimitOverride.objects.count() == 1


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_paused_key_starts_nothing_until_cleared(is_encrypted, settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["k" * 50] * is_encrypted}
    operations.override_limit(export, key=7, paused=True)
    paused, _ = export.enqueue(7), export.enqueue(77)
    assert drain(advance="1d") == 1
    assert get_wait_reason(paused).endswith("An operator paused it.")
    assert operations.clear_limit_override(export, key=get_row(paused).limit_key.split()[1])
    assert not operations.clear_limit_override(export, key=7)
    assert drain() == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": export}, "Give a concurrency_limit"),
        ({"paused": True}, "either a task or a limit group"),
        ({"task": echo, "paused": True}, "has no concurrency_limit"),
        ({"task": "exprt", "paused": True}, "exprt"),
        ({"group": "apo", "paused": True}, "No task has the limit_group"),
        ({"task": export, "key": "", "paused": True}, "key is empty"),
        ({"task": prompt_model, "key": "a", "paused": True}, "has no limit_key"),
        ({"task": apply_event, "concurrency_limit": 2}, "is ordered"),
        ({"task": export, "concurrency_limit": 0}, "concurrency_limit"),
        ({"task": export, "rate_limit": "often"}, "rate_limit"),
        ({"task": export, "paused": True, "expires_in": "soon"}, "not a duration"),
    ],
)
def test_invalid_override_changes_nothing(arguments, message):
    with pytest.raises(operations.OperationError, match=message):
        operations.override_limit(**arguments)
    assert not LimitOverride.objects.exists()


def test_command_lists_sets_and_clears_limits():
    def run(*args):
        call_command("django_ray", "limits", *args, stdout=(output := StringIO()))
        return output.getvalue()

    enqueue_many([call(with_options(echo, concurrency_limit=1, limit_group="api"))] * 5)
    assert "2 at once and 9/60s" in run("set", "--group=api", "--concurrency=2", "--rate=9/m")
    claim_tasks()
    (row,) = json.loads(run("list", "--format=json"))
    assert (row["key"], row["used_slots"], row["used_rate"], row["waiting"]) == (
        "group:api",
        2,
        2,
        3,
    )
    assert row["reason"] == "All its slots are in use."
    assert "(override)" in run("list", "--group=api")
    assert "restored" in run("clear", "--group=api")
    assert [action.verb for action in operations.list_actions().items] == [
        "clear limit",
        "set limit",
    ]


def test_each_event_wakes_its_key():
    limited = with_options(echo, concurrency_limit=1)
    first, _ = enqueue_many([call(limited)] * 2)
    assert len(claim_woken_tasks()) == 1
    operations.cancel(first.id)
    recover_worker()
    complete_claims(*(second := claim_woken_tasks()))
    assert (len(second), claim_woken_tasks()) == (1, [])
    operations.retry_task(first.id)
    assert len(claim_woken_tasks()) == 1
    recover_worker()
    advance_clock(1)
    assert len(claim_woken_tasks()) == 1
    assert not LimitWakeup.objects.exists()


def test_timer_wakes_a_rate_limited_key():
    enqueue_many([call(with_options(echo, rate_limit="1/m"))] * 2)
    complete_claims(*claim_woken_tasks())
    assert claim_woken_tasks() == []
    assert read_snapshot().next_wakeup == pytest.approx(clock.now() + 60, abs=20)
    advance_clock(61)
    assert len(claim_woken_tasks()) == 1


def test_end_of_a_round_wakes_the_keys_that_yield():
    limited = with_options(export, concurrency_limit=1)
    enqueue_many(call(limited, tenant) for tenant in "aab")
    complete_claims(*claim_woken_tasks(1))
    assert get_first_arguments(claim_woken_tasks()) == ["b"]
    assert get_first_arguments(claim_woken_tasks()) == ["a"]


def test_urgent_key_is_admitted_before_keys_that_woke_earlier(monkeypatch):
    monkeypatch.setattr(limits.keys, "WAKEUPS_PER_PASS", 5)
    enqueue_many(call(export, tenant) for tenant in range(50))
    export.using(priority=10).enqueue("urgent")
    assert get_first_arguments(claim_woken_tasks(1)) == ["urgent"]


def test_urgent_task_takes_the_slot_of_an_unclaimed_task():
    enqueue_many([call(export, "a")] * 3)
    limits.admit_woken_tasks()
    export.using(priority=10).enqueue("a")
    assert [each.priority for each in claim_woken_tasks()] == [10, 0]


def test_override_of_a_key_leaves_keys_that_begin_alike():
    enqueue_many(call(export, tenant) for tenant in ("acme", "acme corp"))
    operations.override_limit(export, key="acme", paused=True)
    assert get_first_arguments(claim_tasks()) == ["acme corp"]


def test_starts_count_against_the_period_that_applies_now():
    enqueue_many([call(prompt_model, 100)] * 3)
    operations.override_limit(prompt_model, rate_limit="100/d", expires_in="10m")
    assert (drain(advance="9m"), drain(advance="90s")) == (1, 1)
    operations.override_limit(prompt_model, rate_limit="100/h")
    assert (drain(advance="58m"), drain(advance="3m")) == (0, 1)


def test_tenants_cost_above_a_lowered_limit_stalls_no_other_tenant():
    fair = with_options(prompt_model, fairness_key=True)
    enqueue_many([call(fair, 8)] * 5 + [call(fair, 80)])
    operations.override_limit(prompt_model, rate_limit="10/m")
    assert drain(advance="1h") == 6
