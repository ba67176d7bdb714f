"""Read the results that nodes consume."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec

from django_ray import conf, db, payloads
from django_ray.db.dialects import TASK_TABLE, unindex_text
from django_ray.exceptions import PayloadCorrupt
from django_ray.payloads import codec
from django_ray.states import Kind, State
from django_ray.utils import public_ids
from django_ray.values import EncodedValue, restore_values
from django_ray.workflows import graph
from django_ray.workflows.graph import Slot, Source
from django_ray.workflows.run_rows import HAS_RETURNED, MAX_SMALL_VALUE_BYTES, NodeRow

# The most that one round may decode inside a worker's transaction.
MAX_TRANSACTION_BYTES, MAX_TRANSACTION_VALUES = 2 * 2**20, 2000
# Results may be as large as MAX_INLINE_BYTES each.
ITEMS_PER_READ = 200

# The id of a run, and the position of a node in it.
type NodeAddress = tuple[int, int]


class NeedsBackgroundTask(Exception):
    """The work is too slow for a worker's transaction, so a system task must do it."""


class _ResultRow(NamedTuple):
    id: int
    node: str
    kind: str
    state: str
    failures: int | None
    result: str | None
    payload: str | None


class ResultReader:
    """Read the states and results of many nodes in one query.

    `requests` maps each address to whether its result is needed as well as its state. With
    `in_transaction`, any slow read raises NeedsBackgroundTask.
    """

    def __init__(self, requests: Mapping[NodeAddress, bool], *, in_transaction: bool) -> None:
        self.in_transaction, self._bytes_read = in_transaction, 0
        self._decoded: dict[NodeAddress, Any] = {}
        self._rows: dict[NodeAddress, _ResultRow] = {}
        self.fetch_rows(requests)

    def fetch_rows(self, requests: Mapping[NodeAddress, bool]) -> None:
        """Load more nodes, in one query."""
        if requests:
            self._rows |= _load_result_rows(requests, self.in_transaction)

    def is_skipped(self, run_id: int, position: int) -> bool:
        """Return whether the node at `position` was skipped."""
        return self._get_row(run_id, position).state == State.SKIPPED

    def read_source(self, run_id: int, source: Source, *, to_compensate: bool = False) -> Any:
        """Return the value that `source` refers to, or None if its node was skipped.

        With `to_compensate`, a value returned after the node was stopped counts as its result.
        """
        row = self._get_row(run_id, source.position)
        if row.state == State.SKIPPED:
            return None
        get_part = partial(
            graph.get_at_path, path=source.path, node_name=row.node, decode=self.decode_value
        )
        if source.failures:
            self.require_background()
            return get_part(_load_failures(row.id), node_name=f"{row.node}.failures")
        is_stopped = row.state != State.SUCCEEDED
        if to_compensate and row.kind == Kind.FAN_OUT and (row.failures or is_stopped):
            self.require_background()
            return get_part(codec.loads(gather_item_results(row.id, to_compensate=True)))
        if to_compensate and row.kind == Kind.RUN and is_stopped:
            self.require_background()
            return get_part(_build_run_result(row.id))
        address = run_id, source.position
        if address not in self._decoded:
            self._decoded[address] = self._decode(row.result, row.payload)
        self._count_bytes(len(row.result or ""))
        return get_part(self._decoded[address])

    def decode_value(self, value: Any) -> Any:
        """Return `value`, decoded if it is an EncodedValue, which may run SQL and project code."""
        if type(value) is not EncodedValue:
            return value
        self.require_background()
        return restore_values(value)

    def read_column(self, node: NodeRow, column: str) -> Any:
        """Return the decoded `input` or `checkpoint` of `node`."""
        if self.in_transaction:
            inline = getattr(node, column)
            self._count_bytes(len(inline or ""))
            return self._decode(inline, None)
        return _load_column(node.id, column)

    def require_background(self) -> None:
        """Raise NeedsBackgroundTask if this reader is used in a worker's transaction."""
        if self.in_transaction:
            raise NeedsBackgroundTask

    def _count_bytes(self, size: int) -> None:
        self._bytes_read += size
        if self._bytes_read > MAX_TRANSACTION_BYTES:
            self.require_background()

    def _decode(self, inline: str | None, payload: str | None) -> Any:
        if inline is None:
            self.require_background()
        return payloads.load_value(inline, payload)

    def _get_row(self, run_id: int, position: int) -> _ResultRow:
        if (run_id, position) not in self._rows:
            raise PayloadCorrupt(
                f"The dependency at position {position} of run {run_id} has been deleted."
            )
        return self._rows[run_id, position]


