"""Enqueuing `on_failure` handlers, in the transaction that fails their tasks.

That transaction must not wait for PAYLOAD_STORAGE. If the failed task's input is a payload, the
handler's row refers to the same payload, and its options hold the rest of the failure. The runner
joins the two: see `runtime.task_loader`.
"""

import json
import logging
from collections.abc import Sequence
from typing import Any

from django_ray import db, payloads, states
from django_ray.conf import task_options
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.models import TaskExecution, TaskInputPayload
from django_ray.queue import hooks, records
from django_ray.queue.changes import StateChange
from django_ray.queue.enqueue import enqueue_without_waiting
from django_ray.states import State
from django_ray.tasks import declarations, middleware, registry, row_factory
from django_ray.utils import clock
from django_ray.utils.task_types import AnyTask
from django_ray.values import EncodedValue

logger = logging.getLogger("django_ray")


def enqueue_handlers(changes: Sequence[StateChange]) -> None:
    """Enqueue the `on_failure` handler of each task in `changes` that has failed."""
    failed_ids = [
        change.id for change in changes if change.on_failure and change.state == State.FAILED
    ]
    if failed_ids:
        rows = db.get_queryset(TaskExecution).filter(pk__in=failed_ids)
        enqueue_without_waiting([_build_handler_row(row) for row in rows])


def build_call(failures: Sequence[dict[str, Any]], call: Any) -> Any:
    """Return a handler's [args, kwargs].

    `call` is the input of the task that failed first, or None if it is unreadable. `failures` has
    more than one entry if a handler failed in turn.
    """
    for failure in failures:
        args, kwargs = call or (None, None)
        call = [[_decrypt_error(failure) | {"args": args, "kwargs": kwargs}], {}]
    return call


def load_failed_call(
    inline: str | None, payload_key: str | None, deferred: list[EncodedValue] | None = None
) -> Any:
    """Load a failed task's input like `payloads.load_value`, with its encoded values optional.

    One of them may be the cause of the failure, and must not fail the handler too.
    """
    deferred = [] if deferred is None else deferred
    call = payloads.load_value(inline, payload_key, deferred)
    for encoded in deferred:
        encoded.is_optional = True
    return call


def _build_handler_row(row: TaskExecution) -> records.TaskRow:
    reference = json.loads(row.on_failure or "")
    failure = {
        "id": row.public_id,
        "task": row.name,
        "reason": row.reason,
        # Also if the row is older than ENCRYPTION_KEYS: this may go into the handler's options.
        "error": row.error and payloads.encrypt_text(payloads.decrypt_text(row.error)),
        **_get_run_and_node(row),
    }
    failures = [*json.loads(row.options or "{}").get(declarations.FAILURES_KEY, ()), failure]
    is_deferred = row.input_payload_id is not None
    try:
        handler = registry.load_reference(reference)
        # A key function may need the arguments, and the database can supply them now.
        is_deferred = is_deferred and not (_has_key_function(handler) and _is_in_database(row))
        handler_row = _build_row_from_task(row, handler, failures, is_deferred)
    except Exception:
        # The failure must be recorded whatever is wrong with its handler, which may be newer code.
        name = reference["name"]
        logger.exception("The options of on_failure handler %s could not be applied.", name)
        args = [] if is_deferred else build_call(failures, _read_input(row))[0]
        handler_row = row_factory.build_default_row(
            name, _get_stored_columns(reference), args, clock.now()
        )
    if is_deferred:
        options = json.loads(handler_row.get("options", "{}")) | {
            declarations.FAILURES_KEY: failures
        }
        handler_row |= {"input": None, "input_payload_id": row.input_payload_id}
        handler_row["options"] = json.dumps(options)
    return {**handler_row, "captured": row.captured}


def _build_row_from_task(
    row: TaskExecution, handler: AnyTask, failures: list[dict[str, Any]], is_deferred: bool
) -> records.TaskRow:
    def get_scope() -> str:
        return middleware.get_key_scope(middleware.decode_context(row.captured))

    def build_row(task: AnyTask, args: list[Any]) -> records.TaskRow:
        return row_factory.get_factory(task).build_row(args, {}, clock.now(), get_scope)

    if not is_deferred:
        return build_row(handler, build_call(failures, _read_input(row))[0])
    partial_failure = [_decrypt_error(failures[-1])]
    try:
        return build_row(handler, partial_failure)
    except KeyError:
        # A key function asked for "args" or "kwargs". No failure may be dropped as a duplicate.
        key = row.public_id if _get_options(handler).unique_key is not None else None
        unkeyed = declarations.extend_task(
            handler, overrides=dict.fromkeys(declarations.COMPUTED_OPTIONS) | {"unique_key": key}
        )
        return build_row(unkeyed, partial_failure)


def _get_stored_columns(reference: dict[str, Any]) -> dict[str, Any]:
    """Return the columns that follow from a handler's reference without loading its code."""
    overrides = json.loads(reference.get("options", "{}"))
    columns = {key: reference[key] for key in registry.ROUTE_FIELDS}
    if runner_options := declarations.dump_runner_options(overrides):
        columns["options"] = runner_options
    return columns | {"max_attempts": overrides.get("max_attempts") or 1}


def _get_options(handler: AnyTask) -> task_options.TaskOptions:
    return row_factory.get_factory(handler).options


def _has_key_function(handler: AnyTask) -> bool:
    return any(
        callable(getattr(_get_options(handler), name)) for name in declarations.COMPUTED_OPTIONS
    )


def _is_in_database(row: TaskExecution) -> bool:
    return db.get_queryset(TaskInputPayload).filter(pk=row.input_payload_id, storage="").exists()


def _decrypt_error(failure: dict[str, Any]) -> dict[str, Any]:
    return failure | {"error": failure["error"] and payloads.decrypt_text(failure["error"])}


def _get_run_and_node(row: TaskExecution) -> dict[str, str | None]:
    """Return a step's run and name, or a run's own id and the step that made it fail."""
    if row.kind != states.Kind.RUN:
        return {
            "run_id": records.parse_run_id(row.captured) if row.root_id else None,
            "node": row.node,
        }
    cause = (
        db.get_queryset(TaskExecution).filter(pk=row.cause_id or 0).values_list("node", flat=True)
    )
    return {"run_id": row.public_id, "node": cause.first()}


def _read_input(row: TaskExecution) -> Any:
    try:
        args, kwargs = load_failed_call(row.input, row.input_payload_id)
    except PayloadCorrupt, PayloadUnavailable, ValueError, TypeError:
        return None
    return args, kwargs


hooks.registered.enqueue_failure_handlers = enqueue_handlers
