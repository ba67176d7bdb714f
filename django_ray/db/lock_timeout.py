"""Bounded waits for a row or a unique key that a user's open transaction has locked."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import OperationalError

from django_ray import db

LOCK_NOT_AVAILABLE = "55P03"


class LockTimeout(Exception):
    """Another transaction holds a lock that the statement needs."""


@contextmanager
def limit_lock_wait(milliseconds: int) -> Iterator[None]:
    """Open `db.atomic`, but roll back and raise LockTimeout if a lock takes `milliseconds`."""
    try:
        with db.atomic():
            if not db.is_postgresql():
                yield
                return
            ((previous_timeout,),) = db.run_query("SHOW lock_timeout")
            _set_timeout(str(milliseconds))
            yield
            # The setting would outlast a savepoint that is released.
            _set_timeout(previous_timeout)
    except OperationalError as error:
        if getattr(error.__cause__, "sqlstate", "") != LOCK_NOT_AVAILABLE:
            raise
        raise LockTimeout(
            "Another transaction holds a row or a unique key that it needs."
        ) from error


def _set_timeout(value: str) -> None:
    db.run_query("SELECT set_config('lock_timeout', %(value)s, true)", value=value)
