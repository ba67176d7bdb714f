"""Error handling shared by the Typer commands."""

import atexit
import gc
import sys
from typing import Any

import typer
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import Error

from django_ray import __version__
from django_ray.management.cli import flags, output
from django_ray.operations import OperationError
from django_ray.redaction.errors import redact


class OneLineErrorsMixin:
    """Reports every expected failure as one line on stderr, with exit code 1.

    List it before TyperCommand in the base classes.
    """

    format: flags.Format | None = None
    stderr: Any

    def get_version(self) -> str:
        return __version__

    def run_from_argv(self, argv: list[str]) -> None:
        # Garbage collection at interpreter exit takes longer than most subcommands do.
        atexit.register(gc.freeze)
        try:
            super().run_from_argv(argv)  # type: ignore[misc]
        except CommandError as error:
            # Django handles a CommandError only if it is raised after argument parsing.
            if "--traceback" in argv:
                raise
            self.stderr.write(f"CommandError: {error}")
            sys.exit(1)

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> Any:
        parent_exit = super().__exit__  # type: ignore[misc]
        if (message := _format_error(error)) is None:
            return parent_exit(error_type, error, traceback)
        parent_exit(None, None, None)
        raise CommandError(
            output.escape_control_characters(" ".join(redact(message).split()))
        ) from error


def _format_error(error: BaseException | None) -> str | None:
    """Return the message for an expected error, or None if its traceback should be shown."""
    if isinstance(error, typer.TyperException):
        return f"{error.format_message().rstrip('.')}. See --help.".replace("?.", "?")
    if isinstance(error, OperationError | ImproperlyConfigured):
        return str(error)
    if isinstance(error, UnicodeError):
        return f"Some of the text given is not valid: {error}"
    if isinstance(error, Error):
        return f"The database failed (`django_ray doctor` may say why): {error}"
    return None
