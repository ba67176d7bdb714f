import json
import math
from contextlib import contextmanager
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.tasks.exceptions import TaskResultDoesNotExist

from django_ray import (
    call,
    child,
    enqueue_many,
    fan_out,
    first_of,
    send_signal,
    sleep,
    step,
    wait_for_signal,
    with_options,
)
from django_ray.models import TaskExecution, WorkflowEvent
from django_ray.operations import find_task
from django_ray.operations.schedules import save_schedule
from django_ray.queue import complete
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.app.tasks import add, echo, succeed_on
from tests.workflows import tasks
from tests.workflows.helpers import (
    claim_tasks,
    drain_and_get_row,
    drain_and_get_value,
    enqueue_uncompiled,
    get_node_states,
    get_notes,
    get_step_row,
    register_graph,
    run_attempts,
    run_audit,
    run_graph,
    run_tasks,
    start_graph,
)
from tests.workflows.tasks import doubled, note, numbers, square

pytestmark = pytest.mark.django_db


def test_nested_and_indexed_references_resolve_to_results():
    def build_graph():
        data = step(echo, {"rows": [10, 20], 7: "seven"})
        summed = step(add, data["rows"][0], b=data["rows"][-1])
        return {"sum": summed, 1: (step(echo, [{None: data[7]}]),), "plain": 5}

    assert run_graph(build_graph) == {"sum": 30, "1": [[{"null": "seven"}]], "plain": 5}
    assert run_audit("--all")[0]["detail"]["states"] == {"SUCCEEDED": 3}


def test_nul_surrogate_and_infinity_pass_between_steps():
    value = {"\0\ud800": [math.inf, "\0"]}
    assert run_graph(lambda: step(echo, step(echo, value)["\0\ud800"])) == [math.inf, "\0"]


