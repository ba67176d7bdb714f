"""The canonical JSON of stored progress, and the digests that verify it."""

import hashlib
import json
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from django_ray.models import WorkflowRun

MAX_DETAIL_ROWS = 25_000
NODES_PER_PAGE = 500
MAX_RECENT_EVENTS = 8


class TopologyEntry(Struct, array_like=True, gc=False):
    """A node or item in a manifest page. `needs` are positions, and `fan_out` is a node key."""

    step_id: int
    key: str
    kind: str
    task: str
    position: int
    needs: list[int]
    fan_out: str | None
    signal: str | None


class NodeDetail(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The state of one node or item. The field names are stored JSON."""

    key: str
    state: str
    id: str
    kind: str
    events: list[tuple[str, float]]
    dropped_events: int = 0
    hold: str = ""
    phase: str | None = None
    attempts: int = 0
    error: str | None = None
    # The JSON text of the task's row. It may contain values that only the `json` module can parse.
    progress: str | None = None
    # For a fan-out or a child run: (completed members, all members).
    items: tuple[int, int] | None = None
    item_states: dict[str, int] | None = None
    started: float | None = None
    finished: float | None = None


class Aggregates(Struct):
    """Totals over the detail rows of one attempt, stored in the `detail_*` columns."""

    rows: int
    bytes: int
    states: Counter[str]
    truncated: int
    events: int

    @staticmethod
    def create_empty() -> Aggregates:
        """Return the totals of no rows."""
        return Aggregates(0, 0, Counter(), 0, 0)

    @staticmethod
    def from_run(run: WorkflowRun) -> Aggregates:
        """Read the totals stored in `run`."""
        states = Counter[str](json.loads(run.detail_states))
        return Aggregates(
            run.detail_rows, run.detail_bytes, states, run.detail_truncated, run.detail_events
        )

    def add_detail(self, detail: NodeDetail, payload: str, sign: int = 1) -> None:
        """Add one detail row to the totals, or subtract it if `sign` is -1."""
        self.rows += sign
        self.bytes += sign * len(payload.encode())
        self.states[detail.state] += sign
        self.truncated += sign * bool(detail.dropped_events)
        self.events += sign * len(detail.events)

    def as_dict(self) -> dict[str, Any]:
        """Return the totals as a dict, with sorted states and no zero counts."""
        return msgspec.structs.asdict(self) | {"states": dict(sorted((+self.states).items()))}

    def as_columns(self) -> dict[str, Any]:
        """Return the totals as values of the WorkflowRun columns."""
        columns = {f"detail_{name}": value for name, value in self.as_dict().items()}
        return columns | {"detail_states": encode_json(columns["detail_states"])}


_encoder = msgspec.json.Encoder()
decode_detail = msgspec.json.Decoder(NodeDetail).decode
decode_page = msgspec.json.Decoder(list[TopologyEntry]).decode
decode_digests = msgspec.json.Decoder(list[str]).decode


def encode_json(value: Any) -> str:
    """Return the canonical JSON of `value`."""
    return _encoder.encode(value).decode()


def compute_digest(text: str) -> str:
    """Return the SHA-256 of `text` in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()


def compute_detail_digest(
    run_id: str, step_id: int, version: int, revision: int, payload: str
) -> str:
    """Return the digest that binds a detail payload to its step and publication."""
    return compute_digest(f"{run_id} {step_id} {version} {revision} {payload}")


def compute_manifest_digest(run_id: str, version: int, node_count: int, pages: str) -> str:
    """Return the digest that binds a list of page digests to its run and topology version."""
    return compute_digest(f"{run_id} {version} {node_count} {pages}")
