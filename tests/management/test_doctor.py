import json
import os

import pytest
from django.db import connection, connections
from django.db.migrations.recorder import MigrationRecorder

from django_ray import operations
from django_ray.models import Schedule, TaskExecution
from django_ray.operations import health_checks
from django_ray.testing import advance_clock, drain
from tests.app.tasks import echo, fail
from tests.management.tasks import on_a_gpu
from tests.management.test_controls import expire_heartbeat
from tests.support.processes import run_manage_command


def get_doctor_problems(cli, code):
    """Return the check results that are not "ok" as one string. Each must have advice."""
    completed = cli.run("doctor", "--format", "json")
    found = [
        check_result for check_result in json.loads(completed.out) if check_result["level"] != "ok"
    ]
    assert completed.code == code, completed
    assert all(check_result["advice"] for check_result in found)
    return "\n".join(
        f"{check_result['message']} {check_result['advice']}" for check_result in found
    )


def test_healthy_deployment_has_no_problems(cli, add_worker):
    assert "No worker is alive" in get_doctor_problems(cli, 0)
    add_worker()
    echo.enqueue()
    assert get_doctor_problems(cli, 0) == ""
    assert "ok       migrations" in cli("doctor")


def test_backlog_needs_a_worker_unless_it_is_paused(cli, add_worker):
    add_worker()
    echo.using(queue_name="mail").enqueue()
    assert "django_ray_worker --queue=mail" in get_doctor_problems(cli, 1)
    cli("queues", "pause", "mail")
    assert "queues resume mail" in get_doctor_problems(cli, 0)


def test_unplaceable_tasks(cli, add_worker):
    pool = operations.find_task(on_a_gpu.enqueue().id).pool
    add_worker(status={"unplaceable": {pool: "no node has a GPU"}})
    assert "no node has a GPU" in get_doctor_problems(cli, 1)


def test_long_queue_wait_is_reported(cli, add_worker):
    add_worker()
    echo.enqueue()
    advance_clock("10m")
    assert "--concurrency" in get_doctor_problems(cli, 0)


def test_dead_worker_that_holds_tasks(cli, add_worker):
    echo.enqueue()
    expire_heartbeat(add_worker(claims=1))
    assert "is silent and holds 1 task" in get_doctor_problems(cli, 1)


def test_ray_and_versions(cli, add_worker):
    ray = {"version": "2.0.0", "nodes": [{"id": "a", "alive": True}]}
    add_worker(status={"ray": ray}, versions={"django_ray": "0.0.1"})
    assert all(
        version in get_doctor_problems(cli, 0) for version in ("Ray 2.0.0", "workers run 0.0.1")
    )
    add_worker(status={"connected": False})
    assert "not connected to Ray" in get_doctor_problems(cli, 1)


def test_unknown_task_is_reported(cli, add_worker):
    add_worker()
    echo.enqueue()
    TaskExecution.objects.update(name="tests.app.tasks.gone")
    drain()
    assert "No worker has the code of tests.app.tasks.gone" in get_doctor_problems(cli, 1)


def test_task_whose_key_the_workers_lack(cli, add_worker, settings):
    add_worker()
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["k" * 32]}
    result = echo.enqueue()
    settings.DJANGO_RAY = {}
    drain()
    assert "encryption key is out of reach of 1 task" in get_doctor_problems(cli, 1)
    assert "encryption key is out of reach" in cli.json("tasks", "inspect", result.id)["waiting"]


def test_dead_letters_do_not_fail_doctor(cli):
    result = fail.enqueue()
    drain(raise_errors=False)
    assert f"dlq inspect {result.id}" in get_doctor_problems(cli, 0)


def test_failing_schedule(cli):
    operations.save_schedule("hourly", echo, every="1h")
    Schedule.objects.update(error="No task is named x.")
    assert "schedules pause hourly" in get_doctor_problems(cli, 1)
    assert cli.json("stats")["failing_schedules"] == 1


def test_limit_on_a_queue_that_is_not_declared(cli, settings):
    settings.DJANGO_RAY = {"QUEUE_LIMITS": {"mial": {"concurrency_limit": 1}}}
    assert "QUEUE_LIMITS" not in get_doctor_problems(cli, 0)
    settings.TASKS = {"default": settings.TASKS["narrow"]}
    assert "nothing can be enqueued on it. Did you mean 'mail'?" in get_doctor_problems(cli, 0)


def test_missing_ray_backend_is_reported(cli, settings):
    immediate = "django.tasks.backends.immediate.ImmediateBackend"
    settings.TASKS = {"default": {"BACKEND": immediate}}
    assert "no task will reach a worker" in get_doctor_problems(cli, 0)


