"""Template filters and tags that format states, times, numbers and tracebacks for the admin."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import zip_longest
from typing import Any
from urllib.parse import urlencode

from django import template
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from django_ray import states
from django_ray.utils import clock

register = template.Library()

EMPTY_VALUE = "\N{EN DASH}"
STATUS_CLASSES = {
    status: status_class
    for status_class, statuses in {
        "good": "succeeded completed ok active healthy",
        "busy": "running busy",
        "wait": "waiting cancelling draining snoozed interrupted expired warning",
        "held": "paused limited deferred",
        "bad": "failed timed_out crashed out_of_memory worker_lost node_lost dead error "
        "failing silent disconnected critical",
    }.items()
    for status in statuses.split()
}
SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "min": 60, "s": 1}
_LIBRARY_FRAME = re.compile(r'File "(<|.*/(site-packages|lib/python[\d.]+|django_ray/runtime)/)')


@register.filter
def get_status_class(status: object) -> str:
    """Return the `data-status-class` value by which admin.css colours `status`."""
    return STATUS_CLASSES.get(str(status).lower(), "idle")


@register.filter
def format_label(name: object) -> str:
    """Convert an identifier such as "timed_out" to "Timed out"."""
    return str(name).replace("_", " ").capitalize()


@register.filter
def render_badge(status: object) -> SafeString:
    """Render `status` as a coloured badge."""
    html = '<span class="badge" data-status-class="{}">{}</span>'
    return format_html(html, get_status_class(status), format_label(status))


@register.filter
def format_number(value: float | None) -> str:
    """Format `value` with thousands separators and at most two decimals."""
    if value is None:
        return EMPTY_VALUE
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}".rstrip("0").rstrip(".")


@register.filter
def format_percent(fraction: float | None) -> str:
    """Format 0.125 as "12.5%"."""
    return EMPTY_VALUE if fraction is None else f"{format_number(100.0 * fraction)}%"


@register.filter
def format_duration(seconds: float | None, max_units: int = 2) -> str:
    """Format `seconds` as "250 ms", "1.5 s" or, in its largest `max_units` units, "2 h 5 min"."""
    if seconds is None:
        return EMPTY_VALUE
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    remainder = round(seconds)
    parts: list[str] = []
    for unit, unit_seconds in SECONDS_PER_UNIT.items():
        amount, remainder = divmod(remainder, unit_seconds)
        if amount or parts:
            parts.append(f"{amount} {unit}" if amount else "")
    return " ".join(parts[:max_units]).strip()


@register.filter
def format_local_time(value: datetime | None) -> str:
    """Format `value` in the current time zone, with that zone's abbreviation."""
    if value is None:
        return EMPTY_VALUE
    local_time = datetime.fromtimestamp(clock.to_seconds(value), timezone.get_current_timezone())
    return f"{local_time:%Y-%m-%d %H:%M:%S %Z}"


@register.filter
def render_relative_time(value: datetime | None) -> str:
    """Render `value` as "3 h ago" or "in 2 h 5 min", with the absolute time as a tooltip."""
    if value is None:
        return EMPTY_VALUE
    age = clock.now() - clock.to_seconds(value)
    if abs(age) < 1:
        text = "just now"
    elif age > 0:
        text = f"{format_duration(round(age), max_units=1)} ago"
    else:
        text = f"in {format_duration(round(-age))}"
    return format_html('<time title="{}">{}</time>', format_local_time(value), text)


@register.filter
def get_seconds_until(start: datetime | None, end: datetime | None) -> float | None:
    """Return the seconds from `start` to `end`, or to now if `end` is None."""
    if start is None:
        return None
    return (clock.to_seconds(end) if end else clock.now()) - clock.to_seconds(start)


@register.filter
def shorten_name(path: str) -> str:
    """Return the last component of a dotted import path."""
    return path.rpartition(".")[2]


@register.filter
def render_import_path(path: object) -> SafeString:
    """Render an import path that may wrap after each dot."""
    first, *rest = str(path).split(".")
    return format_html("{}{}", first, format_html_join("", ".<wbr>{}", zip(rest)))


@register.filter
def render_traceback(text: str) -> SafeString:
    """Render a traceback with library frames dimmed, to highlight project frames and exceptions."""
    return format_html_join("\n", '<span class="{}">{}</span>', _classify_traceback_lines(text))


def _classify_traceback_lines(text: str) -> Iterator[tuple[str, str]]:
    css_class = ""
    for line in text.rstrip().split("\n"):
        if line.startswith('  File "'):
            css_class = "library" if _LIBRARY_FRAME.search(line) else ""
        elif line.startswith(("Traceback (", "During handling", "The above exception")):
            css_class = "library"
        elif not line.startswith(" "):
            css_class = "raised"
        yield css_class, line


@register.filter
def parse_progress(progress_json: str) -> dict[str, str]:
    """Decode a task's `progress` column, and format it with `format_progress`."""
    return format_progress(**json.loads(progress_json))


def format_progress(current: float, total: float | None, message: str | None) -> dict[str, str]:
    """Return a progress report's `text`, and its bar's `fraction` (empty without a `total`)."""
    amount = format_number(current)
    if total:
        amount += f" of {format_number(total)}"
    text = sanitize_text(f"{amount}: {message}" if message else amount)
    if not total:
        return {"fraction": "", "text": text}
    fraction = current / total if 0 < current < total else current >= total
    return {"fraction": f"{fraction:.4f}", "text": text}


@register.filter
def sanitize_text(text: object) -> str:
    """Redact the project's secrets, and replace characters that cannot be sent to a browser."""
    from django_ray.redaction.errors import MAX_TRACEBACK_LENGTH, to_storable_text

    return to_storable_text(str(text), MAX_TRACEBACK_LENGTH)


@register.filter
def render_inline_code(text: str) -> SafeString:
    """Render the text between backticks as <code>."""
    parts = sanitize_text(text).split("`")
    pairs = zip_longest(parts[::2], parts[1::2], fillvalue="")
    return format_html_join("", "{}<code>{}</code>", pairs)


@register.simple_tag(takes_context=True)
def get_page_url(context: template.Context, name: str, *args: object, **query: Any) -> str:
    """Return the URL of a django_ray page on the current admin site, without empty parameters."""
    url = context["view"].get_url(name, *args)
    query_string = urlencode({key: value for key, value in query.items() if value})
    return f"{url}?{query_string}" if query_string else str(url)


@register.filter
def get_run_seconds(task: Any) -> float | None:
    """Return the seconds from a task's first start to its end, or of its current attempt so far."""
    if task.state in states.CLAIMED_STATES:
        return get_seconds_until(task.claimed_at, None)
    return get_seconds_until(task.started_at, task.finished_at) if task.finished_at else None


@register.filter
def count_attempts(task: Any) -> int:
    """Return the number of attempts used, including one in progress."""
    return int(task.attempts) + (task.state in states.CLAIMED_STATES)


@register.filter
def get_resource_usage(cluster: dict[str, Any]) -> list[tuple[str, float, float]]:
    """Return (name, reserved, total) for a Ray cluster's CPUs and GPUs."""
    total, available = cluster.get("total", {}), cluster.get("available", {})
    return [
        (name, total.get(name, 0) - available.get(name, 0), total.get(name, 0))
        for name in ("CPU", "GPU")
    ]


@register.filter
def count_running_tasks(worker: Any) -> list[tuple[str, int]]:
    """Return (task name, count) for a worker's running tasks, most frequent first."""
    # A template would resolve `running.most_common` as a Counter key, and get 0.
    return list(worker.running.most_common())
