"""The worker table: liveness by the database's clock, and the tasks of ended workers."""

import json
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

from django_ray import db, states
from django_ray.db import notifications
from django_ray.db.dialects import (
    TASK_TABLE,
    Dialect,
    format_sql_list,
    unindex_number,
    unindex_text,
)
from django_ray.models import Worker
from django_ray.queue import cancel_requests, claim, fence
from django_ray.queue.records import Claim, ClaimKey
from django_ray.states import WorkerState
from django_ray.utils import clock

WORKER_TABLE = "django_ray_worker"
ALIVE = format_sql_list(states.LIVE_WORKER_STATES)
# A live worker that loses its session reconnects and sends a heartbeat well within this time.
SESSION_GRACE_SECONDS = 2.0
# After its lease has expired, a worker's exclusive tasks are stopped within this time.
STOP_MARGIN_SECONDS = 2.0


class Peer(NamedTuple):
    """A worker that has ended, or is overdue, and may still own tasks."""

    id: int
    state: str
    mode: str
    address: str
    is_overdue: bool
    lost_session: bool
    # Even if it is alive but disconnected, it has stopped its exclusive tasks by now.
    is_fenced: bool = True


class CancellationStatus(NamedTuple):
    """Whether a user has cancelled a claimed task, and whether it may be stopped by force."""

    is_cancelled: bool
    terminate: bool


class HeartbeatResponse(NamedTuple):
    """What a worker learns from one heartbeat."""

    command: str | None
    # Whether each of this worker's cancelled tasks may be stopped by force, by claim.
    cancelled: dict[ClaimKey, bool]
    peers: list[Peer]
    # The resources that running workers are waiting for.
    pending_resources: set[str]
    # By the server's clock: now, and when the server started. Zero on SQLite.
    server_time: float
    server_started: float


def register_worker(**details: Any) -> int:
    """Insert a Worker row with the column values in `details`, and return its id."""
    now = clock.to_datetime(get_server_time())
    return db.get_queryset(Worker).create(started_at=now, heartbeat_at=now, **details).pk


def get_server_time() -> float:
    """Return the database server's clock as epoch seconds."""
    return float(db.run_query(f"SELECT {db.get_dialect().server_time}")[0][0])


def send_heartbeat(
    identity: Mapping[str, Any],
    state: str,
    status: str | None,
    pending_resources: str | None,
    *,
    dies_with_session: bool,
) -> HeartbeatResponse | None:
    """Renew the worker's lease. Return None if it was declared dead.

    `identity` holds id, hostname and pid, since a failover can give the id to another worker.
    """
    session_pid = None
    if dies_with_session and db.is_postgresql():
        db.get_connection().ensure_connection()
        session_pid = db.get_connection().connection.info.backend_pid
    rows = db.execute_prepared(
        _build_heartbeat_sql(db.get_dialect(), db.is_postgresql()),
        **identity,
        state=state,
        status=status,
        wants=pending_resources,
        session=session_pid,
    )
    if not rows:
        return None
    command, now, started, *lists = rows[0]
    cancelled, peers, resource_lists = (json.loads(text or "[]") for text in lists)
    return HeartbeatResponse(
        command,
        {
            (pk, token, generation): bool(terminate)
            for pk, token, generation, terminate in cancelled
        },
        [Peer(*peer) for peer in peers],
        {name for names in resource_lists for name in json.loads(names)},
        now,
        started,
    )


def declare_dead(worker_id: int) -> bool:
    """Mark an overdue worker DEAD, and return whether it was marked.

    The condition is checked again under the row's lock, in case a heartbeat has just arrived.
    """
    sql = db.get_dialect()
    overdue = f"""SELECT id FROM {WORKER_TABLE} AS peer WHERE id = %(id)s AND state IN {ALIVE}
        AND {_build_overdue_condition(sql, db.is_postgresql())} {sql.skip_locked}"""
    return bool(
        db.execute_with_index_scans(
            f"""UPDATE {WORKER_TABLE}
            SET state = 'DEAD', stopped_at = {sql.to_timestamp(sql.server_time)}
            WHERE {sql.match_subquery("id", overdue)} RETURNING id""",
            id=worker_id,
        )
    )


