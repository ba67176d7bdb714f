"""Types and helpers of all operations: results, errors, ids, pagination and audit logging."""

import getpass
import socket
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from django_ray import db
from django_ray.models import Action, TaskExecution
from django_ray.monitoring import audit_log
from django_ray.queue import queries
from django_ray.redaction.errors import to_storable_text
from django_ray.utils import clock, parsing
from django_ray.utils.public_ids import parse_public_id

type TaskId = int | str

MAX_NOTE_LENGTH = 2000
MAX_ID_DIGITS = 18
MAX_PAGE_SIZE = 1000
MAX_ATTEMPTS = 2**20
# Columns that can be large. Listings never load them.
LARGE_COLUMNS = ("input", "result", "checkpoint", "captured", "metadata")


class OperationError(Exception):
    """The operation cannot be performed. The message is one sentence for the operator."""


class NotFound(OperationError, LookupError):
    """No object has the given id or name."""


@dataclass(frozen=True)
class OperationResult:
    """What an operation changed, or why it changed nothing. Truthy if `count` is positive."""

    count: int
    message: str

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Page[T]:
    """One page of a listing. Pass `cursor` to get the next page; it is None on the last page."""

    items: list[T]
    cursor: int | None


def validate_page_size(limit: int, maximum: int = MAX_PAGE_SIZE) -> int:
    """Return `limit` capped at `maximum`. Raise OperationError if it is less than 1."""
    if limit < 1:
        raise OperationError(f"limit must be at least 1, got {limit}.")
    return min(limit, maximum)


def build_page[T](
    rows: Sequence[T] | QuerySet[Any, T], size: int, key: Callable[[T], int] = attrgetter("pk")
) -> Page[T]:
    """Return the first `size` rows. If more follow, the cursor is `key` of the last item."""
    items = list(rows[: size + 1])
    return Page(items[:size], key(items[size - 1]) if len(items) > size else None)


def parse_cursor(cursor: int | str | None) -> int | None:
    """Return `cursor` as a row number, or None if it is empty. A public id is accepted too."""
    if cursor in (None, ""):
        return None
    if not (number := parse_row_number(str(cursor).partition("-")[0])):
        raise OperationError(f"{cursor!r} is not a cursor; pass the one from the previous page.")
    return number


def format_time(seconds: float) -> str:
    """Format a time in epoch seconds, in the current time zone."""
    moment = clock.to_datetime(seconds)
    local = timezone.localtime(moment) if timezone.is_aware(moment) else moment
    return f"{local:%Y-%m-%d %H:%M:%S %Z}".rstrip()


def clamp_attempts(attempts: int) -> int:
    """Clamp the attempt count of a retry to the range 1 to MAX_ATTEMPTS."""
    return min(max(1, attempts), MAX_ATTEMPTS)


def find_task(task_id: TaskId) -> TaskExecution:
    """Return the task with this public id, or with this row number if `task_id` is an int.

    A string may come from an untrusted user, who must not be able to enumerate tasks, so it needs
    the token. Large columns are deferred. Raise NotFound if there is no such task.
    """
    rows = db.get_queryset(TaskExecution).defer(*LARGE_COLUMNS)
    if isinstance(task_id, int):
        rows = rows.filter(pk=parse_row_number(task_id))
    else:
        pk, token = parse_public_id(task_id)
        rows = rows.filter(pk=pk, token=token)
    for row in rows:
        return queries.decrypt_task(row)
    is_number_as_text = isinstance(task_id, str) and parse_row_number(task_id)
    hint = " An id in text needs the part after the dash too." if is_number_as_text else ""
    raise NotFound(f"No task or run has the id {str(task_id)!r}.{hint}")


def get_row_number(task_id: TaskId) -> int:
    """Return the task's primary key. An int is returned unchecked; a string is looked up."""
    return task_id if isinstance(task_id, int) else find_task(task_id).pk


def parse_operator_id(text: str) -> TaskId:
    """Convert an id from the CLI or the admin, whose users may give a row number as text."""
    return parse_row_number(text) or text


def parse_row_number(value: int | str) -> int:
    """Parse `value` as a primary key. Return 0, which no row has, if it is not a number."""
    text = str(value).strip()
    return int(text) if text.isdecimal() and len(text) <= MAX_ID_DIGITS else 0


def record_action(
    verb: str,
    target: str,
    *,
    by: str | None = None,
    note: str = "",
    count: int = 1,
    task: int | None = None,
) -> None:
    """Add an audit log entry, unless `count` is 0. `by` defaults to the process's user@host."""
    if count:
        audit_log.add_action(
            by=to_storable_text(by or _get_process_user(), MAX_NOTE_LENGTH),
            verb=verb,
            target=to_storable_text(target, MAX_NOTE_LENGTH),
            task=task,
            count=count,
            note=to_storable_text(note or "", MAX_NOTE_LENGTH),
        )


def list_actions(
    *, task: TaskId | None = None, limit: int = 50, cursor: int | None = None
) -> Page[Action]:
    """Return a page of the audit log, newest first, optionally for one task."""
    rows = audit_log.get_actions(None if task is None else get_row_number(task), cursor)
    page = build_page(rows, validate_page_size(limit))
    return Page([*map(audit_log.decrypt_action, page.items)], page.cursor)


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun`, pluralized: "1 task", "1,200 tasks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def append_suggestion(message: str, name: str, known: Collection[str]) -> str:
    """Append a spelling suggestion to `message` if `name` is not in `known`.

    Use it for a name that may be valid although it is unused, and so cannot be rejected.
    """
    hint = "" if name in known else parsing.format_suggestion(name, known)
    return f"{message.rstrip('.')}.{hint}" if hint else message


def _get_process_user() -> str:
    try:
        user = getpass.getuser()
    except KeyError, OSError:
        # A container may run under a user id that has no name.
        user = "unknown"
    return f"{user}@{socket.gethostname()}"
