"""The audit log of operator actions."""

from django.db.models import QuerySet

from django_ray import db, payloads
from django_ray.models import Action
from django_ray.utils import clock


def add_action(*, by: str, verb: str, target: str, task: int | None, count: int, note: str) -> None:
    """Insert an entry, encrypting `target` and `note`: they may hold a unique key or task data."""
    db.get_queryset(Action).create(
        at=clock.now_datetime(),
        by=by,
        verb=verb,
        target=payloads.encrypt_text(target),
        task_id=task,
        count=count,
        note=note and payloads.encrypt_text(note),
    )


def decrypt_action(action: Action) -> Action:
    """Decrypt `target` and `note` in place, for display."""
    action.target, action.note = map(payloads.decrypt_text, (action.target, action.note))
    return action


def exists_since(verb: str, since: float) -> bool:
    """Return whether an action with `verb` was logged at or after the timestamp `since`."""
    return db.get_queryset(Action).filter(verb=verb, at__gte=clock.to_datetime(since)).exists()


def get_actions(task: int | None, before: int | None) -> QuerySet[Action]:
    """Return the entries with ids below `before`, newest first, optionally for one task."""
    rows = db.get_queryset(Action).order_by("-pk")
    if task is not None:
        rows = rows.filter(task_id=task)
    return rows if before is None else rows.filter(pk__lt=before)
