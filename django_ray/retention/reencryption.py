"""Rewriting stored values with the first of ENCRYPTION_KEYS, so that the others can be dropped."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from django.db.models import F, Model, Q, QuerySet

from django_ray import db, payloads, states
from django_ray.models import (
    Action,
    ArtifactPart,
    PayloadState,
    Schedule,
    TaskAttempt,
    TaskExecution,
    TaskInputPayload,
    WorkflowEvent,
    WorkflowNodeDetail,
    WorkflowRun,
)
from django_ray.payloads import artifact_store, cleanup, encryption
from django_ray.queue import records
from django_ray.tasks import middleware
from django_ray.workflows.engine.plan_encryption import has_stale_text, reencrypt_plan
from django_ray.workflows.progress import schema

PAGE_SIZE = 1000
#: The columns whose whole value is written by `encrypt_text`.
TEXT_COLUMNS: dict[type[Model], tuple[str, ...]] = {
    TaskExecution: ("error", "progress", "metadata"),
    TaskAttempt: ("traceback",),
    WorkflowEvent: ("note",),
    Schedule: ("error",),
    Action: ("target", "note"),
}


class Rewrite(NamedTuple):
    """One value that is not encrypted with the first key."""

    model: type[Model]
    pk: Any
    #: Returns False if the value is in use. Raises PayloadCorrupt and PayloadUnavailable.
    run: Callable[[], bool]


def find_rewrites() -> Iterator[Rewrite]:
    """Yield a Rewrite for each stored value that is not encrypted with the first key."""
    header = encryption.format_header(encryption.get_write_key().id)
    yield from _find_value_rewrites()
    yield from _find_artifact_rewrites()
    yield from _find_text_rewrites(header)
    yield from _find_context_rewrites(header)
    yield from _find_plan_rewrites(header)
    yield from _find_detail_rewrites(header)


def _find_value_rewrites() -> Iterator[Rewrite]:
    for field in cleanup.get_reference_fields():
        if field.model is ArtifactPart:
            continue
        for (pk,) in _iterate_rows(_filter_stale_rows(field)):
            yield Rewrite(field.model, pk, partial(rewrite_value, field, pk))


def _find_artifact_rewrites() -> Iterator[Rewrite]:
    parts = db.get_queryset(TaskInputPayload).filter(
        pk__in=db.get_queryset(ArtifactPart).values("payload")
    )
    for (key,) in _iterate_rows(parts.exclude(encryption_key=encryption.get_write_key().id)):
        yield Rewrite(TaskInputPayload, key, partial(artifact_store.reencrypt_part, key))


def _find_text_rewrites(header: str) -> Iterator[Rewrite]:
    for model, columns in TEXT_COLUMNS.items():
        for column in columns:
            rows = db.get_queryset(model).filter(**{f"{column}__gt": ""})
            for (pk,) in _iterate_rows(rows.exclude(**{f"{column}__startswith": header})):
                run = partial(_rewrite_column, model, pk, column, _reencrypt_text)
                yield Rewrite(model, pk, run)


def _find_context_rewrites(header: str) -> Iterator[Rewrite]:
    tasks = db.get_queryset(TaskExecution).filter(captured__isnull=False)
    for pk, captured in _iterate_rows(tasks.exclude(captured__contains=header), "captured"):
        if json.loads(captured).keys() - {records.RUN_ID_KEY}:
            run = partial(_rewrite_column, TaskExecution, pk, "captured", _reencrypt_context)
            yield Rewrite(TaskExecution, pk, run)


def _find_plan_rewrites(header: str) -> Iterator[Rewrite]:
    for pk, plan in _iterate_rows(
        db.get_queryset(TaskExecution).filter(plan__isnull=False), "plan"
    ):
        if has_stale_text(plan, header):
            run = partial(_rewrite_column, TaskExecution, pk, "plan", reencrypt_plan)
            yield Rewrite(TaskExecution, pk, run)


def _find_detail_rewrites(header: str) -> Iterator[Rewrite]:
    """A node's stored detail holds copies of its step's `error` and `progress`."""
    has_text = Q(payload__contains='"error":') | Q(payload__contains='"progress":')
    details = db.get_queryset(WorkflowNodeDetail).filter(has_text)
    for pk, payload, task_id in _iterate_rows(details, "payload", "run__task_id"):
        detail = schema.decode_detail(payload)
        if any(text and not text.startswith(header) for text in (detail.error, detail.progress)):
            yield Rewrite(WorkflowNodeDetail, pk, partial(_rewrite_detail, pk, task_id))


def _iterate_rows(rows: QuerySet[Any], *columns: str) -> Iterator[tuple[Any, ...]]:
    """Yield the primary key and `columns` of each row, a page at a time."""
    ordered = rows.order_by("pk").values_list("pk", *columns)
    page = list(ordered[:PAGE_SIZE])
    while page:
        yield from page
        page = list(ordered.filter(pk__gt=page[-1][0])[:PAGE_SIZE])


def _rewrite_column(
    model: type[Model], pk: Any, column: str, convert: Callable[[str], str]
) -> bool:
    row = db.get_queryset(model).filter(pk=pk)
    with db.atomic():
        # The lock of a step's run keeps workers from copying the old value meanwhile.
        is_idle = model is not TaskExecution or _lock_if_idle(pk, whole_run=False)
        locked = row.select_for_update(skip_locked=True).values_list(column, flat=True)
        if not is_idle or not (values := list(locked)):
            return not row.exists()
        if values[0]:
            row.update(**{column: convert(values[0])})
    return True


def _rewrite_detail(pk: tuple[str, int], task_id: int) -> bool:
    """Also update the digest and the byte counts that the audit of workflow progress checks."""
    details = db.get_queryset(WorkflowNodeDetail).filter(pk=pk)
    with db.atomic():
        if not _lock_if_idle(task_id, whole_run=False) or not (row := details.first()):
            return not details.exists()
        detail = schema.decode_detail(row.payload)
        detail.error = detail.error and _reencrypt_text(detail.error)
        detail.progress = detail.progress and _reencrypt_text(detail.progress)
        payload = schema.encode_json(detail)
        digest = schema.compute_detail_digest(
            *pk, row.topology_version, row.detail_revision, payload
        )
        # The stamp quotes the progress. An empty one has the next publication read the step again.
        details.update(payload=payload, digest=digest, stamp="")
        _add_detail_bytes(row.run_id, task_id, len(payload.encode()) - len(row.payload.encode()))
    return True


def _add_detail_bytes(run_id: str, task_id: int, byte_count: int) -> None:
    if not byte_count:
        return
    db.get_queryset(WorkflowRun).filter(pk=run_id).update(
        detail_bytes=F("detail_bytes") + byte_count
    )
    tasks = db.get_queryset(TaskExecution).filter(pk=task_id)
    for rows in (tasks, db.get_queryset(TaskAttempt).filter(task_id=task_id)):
        of_run = rows.filter(summary__contains=run_id)
        if text := of_run.values_list("summary", flat=True).first():
            summary = json.loads(text)
            summary["retained"]["bytes"] += byte_count
            of_run.update(summary=schema.encode_json(summary))


def _reencrypt_text(stored: str) -> str:
    return payloads.encrypt_text(payloads.load_text(stored))


def _reencrypt_context(captured: str) -> str:
    """Encrypt what middleware captured. The id of a step's run stays readable."""
    context = middleware.decode_context(captured)
    stored = (
        {records.RUN_ID_KEY: context.pop(records.RUN_ID_KEY)}
        if records.RUN_ID_KEY in context
        else {}
    )
    stored[middleware.ENCRYPTED_KEY] = payloads.encrypt_text(json.dumps(context))
    return json.dumps(stored, separators=(",", ":"))


