"""The checks of `django_ray doctor` for settings, database, storage, workers and Ray."""

import uuid
from collections.abc import Iterator
from importlib import metadata

from django.core import checks
from django.db import Error

from django_ray import __version__, conf, db, states
from django_ray.backends import list_ray_backends
from django_ray.conf import opentelemetry
from django_ray.db import schema
from django_ray.exceptions import PayloadUnavailable
from django_ray.monitoring import audit_log, queue_stats, task_counts
from django_ray.operations.base import format_count
from django_ray.operations.queues import QueueInfo, list_queues
from django_ray.operations.work_checks import CheckLevel, CheckResult, check_work
from django_ray.operations.workers import WorkerInfo, list_clusters, list_workers
from django_ray.payloads import django_storage, ownership
from django_ray.redaction.errors import redact
from django_ray.utils import clock

MAX_TRANSACTION_AGE_SECONDS = 300.0
CONNECTION_WARNING_RATIO = 0.8
LARGE_HISTORY_TASK_COUNT = 50_000
PURGE_INTERVAL_SECONDS = 31 * 86400


def run_health_checks(
    *,
    thorough: bool = True,
    workers: list[WorkerInfo] | None = None,
    queues: list[QueueInfo] | None = None,
) -> list[CheckResult]:
    """Run the health checks and return their results.

    If `thorough` is false, only read the database: skip system checks, migrations and storage. An
    error in the settings or migrations skips the remaining checks.
    """
    results = list(check_settings()) if thorough else []
    try:
        if thorough and not has_error(results):
            results += _check_migrations()
        if has_error(results):
            return results
        if thorough:
            results += [*_check_backend(), *_check_storage(), _check_retention(), *_check_tracing()]
        workers = list_workers() if workers is None else workers
        queues = list_queues(workers) if queues is None else queues
        results += [
            *check_database(),
            *_check_workers(workers),
            *_check_ray(workers),
            *check_work(queues, workers),
        ]
    except Error as error:
        results.append(build_connection_error(error))
    return results


def has_error(results: list[CheckResult]) -> bool:
    """Return whether any result has the level "error"."""
    return any(result.level == "error" for result in results)


def build_connection_error(error: Error) -> CheckResult:
    """Return the check result for a database that raised `error`."""
    cause = redact(" ".join(str(error).split()))
    advice = f"Check that the server is up, and DATABASES[{db.get_alias()!r}]."
    return CheckResult("error", "database", f"The database does not answer: {cause}", advice)


def check_settings() -> Iterator[CheckResult]:
    """Run this app's system checks, and yield a result for each unsilenced message."""
    messages = [
        message for message in checks.run_checks(tags=["django_ray"]) if not message.is_silenced()
    ]
    for message in messages:
        level: CheckLevel = "error" if message.is_serious() else "warning"
        yield CheckResult(level, "settings", message.msg, message.hint or "Correct the setting.")
    if not messages:
        yield CheckResult("ok", "settings", "The settings are valid.")


def check_database() -> Iterator[CheckResult]:
    """Check the connection and, on PostgreSQL, writability, connections and transaction age."""
    connection = db.get_connection()
    version = ".".join(map(str, connection.get_database_version()))
    if not db.is_postgresql():
        connection.ensure_connection()
        yield CheckResult("ok", "database", f"SQLite {version} is reachable.")
        return
    server = queue_stats.get_server_stats()
    if server.is_read_only:
        yield CheckResult(
            "error", "database", "The server is read-only.", "Connect to the primary."
        )
    else:
        yield CheckResult("ok", "database", f"PostgreSQL {version} is reachable.")
    usage_message = f"{server.connections} of {server.max_connections} connections are in use."
    if server.connections >= CONNECTION_WARNING_RATIO * server.max_connections:
        advice = "Raise max_connections, lower --concurrency, or put PgBouncer in front."
        yield CheckResult("warning", "connections", usage_message, advice)
    else:
        yield CheckResult("ok", "connections", usage_message)
    if (age := server.oldest_seconds or 0) > MAX_TRANSACTION_AGE_SECONDS:
        yield CheckResult(
            "warning",
            "transactions",
            f"A transaction has been open for {age:.0f} s. It blocks vacuum, which slows claims.",
            f"End it; as a last resort, SELECT pg_terminate_backend({server.oldest_pid}).",
        )
    else:
        yield CheckResult(
            "ok", "transactions", f"No transaction is older than {MAX_TRANSACTION_AGE_SECONDS:g} s."
        )


def _check_migrations() -> Iterator[CheckResult]:
    if unapplied := schema.get_unapplied_migrations():
        message = f"Not applied: {', '.join(unapplied)}."
        yield CheckResult("error", "migrations", message, "Run `manage.py migrate`.")
    else:
        yield CheckResult("ok", "migrations", "All are applied.")


