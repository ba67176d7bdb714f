import itertools

import pytest
from django.tasks.exceptions import InvalidTask

from django_ray import (
    InvalidOption,
    InvalidValue,
    child,
    fan_out,
    first_of,
    sleep,
    step,
    wait_for_signal,
    with_options,
    workflow,
)
from django_ray.exceptions import InvalidWorkflow
from django_ray.models import TaskExecution
from django_ray.workflows import graph
from tests.app.tasks import add, echo
from tests.workflows import tasks
from tests.workflows.helpers import (
    drain_and_get_row,
    drain_and_get_value,
    enqueue_uncompiled,
    register_graph,
    start_graph,
)

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def build_cycle():
    first = step(echo)
    first.after(step(echo, first))


MISTAKES = {
    "if": (lambda: 1 if step(echo) else 2, r"Write step\(...\).when\(node\)"),
    "loop": (lambda: list(step(echo)["rows"]), r"echo\['rows'\].*Write fan_out"),
    "comparison": (lambda: step(echo) == 1, "Compare in a step"),
    "sum": (lambda: 1 + step(echo), "compute there"),
    "text": (lambda: f"{step(echo)}", "format it there"),
    "key": (lambda: {step(echo): 1}, "make it a dict's value"),
    "slice": (lambda: step(echo)[1:], "index it there"),
    "name": (lambda: [step(echo).named("a"), sleep(1).named("a")], "Give each its own name"),
    "bracket": (lambda: step(echo).named("a[0]"), r"and no '\[', got 'a\[0\]'"),
    "cycle": (build_cycle, "wait for each other: echo -> echo_2 -> echo"),
    "function": (lambda: step(echo.func), "Decorate the function with @task"),
    "child": (lambda: child(echo), r"write step\(task"),
    "arguments": (lambda: step(add, 1), r"do not fit add\(\): missing a required argument: 'b'"),
    "undo": (lambda: step(echo).compensate(add), r"do not fit add\(\)"),
    "after": (lambda: step(echo).after(echo), "takes a node.*not the task echo"),
    "condition": (lambda: step(echo).when("SALE"), r"write bool\(value\)"),
    "power": (lambda: round(step(echo)) ** 2, "compute there"),
    "items": (lambda: fan_out(echo, "abc"), "needs a list of items, not str"),
    "endless": (lambda: fan_out(echo, itertools.count()), "more than 250,000 tasks.*batch_size"),
    "limit": (lambda: fan_out(echo, [], limit=0), "limit of fan_out.*at least 1"),
    "share": (lambda: fan_out(echo, [], max_failures="120%"), "between '0%' and '100%'"),
    "late": (lambda: sleep(step(echo)), "Pass that to a child workflow"),
    "duration": (lambda: sleep("soon"), "not a duration"),
    "default": (lambda: wait_for_signal("go", default=1), "give it a timeout"),
    "branches": (first_of, "needs the nodes"),
    "failures": (lambda: step(echo).failures, "Only a fan_out"),
    "nodes": (lambda: [sleep(1) for _ in itertools.count()], "at most 10,000 nodes.*fan_out"),
    "debounce": (
        lambda: step(with_options(echo, unique_key="k", debounce=1)),
        r"with_options\(echo, debounce=None\)",
    ),
    "key function": (
        lambda: fan_out(with_options(echo, unique_key=str), []),
        "Set its unique_key with @options",
    ),
}


@pytest.mark.parametrize(("build_graph", "message"), MISTAKES.values(), ids=MISTAKES)
def test_invalid_graph_raises_at_start_with_hint(build_graph, message):
    with pytest.raises(InvalidWorkflow, match=message):
        start_graph(build_graph)
    assert not TaskExecution.objects.exists()


@pytest.mark.parametrize(
    "use",
    [lambda n: step(echo, n), lambda n: step(echo).after(n), lambda n: n, lambda n: n.named("x")],
)
def test_node_of_another_run_is_rejected(use):
    kept = []
    start_graph(lambda: kept.append(step(echo)))
    with pytest.raises(InvalidWorkflow, match="belongs to another run"):
        start_graph(lambda: use(kept[0]))


@pytest.mark.parametrize("enqueue", [echo.enqueue, tasks.doubled.start])
def test_enqueue_instead_of_step_is_rejected(enqueue):
    with pytest.raises(InvalidWorkflow, match=r"write step\((echo|doubled), ...\) in place of"):
        start_graph(lambda: step(echo, enqueue(1)))


def test_after_takes_any_collection_of_nodes():
    def build_graph():
        named = {"a": step(echo), "b": step(echo)}
        step(echo).after(named.values(), (node for node in [step(echo)])).named("last")

    start_graph(build_graph)
    assert TaskExecution.objects.get(node="last").blockers == 3


def test_node_outside_workflow_is_rejected():
    with pytest.raises(InvalidWorkflow, match=r"outside a workflow.*\.start\(\)"):
        step(echo)


def test_unserializable_argument_error_names_its_path():
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidValue, match=r"Cannot create node echo: args\[0\] is a set"):
        start_graph(lambda: step(echo, {1}))
    with pytest.raises(InvalidValue, match="contains itself"):
        start_graph(lambda: step(echo, loop))


def test_compile_error_in_worker_fails_run():
    run = enqueue_uncompiled(tasks.flexible, register_graph(lambda: bool(step(echo))))
    row = drain_and_get_row(run)
    assert (row.state, row.reason) == ("FAILED", "permanent")
    assert ".when(node)" in row.error


def test_nesting_has_a_limit():
    assert drain_and_get_value(tasks.nested.start(graph.MAX_NESTING)) == "bottom"
    assert "nest at most 20 deep" in drain_and_get_row(tasks.nested.start(10**9)).error


def test_invalid_item_list_fails_fan_out_at_run_time(monkeypatch):
    monkeypatch.setattr(graph, "MAX_ITEMS", 3)
    assert "more than 3 tasks" in drain_and_get_row(tasks.squares.start(4)).error
    assert "not int" in drain_and_get_row(start_graph(lambda: fan_out(echo, step(echo, 5)))).error


async def async_workflow():
    pass


def test_declarations_are_checked(settings):
    with pytest.raises(InvalidTask, match="plain def"):
        workflow(async_workflow)
    with pytest.raises(InvalidTask, match="in place of @task"):
        workflow(echo)
    with pytest.raises(InvalidOption, match="deadline of build_cycle"):
        workflow(deadline="never")(build_cycle)
    with pytest.raises(InvalidOption, match=r"timeout belongs on a step.*deadline="):
        with_options(tasks.doubled, timeout=5)
