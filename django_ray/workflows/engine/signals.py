"""Validate and store a signal sent to a run."""

import hashlib
from contextlib import suppress
from enum import Enum, auto
from typing import Any
from uuid import UUID

from django_ray import db, payloads
from django_ray.db import bulk, lock_timeout, notifications
from django_ray.models import WorkflowSignal, WorkflowSignalKey
from django_ray.payloads import codec
from django_ray.queue import hooks, row_locks
from django_ray.queue.insert import insert_rows
from django_ray.states import FINAL_STATES, Kind, State
from django_ray.tasks import row_factory
from django_ray.utils import clock, parsing
from django_ray.workflows import graph, run_rows
from django_ray.workflows.engine import signal_delivery
from django_ray.workflows.run_rows import NodeRow

type IdempotencyKey = str | int | UUID


class SendResult(Enum):
    """The outcome of `store_signal`."""

    SENT = auto()
    DUPLICATE = auto()
    RUN_ENDED = auto()
    NO_SUCH_RUN = auto()


def store_signal(
    pk: int, token: int, name: str, value: Any, idempotency_key: IdempotencyKey | None = None
) -> SendResult:
    """Store a signal, and deliver it now or through a system task.

    Raise ValueError for an invalid `idempotency_key`, or for a `name` that neither the run nor a
    descendant waits for.
    """
    name, text = parsing.parse_text(name), codec.dumps(value, "the signal's value")
    payloads.check_size(text, "The signal's value")
    key_digest = None if idempotency_key is None else _hash_key(token, name, idempotency_key)
    # The caller's transaction may stay open indefinitely, so it must not lock the run.
    is_in_callers_transaction = db.is_in_callers_transaction()

    def store_atomically() -> SendResult:
        run = run_rows.get_node(pk)
        if run is None or (run.token, run.kind) != (token, Kind.RUN):
            return SendResult.NO_SUCH_RUN
        if run.state in FINAL_STATES:
            return SendResult.RUN_ENDED
        _check_name(run, name)
        if key_digest and not _insert_key(run, key_digest):
            return SendResult.DUPLICATE
        inline, payload = payloads.save_json(text)
        signal = {"run_id": run.id, "name": name, "value": inline, "value_payload_id": payload}
        bulk.insert_rows(WorkflowSignal, [{**signal, "sent_at": clock.now()}])
        run_rows.log_event(run.id, "signalled", note=name)
        if is_in_callers_transaction or not _deliver_now(run):
            _deliver_later(run)
        return SendResult.SENT

    return db.run_in_transaction(store_atomically)


def _hash_key(token: int, name: str, key: object) -> str:
    """Return a digest that depends on no setting, so that key rotation admits no duplicate."""
    if isinstance(key, bool) or not isinstance(key, str | int | UUID) or not str(key).strip():
        raise ValueError(f"idempotency_key must be non-empty text, an int or a UUID, got {key!r}.")
    return hashlib.sha256(f"{token}\n{name}\n{key}".encode(errors="surrogatepass")).hexdigest()


def _insert_key(run: NodeRow, digest: str) -> bool:
    """Return False for a repeated key. Blocks while another transaction inserts the same key."""
    statement = f"""INSERT INTO {WorkflowSignalKey._meta.db_table} (run_id, digest)
        VALUES (%(id)s, %(digest)s) ON CONFLICT DO NOTHING RETURNING run_id"""
    return bool(db.run_query(statement, id=run.id, digest=digest))


def _deliver_now(run: NodeRow) -> bool:
    with (
        suppress(lock_timeout.LockTimeout),
        lock_timeout.limit_lock_wait(row_locks.LOCK_TIMEOUT_MS),
    ):
        row_locks.lock_roots([run.root])
        hooks.run_transition_hooks(signal_delivery.deliver_to_tree(run.id))
        return True
    return False


def _deliver_later(run: NodeRow) -> None:
    columns = {"backend": run.backend, "queue_name": run.queue_name, "kind": Kind.SYSTEM_TASK}
    row = row_factory.build_default_row(graph.SYSTEM_TASK_NAME, columns, [run.id], clock.now())
    insert_rows([{**row, "priority": run_rows.SYSTEM_TASK_PRIORITY}])
    notifications.notify_tasks_queued([(run.queue_name, "", "")])


def _check_name(run: NodeRow, name: str) -> None:
    """Reject a name that no node waits for. Accept any name while a graph is not compiled yet."""
    if run.members is None or run.state != State.WAITING:
        return
    if name in (awaited_names := _get_awaited_names([run.id])):
        return
    descendants = signal_delivery.load_descendants(run.id)
    if any(node.members is None and node.state not in FINAL_STATES for node in descendants):
        return
    awaited_names |= _get_awaited_names([node.id for node in descendants if node.kind == Kind.RUN])
    if name not in awaited_names:
        hint = parsing.format_suggestion(name, awaited_names)
        raise ValueError(f"Run {run.public_id} never waits for a signal {name!r}.{hint}")


def _get_awaited_names(run_ids: list[int]) -> set[str]:
    return {node.get_spec().signal or "" for node in signal_delivery.load_waits(run_ids)}
