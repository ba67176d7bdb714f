import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_ray", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="CancelRequest",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("terminate", models.BooleanField(help_text="The cancellation may use force.")),
                (
                    "task",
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
                "db_table": "django_ray_cancel_request",
                "default_permissions": (),
                "indexes": [models.Index(fields=["task"], name="django_ray_cancel_task")],
            },
        ),
    ]
