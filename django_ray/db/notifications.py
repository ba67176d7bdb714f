"""Wake-ups through PostgreSQL's NOTIFY. They only save time: polling finds the same work."""

import logging
from collections.abc import Iterable
from math import inf
from typing import Any

from django.db import Error, connections

from django_ray import conf, db
from django_ray.utils import clock

logger = logging.getLogger("django_ray")

CHANNEL = "django_ray"
# A NOTIFY takes a server-wide lock to commit, so in a burst a process sends one per topic in this
# time. A woken worker polls again when the window has passed.
THROTTLE_SECONDS = 0.01
# An application's enqueue that begins this long after its last one ended is not part of a burst.
BURST_GAP_SECONDS = 0.001
# Topics, besides a queue's plain tasks.
POLL_TOPIC, COMMAND_TOPIC = "look", "command"
READY_PREFIX = "ready:"

# For each topic: when a notification was last sent, and when one was last requested.
_topic_times: dict[str, tuple[float, float]] = {}


def notify_tasks_queued(rows: Iterable[tuple[str, str, str]], began: float = -inf) -> None:
    """Notify workers of new tasks. Each of `rows` is a queue name, a pool and a hold.

    A worker notified of plain tasks claims without polling first. `began` is when the application
    started the enqueue.
    """
    for topic in {
        POLL_TOPIC if pool or hold else READY_PREFIX + queue for queue, pool, hold in rows
    }:
        _notify_after_commit(topic, began)


def notify_queue_changed() -> None:
    """Notify workers that they should poll the queue."""
    _notify_after_commit(POLL_TOPIC)


def notify_command() -> None:
    """Notify workers that one of them has a task to cancel, or a command to drain."""
    _notify_after_commit(COMMAND_TOPIC)


def _notify_after_commit(topic: str, began: float = -inf) -> None:
    connection = db.get_connection()
    if connection.vendor != "postgresql" or not conf.get_config().notify:
        return
    if connection.in_atomic_block:
        connection.on_commit(lambda: _send_notification(topic, began))
    elif connection.get_autocommit():
        _send_notification(topic, began)


def _send_notification(topic: str, began: float) -> None:
    sent_at, requested_at = _topic_times.get(topic, (0, 0))
    if (
        began - requested_at >= BURST_GAP_SECONDS
        or not 0 <= clock.now() - sent_at < THROTTLE_SECONDS
    ):
        sent_at = clock.now()
        try:
            db.run_query("SELECT pg_notify(%(channel)s, %(topic)s)", channel=CHANNEL, topic=topic)
        except Error as error:
            logger.debug("No wake-up was sent: %s", error)
    if len(_topic_times) > 1000:
        _topic_times.clear()
    _topic_times[topic] = sent_at, clock.now()


class Listener:
    """A dedicated connection that receives notifications. Methods raise `db.OUTAGE_ERRORS`."""

    def __init__(self) -> None:
        import psycopg

        from django_ray.db import query_plans

        self._django: Any = connections[conf.get_config().listen_database or db.get_alias()]
        params = self._django.get_connection_params()
        with self._django.wrap_database_errors:
            self._connection = psycopg.connect(autocommit=True, **params)
            # Through a transaction pooler, LISTEN would subscribe a session that others share.
            #: False if notifications cannot be received on this connection.
            self.is_listening = bool(
                conf.get_config().listen_database
            ) or not query_plans.is_behind_pooler(self._connection)
            if self.is_listening:
                self._connection.execute(f"LISTEN {CHANNEL}")

    @staticmethod
    def is_supported() -> bool:
        """Return whether the database and the NOTIFY setting allow notifications."""
        return db.is_postgresql() and conf.get_config().notify

    def fileno(self) -> int:
        """Return the socket's file descriptor, which is readable when a notification arrives."""
        return self._connection.fileno()

    def read_topics(self) -> set[str]:
        """Return the topics received since the last call, without blocking."""
        with self._django.wrap_database_errors:
            return {notification.payload for notification in self._connection.notifies(timeout=0)}

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()
