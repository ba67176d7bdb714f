from typing import Any

from django.db import migrations, models


class AddIndexWithoutLock(migrations.AddIndex):
    """AddIndex, concurrently on PostgreSQL."""

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            is_postgresql = schema_editor.connection.vendor == "postgresql"
            concurrently = {"concurrently": True} if is_postgresql else {}
            # An interrupted migration leaves its index behind, possibly invalid.
            name = schema_editor.quote_name(self.index.name)
            schema_editor.execute(f"DROP INDEX {'CONCURRENTLY' * is_postgresql} IF EXISTS {name}")
            schema_editor.add_index(model, self.index, **concurrently)


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_ray", "0004_flow_control")]

    operations = [
        AddIndexWithoutLock(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(
                    ("fairness_key__isnull", False), ("hold", ""), ("state", "QUEUED")
                ),
                fields=["queue_name", "pool", "-priority", "fairness_key", "id"],
                name="django_ray_fair_ready",
            ),
        ),
        AddIndexWithoutLock(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("fairness_key__isnull", False), ("hold", "limited")),
                fields=["limit_key", "-priority", "fairness_key", "id"],
                name="django_ray_fair_limited",
            ),
        ),
    ]
