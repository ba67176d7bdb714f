"""Which directories of a payload storage belong to this database.

A copy of a database names the same objects as the original. Any database may read an object, but
only the owner of its directory may share it with a new task or delete it.
"""

import hashlib
import os
from pathlib import Path, PurePosixPath
from typing import Any

from django.db import connections, router
from django.utils.text import slugify

from django_ray.models import TaskInputPayload
from django_ray.payloads import django_storage

ROOT = "django_ray"
# A file with this prefix and a database id names the owner of a directory that was adopted.
OWNER_PREFIX = "owner-"

# A logical restore changes the system identifier or the oid. A physical copy keeps both, but starts
# a timeline when it is promoted, which the control file shows in one of two fields.
# The alias marks the statement as this package's, so that a runner does not reset its session.
_POSTGRESQL_IDENTITY = """
    SELECT system_identifier AS django_ray_server, pg_database.oid, current_setting('port'),
        greatest(timeline_id, min_recovery_end_timeline)
    FROM pg_control_system(), pg_control_checkpoint(), pg_control_recovery(), pg_database
    WHERE datname = current_database()"""


def get_database_id() -> str:
    """Return an id that a copy of this database does not share. A failover can change it."""
    connection = _get_connection()
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(_POSTGRESQL_IDENTITY)
            identity = cursor.fetchone()
        else:
            cursor.execute("SELECT file FROM pragma_database_list WHERE name = 'main'")
            (path,) = cursor.fetchone()
            identity = path, path and os.stat(path).st_ino
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def get_own_directory() -> str:
    """Return the directory that this database writes to."""
    return f"{_get_unversioned_directory()}.{get_database_id()}"


def get_directory(location: str) -> str:
    """Return the database's directory that contains the object at `location`."""
    return str(PurePosixPath(location).parent.parent)


def is_owned(storage: str, directory: str) -> bool:
    """Return whether this database owns `directory`. Raises PayloadUnavailable."""
    database_id = get_database_id()
    if directory.endswith(f".{database_id}"):
        return True
    django_storage.require_mounted(storage)
    if directory == _get_unversioned_directory():
        claim_unversioned_directory(storage)
    return OWNER_PREFIX + database_id in django_storage.list_directory(storage, directory)[1]


def list_directories(storage: str) -> list[str]:
    """Return the payload directories of all databases in `storage`."""
    return [f"{ROOT}/{name}" for name in django_storage.list_directory(storage, ROOT)[0]]


def claim_unversioned_directory(storage: str) -> None:
    """Adopt the directory that is named after this database without an id, if it has no owner."""
    directory = _get_unversioned_directory()
    subdirectories, files = django_storage.list_directory(storage, directory)
    if subdirectories and not any(name.startswith(OWNER_PREFIX) for name in files):
        adopt_directory(storage, directory)


def adopt_directory(storage: str, directory: str) -> None:
    """Make this database the owner of `directory`, replacing any previous owner."""
    former_files = django_storage.list_directory(storage, directory)[1]
    owner_file = OWNER_PREFIX + get_database_id()
    if owner_file not in former_files:
        django_storage.write_object(
            storage, f"{directory}/{owner_file}", "This file names the owning database.\n"
        )
    for name in former_files:
        if name.startswith(OWNER_PREFIX) and name != owner_file:
            django_storage.delete_object(storage, f"{directory}/{name}")


def find_foreign_directories(storage: str) -> list[str]:
    """Return the directories that hold payloads of this database, but belong to another."""
    rows = TaskInputPayload.objects.using(_get_connection().alias).filter(storage=storage)
    return [
        directory
        for directory in list_directories(storage)
        if not is_owned(storage, directory)
        and rows.filter(location__startswith=f"{directory}/", purged_at=None).exists()
    ]


def _get_unversioned_directory() -> str:
    name = Path(_get_connection().settings_dict["NAME"] or "default").name
    return f"{ROOT}/{slugify(name)}"


def _get_connection() -> Any:
    return connections[router.db_for_write(TaskInputPayload)]
