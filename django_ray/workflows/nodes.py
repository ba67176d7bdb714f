"""The functions that a workflow function calls to declare its graph."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from django.tasks import Task

from django_ray.exceptions import InvalidWorkflow
from django_ray.states import Kind
from django_ray.utils import parsing
from django_ray.utils.task_types import AnyTask
from django_ray.workflows import graph, references
from django_ray.workflows.graph import NodeSpec
from django_ray.workflows.references import Ref

if TYPE_CHECKING:
    from django_ray.workflows.decorators import Workflow

MAX_NAME_LENGTH = 200
_NO_DEFAULT: Any = object()

# The nodes declared so far by the workflow function that is being compiled.
current_nodes: ContextVar[list[Node] | None] = ContextVar("django_ray_graph", default=None)


class Node(Ref):
    """A node of the graph being compiled. Its methods modify and return it, so they chain."""

    def __init__(
        self,
        kind: str,
        label: str,
        spec: NodeSpec,
        task: AnyTask | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] = {},
    ) -> None:
        nodes = current_nodes.get()
        if nodes is None:
            raise InvalidWorkflow(
                f"The node {label} was created outside a workflow. Write it in a @workflow "
                "function, and call .start() on that."
            )
        if len(nodes) >= graph.MAX_NODES:
            raise InvalidWorkflow(
                f"A run has at most {graph.MAX_NODES:,} nodes. Write fan_out(task, items) in place "
                "of a loop of steps, or move some into a child."
            )
        super().__init__(self, [])
        self.graph, self.position = nodes, len(nodes)
        self.kind, self.label, self.spec, self.task = kind, label, spec, task
        self.is_named = False
        self.compensation: AnyTask | None = None
        self.call, spec.slots = references.extract_slots([args, kwargs], nodes)
        nodes.append(self)

    def after(self, *nodes: Ref | Iterable[Ref]) -> Self:
        """Wait for `nodes`, without receiving their results."""
        for argument in nodes:
            is_collection = isinstance(argument, Iterable) and not isinstance(argument, Ref | str)
            for node in argument if is_collection else [argument]:
                self.spec.needs.append(self._get_source(node, ".after()").position)
        return self

    def when(self, condition: Ref | bool) -> Self:
        """Run this node only if `condition` is true, and skip it otherwise."""
        return self._add_condition(condition, True, ".when()")

    def unless(self, condition: Ref | bool) -> Self:
        """Run this node only if `condition` is false, and skip it otherwise."""
        return self._add_condition(condition, False, ".unless()")

    def named(self, name: str) -> Self:
        """Set the node's name, which must be unique in its run."""
        self._get_source(self, ".named()")
        self.label, self.is_named = _parse_name(name, "A node's name"), True
        return self

    def compensate(self, task: AnyTask) -> Self:
        """Call `task` with this node's result if the run fails or is cancelled afterwards."""
        self._get_source(self, ".compensate()")
        if graph.is_workflow(_require_task(task, ".compensate()")):
            raise InvalidWorkflow(f".compensate() takes a task, and {task.name} is a workflow.")
        if self.compensation:
            raise InvalidWorkflow(f"{self!r} already has a compensation; do both in one task.")
        self.compensation = task
        return self

    @property
    def failures(self) -> Ref:
        """A fan-out's failed items: dicts of `index`, `id`, `reason` and `error`."""
        if self.kind != Kind.FAN_OUT:
            raise InvalidWorkflow(f"Only a fan_out has failures, and {self!r} is not one.")
        return Ref(self, [], failures=True)

    def _add_condition(self, condition: Ref | bool, expected: bool, caller: str) -> Self:
        if isinstance(condition, bool):
            self.spec.never |= condition != expected
        elif isinstance(condition, Ref):
            self.spec.conditions.append((self._get_source(condition, caller), expected))
        else:
            raise InvalidWorkflow(
                f"{caller} takes a node, True or False, "
                f"not {references.describe_value(condition)}. "
                "For a value that is known at the start, write bool(value)."
            )
        return self

    def _get_source(self, ref: object, caller: str) -> graph.Source:
        """Return the source of `ref`, after checking that both nodes are in the current graph."""
        references.get_source(self, current_nodes.get(), caller)
        return references.get_source(ref, self.graph, caller)