def build_requests(
    run_id: int, needs: Collection[int], sources: Collection[Source]
) -> dict[NodeAddress, bool]:
    """Return the `ResultReader` requests for the states of `needs` and the results of `sources`."""
    return {(run_id, need): False for need in needs} | {
        (run_id, source.position): True for source in sources
    }


def gather_item_results(fan_out_id: int, *, to_compensate: bool = False) -> str:
    """Return the items' results as a JSON list, in order, with null for items that have none."""
    texts, size = [], 0
    has_value = HAS_RETURNED if to_compensate else "state = 'SUCCEEDED'"
    columns = f"id, {has_value}, result, result_payload_id"
    for _, pk, is_included, inline, payload in _iterate_items(fan_out_id, columns):
        if not is_included:
            texts.append("null")
        elif to_compensate and not (inline or payload):
            texts.append(codec.dumps(_build_run_result(pk), "the result"))
        else:
            texts.append(payloads.load_json(inline, payload))
        size += len(texts[-1]) + 1
        if size > conf.get_config().max_payload_bytes:
            break
    text = f"[{','.join(texts)}]"
    payloads.check_size(text, "The list of the items' results")
    return text


def _build_run_result(run_id: int) -> Any:
    """Return the result of a run that was stopped, although all its nodes returned."""
    template, stored_slots = _load_column(run_id, "checkpoint")
    slots = msgspec.convert(stored_slots, list[Slot])
    reader = ResultReader(
        build_requests(run_id, (), [source for _, source in slots]), in_transaction=False
    )
    return graph.fill_slots(
        template, slots, partial(reader.read_source, run_id, to_compensate=True)
    )


def _load_column(pk: int, column: str) -> Any:
    statement = f"SELECT {column}, {column}_payload_id FROM {TASK_TABLE} WHERE id = %(id)s"
    return payloads.load_value(*db.execute_prepared(statement, id=pk)[0])


def _load_failures(fan_out_id: int) -> list[dict[str, Any]]:
    items = _iterate_items(
        fan_out_id, "id, token, reason, error", f"AND {unindex_text('state')} <> 'SUCCEEDED'"
    )
    return [
        {
            "index": index,
            "id": public_ids.format_public_id(pk, token),
            "reason": reason,
            "error": error and payloads.decrypt_text(error),
        }
        for index, pk, token, reason, error in items
    ]


def _iterate_items(fan_out_id: int, columns: str, condition: str = "") -> Iterator[Any]:
    last_position = -1
    while page := db.execute_prepared(
        f"""SELECT position, {columns} FROM {TASK_TABLE} WHERE parent_id = %(id)s
        AND position > %(after)s
        {condition} ORDER BY position LIMIT {ITEMS_PER_READ}""",
        id=fan_out_id,
        after=last_position,
    ):
        yield from page
        if len(page) < ITEMS_PER_READ:
            return
        last_position = page[-1][0]


def _load_result_rows(
    requests: Mapping[NodeAddress, bool], in_transaction: bool
) -> dict[NodeAddress, _ResultRow]:
    sql = db.get_dialect()
    size_condition = (
        f"AND {sql.count_bytes('t.result')} <= {MAX_SMALL_VALUE_BYTES}" if in_transaction else ""
    )
    request_rows, result_count = [], 0
    for (run_id, position), needs_result in requests.items():
        result_count += needs_result
        request_rows.append(
            {
                "run": run_id,
                "at": position,
                "whole": needs_result
                and not (in_transaction and result_count > MAX_TRANSACTION_VALUES),
            }
        )
    member = f"(SELECT id FROM {TASK_TABLE} WHERE parent_id = w.run AND position = w.at)"
    rows = db.execute_prepared(
        f"""SELECT w.run, w.at, t.id, t.node, t.kind, t.state, t.failures,
            CASE WHEN w.whole {size_condition} THEN t.result END, t.result_payload_id
        FROM {sql.unpack_json_rows("asked", "w", run="bigint", at="int", whole="bool")} CROSS
            JOIN {TASK_TABLE} AS t
        WHERE {sql.match_by_index("t.id", member)}""",
        asked=db.to_json(request_rows),
    )
    return {(run_id, position): _ResultRow(*row) for run_id, position, *row in rows}