def _check_backend() -> Iterator[CheckResult]:
    if not list_ray_backends():
        message = "No entry of TASKS uses this app, so no task will reach a worker."
        advice = "Set its BACKEND to django_ray.backends.RayTaskBackend."
        yield CheckResult("warning", "settings", message, advice)


def _check_storage() -> Iterator[CheckResult]:
    if not (alias := conf.get_config().payload_storage):
        yield CheckResult("ok", "storage", "Large values are kept in the database.")
        return
    try:
        name = django_storage.write_object(
            alias, f"{ownership.ROOT}/doctor-{uuid.uuid4()}", "probe"
        )
        django_storage.read_object(alias, name)
        django_storage.delete_object(alias, name)
        foreign_directories = ownership.find_foreign_directories(alias)
    except PayloadUnavailable as error:
        message = redact(str(error))
        yield CheckResult(
            "error", "storage", message, f"Check STORAGES[{alias!r}] and its permissions."
        )
    else:
        yield CheckResult("ok", "storage", f"Storage {alias!r} can be written and read.")
        for directory in foreign_directories:
            yield CheckResult(
                "warning",
                "storage",
                f"Payloads in {directory} belong to another database, so purges leave their files.",
                "That is expected in a database copy. If this database has replaced the other, run "
                f"`django_ray adopt-payloads {directory} --confirm`.",
            )


def _check_retention() -> CheckResult:
    if conf.get_config().retention is not None:
        return CheckResult("ok", "retention", "Finished tasks are deleted after RETENTION.")
    counts, _ = task_counts.count_by_state()
    finished_count = sum(counts[state] for state in states.FINAL_STATES)
    message = f"RETENTION is not set, and the history holds {format_count(finished_count, 'task')}."
    since = clock.now() - PURGE_INTERVAL_SECONDS
    if finished_count < LARGE_HISTORY_TASK_COUNT or audit_log.exists_since("purge", since):
        return CheckResult("ok", "retention", message)
    advice = "Set RETENTION, such as '30d', or run `django_ray purge --older-than 30d` regularly."
    return CheckResult("warning", "retention", message, advice)


def _check_tracing() -> Iterator[CheckResult]:
    if opentelemetry.is_export_enabled() and not opentelemetry.get_middleware_paths():
        message = "The OTEL_* variables ask for telemetry, but OpenTelemetry is not installed."
        yield CheckResult(
            "warning", "tracing", message, "Install django_ray with its `otel` extra."
        )


def _check_workers(workers: list[WorkerInfo]) -> Iterator[CheckResult]:
    live_workers = [info for info in workers if info.is_live]
    if live_workers:
        yield CheckResult("ok", "workers", f"{format_count(len(live_workers), 'worker')} alive.")
    else:
        advice = "Start one: `manage.py django_ray_worker`."
        yield CheckResult("warning", "workers", "No worker is alive.", advice)
    for info in workers:
        if not info.is_live and info.inflight:
            yield CheckResult(
                "warning" if live_workers else "error",
                "workers",
                f"Worker {info.row} is {info.status} and holds "
                f"{format_count(info.inflight, 'task')}.",
                "Any live worker reclaims them, as does `django_ray maintain --once`.",
            )
    if other_versions := {info.row.versions.get("django_ray") for info in live_workers} - {
        __version__,
        None,
    }:
        message = (
            f"This is django_ray {__version__}; workers run {', '.join(sorted(other_versions))}."
        )
        advice = "Finish the deploy: `django_ray workers restart WORKER`."
        yield CheckResult("warning", "workers", message, advice)


def _check_ray(workers: list[WorkerInfo]) -> Iterator[CheckResult]:
    try:
        installed = metadata.version("ray")
    except metadata.PackageNotFoundError:
        yield CheckResult("warning", "ray", "Ray is not installed here.", "Workers need it.")
        return
    for info in workers:
        if info.is_live and not info.is_connected:
            message = f"Worker {info.row} is not connected to Ray {info.row.address}".strip()
            advice = "The worker keeps retrying. Check the head node, and read the worker's log."
            yield CheckResult("error", "ray", f"{message}.", advice)
    connected_clusters = list_clusters(workers)
    for cluster in connected_clusters:
        node_count = sum(node["alive"] for node in cluster.get("nodes") or ())
        message = f"Ray {cluster.get('version')} has {format_count(node_count, 'live node')}"
        if cluster.get("version") == installed:
            yield CheckResult("ok", "ray", f"{message}.")
        else:
            advice = "A worker needs the same version of Ray as its cluster."
            yield CheckResult(
                "warning", "ray", f"{message}, but {installed} is installed here.", advice
            )
    if not connected_clusters:
        yield CheckResult(
            "ok", "ray", f"Ray {installed} is installed; no worker reports a cluster."
        )