def step[**P](task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Node:
    """Add a node that runs `task`.

    A node in the arguments, however nested or indexed, is replaced by its result.
    """
    kind = Kind.RUN if graph.is_workflow(_require_task(task, "step()")) else Kind.STEP
    return Node(kind, task.name, NodeSpec(), task, args, kwargs)


def child[**P](workflow: Workflow[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Node:
    """Add a node that runs another workflow and has its result.

    The child's function receives actual values, not references.
    """
    if not graph.is_workflow(workflow):
        raise InvalidWorkflow("child() takes a @workflow. For a task, write step(task, ...).")
    return step(workflow, *args, **kwargs)


def fan_out(
    task: AnyTask,
    items: Ref | Iterable[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    max_failures: int | str = 0,
) -> Node:
    """Add a node that runs `task` for each item, or for each list of `batch_size` items.

    Its result is the list of their results, in the order of `items`.
    """
    caller = f"fan_out({_require_task(task, 'fan_out()').name})"
    spec = NodeSpec()
    if limit is not None:
        spec.limit = _parse_constant(parsing.parse_count, limit, f"The limit of {caller}")
    if batch_size is not None:
        spec.batch_size = _parse_constant(
            parsing.parse_count, batch_size, f"The batch_size of {caller}"
        )
    spec.max_failures, spec.max_failure_percent = _parse_constant(
        _parse_max_failures, max_failures, f"The max_failures of {caller}"
    )
    if not isinstance(items, Ref):
        if isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping):
            items = graph.collect_items(items, spec.batch_size)
        graph.check_items(items, spec.batch_size, caller)
    item_kwargs = _parse_constant(
        parsing.parse_dict, {} if kwargs is None else kwargs, f"The kwargs of {caller}"
    )
    return Node(Kind.FAN_OUT, task.name, spec, task, [items], item_kwargs)


def sleep(duration: parsing.Duration) -> Node:
    """Add a node that waits for `duration` without occupying a process."""
    return Node(
        Kind.SLEEP,
        "sleep",
        NodeSpec(seconds=_parse_constant(parsing.parse_duration, duration, "sleep()")),
    )


def wait_for_signal(
    name: str, *, timeout: parsing.Duration | None = None, default: Any = _NO_DEFAULT
) -> Node:
    """Add a node whose result is the value passed to `send_signal`.

    After `timeout` its result is `default`. Without a default, it then fails.
    """
    spec = NodeSpec(
        signal=_parse_name(name, "A signal's name"), has_default=default is not _NO_DEFAULT
    )
    if timeout is not None:
        spec.seconds = _parse_constant(
            parsing.parse_duration, timeout, f"The timeout of signal {name!r}"
        )
    elif spec.has_default:
        raise InvalidWorkflow(f"The default of signal {name!r} is never used; give it a timeout.")
    return Node(Kind.SIGNAL, spec.signal or "", spec, args=[default] * spec.has_default)


def first_of(*branches: Ref) -> Node:
    """Add a node that joins `branches`.

    Once all have ended, its result is that of the first branch that was not skipped.
    """
    if not branches:
        raise InvalidWorkflow("first_of() needs the nodes that end each branch.")
    node = Node(Kind.FIRST_OF, "first_of", NodeSpec())
    node.spec.choices = [
        references.get_source(branch, node.graph, "first_of()") for branch in branches
    ]
    return node


def _require_task(task: Any, caller: str) -> AnyTask:
    if not isinstance(task, Task):
        raise InvalidWorkflow(
            f"{caller} takes a task, not {references.describe_value(task)}. "
            "Decorate the function with @task, and pass it without calling or enqueuing it."
        )
    return task


def _parse_constant[T](parse: Callable[[Any], T], value: Any, description: str) -> T:
    if isinstance(value, Ref):
        raise InvalidWorkflow(
            f"{description} must be known at the start, so it cannot be {value!r}. "
            "Pass that to a child workflow, which gets its value."
        )
    try:
        return parse(value)
    except ValueError as error:
        raise InvalidWorkflow(f"{description}: {error}.") from None


def _parse_name(name: Any, description: str) -> str:
    text = _parse_constant(parsing.parse_text, name, description)
    if len(text) > MAX_NAME_LENGTH or "[" in text:
        raise InvalidWorkflow(
            f"{description} must have at most {MAX_NAME_LENGTH} characters and no '[', "
            f"got {text!r}."
        )
    return text


def _parse_max_failures(value: Any) -> tuple[int, float]:
    """Return (count, percentage), of which the one not given is 0."""
    if not (isinstance(value, str) and "%" in value):
        return parsing.parse_count(value, least=0), 0
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", value)
    if not match or float(match[1]) > 100:
        raise ValueError(f"expected a percentage between '0%' and '100%', got {value!r}")
    return 0, float(match[1])