def mark_stopped(worker_id: int) -> None:
    """Mark a worker STOPPED. Other workers take over what it still owns, such as Ray Jobs."""
    db.get_queryset(Worker).filter(pk=worker_id, state__in=states.LIVE_WORKER_STATES).update(
        state=WorkerState.STOPPED, stopped_at=clock.to_datetime(get_server_time())
    )
    mark_reclaimed_if_empty(worker_id)
    notifications.notify_command()


def clear_command(worker_id: int) -> None:
    """Remove the worker's pending command."""
    db.get_queryset(Worker).filter(pk=worker_id).update(command=None)


def mark_reclaimed_if_empty(worker_id: int) -> None:
    """Set `reclaimed` on an ended worker that owns no task, so that peers stop checking it.

    For a DEAD worker this waits SESSION_GRACE_SECONDS, because a claim may be in progress.
    """
    sql = db.get_dialect()
    grace_has_passed = (
        f"{sql.to_epoch_seconds('stopped_at')} + {SESSION_GRACE_SECONDS} < {sql.server_time}"
    )
    db.execute_with_index_scans(
        f"""UPDATE {WORKER_TABLE} SET reclaimed = true WHERE id = %(id)s
        AND (state = 'STOPPED' OR state = 'DEAD' AND {grace_has_passed})
        AND NOT EXISTS ({_build_owned_query("%(id)s")})""",
        id=worker_id,
    )


def lock_owned_claims(worker_id: int, limit: int, besides: Collection[int] = ()) -> list[Claim]:
    """Lock and return up to `limit` claims of a worker, except locked rows and ids in `besides`."""
    sql = db.get_dialect()
    ids = f"""SELECT id FROM ({_build_owned_query("%(id)s")}) AS owned
        WHERE NOT {sql.match_json_list("id", "besides")} LIMIT %(limit)s"""
    rows = db.execute_with_index_scans(
        f"""SELECT {claim.get_claim_columns(sql)} FROM {TASK_TABLE}
        WHERE {sql.match_subquery("id", ids)}
        {sql.skip_locked}""",
        id=worker_id,
        besides=db.to_json(list(besides)),
        limit=limit,
    )
    return claim.build_claims(rows)


def adopt_claims(former_id: int, worker_id: int, queues: Collection[str] | None) -> list[Claim]:
    """Take over an ended worker's Ray Jobs.

    Their generations do not change, so their writes still pass the fence.
    """
    sql = db.get_dialect()
    served = "true" if queues is None else sql.match_json_list("queue_name", "queues", "text")
    rows = db.execute_with_index_scans(
        f"""UPDATE {TASK_TABLE} SET worker_id = %(worker)s
        WHERE {sql.match_subquery("id", _build_owned_query("%(former)s"))}
            AND {unindex_number("worker_id")} = %(former)s
            AND finished_at IS NULL AND {unindex_text("state")} <> 'QUEUED' AND {served}
        RETURNING {claim.get_claim_columns(sql)}""",
        worker=worker_id,
        former=former_id,
        queues=db.to_json(list(queues or ())),
    )
    return claim.build_claims(rows)


def get_current_claim(key: ClaimKey) -> Claim | None:
    """Return the claim with this key, or None if it has ended or been superseded."""
    statement = (
        f"SELECT {claim.get_claim_columns(db.get_dialect())} FROM {TASK_TABLE} "
        f"WHERE {fence.CONDITION}"
    )
    rows = db.execute_with_index_scans(statement, **dict(zip(fence.TYPES, key, strict=True)))
    return claim.build_claims(rows)[0] if rows else None


def get_cancellation_status(current: Claim) -> CancellationStatus | None:
    """Return the claim's status, or None if it has ended or been superseded."""
    requested = f"""SELECT terminate FROM {cancel_requests.TABLE} WHERE task_id = %(id)s
        ORDER BY id DESC LIMIT 1"""
    rows = db.execute_with_index_scans(
        f"""SELECT coalesce(({requested}), CASE WHEN stop_reason = 'user' THEN terminate END)
        FROM {TASK_TABLE} WHERE {fence.CONDITION}""",
        **fence.get_params(current),
    )
    return CancellationStatus(rows[0][0] is not None, bool(rows[0][0])) if rows else None


