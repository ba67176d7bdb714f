"""Compile a workflow: call its function, validate its graph and resolve each node's options."""

import graphlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from django_ray import payloads
from django_ray.exceptions import InvalidValue, InvalidWorkflow
from django_ray.payloads import codec
from django_ray.queue.records import TaskRow
from django_ray.states import Kind
from django_ray.tasks import declarations, registry, row_factory
from django_ray.tasks.declarations import COMPUTED_OPTIONS
from django_ray.utils import clock
from django_ray.utils.task_types import AnyTask
from django_ray.workflows import graph, references
from django_ray.workflows.engine.create import CompiledWorkflow
from django_ray.workflows.graph import TaskSpec
from django_ray.workflows.nodes import Node, current_nodes

if TYPE_CHECKING:
    from django_ray.workflows.decorators import Workflow

_KEY_DEPENDENT_OPTIONS = (
    *COMPUTED_OPTIONS,
    "unique_for",
    "debounce",
    "limit_group",
    "concurrency_limit",
    "rate_limit",
    "ordered",
)


def compile_workflow(
    workflow: Workflow, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> CompiledWorkflow:
    """Call the workflow function and return its validated graph.

    The arguments are encoded and decoded first, so that the function receives the same values in
    the caller's process as in a runner.
    """
    args, kwargs = codec.restore(_encode_call([args, kwargs], f"Cannot start {workflow.name}"))
    nodes: list[Node] = []
    token = current_nodes.set(nodes)
    try:
        return_value = workflow.func(*args, **kwargs)
    finally:
        current_nodes.reset(token)
    template, slots = references.extract_slots(return_value, nodes)
    result = f"[{codec.dumps(template, f'the result of {workflow.name}')},"
    result += f"{codec.dumps(msgspec.to_builtins(slots), 'the result')}]"
    payloads.check_size(result, f"The result of {workflow.name}")
    names = _assign_names(nodes)
    _resolve_dependencies(nodes, names)
    rows = [
        {**_build_node_row(node), "node": name} for node, name in zip(nodes, names, strict=True)
    ]
    return CompiledWorkflow(
        list(zip(rows, (n.spec for n in nodes), strict=True)), result, workflow.deadline
    )


def _assign_names(nodes: Sequence[Node]) -> list[str]:
    """Return a unique name for each node. A repeated default name gets a suffix: `_2`, `_3`."""
    explicit_names = Counter(node.label for node in nodes if node.is_named)
    for name, count in explicit_names.items():
        if count > 1:
            raise InvalidWorkflow(
                f"{count} nodes are named {name!r}. Give each its own name, as in "
                f'.named(f"{name}-{{number}}"), or leave .named() out.'
            )
    names, used_names, repeat_counts = [], set(explicit_names), Counter[str]()
    for node in nodes:
        name = node.label
        while not node.is_named and name in used_names:
            repeat_counts[node.label] += 1
            name = f"{node.label}_{repeat_counts[node.label] + 1}"
        used_names.add(name)
        names.append(name)
    return names


def _resolve_dependencies(nodes: Sequence[Node], names: Sequence[str]) -> None:
    """Add the nodes that each node reads to its `needs`, and reject cycles."""
    for node in nodes:
        spec = node.spec
        spec.needs = sorted({*spec.needs, *(source.position for source in spec.get_sources())})
    try:
        graph.sort_topologically({node.position: node.spec.needs for node in nodes})
    except graphlib.CycleError as error:
        cycle = " -> ".join(names[position] for position in error.args[1][:20])
        raise InvalidWorkflow(
            f"Dependency cycle. These nodes wait for each other: {cycle}. "
            "Remove an .after() or a .when()."
        ) from None


def _build_node_row(node: Node) -> TaskRow:
    task, spec, (args, kwargs) = node.task, node.spec, node.call
    row = {"kind": node.kind, "input": _encode_call(node.call, f"Cannot create node {node.label}")}
    if node.compensation:
        spec.undo = _build_task_spec(node.compensation, [None], {}, has_final_args=False)
    if task is None:
        return {"name": f"django_ray.{node.kind}", **row}
    if node.kind == Kind.FAN_OUT:
        spec.item = _build_task_spec(task, [None], kwargs, has_final_args=False)
        route = {key: spec.item.columns[key] for key in ("backend", "queue_name")}
        return {"name": f"django_ray.{node.kind}", **route, **row}
    task_spec = _build_task_spec(task, args, kwargs, has_final_args=not spec.slots)
    spec.expires, spec.keys = task_spec.expires, task_spec.keys
    return {**task_spec.columns, **row}


def _build_task_spec(
    task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any], *, has_final_args: bool
) -> TaskSpec:
    """Resolve the task's columns. Without `has_final_args`, computed keys are deferred."""
    factory = row_factory.get_factory(task)
    task_options = factory.options
    try:
        registry.bind_arguments(task, args, kwargs)
    except TypeError as error:
        raise InvalidWorkflow(f"The arguments do not fit {task.name}(): {error}.") from None
    if task_options.debounce:
        raise InvalidWorkflow(
            f"{task.name} is debounced, so another call could replace a step's arguments. "
            f"Write with_options({task.name}, debounce=None)."
        )
    task_spec = TaskSpec(
        {k: v for k, v in factory.columns.items() if k != "hold"}, task_options.expires
    )
    keys = [getattr(task_options, option) for option in COMPUTED_OPTIONS]
    if not has_final_args and any(key is True or callable(key) for key in keys):
        task_spec.keys = _get_key_overrides(task)
    elif factory.is_limited or any(key is not None for key in keys):
        row = factory.build_row(args, kwargs, clock.now())
        task_spec.columns |= {key: row[key] for key in COMPUTED_OPTIONS if key in row}
    return task_spec


def _get_key_overrides(task: AnyTask) -> dict[str, Any]:
    overrides = task.overrides if isinstance(task, declarations.RayTask) else {}
    key_overrides = {
        option: overrides[option] for option in _KEY_DEPENDENT_OPTIONS if option in overrides
    }
    for option, value in key_overrides.items():
        if callable(value):
            raise InvalidWorkflow(
                f"The arguments of {task.name} are known only later, and a function given to "
                f"with_options cannot be stored. Set its {option} with @options."
            )
    return {key: str(v) if v and key == "rate_limit" else v for key, v in key_overrides.items()}


def _encode_call(call: Sequence[Any], error_prefix: str) -> str:
    try:
        text = codec.dumps_call(*call)
        payloads.check_size(text, "The input")
    except InvalidValue as error:
        raise type(error)(f"{error_prefix}: {error}") from None
    return text
