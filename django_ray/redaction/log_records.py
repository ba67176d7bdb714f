"""Applies `redact` to log records and to Django's error reports."""

import logging
import re
from contextlib import suppress
from functools import wraps
from typing import Any

from django.utils.log import AdminEmailHandler
from django.views.debug import SafeExceptionReporterFilter

from django_ray import conf
from django_ray.redaction import redact
from django_ray.redaction.errors import get_message

_formatter = logging.Formatter()


def mask_record(record: logging.LogRecord) -> None:
    """Redact the message and the exception. A record without a secret is left as it is."""
    # A record that cannot be formatted is reported by its handler, and must not raise here.
    with suppress(Exception):
        _mask_message(record)
    if isinstance(record.exc_info, tuple) and (error := record.exc_info[1]) is not None:
        text = _formatter.formatException(record.exc_info)
        if (masked := redact(text)) != text:
            # Formatters use `exc_text`, but JSON formatters and error trackers read the exception.
            substitute = _build_masked_exception(error, masked)
            record.exc_info = type(substitute), substitute, record.exc_info[2]
            record.exc_text = masked


def _mask_message(record: logging.LogRecord) -> None:
    if isinstance(record.msg, dict):
        # Structured logging needs it to stay a dict.
        record.msg = {key: _mask_value(value) for key, value in record.msg.items()}
    elif (masked := redact(message := record.getMessage())) != message:
        record.msg, record.args = masked, ()


def _mask_value(value: Any) -> Any:
    return value if (masked := redact(text := str(value))) == text else masked


def _build_masked_exception(error: BaseException, masked_traceback: str) -> BaseException:
    """Return an exception with the class name of `error`. Chained exceptions become a note."""
    error_type = type(error)
    names = {"__module__": error_type.__module__, "__qualname__": error_type.__qualname__}
    substitute: Exception = type(error_type.__name__, (Exception,), names)(
        redact(get_message(error))
    )
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        substitute.add_note(masked_traceback)
    return substitute.with_traceback(error.__traceback__)


def hide_secret_settings() -> None:
    """Hide django_ray's secret settings in mail to ADMINS and on the debug page.

    Both list all settings, and RUNTIME_ENV can hold DATABASE_URL.
    """
    secret_keys = [
        key for key, setting in conf.SETTING_FIELDS.items() if setting.metadata["secret"]
    ]
    hidden = SafeExceptionReporterFilter.hidden_settings
    SafeExceptionReporterFilter.hidden_settings = re.compile(
        "|".join([hidden.pattern, *secret_keys]), hidden.flags
    )


def mask_admin_mail() -> None:
    """Redact mail to ADMINS, which adds settings, source lines and variables to its record."""
    send_mail = AdminEmailHandler.send_mail

    @wraps(send_mail)
    def send_masked_mail(
        handler: AdminEmailHandler, subject: str, message: str, *args: Any, **kwargs: Any
    ) -> None:
        if html_message := kwargs.get("html_message"):
            kwargs["html_message"] = redact(html_message)
        send_mail(handler, redact(subject), redact(message), *args, **kwargs)

    AdminEmailHandler.send_mail = send_masked_mail  # type: ignore[method-assign, assignment]