def list_alive_workers() -> list[Worker]:
    """Return the workers that have neither stopped nor been declared dead, in id order."""
    return list(
        db.get_queryset(Worker)
        .filter(reclaimed=False, state__in=states.LIVE_WORKER_STATES)
        .order_by("pk")
    )


def _build_owned_query(worker: str) -> str:
    return " UNION ALL ".join(
        f"SELECT id FROM {TASK_TABLE} WHERE state = '{state}' AND worker_id = {worker}"
        for state in states.CLAIMED_STATES
    )


def _build_heartbeat_age(sql: Dialect, is_postgresql: bool) -> str:
    since = sql.to_epoch_seconds("peer.heartbeat_at")
    if is_postgresql:
        # No heartbeat could be written while the server was down.
        since = f"greatest({since}, {sql.to_epoch_seconds('pg_postmaster_start_time()')})"
    return f"({sql.server_time} - {since})"


def _build_lost_session_condition(is_postgresql: bool) -> str:
    if not is_postgresql:
        return "false"
    return """(peer.session_pid IS NOT NULL AND peer.heartbeat_at > pg_postmaster_start_time()
        AND NOT EXISTS (SELECT 1 FROM pg_stat_get_activity(peer.session_pid)))"""


def _build_overdue_condition(sql: Dialect, is_postgresql: bool) -> str:
    age = _build_heartbeat_age(sql, is_postgresql)
    return (
        f"({age} > peer.lease OR {age} > {SESSION_GRACE_SECONDS} "
        f"AND {_build_lost_session_condition(is_postgresql)})"
    )


@cache
def _build_heartbeat_sql(sql: Dialect, is_postgresql: bool) -> str:
    array = "json_build_array" if is_postgresql else "json_array"
    # Behind PgBouncer the client is told a synthetic process id, so the two differ.
    session = "CASE WHEN pg_backend_pid() = %(session)s THEN pg_backend_pid() END"
    overdue, lost = (
        _build_overdue_condition(sql, is_postgresql),
        _build_lost_session_condition(is_postgresql),
    )
    fenced = (
        f"(peer.state = 'STOPPED' "
        f"OR {_build_heartbeat_age(sql, is_postgresql)} > peer.lease + {STOP_MARGIN_SECONDS})"
    )
    times = (
        f"{sql.server_time}, {sql.to_epoch_seconds('pg_postmaster_start_time()')}"
        if is_postgresql
        else "0, 0"
    )
    others = f"FROM {WORKER_TABLE} AS peer WHERE NOT peer.reclaimed"
    peer = f"{array}(peer.id, peer.state, peer.mode, peer.address, {overdue}, {lost}, {fenced})"
    cancelled = f"""SELECT id, token, execution_generation, terminate FROM {TASK_TABLE}
        WHERE state = 'CANCELLING' AND worker_id = %(id)s AND stop_reason = 'user'
        UNION ALL SELECT t.id, t.token, t.execution_generation, request.terminate
        FROM {cancel_requests.TABLE} AS request CROSS JOIN {TASK_TABLE} AS t
        WHERE {sql.match_by_index("t.id", "request.task_id")}
            AND {unindex_number("t.worker_id")} = %(id)s"""
    cancellation = f"{array}(c.id, c.token, c.execution_generation, c.terminate)"
    return f"""
        UPDATE {WORKER_TABLE} SET heartbeat_at = {sql.to_timestamp(sql.server_time)},
            state = %(state)s,
            status = coalesce(%(status)s, status), wants = %(wants)s,
            session_pid = {session if is_postgresql else "NULL"}
        WHERE id = %(id)s AND hostname = %(hostname)s AND pid = %(pid)s AND state IN {ALIVE}
        RETURNING command, {times},
            (SELECT {sql.aggregate_json(cancellation)}
                FROM ({cancelled}) AS c),
            (SELECT {sql.aggregate_json(peer)} {others} AND peer.id <> %(id)s
                AND (peer.state NOT IN {ALIVE} OR {overdue} OR {lost})),
            (SELECT {sql.aggregate_json("peer.wants")} {others} AND peer.state = 'RUNNING'
                AND peer.wants IS NOT NULL)"""
