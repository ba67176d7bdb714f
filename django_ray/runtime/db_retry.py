"""Retries writes through an outage, when the work behind them cannot be repeated."""

import logging
from collections.abc import Callable
from time import sleep
from typing import Any

from django_ray import db
from django_ray.exceptions import PayloadUnavailable
from django_ray.redaction.errors import redact

logger = logging.getLogger("django_ray")

INITIAL_DELAY_SECONDS = 0.05
MAX_DELAY_SECONDS = 2.0


def retry_until_available[T](write: Callable[..., T], *args: Any) -> T:
    """Call `write`, retrying with backoff while the database or payload storage is unavailable.

    Inside `atomic()` the first error is re-raised, because the transaction is aborted or holds
    locks.
    """
    delay = 0.0
    while True:
        try:
            return write(*args)
        except (PayloadUnavailable, *db.OUTAGE_ERRORS) as error:
            is_temporary = isinstance(error, PayloadUnavailable) or db.is_contention(error)
            if db.get_connection().in_atomic_block or not (is_temporary or db.is_outage(error)):
                raise
            # Log the second failure: the first is usually a connection that the server closed.
            if delay == INITIAL_DELAY_SECONDS:
                logger.warning(
                    "Retrying the write of a result or checkpoint: %s", redact(str(error))
                )
            db.disconnect()
            sleep(delay)
            delay = min(delay * 2 or INITIAL_DELAY_SECONDS, MAX_DELAY_SECONDS)
