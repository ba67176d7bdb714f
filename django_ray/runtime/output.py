"""Shows each print and log record once, prefixed with the id of the task that made it."""

import io
import logging
import sys
from typing import Any

from django.apps import apps
from django.conf import settings
from django.utils.log import AdminEmailHandler

from django_ray.redaction.log_records import mask_record
from django_ray.runtime.context import active_attempt
from django_ray.runtime.task_signals import iter_emitting_handlers
from django_ray.utils.shared_streams import open_shared_stream

LOG_FORMAT = "%(asctime)s %(levelname)s %(task_prefix)s%(message)s"


def _get_task_id() -> str | None:
    attempt = active_attempt.get()
    return attempt.claim.public_id if attempt else None


class LastResortHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Emits the records that none of the project's handlers emit. Mail to ADMINS is not counted."""

    is_last_resort = True

    def filter(self, record: logging.LogRecord) -> bool:
        package = record.name.partition(".")[0]
        is_warnings_only = package == "django" or (settings.LOGGING and package != "django_ray")
        if record.levelno < logging.WARNING and is_warnings_only:
            return False
        record.task_prefix = f"[task {task_id}] " if (task_id := _get_task_id()) else ""
        handlers = iter_emitting_handlers(logging.getLogger(record.name), record.levelno)
        return all(isinstance(handler, AdminEmailHandler) for handler in handlers)


def set_up_logging() -> None:
    """Give every record a `ray_task_id`, and show the project's messages if it has no LOGGING."""
    root = logging.getLogger()
    if any(isinstance(handler, LastResortHandler) for handler in root.handlers):
        return
    make_record = logging.getLogRecordFactory()

    def make_record_with_task_id(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        record.ray_task_id = _get_task_id() or "-"
        mask_record(record)
        return record

    logging.setLogRecordFactory(make_record_with_task_id)
    handler = LastResortHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    root.addHandler(handler)
    app_names = set() if settings.LOGGING else {app.name for app in apps.get_app_configs()}
    for name in app_names | {"django_ray"}:
        if (logger := logging.getLogger(name)).level == logging.NOTSET:
            logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))


class _PrefixedStream(io.RawIOBase):
    """Prefixes each line that a task prints with the task's id."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._at_line_start = True

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._target.fileno())

    def isatty(self) -> bool:
        return bool(self._target.isatty())

    def write(self, data: Any) -> int:
        if not (text := bytes(data)):
            return 0
        if task_id := _get_task_id():
            prefix = f"[task {task_id}] ".encode()
            body = text[:-1].replace(b"\n", b"\n" + prefix) + text[-1:]
            text = prefix + body if self._at_line_start else body
        self._at_line_start = text.endswith(b"\n")
        self._target.buffer.write(text)
        self._target.flush()
        return len(data)


def prefix_standard_streams() -> None:
    """Replace stdout and stderr with streams that prefix lines with the task's id.

    Existing log handlers keep the original streams, so their formats do not change.
    """
    for name in ("stdout", "stderr"):
        if hasattr(stream := getattr(sys, name), "buffer"):
            setattr(sys, name, open_shared_stream(_PrefixedStream(stream), stream.encoding))
