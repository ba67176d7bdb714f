import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_ray", "0002_cancel_request"),
    ]

    operations = [
        migrations.CreateModel(
            name="WorkflowSignalKey",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "run_id",
                        "digest",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "digest",
                    models.TextField(
                        help_text="Of the run's token, the signal's name and the key."
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_workflow_signal_key",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="WorkflowStop",
            fields=[
                (
                    "container_id",
                    models.BigIntegerField(
                        help_text="The run or fan-out.", primary_key=True, serialize=False
                    ),
                ),
                ("run_id", models.BigIntegerField(help_text="Its root run.")),
                (
                    "next_position",
                    models.IntegerField(help_text="The first member that is not stopped yet."),
                ),
                ("interrupt", models.BooleanField(help_text="Running steps are asked to stop.")),
                ("terminate", models.BooleanField(help_text="That may use force.")),
                ("is_overdue", models.BooleanField(help_text="The cause is a deadline.")),
            ],
            options={
                "db_table": "django_ray_workflow_stop",
                "default_permissions": (),
                "indexes": [models.Index(fields=["run_id"], name="django_ray_stop_run")],
            },
        ),
    ]
