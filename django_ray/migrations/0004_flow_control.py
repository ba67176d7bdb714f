from typing import Any

from django.db import migrations, models

import django_ray.models.fields


def limit_lock_wait(apps: Any, schema_editor: Any) -> None:
    """Fail rather than queue behind a long transaction, since enqueues would queue behind us."""
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute("SET LOCAL lock_timeout = '5s'")


class Migration(migrations.Migration):
    dependencies = [("django_ray", "0003_workflow_stop_and_signal_key")]

    # The new columns are nullable and have no default, so no table is rewritten.
    operations = [
        migrations.RunPython(limit_lock_wait, migrations.RunPython.noop),
        migrations.RenameModel("Gate", "LimitLock"),
        migrations.RenameModel("Permit", "RateLimitPermit"),
        migrations.RenameModel("Ticket", "AdmissionRecord"),
        migrations.RenameModel("Tally", "AttemptCount"),
        migrations.CreateModel(
            name="LimitOverride",
            fields=[
                ("key", models.TextField(primary_key=True, serialize=False)),
                (
                    "is_prefix",
                    models.BooleanField(default=False, help_text="`key` names a task or group."),
                ),
                ("concurrency_limit", models.IntegerField(null=True)),
                ("rate_limit", models.TextField(null=True)),
                ("is_paused", models.BooleanField(default=False)),
                ("expires_at", django_ray.models.fields.InstantField(null=True)),
            ],
            options={
                "db_table": "django_ray_limit_override",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LimitWakeup",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.TextField()),
                ("priority", models.SmallIntegerField()),
            ],
            options={
                "db_table": "django_ray_limit_wakeup",
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="limitlock",
            name="is_yielding",
            field=models.BooleanField(help_text="It waits only for `yields_to`.", null=True),
        ),
        migrations.AddField(
            model_name="limitlock",
            name="paused_until",
            field=django_ray.models.fields.InstantField(null=True),
        ),
        migrations.AddField(
            model_name="limitlock",
            name="wake_at",
            field=django_ray.models.fields.InstantField(
                help_text="When time alone may free a slot.", null=True
            ),
        ),
        migrations.AddField(
            model_name="ratelimitpermit",
            name="cost",
            field=models.FloatField(help_text="The task's rate_cost, if it has one.", null=True),
        ),
        migrations.AddIndex(
            model_name="limitlock",
            index=models.Index(
                condition=models.Q(("wake_at__isnull", False)),
                fields=["wake_at"],
                name="django_ray_gate_timer",
            ),
        ),
        migrations.AddIndex(
            model_name="limitlock",
            index=models.Index(
                condition=models.Q(("is_yielding__isnull", False)),
                fields=["yields_to"],
                name="django_ray_gate_yielding",
            ),
        ),
        migrations.AddIndex(
            model_name="limitwakeup",
            index=models.Index(fields=["-priority", "id"], name="django_ray_wakeup_order"),
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="fairness_key",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="fairness_weight",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="ordered",
            field=models.BooleanField(null=True),
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="rate_cost",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="slot",
            field=models.BigIntegerField(null=True),
        ),
    ]
