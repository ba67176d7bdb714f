import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, models
from django.db.migrations.loader import MigrationLoader
from django.utils import timezone

from tests.upgrade import tasks

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED_MIGRATION = "django_ray", "0001_initial"
DOWNTIME = timedelta(minutes=5)


@pytest.fixture(params=["plain", "encrypted"])
def ids(request, transactional_db, settings, tmp_path):
    """Store a fixture in the released schema, migrate, and return its public ids by scenario."""
    directory = shutil.copytree(FIXTURES / request.param, tmp_path / "fixture")
    settings.STORAGES = {**settings.STORAGES, **tasks.get_storages(directory / "storage")}
    settings.DJANGO_RAY = {**tasks.get_config(request.param), "PAYLOAD_STORAGE": "payloads"}
    header, *rows = map(json.loads, (directory / "rows.jsonl").read_text().splitlines())
    call_command("migrate", *RELEASED_MIGRATION, verbosity=0)
    try:
        insert_rows(rows, timezone.now() - DOWNTIME - datetime.fromisoformat(header["now"]))
    finally:
        call_command("migrate", verbosity=0)
    yield header["ids"]
    tasks.recorded.clear()


def insert_rows(rows, time_offset):
    """Add `time_offset` to every stored time, so that the fixtures do not age."""
    released = MigrationLoader(connection).project_state(RELEASED_MIGRATION).apps
    used_models = set()
    for model_name, values in rows:
        used_models.add(model := released.get_model("django_ray", model_name))
        for field in model._meta.concrete_fields:
            if isinstance(field, models.DateTimeField) and field.attname in values:
                values[field.attname] = datetime.fromisoformat(values[field.attname]) + time_offset
        model.objects.bulk_create([model(**values)])
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), used_models):
            cursor.execute(statement)