def test_telemetry_without_its_packages(cli, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    assert "otel" not in get_doctor_problems(cli, 0)
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    assert "`otel` extra" in get_doctor_problems(cli, 0)


def test_migrations(cli):
    MigrationRecorder.Migration.objects.filter(app="django_ray").delete()
    assert "manage.py migrate" in get_doctor_problems(cli, 1)


def test_storage(cli, settings, tmp_path):
    backend = {"BACKEND": "django.core.files.storage.FileSystemStorage"}
    settings.DJANGO_RAY = {"PAYLOAD_STORAGE": "blobs"}
    settings.STORAGES = {"blobs": {**backend, "OPTIONS": {"location": tmp_path / "blobs"}}}
    assert "can be written and read" in cli("doctor")
    (tmp_path / "file").touch()
    settings.STORAGES = {"blobs": {**backend, "OPTIONS": {"location": tmp_path / "file"}}}
    assert "STORAGES['blobs']" in get_doctor_problems(cli, 1)


@pytest.mark.postgres
def test_old_transaction_and_few_free_connections(cli, monkeypatch):
    monkeypatch.setattr(health_checks, "MAX_TRANSACTION_AGE_SECONDS", 0)
    monkeypatch.setattr(health_checks, "CONNECTION_WARNING_RATIO", 0.001)
    other = connections.create_connection("default")
    try:
        with other.cursor() as cursor:
            cursor.execute("BEGIN")
            cursor.execute("SELECT pg_backend_pid(), txid_current()")
            found = get_doctor_problems(cli, 0)
            assert f"pg_terminate_backend({cursor.fetchone()[0]})" in found
    finally:
        other.close()
    assert "max_connections" in found


def test_unavailable_database_is_reported(db, tmp_path):
    missing_database = {
        "ENGINE": connection.settings_dict["ENGINE"],
        "HOST": str(tmp_path),
        "NAME": "no/where",
    }
    doctor, stats = (
        run_manage_command(
            "django_ray", verb, settings={"DATABASES": {"default": missing_database}}
        )
        for verb in ("doctor", "stats")
    )
    assert (doctor.returncode, stats.returncode) == (1, 1)
    assert "The database does not answer" in doctor.stdout
    assert (stats.stdout, stats.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    "command", ["purge_inputs", "cleanup_workflow_progress", "audit_workflow_progress --all"]
)
def test_other_commands_fail_in_one_line_too(cli, command):
    name, *flags = f"django_ray_{command}".split()
    assert "--help" in cli.run_failing("--no-such-flag", command=name)
    with connection.cursor() as cursor:
        for table in ("payload", "workflow_run"):
            cursor.execute(f"ALTER TABLE django_ray_{table} RENAME TO gone_{table}")
    assert "The database failed" in cli.run_failing(*flags, command=name)


def test_config_show_masks_secrets_and_names_sources(cli, settings, monkeypatch):
    monkeypatch.setenv("DJANGO_RAY_LEASE", "1m")
    settings.DJANGO_RAY = {
        "METRICS_TOKEN": "hunter22",
        "RUNTIME_ENV": {"env_vars": {"A": "hunter22"}},
        "CLUSTER": "ray://me:hunter22@head:10001?token=hunter22",
    }
    shown = {row["key"]: (row["value"], row["source"]) for row in cli.json("config", "show")}
    assert shown["LEASE"] == (60, "environment")
    assert shown["CONCURRENCY"] == (10, "default")
    assert shown["CLUSTER"] == ("ray://********@head:10001?********", "settings")
    assert "hunter22" not in f"{shown} {cli('config', 'show')}"


def test_config_validate(cli, settings, monkeypatch):
    monkeypatch.setenv("DJANGO_RAY_CONCURENCY", "3")
    assert "Did you mean 'CONCURRENCY'" in cli("config", "validate")
    settings.DJANGO_RAY = {"LEASE": "never"}
    completed = cli.run("config", "validate")
    assert (completed.code, "'never' is not a duration" in completed.out) == (1, True)
    assert "'never' is not a duration" in get_doctor_problems(cli, 1)
    assert "LEASE" in cli.run_failing("config", "show")


@pytest.fixture
def env_file(tmp_path, settings, monkeypatch):
    """The .env of a project whose settings read it."""
    path = tmp_path / ".env"
    (tmp_path / "reads_env.py").write_text(f"import environ; environ.Env.read_env({str(path)!r})")
    monkeypatch.syspath_prepend(tmp_path)
    settings.BASE_DIR, settings.SETTINGS_MODULE = tmp_path, "reads_env"
    return path


def test_config_set_writes_what_the_project_reads(cli, env_file):
    value = '{"it\'s": {"rate_limit": "5/s"}, "a\\\\b": {}}'
    assert "restart workers" in cli("config", "set", "queue_limits", value)
    assert "was already" in cli("config", "set", "DJANGO_RAY_QUEUE_LIMITS", value)
    output = cli(
        "config", "set", "METRICS_TOKEN", "hunter22", "--file", env_file.with_name("other")
    )
    assert "do not load this file" in output
    assert "hunter22" not in output
    assert env_file.stat().st_mode & 0o777 == 0o600
    assert "DJANGO_RAY_QUEUE_LIMITS" not in os.environ


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# é\nA=1", "# é\nA=1\nDJANGO_RAY_LEASE=30s\n"),
        ("A=1\r\n", "A=1\r\nDJANGO_RAY_LEASE=30s\r\n"),
        ("\ufeffDJANGO_RAY_LEASE=5\r\nA=1\r\n", "DJANGO_RAY_LEASE=30s\r\nA=1\r\n"),
        ("export DJANGO_RAY_LEASE = 5\n", "export DJANGO_RAY_LEASE=30s\n"),
        ("#DJANGO_RAY_LEASE=5\n", "#DJANGO_RAY_LEASE=5\nDJANGO_RAY_LEASE=30s\n"),
    ],
)
@pytest.mark.once
def test_config_set_preserves_other_lines(cli, env_file, before, after):
    env_file.write_bytes(before.encode())
    cli("config", "set", "LEASE", "30s")
    assert env_file.read_bytes().decode() == after


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("LEAS", "5", "Did you mean 'LEASE'"),
        ("LEASE", "never", "not a duration"),
        ("CLUSTER", "a\nDEBUG=1", "one line"),
        ("POLL_INTERVAL", "1m", "POLL_MAX_INTERVAL"),
    ],
)
def test_config_set_rejects_invalid_settings(cli, env_file, key, value, cause):
    assert cause in cli.run_failing("config", "set", key, value)
    assert not env_file.exists()
