import re

import pytest
from django.core.management import call_command
from django.db import connection, models
from django.db.migrations.loader import MigrationLoader

from django_ray.models import TaskExecution
from django_ray.monitoring import sql_views
from django_ray.testing import drain
from tests.app.tasks import echo, fail, succeed_on
from tests.monitoring import tasks
from tests.monitoring.support import read_code_blocks
from tests.support.processes import ROOT

pytestmark = pytest.mark.django_db


def execute_sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def get_pk(result):
    return int(result.id.partition("-")[0])


def list_views():
    present = connection.introspection.table_names(include_views=True)
    return sorted(name for name in present if name.startswith("django_ray_v_"))


@pytest.mark.parametrize("view", sql_views.VIEWS)
def test_view_columns_match_docs(view):
    section = (
        (ROOT / "docs/reference/sql-views.md")
        .read_text()
        .split(f"## {view}\n")[1]
        .split("\n## ")[0]
    )
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {view}")
        columns = [column[0] for column in cursor.description]
    assert columns == re.findall(r"`(\w+)`", "".join(cells))


def test_tasks_view():
    fail.using(queue_name="mail", priority=3).enqueue()
    succeed_on.enqueue(2)
    drain(raise_errors=False)
    waiting = echo.enqueue()
    assert execute_sql(
        """SELECT task, queue_name, priority, state, hold, attempts, reason, error,
        finished_at >= started_at FROM django_ray_v_tasks ORDER BY id"""
    ) == [
        (fail.module_path, "mail", 3, "FAILED", None, 1, "retryable", "ValueError: boom", True),
        (succeed_on.module_path, "default", 0, "SUCCEEDED", None, 2, None, None, True),
        (echo.module_path, "default", 0, "QUEUED", None, 0, None, None, None),
    ]
    assert execute_sql("SELECT id FROM django_ray_v_tasks WHERE state = 'QUEUED'") == [
        (get_pk(waiting),)
    ]


def test_runs_and_steps_views():
    run = get_pk(tasks.outer.start())
    drain()
    inner = TaskExecution.objects.get(node="inner").pk
    assert execute_sql(
        """SELECT id, state, paused, parent_run_id, parent_node, root_run_id, steps,
        steps_unfinished FROM django_ray_v_runs ORDER BY id"""
    ) == [
        (run, "SUCCEEDED", False, None, None, run, 3, 0),
        (inner, "SUCCEEDED", False, run, "inner", run, 1, 0),
    ]
    copies = TaskExecution.objects.get(node="copies").pk
    assert set(execute_sql("SELECT run_id, node, kind, fan_out_id FROM django_ray_v_steps")) == {
        (run, "numbers", "step", None),
        (run, "copies", "fan_out", None),
        (run, "copies[0]", "item", copies),
        (run, "copies[1]", "item", copies),
        (run, "inner", "run", None),
        (inner, "add", "step", None),
    }
    assert execute_sql("SELECT root_run_id, count(*) FROM django_ray_v_tasks GROUP BY 1") == [
        (run, 4)
    ]


def test_runs_view_includes_item_runs_and_waiting_runs():
    run = get_pk(tasks.of_runs.start())
    drain()
    assert execute_sql(
        """SELECT state, parent_run_id, parent_node, steps_unfinished
        FROM django_ray_v_runs ORDER BY id"""
    ) == [("WAITING", None, None, 2), ("SUCCEEDED", run, "each[0]", 0)]


def test_documented_queries_return_expected_rows():
    tasks.of_runs.start()
    fail.enqueue()
    drain(raise_errors=False)
    failures, waits = map(
        execute_sql, read_code_blocks("reference/sql-views.md", "sql", "FROM django_ray_v")
    )
    assert failures == [(fail.module_path, "builtins.ValueError", 1)]
    assert {row[2] for row in waits} == {"rest", "fail"}


def test_views_are_dropped_and_recreated_with_tables(transactional_db):
    call_command("migrate", "django_ray", "zero", verbosity=0)
    try:
        assert list_views() == []
    finally:
        call_command("migrate", verbosity=0)
    assert list_views() == sorted(sql_views.VIEWS)


@pytest.fixture
def upgrade(transactional_db):
    """Add a column, as a later release's migration would, and drop it again."""
    plan = [(MigrationLoader(None).get_migration("django_ray", "0001_initial"), False)]
    field = models.IntegerField(default=0)
    field.set_attributes_from_name("later")

    def run():
        sql_views.drop_views("default", plan)
        with connection.schema_editor() as editor:
            editor.add_field(TaskExecution, field)
        execute_sql("ALTER TABLE django_ray_task DROP COLUMN later")
        sql_views.create_views("default", plan)

    return run


@pytest.mark.sqlite
def test_upgrade_can_rebuild_table_used_by_views(upgrade):
    echo.enqueue()
    upgrade()
    assert execute_sql("SELECT count(*) FROM django_ray_v_tasks") == [(1,)]


@pytest.mark.postgres
def test_dependent_view_survives_upgrade(upgrade):
    echo.enqueue()
    execute_sql("CREATE VIEW backlog AS SELECT count(*) FROM django_ray_v_tasks")
    try:
        upgrade()
        call_command("migrate", verbosity=0)
        assert execute_sql("SELECT * FROM backlog") == [(1,)]
    finally:
        execute_sql("DROP VIEW IF EXISTS backlog")


class ExcludingRouter:
    def allow_migrate(self, db, app_label, **hints):
        return app_label != "django_ray"


def test_views_are_not_created_in_database_excluded_by_router(settings):
    execute_sql("DROP VIEW django_ray_v_runs")
    settings.DATABASE_ROUTERS = [ExcludingRouter()]
    sql_views.create_views("default")
    assert "django_ray_v_runs" not in list_views()
    settings.DATABASE_ROUTERS = []
    sql_views.create_views("default")
    assert "django_ray_v_runs" in list_views()
