"""Detection of unapplied migrations."""

from django.db.migrations.executor import MigrationExecutor

from django_ray import db


def get_unapplied_migrations() -> list[str]:
    """Return the names of the migrations that django_ray needs and the database lacks."""
    executor = MigrationExecutor(db.get_connection())
    plan = executor.migration_plan(executor.loader.graph.leaf_nodes("django_ray"))
    return [str(migration) for migration, _ in plan]
