"""The stored description of a workflow node, and graph algorithms that need no database.

The field names of `TaskSpec` and `NodeSpec`, and the field order of `Source`, are stored as JSON in
the `plan` column. Changing them breaks existing runs.
"""

import graphlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import batched, islice
from typing import TYPE_CHECKING, Any, TypeGuard

import msgspec
from msgspec import Struct

from django_ray.exceptions import InvalidWorkflow, PermanentError
from django_ray.states import Kind

if TYPE_CHECKING:
    from django_ray.workflows.decorators import Workflow

MAX_NODES = 10_000
MAX_ITEMS = 250_000
MAX_NESTING = 20
# The stored name of system tasks. `states.MOVED_PATHS` maps it to the function.
SYSTEM_TASK_NAME = "django_ray.runtime.chores.chore"

type Path = list[str | int]
_encode_json = json.JSONEncoder(separators=(",", ":")).encode


class Source(Struct, array_like=True):
    """A reference to `path` in the result, or in the failures, of the node at `position`."""

    position: int
    path: Path = []
    failures: bool = False


# A path inside a value, and the source whose result is inserted there.
type Slot = tuple[Path, Source]


class TaskSpec(Struct, omit_defaults=True):
    """The columns and options of a task whose arguments are not known yet."""

    columns: dict[str, Any]
    expires: float | None = None
    # See `NodeSpec.keys`.
    keys: dict[str, Any] | None = None


class NodeSpec(Struct, omit_defaults=True):
    """A node's behaviour, fixed when its run starts. User values are in its input, not here."""

    # The positions of its dependencies.
    needs: list[int] = []
    slots: list[Slot] = []
    # Each source with the truth value that `.when()` or `.unless()` requires.
    conditions: list[tuple[Source, bool]] = []
    # Whether a constant condition was false at compile time, so that the node is always skipped.
    never: bool = False
    expires: float | None = None
    # The per-call options that affect keys. None unless keys are computed when the node starts.
    keys: dict[str, Any] | None = None
    # The compensation.
    undo: TaskSpec | None = None
    # The duration of a sleep, a signal's timeout or a run's deadline.
    seconds: float | None = None
    signal: str | None = None
    has_default: bool = False
    # The branches of a `first_of`.
    choices: list[Source] = []
    # The task that a fan-out runs for each item.
    item: TaskSpec | None = None
    limit: int | None = None
    batch_size: int | None = None
    max_failures: int = 0
    max_failure_percent: float = 0
    # The number of runs above this node.
    depth: int = 0
    # Whether the text in its paths and `keys` is ciphertext.
    is_encrypted: bool = False

    @staticmethod
    def loads(text: str | None) -> NodeSpec:
        """Parse a `plan` column. NULL gives the default spec."""
        return msgspec.convert(json.loads(text), NodeSpec) if text else NodeSpec()

    def dumps(self) -> str:
        """Serialize the spec for the `plan` column."""
        # msgspec's JSON encoder rejects the lone surrogates that a path may contain.
        return _encode_json(msgspec.to_builtins(self))

    def get_sources(self) -> list[Source]:
        """Return every source that the node reads: in arguments, conditions and branches."""
        return [
            *(source for _, source in self.slots),
            *(source for source, _ in self.conditions),
            *self.choices,
        ]

    def inherits_skip(self, was_skipped: Callable[[int], bool]) -> bool:
        """Return whether all `choices`, or any other dependency, were skipped."""
        choices = {choice.position for choice in self.choices}
        if choices and all(map(was_skipped, choices)):
            return True
        return any(was_skipped(need) for need in self.needs if need not in choices)

    def tolerates_failures(self, failure_count: int, item_count: int) -> bool:
        """Return whether a fan-out may succeed with `failure_count` of its items failed."""
        return (
            failure_count <= self.max_failures
            or failure_count * 100 <= self.max_failure_percent * item_count
        )


def fill_slots(value: Any, slots: Sequence[Slot], read_source: Callable[[Source], Any]) -> Any:
    """Set each slot of `value` to its source's result, in place, and return `value`.

    Filling the same value again overwrites the earlier results.
    """
    wrapper = [value]
    for path, source in slots:
        *parent_path, last_key = 0, *path
        parent: Any = wrapper
        for key in parent_path:
            parent = parent[key]
        parent[last_key] = read_source(source)
    return wrapper[0]


def get_at_path(value: Any, path: Path, node_name: str, decode: Callable[[Any], Any]) -> Any:
    """Return the part of `value` at `path`. Raise PermanentError if it does not exist.

    `decode` is applied to each value before it is indexed.
    """
    for key in path:
        value = decode(value)
        try:
            value = value[str(key) if isinstance(value, dict) else key]
        except LookupError, TypeError, ValueError:
            subscripts = "".join(f"[{key!r}]" for key in path)
            raise PermanentError(f"The result of {node_name} has no {subscripts}.") from None
    return value


def sort_topologically(needs: Mapping[int, Collection[int]]) -> list[int]:
    """Return each position after its dependencies. Raise graphlib.CycleError for a cycle."""
    if all(need < position and need in needs for position in needs for need in needs[position]):
        return sorted(needs)
    return list(graphlib.TopologicalSorter(needs).static_order())


def link_dependencies(
    needs: Mapping[int, Collection[int]], done: Collection[int] = ()
) -> tuple[dict[int, int], dict[int, list[int]]]:
    """Return the pending dependency count and the dependents of each node not in `done`.

    A retry may repeat a node that precedes a node in `done`. The dependents of the latter then wait
    for the repeated node.
    """
    pending_ancestors: dict[int, set[int]] = {}
    pending_counts: dict[int, int] = {}
    dependents: dict[int, list[int]] = defaultdict(list)
    for position in sort_topologically(needs):
        pending = set().union(*(pending_ancestors.get(need, (need,)) for need in needs[position]))
        if position in done:
            pending_ancestors[position] = pending
        else:
            pending_counts[position] = len(pending)
            for need in pending:
                dependents[need].append(position)
    return pending_counts, dependents


def collect_items(items: Iterable[Any], batch_size: int | None) -> list[Any]:
    """Return `items` as a list, truncated to one more than `check_items` accepts."""
    return list(islice(items, MAX_ITEMS * (batch_size or 1) + 1))


def check_items(items: Any, batch_size: int | None, caller: str) -> None:
    """Raise InvalidWorkflow unless `items` is a list that creates at most MAX_ITEMS tasks."""
    if not isinstance(items, list):
        raise InvalidWorkflow(f"{caller} needs a list of items, not {type(items).__name__}.")
    if len(items) > MAX_ITEMS * (batch_size or 1):
        raise InvalidWorkflow(
            f"{caller} would make more than {MAX_ITEMS:,} tasks. Give it a larger batch_size."
        )


def split_items(items: list[Any], batch_size: int | None) -> list[Any]:
    """Return the argument of each task of a fan-out: an item, or a list of `batch_size` items."""
    if not batch_size:
        return items
    return [list(chunk) for chunk in batched(items, batch_size, strict=False)]


def is_workflow(task: object) -> TypeGuard[Workflow]:
    """Return whether `task` was declared with `@workflow`."""
    return bool(getattr(task, "columns", {}).get("kind") == Kind.RUN)
