"""Compute the transition of a node whose dependencies, or whose own work, have ended.

These functions only read. A worker calls them inside its transaction (`in_transaction=True`), and a
system task outside any.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from django_ray import payloads
from django_ray.exceptions import PermanentError
from django_ray.payloads import codec
from django_ray.states import Kind, Phase, State
from django_ray.tasks import declarations, registry, row_factory
from django_ray.utils import clock
from django_ray.values import arrays, restore_values
from django_ray.workflows import graph
from django_ray.workflows.engine import node_results
from django_ray.workflows.engine.node_results import NodeAddress, ResultReader
from django_ray.workflows.engine.node_transitions import NodeTransition
from django_ray.workflows.engine.plan_encryption import decrypt_spec
from django_ray.workflows.graph import NodeSpec, Slot
from django_ray.workflows.run_rows import NodeRow


def load_dependencies(
    nodes: Sequence[tuple[NodeRow, NodeSpec]], *, in_transaction: bool
) -> ResultReader:
    """Return a reader with the states and results that `nodes` need, from one query."""
    requests: dict[NodeAddress, bool] = {}
    for node, spec in nodes:
        for address, needs_result in node_results.build_requests(
            node.parent_id or 0, spec.needs, spec.get_sources()
        ).items():
            requests[address] = requests.get(address) or needs_result
    return ResultReader(requests, in_transaction=in_transaction)


def evaluate_start(node: NodeRow, spec: NodeSpec, reader: ResultReader) -> NodeTransition:
    """Return the transition that starts or skips `node`.

    A fan-out that stays WAITING with `members` None has yet to be expanded into items.
    """
    run_id, spec = node.parent_id or 0, decrypt_spec(spec)
    if _is_skipped(node, spec, reader):
        return NodeTransition.for_node(node, State.SKIPPED)
    if node.kind == Kind.FIRST_OF:
        branch = next(c for c in spec.choices if not reader.is_skipped(run_id, c.position))
        return _build_success_transition(node, reader.read_source(run_id, branch))
    if node.kind == Kind.FAN_OUT and node.members is None:
        reader.require_background()
    if node.kind in (Kind.FAN_OUT, Kind.SLEEP, Kind.SIGNAL) or node.members is not None:
        transition = NodeTransition.for_node(node, State.WAITING, Phase.RUNNING)
        transition.timer_at = None if spec.seconds is None else clock.now() + spec.seconds
        return transition
    return _build_queued_transition(node, spec, reader)


class FinishEvaluator:
    """Build the results of runs, of fan-outs, and of signal waits that return their default."""

    def __init__(self, *, in_transaction: bool) -> None:
        self.reader = ResultReader({}, in_transaction=in_transaction)
        self._requests: dict[NodeAddress, bool] = {}

    def prepare_transition(self, node: NodeRow) -> Callable[[], NodeTransition]:
        """Return a function that builds the transition that finishes `node`.

        Call it only after all nodes are prepared, so that one query reads for all of them.
        """
        if node.kind == Kind.FAN_OUT:
            self.reader.require_background()
            return lambda: NodeTransition.for_node(
                node, State.SUCCEEDED, text=node_results.gather_item_results(node.id)
            )
        if node.kind == Kind.SIGNAL:
            run_id, slots, path = node.parent_id or 0, decrypt_spec(node.get_spec()).slots, [0, 0]
            template = self.reader.read_column(node, "input")
        else:
            template, stored_slots = self.reader.read_column(node, "checkpoint")
            run_id, slots, path = node.id, msgspec.convert(stored_slots, list[Slot]), []
        self._requests |= node_results.build_requests(run_id, (), [source for _, source in slots])

        def build_transition() -> NodeTransition:
            self.reader.fetch_rows(self._requests)
            self._requests = {}
            filled = graph.fill_slots(template, slots, partial(self.reader.read_source, run_id))
            return _build_success_transition(
                node, graph.get_at_path(filled, [*path], "", self.reader.decode_value)
            )

        return build_transition


def resolve_arguments(node: NodeRow, spec: NodeSpec, reader: ResultReader) -> Any:
    """Return the node's `[args, kwargs]`, with references replaced by results."""
    read_source = partial(
        reader.read_source, node.parent_id or 0, to_compensate=node.kind == Kind.COMPENSATION
    )
    return graph.fill_slots(reader.read_column(node, "input"), spec.slots, read_source)


def get_keyed_row_factory(
    task_name: str, key_options: Mapping[str, Any]
) -> row_factory.TaskRowFactory:
    """Return a row factory for the task with `key_options` applied.

    Key functions cannot be stored, so they come from the task's current code.
    """
    return row_factory.TaskRowFactory(
        declarations.with_options(registry.resolve_task(task_name), **key_options)
    )


def _is_skipped(node: NodeRow, spec: NodeSpec, reader: ResultReader) -> bool:
    run_id = node.parent_id or 0
    if spec.never or spec.inherits_skip(partial(reader.is_skipped, run_id)):
        return True
    return any(
        _is_true(reader.decode_value(reader.read_source(run_id, source)), node) != expected
        for source, expected in spec.conditions
    )


def _is_true(condition: Any, node: NodeRow) -> bool:
    if arrays.is_array(condition) and condition.size != 1:
        raise PermanentError(
            f"A condition of {node.node} is an array of {condition.size} items, which has no "
            "truth value. Return array.any() or array.all()."
        )
    return bool(condition)


def _build_queued_transition(node: NodeRow, spec: NodeSpec, reader: ResultReader) -> NodeTransition:
    transition = NodeTransition.for_node(node, State.QUEUED, Phase.RUNNING)
    transition.expires_in, transition.new_unique_key = spec.expires, node.unique_key
    if node.unique_key is not None or spec.keys is not None:
        reader.require_background()
    if spec.slots:
        args, kwargs = resolve_arguments(node, spec, reader)
        transition.text = codec.dumps_call(args, kwargs)
        payloads.check_size(transition.text, f"The input of {node.node}")
        if spec.keys is not None:
            args, kwargs = restore_values([args, kwargs])
            row = get_keyed_row_factory(node.name, spec.keys).build_row(args, kwargs, clock.now())
            transition.new_limit_key = row.get("limit_key")
            transition.new_unique_key = row.get("unique_key")
            transition.new_fairness_key = row.get("fairness_key")
            transition.new_fairness_weight = row.get("fairness_weight")
            transition.new_rate_cost = row.get("rate_cost")
    return transition


def _build_success_transition(node: NodeRow, value: Any) -> NodeTransition:
    text = codec.dumps(value, "the result")
    payloads.check_size(text, "The result")
    return NodeTransition.for_node(node, State.SUCCEEDED, text=text)
