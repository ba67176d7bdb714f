"""Ending the PostgreSQL sessions of runners that have died.

The server does not notice that a client is gone until its statement ends, and may commit that
statement. Sessions are found by `application_name`, which poolers pass on.
"""

import secrets
import time
from contextlib import suppress
from typing import Any

from django.db import Error, connections, transaction

from django_ray import db

POLL_SECONDS = 0.005
# An idle session has nothing to commit, and behind a pooler it belongs to other clients.
_TERMINATE_SQL = """SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE starts_with(application_name, %s) AND datname = current_database()
    AND state <> 'idle' AND pid <> pg_backend_pid()"""


def get_worker_prefix(worker_id: int) -> str:
    """Return the `application_name` prefix that all runners of a worker share."""
    return f"django_ray {worker_id}."


def create_session_name(worker_id: int) -> str:
    """Return a unique `application_name` for one runner of this worker."""
    return get_worker_prefix(worker_id) + secrets.token_hex(5)


def terminate_sessions(prefix: str, connection: Any) -> int:
    """Signal the busy sessions whose name starts with `prefix`, and return their count."""
    if connection.vendor != "postgresql":
        return 0
    with transaction.atomic(connection.alias), connection.cursor() as cursor:
        # Under `assume_role`, the login role's sessions would be hidden.
        cursor.execute("SET LOCAL ROLE NONE")
        cursor.execute(_TERMINATE_SQL, [prefix])
        return int(cursor.fetchone()[0])


def end_runner_sessions(session_name: str) -> None:
    """Wait until a runner's statements have stopped on every database that can be reached.

    Raises `db.OUTAGE_ERRORS` if the database of django_ray's tables is unreachable.
    """
    own = db.get_connection()
    for connection in [own, *(each for each in connections.all() if each is not own)]:
        with suppress(*() if connection is own else (Error,)):
            while terminate_sessions(session_name, connection):
                time.sleep(POLL_SECONDS)
        connection.close()
