"""Checks that a runner has its worker's project. Ray imports this before Django is set up."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from django.apps import apps
from django.conf import settings

import django_ray
from django_ray.exceptions import WorkerError
from django_ray.supervision.protocol import BootConfig

_ADVICE = "Give both the same settings, with RUNTIME_ENV's env_vars if need be."


class DatabaseUnavailable(WorkerError):
    """The database cannot be reached, so the verification may succeed later."""


def describe_project() -> tuple[dict[str, Any], str]:
    """Return the settings that decide how a task's data is treated, and the kind of database."""
    from django_ray import conf, db

    config, connection = conf.get_config(), db.get_connection()
    compared_settings = {
        "TASK_MIDDLEWARE": list(config.task_middleware),
        "whether ENCRYPTION_KEYS is set": bool(config.encryption_keys),
        "PAYLOAD_STORAGE": config.payload_storage,
        "USE_TZ": settings.USE_TZ,
        "TIME_ZONE": settings.TIME_ZONE,
    }
    # Hosts and names may differ behind a pooler, but another kind or file is a mistake.
    if connection.vendor == "sqlite":
        return compared_settings, f"SQLite at {os.path.realpath(connection.settings_dict['NAME'])}"
    return compared_settings, str(connection.display_name)


def verify_project(boot: BootConfig, *, waits_for_database: bool) -> None:
    """Raise WorkerError unless this process has the code, settings and database of `boot`."""
    if (worker_version := boot.versions["django_ray"]) != django_ray.__version__:
        raise WorkerError(
            f"The cluster has django-ray-tasks {django_ray.__version__}, "
            f"but the worker has {worker_version}."
        )
    compared_settings, database = describe_project()
    if database != boot.database:
        raise WorkerError(
            f"On the cluster the project's database is {database}, but the worker's is "
            f"{boot.database}. {_ADVICE}"
        )
    _verify_database(boot, waits_for_database)
    for name, value in compared_settings.items():
        if value != boot.settings[name]:
            raise WorkerError(
                f"On the cluster {name} is {value!r}, but on the worker it is "
                f"{boot.settings[name]!r}. {_ADVICE}"
            )
    for name, path in _list_file_locations():
        if "runtime_resources" in Path(path).resolve().parts:
            raise WorkerError(
                f"On the cluster {name} is {path}, inside Ray's temporary copy of working_dir, "
                "where files would be lost. Use a shared volume or a remote storage."
            )


def _verify_database(boot: BootConfig, waits_for_database: bool) -> None:
    from django.db import Error

    from django_ray import db
    from django_ray.runtime import db_retry

    assert boot.proof
    model_name, values = boot.proof
    rows = db.get_queryset(apps.get_model("django_ray", model_name)).filter(**values)
    try:
        is_same_database = (
            db_retry.retry_until_available(rows.exists) if waits_for_database else rows.exists()
        )
    except Error as error:
        if db.is_outage(error):
            raise DatabaseUnavailable(f"Runners cannot reach the database: {error}") from None
        is_same_database = False
    finally:
        db.disconnect()
    if not is_same_database:
        raise WorkerError(
            f"Runners connect to the database {db.get_connection().settings_dict['NAME']!r}, "
            f"which is "
            f"not the worker's. {_ADVICE} In tests, use django_ray.testing.drain() or --sync."
        )


def _list_file_locations() -> Iterator[tuple[str, Any]]:
    if settings.MEDIA_ROOT:
        yield "MEDIA_ROOT", settings.MEDIA_ROOT
    for alias, storage in settings.STORAGES.items():
        location = storage.get("OPTIONS", {}).get("location")
        if location and alias != "staticfiles" and "FileSystem" in storage["BACKEND"]:
            yield f"the location of STORAGES[{alias!r}]", location
    for alias, database in settings.DATABASES.items():
        if "sqlite" in database["ENGINE"] and "memory" not in str(database["NAME"]):
            yield f"the file of DATABASES[{alias!r}]", database["NAME"]