@pytest.mark.parametrize("size", [20_000, 300_000])
@pytest.mark.parametrize("keys", [[], ["k" * 43 + "="]], ids=["plain", "encrypted"])
def test_large_and_encrypted_values_pass_between_steps(settings, size, keys):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": keys}
    text = "secret" * (size // 6)

    def build_graph():
        big = first_of(step(echo, text))
        signal = wait_for_signal("more")
        return [fan_out(echo, [big, "secret"]), step(echo, signal).when(big), "secret"]

    run = start_graph(build_graph)
    send_signal(run.id, "more", text)
    assert drain_and_get_value(run) == [[text, "secret"], text, "secret"]
    assert ("secret" in str(list(TaskExecution.objects.values()))) == (not keys)


def test_run_without_nodes_ends_at_once():
    run = start_graph(lambda: 42)
    run.refresh()
    assert run.return_value == 42
    assert run_audit(run.id)[0]["topology_nodes"] == 0


def test_nodes_are_named_after_their_tasks():
    run = start_graph(lambda: [step(echo), step(echo), step(echo).named("echo_2"), sleep(1)])
    assert list(get_node_states(run)) == ["echo", "echo_3", "echo_2", "sleep"]


def test_starting_rolls_back_with_the_caller():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        doubled.start(1)
        raise ZeroDivisionError
    assert not TaskExecution.objects.exists()
    assert not WorkflowEvent.objects.exists()


def test_skipped_node_skips_its_dependents():
    def build_graph():
        no = step(echo, {"ok": False})
        left = step(note, "left").when(no["ok"])
        right = step(note, "right").unless(no["ok"])
        after = step(note, "after").after(left)
        never = step(note, "never").when(False)
        return [
            left["x"],
            fan_out(echo, left),
            after,
            first_of(after, right),
            first_of(left),
            never,
        ]

    assert run_graph(build_graph) == [None, None, None, "right", None, None]
    assert get_notes() == ["right"]


def test_missing_key_fails_the_node_that_needs_it():
    run = start_graph(lambda: step(note, step(echo, {})["absent"]))
    assert "The result of echo has no ['absent']" in drain_and_get_row(run).error
    assert get_node_states(run) == {"echo": "SUCCEEDED", "note": "FAILED"}
    assert not TaskExecution.objects.filter(kind="chore").exists()


def test_missing_key_in_the_result_fails_the_run_and_compensates():
    run = start_graph(lambda: step(note, 1).compensate(tasks.undo)["absent"])
    assert drain_and_get_row(run).state == "FAILED"
    assert get_notes() == ["1", "undo 1"]


def test_steps_take_task_options():
    gpu = with_options(echo.using(queue_name="ml", priority=7), num_gpus=1, timeout="5m")
    run = start_graph(lambda: step(gpu, step(succeed_on, 3)))
    assert drain_and_get_value(run) == 3
    row = get_step_row("echo")
    assert (row.queue_name, row.priority, row.pool) == ("ml", 7, '{"num_gpus":1.0}')
    assert row.options == '{"timeout": 300.0}'


def test_step_expiry_counts_from_when_it_is_queued():
    run = start_graph(lambda: step(with_options(echo, expires="1m")).after(sleep("1h")))
    assert drain_and_get_row(run, advance="2h").state == "SUCCEEDED"
    late = start_graph(lambda: step(with_options(echo, expires="1m")))
    advance_clock("2m")
    assert drain_and_get_row(late).state == "FAILED"
    assert get_node_states(late) == {"echo": "EXPIRED"}


def test_step_waits_for_its_run_after():
    later = echo.using(run_after=clock.now_datetime() + timedelta(hours=1))
    run = start_graph(lambda: step(later, 1))
    assert drain_and_get_row(run).state == "WAITING"
    assert drain_and_get_value(run, advance="61m") == 1


def test_key_functions_receive_resolved_arguments():
    run = start_graph(
        lambda: [
            step(tasks.per_customer, step(echo, "ann")),
            fan_out(tasks.per_customer, ["x", "y"]),
        ]
    )
    assert drain_and_get_value(run) == ["ann", ["x", "y"]]
    keys = TaskExecution.objects.exclude(limit_key=None).values_list("limit_key", flat=True)
    assert sorted(key.split()[1] for key in keys) == ["ann", "x", "y"]


def test_duplicate_step_takes_the_result_of_the_task_that_holds_its_key():
    tasks.once.using(run_after=clock.now_datetime() + timedelta(seconds=2)).enqueue("a")
    run = start_graph(lambda: [step(tasks.once, step(echo, "a")), fan_out(tasks.once, ["b", "b"])])
    assert drain_and_get_value(run, advance=4) == ["a", ["b", "b"]]
    assert get_notes() == ["b", "a"]


def test_steps_receive_run_id():
    inner = register_graph(lambda: step(tasks.whose))
    run = start_graph(
        lambda: [step(tasks.whose), step(tasks.whose_async), child(tasks.flexible, inner)]
    )
    assert drain_and_get_value(run) == [run.id, run.id, get_step_row("flexible").public_id]


def test_child_receives_resolved_arguments():
    assert run_graph(lambda: child(tasks.squares, step(add, 1, 2))) == 5
    assert run_graph(lambda: fan_out(doubled, step(numbers, 3), limit=2)) == [0, 2, 4]
    assert len(run_audit("--all")) == 6


def test_workflow_supports_task_api():
    first, second = enqueue_many(call(doubled, n) for n in (1, 2))
    later = doubled.using(run_after=clock.now_datetime() + timedelta(hours=1)).enqueue(3)
    unique = with_options(doubled, unique_key="k")
    assert unique.start(4).id == unique.start(5).id
    assert [drain_and_get_value(first), drain_and_get_value(second), find_task(later.id).state] == [
        2,
        4,
        "QUEUED",
    ]
    assert drain_and_get_value(later, advance="2h") == 6
    assert doubled.get_result(async_to_sync(doubled.astart)(7).id).args == [7]


def test_runs_that_start_together_get_one_graph_each():
    unique = with_options(doubled, unique_key="k")
    calls = [call(echo, 0), call(unique, 1), call(unique, 2), call(doubled, 3)]
    assert [drain_and_get_value(each) for each in enqueue_many(calls)] == [0, 2, 2, 6]
    assert TaskExecution.objects.filter(kind="step").count() == 2


def test_started_run_does_not_expire():
    run = start_graph(lambda: sleep("1h"), with_options(tasks.flexible, expires="1m"))
    assert drain_and_get_row(run, advance="2h").state == "SUCCEEDED"


def test_duplicate_start_does_not_replace_graph_of_key_holder():
    unique = with_options(doubled, unique_key="k")
    holder = enqueue_uncompiled(unique, 1)
    assert unique.start(2).id == holder.id
    assert drain_and_get_value(holder) == 2


class Tenant:
    current = None

    def capture(self):
        return {"tenant": self.current}

    @contextmanager
    def around(self, context, captured):
        note.func(f"{context.name.rpartition('.')[2]} for {captured['tenant']}")
        yield


def test_steps_items_and_children_inherit_middleware_context(settings, monkeypatch):
    settings.DJANGO_RAY = {"TASK_MIDDLEWARE": [f"{__name__}.Tenant"]}
    with monkeypatch.context() as patch:
        patch.setattr(Tenant, "current", "ann")
        run = start_graph(lambda: child(doubled, fan_out(square, [2])[0]))
    assert drain_and_get_value(run) == 8
    assert {"square for ann", "doubled for ann", "add for ann"} <= set(get_notes())


def test_steps_of_scheduled_run_inherit_scheduled_time():
    save_schedule("hourly", doubled, every="1h", args=[4])
    drain(advance="61m")
    run = TaskExecution.objects.get(kind="run")
    assert run.result == "8"
    assert get_step_row("add").scheduled_for == run.scheduled_for is not None


def test_step_failure_handler_receives_run_and_node():
    run = start_graph(lambda: step(with_options(square, on_failure=echo), step(add, -1, -1)))
    drain_and_get_row(run)
    report = json.loads(TaskExecution.objects.get(name=echo.module_path).result)
    assert (report["run_id"], report["node"], report["args"]) == (run.id, "square", [-2])


def test_concurrency_limit_counts_whole_runs():
    limited = with_options(tasks.approved, concurrency_limit=1)
    first, second = limited.start("a"), limited.start("b")
    drain()
    assert get_notes() == ["a"]
    send_signal(first.id, "approval", {"ok": False})
    assert drain_and_get_value(first, advance="11m") == "declined"
    assert (get_notes(), find_task(second.id).state) == (["a", "b"], "WAITING")


def test_run_keeps_graph_after_code_changes():
    name = register_graph(lambda: step(add, step(square, 3), 1))
    run = tasks.flexible.start(name)
    run_tasks()
    tasks.graph_builders[name] = lambda: step(note, "new code")
    TaskExecution.objects.filter(kind="run").update(name="tests.workflows.tasks.deleted")
    drain()
    assert (find_task(run.id).result, get_notes()) == ("10", [])


def test_duplicate_completion_is_counted_once():
    run = start_graph(lambda: step(note, [step(echo, 1), step(echo, 2)]))
    completed = run_attempts(claim_tasks())
    complete.complete_claims(completed)
    complete.complete_claims(completed)
    assert get_node_states(run)["note"] == "WAITING"
    assert drain_and_get_value(run) == [1, 2]


class TestWaiting:
    def test_waiting_run_has_no_queued_or_running_task(self):
        run = tasks.approved.start("order")
        drain()
        assert not TaskExecution.objects.filter(state__in=["QUEUED", "RUNNING"]).exists()
        assert send_signal(run.id, "approval", {"ok": True})
        assert drain_and_get_row(run, advance="9m").state == "WAITING"
        assert drain_and_get_value(run, advance="2m") == "shipped"
        assert not send_signal(run.id, "approval", {"ok": True})

    def test_early_signals_are_kept_in_order(self):
        def build_graph():
            first = wait_for_signal("go").after(sleep(5))
            return [first, wait_for_signal("go").after(first)]

        run = start_graph(build_graph)
        send_signal(run.id, "go", 1)
        send_signal(run.id, "go", 2)
        assert drain_and_get_value(run, advance=6) == [1, 2]

    def test_timeout_gives_the_default(self):
        assert drain_and_get_value(tasks.approved.start("order"), advance="61m") == "declined"
        assert run_graph(lambda: wait_for_signal("x", timeout=1, default=None), advance=2) is None

    def test_timeout_without_a_default_fails(self):
        row = drain_and_get_row(
            start_graph(lambda: wait_for_signal("go", timeout="1m")), advance="2m"
        )
        assert (row.state, row.reason) == ("FAILED", "timeout")
        assert "No signal 'go' came within 60 s" in row.error

    def test_signal_sent_before_timeout_takes_precedence(self):
        run = start_graph(lambda: wait_for_signal("go", timeout="1m"))
        send_signal(run.id, "go", "in time")
        advance_clock("2m")
        assert drain_and_get_value(run) == "in time"

    def test_signal_rolls_back_with_the_caller(self):
        run = start_graph(lambda: wait_for_signal("go"))
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            send_signal(run.id, "go")
            raise ZeroDivisionError
        assert drain_and_get_row(run).state == "WAITING"

    def test_signal_with_unknown_name_or_run_is_rejected(self):
        run = tasks.approved.start("order")
        with pytest.raises(ValueError, match="Did you mean 'approval'"):
            send_signal(run.id, "aproval")
        for wrong in (echo.enqueue().id, "nonsense", run.id.partition("-")[0]):
            with pytest.raises(TaskResultDoesNotExist):
                send_signal(wrong, "approval")
