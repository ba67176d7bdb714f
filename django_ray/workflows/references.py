"""Placeholders for results that do not exist yet, and the errors for using them as values."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from django.tasks import Task, TaskResult

from django_ray.exceptions import InvalidWorkflow
from django_ray.workflows.graph import Path, Slot, Source

if TYPE_CHECKING:
    from django_ray.workflows.nodes import Node

# `extract_slots` stops here. The codec rejects deeper values, and its error names the path.
_MAX_DEPTH = 210
_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def _make_rejecting_method(operation: str, hint: str) -> Callable[..., NoReturn]:
    def reject(self: Ref, *args: Any) -> NoReturn:
        raise InvalidWorkflow(
            f"{self!r} has no value while the workflow is compiled, so it cannot be {operation}. "
            f"{hint}"
        )

    return reject


_reject_arithmetic = _make_rejecting_method(
    "used in arithmetic", "Pass it to a step, and compute there."
)


# A reference represents any result, so type checkers must accept it for any parameter.
if TYPE_CHECKING:
    _Placeholder = Any
else:
    _Placeholder = object


class Ref(_Placeholder):  # type: ignore[misc]
    """A node's result, or a part of it. In another node's arguments it is replaced by the value."""

    def __init__(self, node: Node, path: Path, *, failures: bool = False) -> None:
        self._node, self._path, self._refers_to_failures = node, path, failures

    def __getitem__(self, key: str | int) -> Ref:
        if not isinstance(key, str | int):
            raise InvalidWorkflow(
                f"{self!r} must be indexed by a str or an int, got {key!r}. "
                "Pass the whole result to a step, and index it there."
            )
        return Ref(self._node, [*self._path, key], failures=self._refers_to_failures)

    def __repr__(self) -> str:
        path = "".join(f"[{key!r}]" for key in self._path)
        return f"<node {self._node.label}{'.failures' * self._refers_to_failures}{path}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"{self!r} has no {name!r}. Pass the node itself for its result, or node['key'] for "
            "a part of that."
        )

    __bool__ = _make_rejecting_method(
        "used as a boolean", "Write step(...).when(node) or .unless(node)."
    )
    __iter__ = __len__ = __contains__ = _make_rejecting_method(
        "iterated, unpacked or passed to len()", "Write fan_out(task, node), or index it: node[0]."
    )
    __str__ = __format__ = _make_rejecting_method(
        "converted to a string", "Pass it to a step, and format it there."
    )
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _make_rejecting_method(
        "compared", "Compare in a step, and write .when(that_step)."
    )
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = (
        _reject_arithmetic
    )
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = (
        _reject_arithmetic
    )
    __neg__ = __abs__ = __round__ = __invert__ = __and__ = __or__ = _reject_arithmetic
    __int__ = __float__ = __index__ = _reject_arithmetic
    __hash__ = _make_rejecting_method(
        "a dict's key or in a set", "Put it in a list, or make it a dict's value."
    )


def describe_value(value: object) -> str:
    """Describe `value` for an error message. The repr of a task or result takes several lines."""
    if isinstance(value, TaskResult):
        return f"what enqueuing {value.task.name} returned"
    return f"the task {value.name}" if isinstance(value, Task) else repr(value)


def get_source(ref: object, graph: object, caller: str) -> Source:
    """Return the `Source` of `ref`. Raise InvalidWorkflow unless it refers to a node of `graph`."""
    if not isinstance(ref, Ref):
        raise InvalidWorkflow(
            f"{caller} takes a node, such as step(...) returns, not {describe_value(ref)}."
        )
    if ref._node.graph is not graph:
        raise InvalidWorkflow(
            f"{ref!r} belongs to another run. Make nodes inside the workflow function that uses "
            "them, and pass values to a child as its arguments."
        )
    return Source(ref._node.position, ref._path, ref._refers_to_failures)


def extract_slots(value: Any, graph: object) -> tuple[Any, list[Slot]]:
    """Return a copy of `value` with each reference replaced by None, and a slot for each."""
    slots: list[Slot] = []
    ancestor_ids: set[int] = set()

    def copy_part(part: Any, path: Path) -> Any:
        if isinstance(part, Ref):
            slots.append((path, get_source(part, graph, "")))
            return None
        if isinstance(part, TaskResult):
            raise InvalidWorkflow(
                f"{part.task.name} was enqueued outside this run. In a workflow function, write "
                f"step({part.task.name}, ...) in place of .enqueue() or .start()."
            )
        is_nested = isinstance(part, Mapping | list | tuple)
        if not is_nested or id(part) in ancestor_ids or len(path) > _MAX_DEPTH:
            return part
        ancestor_ids.add(id(part))
        copied: Any
        if isinstance(part, Mapping):
            copied = {
                key: copy_part(item, [*path, _to_json_key(key)]) for key, item in part.items()
            }
        else:
            copied = [
                item if type(item) in _SCALAR_TYPES else copy_part(item, [*path, index])
                for index, item in enumerate(part)
            ]
        ancestor_ids.remove(id(part))
        return copied

    return copy_part(value, []), slots


def _to_json_key(key: Any) -> str:
    return str.__str__(key) if isinstance(key, str) else json.dumps(key, default=repr)
