"""Error hints for options that belong to another task queue, or to Django's Task."""

from collections.abc import Mapping
from typing import Any

_RUN_AFTER = ".using(run_after=timezone.now() + timedelta(...))"
_REPLACEMENTS = {
    **dict.fromkeys(("countdown", "eta", "run_after"), _RUN_AFTER),
    **dict.fromkeys(("queue", "queue_name"), "@task(queue_name=...) or .using(queue_name=...)"),
    **dict.fromkeys(("bind", "takes_context"), "@task(takes_context=True), or current_task()"),
    **dict.fromkeys(("retry_backoff", "default_retry_delay", "retry_delay"), "backoff"),
    "priority": "@task(priority=...) or .using(priority=...)",
    "backend": "@task(backend=...) or .using(backend=...)",
    "time_limit": "timeout",
    "soft_time_limit": "soft_timeout",
    "autoretry_for": "retry_on",
    "retry_exceptions": "retry_on",
    "dont_autoretry_for": "never_retry_on",
    "link_error": "on_failure",
}


def get_hint(name: str, value: Any) -> str:
    """Return a closing sentence for the error about option `name`, or "" if there is none."""
    if name in ("max_retries", "retries"):
        count = f"={value + 1}" if type(value) is int and value >= 0 else ""
        return f" Use max_attempts{count}, which counts the first attempt too."
    return f" Use {_REPLACEMENTS[name]}." if name in _REPLACEMENTS else ""


def reject_foreign_options(options: Mapping[str, Any]) -> None:
    """Raise ValueError for the first of `options` that has a hint."""
    for name, value in options.items():
        if hint := get_hint(name, value):
            raise ValueError(f"unknown option {name!r}.{hint}")
