"""Expand the list of a fan-out into item rows."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from django_ray import payloads
from django_ray.db import notifications
from django_ray.payloads import codec
from django_ray.queue.insert import CHUNK_ROWS, insert_rows
from django_ray.queue.records import TaskRow
from django_ray.states import Kind, State
from django_ray.tasks.declarations import COMPUTED_OPTIONS
from django_ray.utils import clock
from django_ray.values import arrays, restore_values
from django_ray.workflows import graph, run_rows
from django_ray.workflows.engine import create, evaluate
from django_ray.workflows.graph import NodeSpec
from django_ray.workflows.run_rows import NodeRow

# Smaller kwargs are copied into each item, which saves a payload read.
MIN_SHARED_BYTES = 1024


class FanOutExpansion:
    """The items of one fan-out. Create it outside the transaction: it may call key functions."""

    def __init__(self, node: NodeRow, spec: NodeSpec, call: Any) -> None:
        assert spec.item
        # Key functions take decoded arguments.
        (items,), self.kwargs = call if spec.item.keys is None else restore_values(call)
        if arrays.is_array(items) and items.ndim:
            items = graph.collect_items(items, spec.batch_size)
        self.spec, self.task_spec = spec, spec.item
        graph.check_items(items, spec.batch_size, f"The fan-out {node.node}")
        self.items = graph.split_items(items, spec.batch_size)
        self.keys: list[TaskRow] = []
        if self.task_spec.keys is not None:
            factory = evaluate.get_keyed_row_factory(
                self.task_spec.columns["name"], self.task_spec.keys
            )
            rows = (factory.build_row([item], self.kwargs, 0) for item in self.items)
            self.keys = [{key: row[key] for key in COMPUTED_OPTIONS if key in row} for row in rows]

    def insert_items(self, node: NodeRow) -> None:
        """Insert the item rows and set the fan-out's counters.

        Items that need no evaluation are inserted QUEUED. `start_nodes.start_members` starts the
        others.
        """
        rows = self._build_item_rows(node)
        while chunk := list(islice(rows, CHUNK_ROWS)):
            insert_rows(chunk)
        node.members = len(self.items)
        counters = "members = %(size)s, remaining = %(size)s, failures = 0, released = NULL"
        run_rows.update_nodes([node.id], counters, size=node.members)
        notifications.notify_tasks_queued([(node.queue_name, self.task_spec.columns["pool"], "")])

    def _build_item_rows(self, node: NodeRow) -> Iterator[TaskRow]:
        task_spec, now = self.task_spec, clock.now()
        columns = {"kind": Kind.ITEM, **task_spec.columns, "blockers": 0, "state": State.WAITING}
        if columns["kind"] == Kind.RUN or task_spec.expires:
            columns["plan"] = NodeSpec(expires=task_spec.expires, depth=self.spec.depth).dumps()
        must_wait = self.spec.limit or self.keys or task_spec.expires or node.paused
        if not must_wait and create.can_insert_queued(columns):
            columns |= create.QUEUED_COLUMNS
        for position, stored in enumerate(self._save_inputs()):
            row = node.build_member_row(columns, now)
            row["input"], row["input_payload_id"] = stored
            row["position"], row["node"] = position, f"{node.node}[{position}]"
            yield row | self.keys[position] if self.keys else row

    def _save_inputs(self) -> Iterator[payloads.StoredValue]:
        """Yield each item's input. Large kwargs are one payload that completes every row's text."""
        suffix = f"{codec.dumps(self.kwargs, 'kwargs')}]"
        needs_payload = len(suffix) >= MIN_SHARED_BYTES or payloads.has_artifacts(suffix)
        is_shared = needs_payload and len(self.items) > 1
        shared_key = payloads.save_shared(suffix) if is_shared else None
        for item in self.items:
            prefix = f"[{codec.dumps([item], 'args')},"
            if shared_key and payloads.fits_inline(prefix):
                yield payloads.save_json(prefix)[0], shared_key
            else:
                yield payloads.save_json(prefix + suffix)
