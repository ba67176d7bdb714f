import django.db.models.deletion
from django.db import migrations, models

import django_ray.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_ray", "0005_fairness_indexes"),
    ]

    operations = [
        migrations.CreateModel(
            name="ArtifactReference",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "payload_key",
                        "artifact_id",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("payload_key", models.TextField()),
                ("artifact_id", models.TextField()),
            ],
            options={
                "db_table": "django_ray_artifact_reference",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["artifact_id"], name="django_ray_artifact_referrers")
                ],
            },
        ),
        migrations.CreateModel(
            name="StoredArtifact",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("created_at", django_ray.models.fields.InstantField()),
                (
                    "creator",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        help_text="It is kept while this task is unfinished.",
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_artifact",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ArtifactPart",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "artifact_id",
                        "start",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("artifact_id", models.TextField()),
                ("start", models.BigIntegerField(help_text="The offset of its first byte.")),
                (
                    "payload",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskinputpayload",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_artifact_part",
                "default_permissions": (),
                "indexes": [models.Index(fields=["payload"], name="django_ray_part_payload")],
            },
        ),
    ]
