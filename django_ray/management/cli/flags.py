"""Arguments and options that several subcommands share."""

import json
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from django_ray.operations.base import parse_operator_id
from django_ray.utils import parsing


class Format(StrEnum):
    """The values of `--format`."""

    TABLE = "table"
    JSON = "json"


def _parse_seconds(text: str | float) -> float:
    try:
        return parsing.parse_positive_duration(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None


def build_duration_option(*names: str, help: str) -> Any:
    """Build an option that takes a positive duration, such as "90s", and gives seconds."""
    return Option(*names, parser=_parse_seconds, metavar="DURATION", help=help)


def build_id_argument(metavar: str, help: str) -> Any:
    """Build an argument that gives a `TaskId`. Annotate it as Any: Typer rejects a union."""
    return Argument(parser=parse_operator_id, metavar=metavar, help=help)


def build_filter_option(*names: str, **kwargs: Any) -> Any:
    """Build a filter option that rejects an empty value.

    Otherwise an unset variable in a script would apply an action to every task.
    """

    def reject_empty(value: str | None) -> str | None:
        if value is not None and not value.strip():
            raise BadParameter(f"it is empty ({value!r}); omit the option to match everything")
        return value

    return Option(*names, callback=reject_empty, **kwargs)


def parse_json(text: str, expected_type: type, name: str) -> Any:
    """Parse `text` as JSON of `expected_type`, or raise BadParameter for the parameter `name`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"it is not JSON: {error}", param_hint=name) from None
    if not isinstance(value, expected_type):
        expected = (
            "a list, such as [1, 2]" if expected_type is list else 'an object, such as {"a": 1}'
        )
        raise BadParameter(f"it must be {expected}; got {text!r}", param_hint=name)
    return value


_FORMAT_HELP = "Output format. Default: table."
FormatOption = Annotated[Format | None, Option("--format", case_sensitive=False, help=_FORMAT_HELP)]
ShortFormatOption = Annotated[
    Format | None, Option("--format", "-f", case_sensitive=False, help=_FORMAT_HELP)
]
Id = Annotated[Any, build_id_argument("ID", "The full id, or the row number before its dash.")]
Note = Annotated[str, Option(help="The reason for this action, stored in the audit log.")]
Confirm = Annotated[bool, Option("--confirm", help="Required, because this cannot be undone.")]
Delete = Annotated[
    bool, Option("--delete", help="Delete the items. Without it, this is a dry run.")
]
Terminate = Annotated[
    bool, Option(help="Kill running code that has not stopped after CANCEL_GRACE.")
]
Follow = Annotated[bool, Option("--follow", "-f", help="Print updates every --interval.")]
Interval = Annotated[float, build_duration_option(help="Time between updates with --follow.")]
Limit = Annotated[int, Option(min=1, help="Maximum number of rows in a page.")]
Cursor = Annotated[
    str | None, Option(help="Start after this row, as printed by the previous page.")
]
Attempts = Annotated[int, Option(help="Number of additional attempts to allow.")]
Task = Annotated[
    str | None,
    build_filter_option(
        "--task",
        "--kind",
        help="Filter by task: its import path, or its function name if that is unique.",
    ),
]
Queue = Annotated[str | None, build_filter_option(help="Filter by queue name.")]
State = Annotated[
    str | None, build_filter_option(help="Filter by state, such as queued, running or failed.")
]
Key = Annotated[
    str | None,
    build_filter_option(help="Filter by unique key, or by limit key as `locks list` shows it."),
]
Since = Annotated[
    str | None,
    build_filter_option(
        metavar="DURATION",
        help="Only tasks enqueued (failed tasks: that failed) within this time, such as 1h.",
    ),
]