def rewrite_value(field: Any, pk: Any) -> bool:
    """Re-encrypt the value that `field` references in row `pk`. Return False if it is in use.

    Raises PayloadCorrupt and PayloadUnavailable.
    """
    columns = (_get_inline_column(field), field.attname)
    row = db.get_queryset(field.model).filter(pk=pk)
    if (previous := row.values_list(*columns).first()) is None:
        return True
    # A fan-out's item keeps sharing the payload that completes its input.
    is_split = _get_inline_column(field) == "input" and all(previous)
    text = payloads.load_json(previous[0], None if is_split else previous[1])
    suffix = payloads.load_json(None, previous[1]) if is_split else None
    with db.atomic():
        if suffix is None:
            stored = payloads.save_json(text)
        else:
            stored = payloads.encrypt_text(text), payloads.save_shared(suffix)
        is_idle = field.model is not TaskExecution or _lock_if_idle(pk, whole_run=bool(previous[1]))
        current = row.select_for_update(skip_locked=True).values_list(*columns)
        if rewritten := is_idle and bool(current.first() == previous):
            row.update(**dict(zip(columns, stored, strict=True)))
    cleanup.delete_unreferenced([previous[1] if rewritten else stored[1]])
    return rewritten


def _lock_if_idle(pk: int, *, whole_run: bool) -> bool:
    """Lock task `pk` and its root, and return False if either is claimed or already locked.

    `whole_run` also requires that no step of the run is claimed: an attempt uses the payload keys
    that it was claimed with, or has read from other steps.
    """
    tasks = db.get_queryset(TaskExecution)
    root = tasks.filter(pk=pk).values_list("root_id", flat=True).first() or pk
    unlocked = tasks.filter(pk__in=(root, pk)).select_for_update(skip_locked=True)
    states_by_id = dict(unlocked.order_by("pk").values_list("pk", "state"))
    if states_by_id.keys() != {root, pk} or set(states_by_id.values()) & set(states.CLAIMED_STATES):
        return False
    return not (whole_run and tasks.filter(root_id=root, state__in=states.CLAIMED_STATES).exists())


def _filter_stale_rows(field: Any) -> QuerySet[Any]:
    key, inline = encryption.get_write_key().id, _get_inline_column(field)
    in_row = Q(**{f"{inline}__isnull": False}) & ~Q(
        **{f"{inline}__startswith": encryption.format_header(key)}
    )
    in_payload = Q(**{f"{field.name}__state": PayloadState.ACTIVE}) & ~Q(
        **{f"{field.name}__encryption_key": key}
    )
    return db.get_queryset(field.model).filter(in_row | in_payload)


def _get_inline_column(field: Any) -> str:
    return str(field.name.removesuffix("_payload"))
