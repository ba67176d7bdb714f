"""SQL views: a stable interface to the tables, for reports and dashboards.

Columns may be appended, but never renamed or removed. A change needs a migration, because `migrate`
redefines the views only when it applies one.
"""

from typing import Any

from django.db import connections, router

from django_ray.db.dialects import TASK_TABLE
from django_ray.models import TaskExecution
from django_ray.payloads import encryption

# Ciphertext is of no use in a report.
_ERROR_COLUMN = (
    f"CASE WHEN t.error NOT LIKE '{encryption.format_header('_' * 12)}%' THEN t.error END AS error"
)
_OUTCOME_COLUMNS = (
    f"t.reason, t.error_class, {_ERROR_COLUMN}, t.enqueued_at, t.started_at, t.finished_at"
)
_ATTEMPT_COLUMNS = "t.attempts, t.max_attempts, t.reclaims"
_STATE_COLUMNS = "t.state, nullif(t.hold, '') AS hold"


def _build_steps_query(parent_kind: str, run: str, fan_out: str) -> str:
    return f"""SELECT t.id, {run} AS run_id, t.root_id AS root_run_id, t.node, t.kind,
        {fan_out} AS fan_out_id, t.name AS task, t.queue_name, {_STATE_COLUMNS},
            {_ATTEMPT_COLUMNS}, {_OUTCOME_COLUMNS}
        FROM {TASK_TABLE} AS t JOIN {TASK_TABLE} AS parent ON parent.id = t.parent_id
        WHERE parent.kind = '{parent_kind}' AND t.position IS NOT NULL"""


VIEWS = {
    "django_ray_v_tasks": f"""SELECT t.id, t.name AS task, t.queue_name, t.priority,
    {_STATE_COLUMNS},
        {_ATTEMPT_COLUMNS}, t.worker_id, t.schedule_name, t.root_id AS root_run_id, t.due_at,
            {_OUTCOME_COLUMNS}
        FROM {TASK_TABLE} AS t WHERE t.kind IS NULL
            OR t.kind IN ('step', 'item', 'compensation')""",
    "django_ray_v_runs": f"""SELECT t.id, t.name AS workflow, t.state,
        coalesce(t.paused, false) AS paused,
        CASE WHEN parent.kind = 'fan_out' THEN parent.parent_id ELSE parent.id END AS parent_run_id,
        t.node AS parent_node, coalesce(t.root_id, t.id) AS root_run_id, t.members AS steps,
        t.remaining AS steps_unfinished, t.schedule_name, {_OUTCOME_COLUMNS}
        FROM {TASK_TABLE} AS t LEFT JOIN {TASK_TABLE} AS parent ON parent.id = t.parent_id
        WHERE t.kind = 'run'""",
    # Two branches and no CASE, so that `WHERE run_id = ...` finds its rows by index.
    "django_ray_v_steps": f"""{_build_steps_query("run", "t.parent_id", "CAST(NULL AS bigint)")}
        UNION ALL {_build_steps_query("fan_out", "parent.parent_id", "t.parent_id")}""",
}


def drop_views(using: str, plan: Any = None, **kwargs: Any) -> None:
    """Drop the views before this app's migrations run. Receives `pre_migrate`.

    SQLite cannot rebuild a table that a view uses, and PostgreSQL cannot drop a column that one
    uses. Forward migrations on PostgreSQL keep the views, because dropping them would lose their
    grants and dependent views.
    """
    connection, directions = connections[using], _get_migration_directions(plan)
    if (
        directions
        and _holds_task_table(using)
        and (connection.vendor == "sqlite" or any(directions))
    ):
        with connection.cursor() as cursor:
            for name in VIEWS:
                cursor.execute(f"DROP VIEW IF EXISTS {name}")


def create_views(using: str, plan: Any = None, **kwargs: Any) -> None:
    """Create or replace the views. Receives `post_migrate`.

    Replacing a view waits for its readers, so do nothing if all the views exist and none of this
    app's migrations ran.
    """
    connection = connections[using]
    if not _holds_task_table(using):
        return
    table_names = connection.introspection.table_names(include_views=True)
    if TASK_TABLE in table_names and (
        _get_migration_directions(plan) or not VIEWS.keys() <= set(table_names)
    ):
        create = "VIEW IF NOT EXISTS" if connection.vendor == "sqlite" else "OR REPLACE VIEW"
        with connection.cursor() as cursor:
            for name, query in VIEWS.items():
                cursor.execute(f"CREATE {create} {name} AS {query}")


def _get_migration_directions(plan: Any) -> list[bool]:
    """Return, for each of this app's migrations in `plan`, whether it runs backward."""
    return [backward for migration, backward in plan or () if migration.app_label == "django_ray"]


def _holds_task_table(using: str) -> bool:
    is_supported = connections[using].vendor in ("postgresql", "sqlite")
    return is_supported and router.allow_migrate_model(using, TaskExecution)
