"""List, check, drain and restart workers, and list the Ray clusters that they report."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from django_ray import db, states
from django_ray.models import Worker
from django_ray.monitoring import queue_stats
from django_ray.operations.base import (
    NotFound,
    OperationError,
    OperationResult,
    parse_row_number,
    record_action,
)
from django_ray.operations.metrics import reset_worker_counts
from django_ray.queue import commands
from django_ray.queue.workers import get_server_time
from django_ray.states import WorkerState
from django_ray.utils import clock

MAX_ENDED_WORKERS = 100


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's row, with its heartbeat age, status report and claimed tasks."""

    row: Worker
    #: Seconds since its last heartbeat, by the database's clock.
    silence: float
    #: Its latest status report about its runners and Ray.
    report: dict[str, Any]
    #: The number of tasks that it has claimed, by task name.
    running: Counter[str] = field(default_factory=Counter)

    @property
    def is_live(self) -> bool:
        return self.row.state in states.LIVE_WORKER_STATES and self.silence <= self.row.lease

    @property
    def takes_work(self) -> bool:
        return self.is_live and self.row.state == WorkerState.RUNNING

    @property
    def is_connected(self) -> bool:
        return bool(self.report.get("connected", True))

    @property
    def unplaceable(self) -> dict[str, str]:
        """The reason that Ray cannot place a pool's runners, by pool."""
        return self.report.get("unplaceable") or {}

    @property
    def inflight(self) -> int:
        return self.running.total()

    @property
    def status(self) -> str:
        if self.row.state in states.LIVE_WORKER_STATES and not self.is_live:
            return "silent"
        if self.row.state != WorkerState.RUNNING:
            return self.row.state.lower()
        if not self.is_connected:
            return "disconnected"
        return "busy" if self.running else "idle"


def list_workers(*, ended: bool = False) -> list[WorkerInfo]:
    """Return the workers that are alive or own tasks. `ended` adds recently ended ones."""
    rows = list(db.get_queryset(Worker).filter(reclaimed=False).order_by("pk"))
    if ended:
        rows += db.get_queryset(Worker).filter(reclaimed=True).order_by("-pk")[:MAX_ENDED_WORKERS]
    running: dict[int, Counter[str]] = defaultdict(Counter)
    for worker_id, name, count in queue_stats.count_claimed_tasks():
        running[worker_id][name] += count
    now = get_server_time()
    return [
        WorkerInfo(
            row,
            _get_heartbeat_age(row, now),
            json.loads(row.status or "{}"),
            running[row.pk],
        )
        for row in rows
    ]


def find_workers(name: int | str) -> list[Worker]:
    """Return the worker with the id `name`, or else the unended ones at that host or host:pid.

    Raise NotFound if there are none.
    """
    text = str(name).strip()
    rows = list(db.get_queryset(Worker).filter(pk=parse_row_number(text)))
    rows = rows or [
        row
        for row in db.get_queryset(Worker)
        .filter(reclaimed=False, state__in=states.LIVE_WORKER_STATES)
        .order_by("pk")
        if text in (row.hostname, f"{row.hostname}:{row.pid}")
    ]
    if not rows:
        raise NotFound(f"No worker is known as {text!r}; `workers list` shows their ids.")
    return rows


def check_worker(name: int | str) -> str:
    """Return a status line if a worker matching `name` has a current heartbeat.

    Raise OperationError otherwise.
    """
    rows, now = find_workers(name), get_server_time()
    for row in rows:
        heartbeat_age = _get_heartbeat_age(row, now)
        if WorkerInfo(row, heartbeat_age, report={}).is_live:
            return f"worker {row} is alive; its last heartbeat was {heartbeat_age:.1f} s ago"
    raise OperationError(
        f"Worker {row} is not alive: it is {row.state}, "
        f"and has been silent for {heartbeat_age:.0f} s."
    )


def drain_worker(name: int | str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Ask the worker to finish or release its tasks, and then exit."""
    return _send_command(name, "drain", by=by, note=note)


def restart_worker(name: int | str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Ask the worker to drain, and then restart with the current code and settings."""
    return _send_command(name, "restart", by=by, note=note)


def reset_worker(name: int | str, *, by: str | None = None, note: str = "") -> OperationResult:
    """Reset the worker's success and failure counts to zero."""
    rows = find_workers(name)
    for row in rows:
        reset_worker_counts(row.pk)
        record_action("reset worker", str(row), by=by, note=note)
    return OperationResult(len(rows), f"reset the counts of worker {', '.join(map(str, rows))}")


def _send_command(
    name: int | str, command: str, *, by: str | None = None, note: str = ""
) -> OperationResult:
    count, messages = 0, []
    for row in find_workers(name):
        if commands.send_worker_command(row.pk, command):
            record_action(f"{command} worker", str(row), by=by, note=note)
            count += 1
            messages.append(f"asked worker {row} to {command}")
        elif row.state in states.LIVE_WORKER_STATES:
            messages.append(f"worker {row} was already asked to {command}")
        else:
            messages.append(f"worker {row} has already ended; nothing to {command}")
    return OperationResult(count, "; ".join(messages))


def list_clusters(workers: list[WorkerInfo] | None = None) -> list[dict[str, Any]]:
    """Return the Ray clusters of the live workers, each from its most recent report."""
    clusters_by_nodes: dict[frozenset[str], dict[str, Any]] = {}
    live = [info for info in (list_workers() if workers is None else workers) if info.is_live]
    for info in sorted(live, key=lambda info: info.silence):
        if ray_report := info.report.get("ray"):
            node_ids = frozenset(node["id"] for node in ray_report.get("nodes") or ())
            cluster_key = next((known for known in clusters_by_nodes if known & node_ids), node_ids)
            entry = {
                "mode": info.row.mode,
                "address": info.row.address,
                **ray_report,
                "workers": [],
            }
            clusters_by_nodes.setdefault(cluster_key, entry)["workers"].append(info.row.pk)
    return list(clusters_by_nodes.values())


def _get_heartbeat_age(row: Worker, now: float) -> float:
    return max(0.0, now - clock.to_seconds(row.heartbeat_at))
