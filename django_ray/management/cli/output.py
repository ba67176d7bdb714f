"""Tables, JSON, progress bars and live views.

Text from tasks is never interpreted as Rich markup or as terminal control codes.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, is_dataclass
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone
from django_typer.utils import get_current_command
from rich import progress
from rich.console import Console, Group, RenderableType
from rich.highlighter import JSONHighlighter
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from django_ray.management.cli.flags import Format
from django_ray.utils import clock

type Row = Mapping[str, Any]
#: Maps each heading to a key of the row, or to a function of the row.
type Columns = Mapping[str, str | Callable[[Row], Any]]

# The width when output is not a terminal, where each row must stay on one line.
PIPE_WIDTH = 10_000
STYLES = {
    status: style
    for style, statuses in {
        "green": "SUCCEEDED HEALTHY ALLOWING ok completed succeeded active idle busy",
        "cyan": "RUNNING running",
        "yellow": "CANCELLING WARNING warning paused draining disconnected",
        "red": "FAILED CRITICAL SHEDDING error failed failing silent dead",
    }.items()
    for status in statuses.split()
}
# Users copy these values into other commands, so they are never wrapped.
NO_WRAP_COLUMNS = {"ID", "STATE", "STATUS", "REASON"}
# On a terminal these show only the row number, which every subcommand accepts as an id.
ID_COLUMNS = {"ID", "HOLDER", "CHILD", "PARENT"}
_ID_TOKEN = re.compile(r"(?<=\d)-[0-9a-f]{16}")


def get_console(*, errors: bool = False) -> Console:
    """Return a Rich console for the current command's stdout, or its stderr if `errors`."""
    command: Any = get_current_command()
    stream = (command.stderr if errors else command.stdout)._out
    return Console(
        file=stream,
        width=None if stream.isatty() else PIPE_WIDTH,
        force_terminal=command.force_color or None,
        color_system=None if command.no_color else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


def is_json(format: Format | None) -> bool:
    """Return whether `--format json` was given, either before or after the subcommand."""
    command: Any = get_current_command()
    return bool((format or command.format) == Format.JSON)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a terminal displays them instead of executing them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def build_line(message: object, style: str = "") -> Text:
    """Return `message` as one line of Rich text, with control characters escaped."""
    return Text(escape_control_characters(str(message)), style)


def print_line(message: object, style: str = "", *, errors: bool = False) -> None:
    """Print `message` as one unwrapped line, to stderr if `errors`."""
    get_console(errors=errors).print(build_line(message, style), soft_wrap=True)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    """Print strict JSON: NaN and infinity become strings, and lone surrogates become "?"."""
    output_console = get_console()
    non_strict = json.dumps(value, default=_to_json_value, ensure_ascii=False).encode(
        errors="replace"
    )
    text = json.dumps(json.loads(non_strict, parse_constant=str), indent=indent, ensure_ascii=False)

    def escape_character(char: re.Match[str]) -> str:
        is_readable = output_console.is_terminal and char[0].isprintable()
        return char[0] if is_readable else json.dumps(char[0])[1:-1]

    text = re.sub(r"[^\n -~]", escape_character, text)
    if output_console.is_terminal:
        output_console.print(JSONHighlighter()(text), soft_wrap=True)
    else:
        print(text, file=output_console.file, flush=True)


def format_cell(value: Any) -> Text:
    """Format one table cell. A known status gets its colour from STYLES."""
    if isinstance(value, datetime):
        local_time = timezone.localtime(value) if timezone.is_aware(value) else value
        value = f"{local_time:%Y-%m-%d %H:%M:%S}"
    elif isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return build_line("" if value is None else value, STYLES.get(str(value), ""))


def build_table(rows: Sequence[Row], columns: Columns, empty_message: str = "") -> RenderableType:
    """Build a table of `rows`, or the line `empty_message` if there are none."""
    if not rows:
        return build_line(empty_message)
    cells = {
        heading: [
            format_cell(accessor(row) if callable(accessor) else row[accessor]) for row in rows
        ]
        for heading, accessor in columns.items()
    }
    if get_console().is_terminal:
        # Hide empty columns to save width. Piped output keeps them, as scripts rely on them.
        cells = {heading: column for heading, column in cells.items() if any(column)}
        for heading in ID_COLUMNS & cells.keys():
            cells[heading] = [Text(_ID_TOKEN.sub("", text.plain)) for text in cells[heading]]
    table_columns = (
        Column(heading, no_wrap=heading in NO_WRAP_COLUMNS, overflow="fold") for heading in cells
    )
    rendered_table = Table(*table_columns, box=None, pad_edge=False)
    for row in zip(*cells.values(), strict=True):
        rendered_table.add_row(*row)
    return rendered_table


def print_result(format: Format | None, data: Any, *parts: RenderableType) -> None:
    """Print `data` with `--format json`, and otherwise `parts`."""
    if is_json(format):
        print_json(data)
    else:
        print_renderable(Group(*parts))


def print_renderable(renderable: RenderableType) -> None:
    """Print a Rich renderable without trailing spaces."""
    output_console = get_console()
    with output_console.capture() as captured:
        output_console.print(renderable)
    # Remove the padding that Rich adds to each line of a table.
    lines = (text.rstrip(" ") for text in captured.get().splitlines())
    print(*lines, sep="\n", file=output_console.file, flush=True)


def print_rows(
    format: Format | None, rows: Sequence[Any], columns: Columns, empty_message: str
) -> None:
    """Print `rows`, which are mappings or dataclasses, as a table or as JSON."""
    rows = [row if isinstance(row, Mapping) else asdict(row) for row in rows]
    print_result(format, rows, build_table(rows, columns, empty_message))


def build_field_grid(values: Row) -> RenderableType:
    """Build a two-column grid of names and values."""
    rendered_table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in values.items():
        rendered_table.add_row(build_line(name), format_cell("-" if value is None else value))
    return rendered_table


def print_next_cursor(format: Format | None, cursor: object) -> None:
    """Print the `--cursor` of the next page, if there is one. With JSON it goes to stderr."""
    if cursor is not None:
        print_line(f"more -> repeat with --cursor {cursor}", errors=is_json(format))


def print_live_view(
    format: Format | None, fetch: Callable[[], tuple[Any, Group]], interval: float | None
) -> None:
    """Print the (data, renderable) from `fetch`: once, or every `interval` until interrupted."""
    if interval is None:
        return print_result(format, *fetch())
    output_console = get_console()
    with (
        Live(console=output_console, auto_refresh=False)
        if output_console.is_terminal
        else nullcontext() as live
    ):
        while True:
            data, renderable = fetch()
            if is_json(format):
                print_json(data, indent=None)
            elif live:
                live.update(renderable, refresh=True)
            else:
                print_renderable(renderable)
            time.sleep(interval)


@contextmanager
def show_progress_bar(
    description: str, total: float | None = None
) -> Iterator[Callable[[float], None]]:
    """Yield a function that sets the completed count. The bar shows only if stderr is a TTY."""
    output_console = get_console(errors=True)
    with progress.Progress(
        progress.TextColumn(description),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=output_console,
        transient=True,
        disable=not output_console.is_terminal,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.update(task, completed=count)


def format_duration(seconds: float | None) -> str:
    """Format `seconds` as "1.5 ms", "1.5 s" or "0:01:30", and None as ""."""
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def format_percent(fraction: float | None) -> str:
    """Format 0.125 as "12.5%", and None as ""."""
    return "" if fraction is None else f"{fraction:.1%}"


def _to_json_value(value: Any) -> Any:
    if isinstance(value, datetime):
        zone = timezone.get_default_timezone()
        return datetime.fromtimestamp(clock.to_seconds(value), zone).isoformat()
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)
