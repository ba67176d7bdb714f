"""A copy of the database that keeps PAYLOAD_STORAGE cannot harm the original, nor the reverse."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from django.core.files.base import ContentFile
from django.core.management import CommandError, call_command
from django.db import connection
from django.utils.text import slugify

from django_ray import operations
from django_ray.models import TaskInputPayload
from django_ray.payloads import ownership
from django_ray.testing import advance_clock, drain
from django_ray.worker.periodic_jobs.retention import delete_unreferenced_payloads
from tests.payloads import tasks
from tests.payloads.support import LARGE, get_row, reload_result
from tests.support import postgres

pytestmark = pytest.mark.django_db(transaction=True)


def run_on_server(*statements):
    with connection._nodb_cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


@contextmanager
def connect_to(name):
    connection.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(connection.settings_dict, "NAME", str(name))
        try:
            yield
        finally:
            connection.close()


@pytest.fixture(params=["other name", "same name"])
def copy_database(request, tmp_path):
    """Copies the database, and returns a context manager that connects to the copy."""
    name, has_same_name = connection.settings_dict["NAME"], request.param == "same name"

    @contextmanager
    def use_postgresql_copy():
        if not has_same_name:
            with connect_to(f"{name}_copy"):
                yield
            return
        renames = [(name, "_swap"), (f"{name}_copy", name), ("_swap", f"{name}_copy")]
        swap = [f'ALTER DATABASE "{old}" RENAME TO "{new}"' for old, new in renames]
        connection.close()
        run_on_server(*swap)
        try:
            yield
        finally:
            connection.close()
            run_on_server(*swap)

    def copy():
        connection.close()
        if connection.vendor == "sqlite":
            path = shutil.copy(name, tmp_path / (Path(name).name if has_same_name else "copy"))
            return lambda: connect_to(path)
        run_on_server(f'CREATE DATABASE "{name}_copy" TEMPLATE "{name}"')
        return use_postgresql_copy

    yield copy
    if connection.vendor == "postgresql":
        run_on_server(f'DROP DATABASE IF EXISTS "{name}_copy"')


def purge_everything():
    drain()
    advance_clock("1d")
    operations.purge_inputs("1h", delete=True)
    operations.purge("1h")


def move_to_unversioned_directory(storage, result):
    """Store its input as releases did that named the directory after the database alone."""
    payload = get_row(result).input_payload
    directory = slugify(Path(connection.settings_dict["NAME"]).name)
    location = f"django_ray/{directory}/{payload.key[:2]}/{payload.key}"
    with storage.open(payload.location) as file:
        content = file.read()
    storage.delete(payload.location)
    storage.save(location, ContentFile(content))
    TaskInputPayload.objects.filter(pk=payload.pk).update(location=location)
    return location


def test_purging_in_copy_leaves_objects_of_original(files, copy_database):
    before_copy = tasks.measure.enqueue(LARGE)
    use_copy = copy_database()
    after_copy = tasks.measure.enqueue(LARGE * 2)
    with use_copy():
        drain()
        assert reload_result(before_copy).return_value == len(LARGE)
        purge_everything()
    drain()
    assert reload_result(before_copy).return_value == len(LARGE)
    assert reload_result(after_copy).return_value == len(LARGE) * 2


def test_purging_in_original_leaves_what_copy_enqueued(files, copy_database):
    tasks.measure.enqueue(LARGE)
    drain()
    use_copy = copy_database()
    with use_copy():
        results = [tasks.measure.enqueue(value) for value in (LARGE, LARGE * 2)]
    purge_everything()
    with use_copy():
        drain()
        assert [reload_result(result).return_value for result in results] == [300, 600]


def test_restored_database_deletes_objects_once_it_has_adopted_them(files, copy_database):
    purged, kept = (tasks.measure.enqueue(value) for value in (LARGE, LARGE * 2))
    locations = [get_row(result).input_payload.location for result in (purged, kept)]
    directory = str(Path(locations[0]).parent.parent)
    with copy_database()():
        drain()
        operations.delete_tasks([get_row(purged).pk])
        assert all(map(files.exists, locations))
        (check_result,) = (
            each for each in operations.run_health_checks() if "adopt-payloads" in each.advice
        )
        assert check_result.level == "warning" and directory in check_result.advice
        with pytest.raises(CommandError, match="--confirm"):
            call_command("django_ray", "adopt-payloads", directory)
        with pytest.raises(CommandError, match="no directory 'django_ray/typo'"):
            call_command("django_ray", "adopt-payloads", "django_ray/typo", "--confirm")
        call_command("django_ray", "adopt-payloads", directory, "--confirm")
        assert not any("adopt-payloads" in each.advice for each in operations.run_health_checks())
        purge_everything()
        assert not any(map(files.exists, locations))


def test_objects_in_unversioned_directory_belong_to_original(files, copy_database):
    result = tasks.measure.enqueue(LARGE)
    location = move_to_unversioned_directory(files, result)
    delete_unreferenced_payloads()
    with copy_database()():
        purge_everything()
    drain()
    assert reload_result(result).return_value == len(LARGE)
    operations.purge(0)
    assert not files.exists(location)


@pytest.mark.postgres
def test_renamed_database_reads_and_deletes_its_objects(files):
    result, name = tasks.measure.enqueue(LARGE), connection.settings_dict["NAME"]
    location = get_row(result).input_payload.location
    connection.close()
    run_on_server(f'ALTER DATABASE "{name}" RENAME TO renamed')
    try:
        with connect_to("renamed"):
            drain()
            assert reload_result(result).return_value == len(LARGE)
            operations.purge(0)
    finally:
        run_on_server(f'ALTER DATABASE renamed RENAME TO "{name}"')
    assert not files.exists(location)


@pytest.mark.postgres
@pytest.mark.process
def test_identity_survives_restart_and_changes_at_promotion():
    def read_identity():
        with psycopg.connect(url, options="-c role=pg_read_all_data") as unprivileged:
            return unprivileged.execute(ownership._POSTGRESQL_IDENTITY).fetchone()

    with postgres.run_temporary_server(fsync="off") as (server, url):
        original = read_identity()
        server.stop("immediate")
        server.start()
        assert read_identity() == original
        server.stop()
        (server.directory / "data/standby.signal").touch()
        (server.directory / "data/standby.signal").chmod(0o666)
        server.start()
        server.run("pg_ctl", "promote", "--wait")
        promoted = read_identity()
        server.stop()
        server.start()
        assert read_identity() == promoted != original


def test_doctor_probes_only_under_prefix_and_leaves_no_object(files):
    assert any("can be written and read" in each.message for each in operations.run_health_checks())
    root = Path(files.location)
    assert [path.name for path in root.iterdir()] == ["django_ray"]
    assert [path.name for path in root.rglob("*") if path.is_file()] == ["README.txt"]
