"""Writes that must not happen inside a caller's open transaction."""

from collections.abc import Callable

from django.db import transaction

from django_ray import db


def is_commit_pending() -> bool:
    """Return whether an `atomic()` block is open, ignoring a TestCase's, which never commits."""
    blocks = db.get_connection().atomic_blocks
    return bool(blocks) and not blocks[0]._from_testcase


def run_after_commit(write: Callable[[], object]) -> None:
    """Call `write` when the caller's transaction commits, or now if none is open.

    Use it for a row that workers update, whose lock would otherwise last until that commit.
    """
    if is_commit_pending():
        transaction.on_commit(write, db.get_alias())
    else:
        write()
