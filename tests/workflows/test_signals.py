"""Idempotency keys, and signals that reach descendants."""

import uuid

import pytest
from asgiref.sync import async_to_sync

from django_ray import asend_signal, child, fan_out, send_signal, sleep, step, wait_for_signal
from django_ray.models import Action
from django_ray.operations import OperationError, runs
from django_ray.testing import advance_clock, drain
from tests.app.tasks import echo
from tests.payloads.support import open_transaction, run_and_roll_back
from tests.workflows.helpers import (
    drain_and_get_row,
    drain_and_get_value,
    get_node_states,
    get_step_row,
    register_graph,
    start_graph,
)
from tests.workflows.tasks import flexible

pytestmark = pytest.mark.django_db


def two_gates():
    first = wait_for_signal("approval")
    return [first, wait_for_signal("approval").after(first)]


def approval_child():
    return child(flexible, register_graph(lambda: wait_for_signal("approval")))


class TestIdempotencyKey:
    @pytest.mark.parametrize("key", ["click-1", 0, uuid.UUID(int=1), "\0\ud800" * 5000], ids=type)
    def test_repeat_is_ignored(self, key):
        run = start_graph(two_gates)
        assert send_signal(run.id, "approval", 1, idempotency_key=key)
        drain()
        assert async_to_sync(asend_signal)(run.id, "approval", 2, idempotency_key=key)
        drain()
        assert get_node_states(run) == {"approval": "SUCCEEDED", "approval_2": "WAITING"}
        send_signal(run.id, "approval", 3, idempotency_key="another")
        assert drain_and_get_value(run) == [1, 3]

    def test_key_is_scoped_to_run_and_name(self):
        started = [
            start_graph(lambda: [wait_for_signal("a"), wait_for_signal("b")]) for _ in range(2)
        ]
        for run in started:
            for name in "ab":
                send_signal(run.id, name, name, idempotency_key="order-1")
        assert [drain_and_get_value(run) for run in started] == [["a", "b"]] * 2

    def test_rollback_frees_the_key(self):
        run = start_graph(lambda: wait_for_signal("go"))
        run_and_roll_back(lambda: send_signal(run.id, "go", 1, idempotency_key="key"))
        send_signal(run.id, "go", 2, idempotency_key="key")
        assert drain_and_get_value(run) == 2

    def test_operation_reports_a_repeat_and_records_one_action(self):
        run = start_graph(two_gates)
        assert runs.signal_run(run.id, "approval", idempotency_key="key")
        repeat = runs.signal_run(run.id, "approval", idempotency_key="key")
        assert (repeat.count, "already received" in repeat.message) == (0, True)
        assert Action.objects.count() == 1

    @pytest.mark.parametrize("key", ["", " ", True, object(), ["a"]], ids=type)
    def test_invalid_key_is_rejected(self, key):
        run = start_graph(two_gates)
        with pytest.raises(ValueError, match="idempotency_key must be"):
            send_signal(run.id, "approval", idempotency_key=key)
        with pytest.raises(OperationError, match="idempotency_key must be"):
            runs.signal_run(run.id, "approval", idempotency_key=key)


class TestDescendants:
    @pytest.mark.parametrize("is_early", [True, False])
    def test_signal_to_the_root_reaches_a_grandchild(self, is_early):
        run = start_graph(lambda: fan_out(flexible, [register_graph(approval_child)]))
        if not is_early:
            drain()
        assert send_signal(run.id, "approval", "yes")
        assert drain_and_get_value(run) == ["yes"]

    def test_each_signal_completes_one_wait(self):
        run = start_graph(lambda: [approval_child(), approval_child()])
        drain()
        send_signal(run.id, "approval", 1)
        assert drain_and_get_row(run).state == "WAITING"
        send_signal(run.id, "approval", 2)
        assert drain_and_get_value(run) == [1, 2]

    def test_child_does_not_take_a_signal_that_its_parent_will_need(self):
        def build_graph():
            inner = approval_child().named("inner")
            return [inner, wait_for_signal("approval").after(inner)]

        run = start_graph(build_graph)
        send_signal(run.id, "approval", "outer")
        drain()
        send_signal(get_step_row("inner").public_id, "approval", "inner")
        assert drain_and_get_value(run) == ["inner", "outer"]

    def test_signal_reserved_for_a_skipped_wait_goes_to_the_child(self):
        def build_graph():
            is_needed = step(echo, False).after(sleep(5))
            return [approval_child(), wait_for_signal("approval").when(is_needed)]

        run = start_graph(build_graph)
        send_signal(run.id, "approval", "yes")
        assert drain_and_get_value(run, advance=6) == ["yes", None]

    def test_signal_to_a_child_does_not_reach_its_sibling(self):
        run = start_graph(lambda: [approval_child().named("a"), approval_child().named("b")])
        drain()
        for _ in range(2):
            send_signal(get_step_row("b").public_id, "approval")
        drain()
        assert get_node_states(run) == {"a": "WAITING", "b": "SUCCEEDED"}

    def test_signal_sent_in_time_wins_over_the_timeout_of_a_child(self):
        run = start_graph(
            lambda: child(flexible, register_graph(lambda: wait_for_signal("go", timeout=60)))
        )
        drain()
        send_signal(run.id, "go", "in time")
        advance_clock("2m")
        assert drain_and_get_value(run) == "in time"

    def test_name_that_no_descendant_awaits_is_rejected(self):
        run = start_graph(lambda: [approval_child(), fan_out(echo, [1]).after(sleep(5))])
        drain()
        with pytest.raises(ValueError, match="Did you mean 'approval'"):
            send_signal(run.id, "aproval")


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_signal_does_not_wait_for_a_locked_run():
    run = start_graph(lambda: wait_for_signal("go"))
    with open_transaction(lambda: runs.pause(run.id), commit=False):
        assert send_signal(run.id, "go", 1)
        assert get_node_states(run) == {"go": "WAITING"}
    assert drain_and_get_value(run) == 1
