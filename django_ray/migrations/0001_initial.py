import django.db.models.deletion
from django.db import migrations, models

import django_ray.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="PayloadChunk",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "payload_key",
                        "number",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("payload_key", models.TextField()),
                ("number", models.IntegerField()),
                ("text", models.TextField()),
            ],
            options={
                "db_table": "django_ray_payload_chunk",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="QueuePause",
            fields=[
                ("queue_name", models.TextField(primary_key=True, serialize=False)),
                ("paused_at", django_ray.models.fields.InstantField()),
            ],
            options={
                "db_table": "django_ray_queue_pause",
            },
        ),
        migrations.CreateModel(
            name="Ticket",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", django_ray.models.fields.InstantField()),
            ],
            options={
                "db_table": "django_ray_ticket",
            },
        ),
        migrations.CreateModel(
            name="WorkerRollup",
            fields=[
                ("worker_id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("succeeded", models.BigIntegerField(db_default=0)),
                ("failed", models.BigIntegerField(db_default=0)),
                ("succeeded_at_reset", models.BigIntegerField(db_default=0)),
                ("failed_at_reset", models.BigIntegerField(db_default=0)),
            ],
            options={
                "db_table": "django_ray_worker_rollup",
            },
        ),
        migrations.CreateModel(
            name="WorkflowManifest",
            fields=[
                ("created_at", django_ray.models.fields.InstantField()),
                ("cleanup_error", models.TextField(null=True)),
                ("cleanup_failed_at", django_ray.models.fields.InstantField(null=True)),
                ("id", models.TextField(primary_key=True, serialize=False)),
                (
                    "state",
                    models.TextField(choices=[("PENDING", "Pending"), ("CURRENT", "Current")]),
                ),
                ("topology_version", models.IntegerField()),
                ("node_count", models.IntegerField()),
                ("pages", models.TextField()),
                ("digest", models.TextField()),
            ],
            options={
                "db_table": "django_ray_workflow_manifest",
            },
        ),
        migrations.CreateModel(
            name="Rollup",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("tier", models.SmallIntegerField()),
                ("start", models.BigIntegerField(help_text="Seconds since the epoch.")),
                ("queue_name", models.TextField()),
                (
                    "name",
                    models.TextField(
                        blank=True, help_text="Empty in tiers that sum a whole queue."
                    ),
                ),
                ("ending", models.TextField()),
                ("state", models.TextField()),
                ("bucket", models.SmallIntegerField()),
                ("count", models.BigIntegerField()),
                ("run_seconds", models.FloatField()),
                ("wait_seconds", models.FloatField()),
            ],
            options={
                "db_table": "django_ray_rollup",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("tier", "start", "queue_name", "name", "ending", "state", "bucket"),
                        name="django_ray_rollup_key",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="TaskExecution",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("token", models.BigIntegerField()),
                (
                    "due_at",
                    django_ray.models.fields.InstantField(
                        help_text="When it became, or becomes, ready."
                    ),
                ),
                ("priority", models.SmallIntegerField(db_default=0)),
                (
                    "state",
                    models.TextField(
                        choices=[
                            ("QUEUED", "Queued"),
                            ("WAITING", "Waiting"),
                            ("RUNNING", "Running"),
                            ("CANCELLING", "Cancelling"),
                            ("SUCCEEDED", "Succeeded"),
                            ("FAILED", "Failed"),
                            ("CANCELLED", "Cancelled"),
                            ("EXPIRED", "Expired"),
                            ("SKIPPED", "Skipped"),
                        ],
                        db_default="QUEUED",
                    ),
                ),
                (
                    "hold",
                    models.TextField(
                        blank=True,
                        choices=[
                            ("deferred", "Deferred"),
                            ("limited", "Limited"),
                            ("paused", "Paused"),
                        ],
                        db_default="",
                    ),
                ),
                (
                    "pool",
                    models.TextField(
                        db_default="", help_text="The placement that its runner needs."
                    ),
                ),
                ("queue_name", models.TextField(db_default="default")),
                ("name", models.TextField()),
                ("finished_at", django_ray.models.fields.InstantField(null=True)),
                ("unique_key", models.TextField(null=True)),
                ("unique_slot", models.BigIntegerField(null=True)),
                ("unique_for", models.FloatField(null=True)),
                ("limit_key", models.TextField(null=True)),
                ("concurrency_limit", models.IntegerField(null=True)),
                ("rate_limit", models.TextField(null=True)),
                ("input", models.TextField(help_text="[args, kwargs]", null=True)),
                ("result", models.TextField(null=True)),
                ("checkpoint", models.TextField(null=True)),
                (
                    "retention",
                    models.FloatField(help_text="Seconds, in place of RETENTION.", null=True),
                ),
                ("schedule_name", models.TextField(null=True)),
                ("scheduled_for", django_ray.models.fields.InstantField(null=True)),
                (
                    "kind",
                    models.TextField(
                        choices=[
                            ("run", "Run"),
                            ("step", "Step"),
                            ("fan_out", "Fan out"),
                            ("item", "Item"),
                            ("sleep", "Sleep"),
                            ("signal", "Signal"),
                            ("first_of", "First of"),
                            ("compensation", "Compensation"),
                            ("chore", "Chore"),
                        ],
                        null=True,
                    ),
                ),
                ("node", models.TextField(null=True)),
                ("position", models.IntegerField(null=True)),
                ("plan", models.TextField(null=True)),
                (
                    "phase",
                    models.TextField(
                        choices=[
                            ("opening", "Opening"),
                            ("open", "Open"),
                            ("closing", "Closing"),
                            ("failing", "Failing"),
                            ("cancelling", "Cancelling"),
                        ],
                        null=True,
                    ),
                ),
                (
                    "blockers",
                    models.IntegerField(help_text="Nodes that it still waits for.", null=True),
                ),
                (
                    "unlocks",
                    models.TextField(
                        help_text="The positions of nodes that wait for it.", null=True
                    ),
                ),
                (
                    "members",
                    models.IntegerField(
                        help_text="Null until it is laid out or expanded.", null=True
                    ),
                ),
                (
                    "remaining",
                    models.IntegerField(help_text="Members that have not ended.", null=True),
                ),
                ("failures", models.IntegerField(help_text="Members that ended badly.", null=True)),
                (
                    "released",
                    models.IntegerField(
                        help_text="The position of the next item to start.", null=True
                    ),
                ),
                ("paused", models.BooleanField(null=True)),
                (
                    "run_uuid",
                    models.TextField(help_text="Names the current attempt of a run.", null=True),
                ),
                ("summary", models.TextField(null=True)),
                (
                    "unpublished",
                    models.IntegerField(help_text="Changes since progress was stored.", null=True),
                ),
                ("version", models.IntegerField(db_default=1)),
                ("backend", models.TextField(db_default="default")),
                ("solo", models.BooleanField(db_default=False, help_text="Never sent in a batch.")),
                ("options", models.TextField(help_text="Per-call options.", null=True)),
                (
                    "captured",
                    models.TextField(help_text="What TASK_MIDDLEWARE captured.", null=True),
                ),
                ("on_failure", models.TextField(null=True)),
                (
                    "stop_reason",
                    models.TextField(
                        choices=[
                            ("user", "User"),
                            ("timeout", "Timeout"),
                            ("shutdown", "Shutdown"),
                        ],
                        null=True,
                    ),
                ),
                (
                    "terminate",
                    models.BooleanField(db_default=True, help_text="A cancel may use force."),
                ),
                (
                    "reason",
                    models.TextField(
                        choices=[
                            ("permanent", "Permanent"),
                            ("retryable", "Retryable"),
                            ("timeout", "Timeout"),
                            ("deadline", "Deadline"),
                            ("reclaim_limit", "Reclaim limit"),
                            ("integrity", "Integrity"),
                            ("unknown_task", "Unknown task"),
                        ],
                        null=True,
                    ),
                ),
                ("error_class", models.TextField(null=True)),
                ("error", models.TextField(help_text="The latest error, in one line.", null=True)),
                ("progress", models.TextField(null=True)),
                ("metadata", models.TextField(null=True)),
                ("execution_generation", models.IntegerField(db_default=0)),
                ("attempts", models.IntegerField(db_default=0, help_text="Attempts spent.")),
                ("max_attempts", models.IntegerField(db_default=1)),
                ("reclaims", models.IntegerField(db_default=0, help_text="Crashes charged to it.")),
                ("max_reclaims", models.IntegerField(db_default=5)),
                (
                    "losses",
                    models.IntegerField(
                        db_default=0, help_text="Times lost along with other tasks."
                    ),
                ),
                ("enqueued_at", django_ray.models.fields.InstantField()),
                ("run_after", django_ray.models.fields.InstantField(null=True)),
                ("expires_at", django_ray.models.fields.InstantField(null=True)),
                ("unknown_since", django_ray.models.fields.InstantField(null=True)),
                ("claimed_at", django_ray.models.fields.InstantField(null=True)),
                (
                    "started_at",
                    django_ray.models.fields.InstantField(
                        help_text="The start of its first attempt.", null=True
                    ),
                ),
                (
                    "cause",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
            ],
            options={
                "verbose_name": "task",
                "db_table": "django_ray_task",
                "permissions": (
                    ("view_task_data", "Can see arguments, results and tracebacks"),
                    ("operate", "Can retry, cancel, pause and resume"),
                ),
            },
        ),
        migrations.CreateModel(
            name="Gate",
            fields=[
                ("key", models.TextField(primary_key=True, serialize=False)),
                ("concurrency_limit", models.IntegerField(null=True)),
                ("rate_limit", models.TextField(null=True)),
                (
                    "set_by",
                    models.BigIntegerField(
                        db_default=0, help_text="The newest task to state them."
                    ),
                ),
                (
                    "yields_to",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_gate",
            },
        ),
        migrations.CreateModel(
            name="Dashboard",
            fields=[],
            options={
                "verbose_name_plural": "dashboard",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_ray.taskexecution",),
        ),
        migrations.CreateModel(
            name="DeadLetter",
            fields=[],
            options={
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_ray.taskexecution",),
        ),
        migrations.CreateModel(
            name="Queue",
            fields=[],
            options={
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_ray.taskexecution",),
        ),
        migrations.CreateModel(
            name="Run",
            fields=[],
            options={
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_ray.taskexecution",),
        ),
        migrations.CreateModel(
            name="TaskInputPayload",
            fields=[
                (
                    "key",
                    models.TextField(
                        help_text="The digest, and what tells copies apart.",
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "digest",
                    models.TextField(help_text="SHA-256; an HMAC if the content is encrypted."),
                ),
                ("size", models.BigIntegerField(help_text="Bytes stored.")),
                (
                    "encryption_key",
                    models.TextField(blank=True, help_text="The id of its key, if it has one."),
                ),
                (
                    "storage",
                    models.TextField(
                        blank=True, help_text="A STORAGES alias; empty for the database."
                    ),
                ),
                ("location", models.TextField(blank=True, help_text="Its name in the storage.")),
                (
                    "state",
                    models.TextField(
                        choices=[
                            ("ACTIVE", "Active"),
                            ("PURGING", "Purging"),
                            ("PURGED", "Purged"),
                        ],
                        default="ACTIVE",
                    ),
                ),
                ("created_at", django_ray.models.fields.InstantField()),
                ("purged_at", django_ray.models.fields.InstantField(null=True)),
                (
                    "cleanup_error",
                    models.TextField(blank=True, help_text="Why its object was not deleted."),
                ),
            ],
            options={
                "verbose_name": "payload",
                "db_table": "django_ray_payload",
                "indexes": [models.Index(fields=["digest"], name="django_ray_payload_digest")],
            },
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="checkpoint_payload",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="django_ray.taskinputpayload",
            ),
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="input_payload",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="django_ray.taskinputpayload",
            ),
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="result_payload",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="django_ray.taskinputpayload",
            ),
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("hostname", models.TextField()),
                ("pid", models.IntegerField()),
                ("mode", models.TextField(help_text="local, cluster, job-api or sync.")),
                (
                    "address",
                    models.TextField(blank=True, help_text="The cluster, without credentials."),
                ),
                ("queues", models.JSONField(help_text="Null for all queues.", null=True)),
                ("concurrency", models.IntegerField()),
                ("versions", models.JSONField(default=dict)),
                ("lease", models.FloatField()),
                (
                    "state",
                    models.TextField(
                        choices=[
                            ("RUNNING", "Running"),
                            ("DRAINING", "Draining"),
                            ("STOPPED", "Stopped"),
                            ("DEAD", "Dead"),
                        ],
                        default="RUNNING",
                    ),
                ),
                (
                    "command",
                    models.TextField(
                        help_text="An operator's request: drain or restart.", null=True
                    ),
                ),
                (
                    "status",
                    models.TextField(
                        help_text="JSON: its runners, and Ray as it sees it.", null=True
                    ),
                ),
                (
                    "wants",
                    models.TextField(help_text="Ray resources that it waits for.", null=True),
                ),
                ("session_pid", models.IntegerField(null=True)),
                ("started_at", django_ray.models.fields.InstantField()),
                ("heartbeat_at", django_ray.models.fields.InstantField()),
                ("stopped_at", django_ray.models.fields.InstantField(null=True)),
                (
                    "reclaimed",
                    models.BooleanField(default=False, help_text="It has ended and owns no task."),
                ),
            ],
            options={
                "db_table": "django_ray_worker",
                "indexes": [
                    models.Index(
                        condition=models.Q(("reclaimed", False)),
                        fields=["id"],
                        name="django_ray_worker_open",
                    )
                ],
            },
        ),
        migrations.AddField(
            model_name="taskexecution",
            name="worker",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="tasks",
                to="django_ray.worker",
            ),
        ),
        migrations.CreateModel(
            name="TaskAttempt",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "task_id",
                        "execution_generation",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("execution_generation", models.IntegerField()),
                ("number", models.IntegerField()),
                (
                    "ending",
                    models.TextField(
                        choices=[
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("timed_out", "Timed out"),
                            ("cancelled", "Cancelled"),
                            ("snoozed", "Snoozed"),
                            ("interrupted", "Interrupted"),
                            ("crashed", "Crashed"),
                            ("out_of_memory", "Out of memory"),
                            ("worker_lost", "Worker lost"),
                            ("node_lost", "Node lost"),
                        ]
                    ),
                ),
                ("runner", models.TextField(help_text="Host and process id.", null=True)),
                ("started_at", django_ray.models.fields.InstantField()),
                ("finished_at", django_ray.models.fields.InstantField()),
                ("error_class", models.TextField(null=True)),
                ("traceback", models.TextField(null=True)),
                (
                    "summary",
                    models.TextField(help_text="A workflow run's summary at its end.", null=True),
                ),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="attempt_set",
                        to="django_ray.taskexecution",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.worker",
                    ),
                ),
            ],
            options={
                "verbose_name": "attempt",
                "db_table": "django_ray_attempt",
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", django_ray.models.fields.InstantField()),
                ("queue_name", models.TextField()),
                ("name", models.TextField()),
                ("ending", models.TextField()),
                ("state", models.TextField(help_text="What the tasks became.")),
                (
                    "bucket",
                    models.SmallIntegerField(
                        help_text="They ran for at most 2**bucket milliseconds."
                    ),
                ),
                ("count", models.IntegerField()),
                ("run_seconds", models.FloatField()),
                ("wait_seconds", models.FloatField()),
                (
                    "worker",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.worker",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_tally",
            },
        ),
        migrations.CreateModel(
            name="WorkflowEvent",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", django_ray.models.fields.InstantField()),
                ("event", models.TextField()),
                ("node", models.TextField(null=True)),
                ("note", models.TextField(null=True)),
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
                "db_table": "django_ray_workflow_event",
            },
        ),
        migrations.CreateModel(
            name="WorkflowRun",
            fields=[
                ("created_at", django_ray.models.fields.InstantField()),
                ("cleanup_error", models.TextField(null=True)),
                ("cleanup_failed_at", django_ray.models.fields.InstantField(null=True)),
                (
                    "run_id",
                    models.TextField(help_text="A UUID.", primary_key=True, serialize=False),
                ),
                ("attempt_number", models.IntegerField()),
                ("execution_generation", models.IntegerField()),
                ("topology_version", models.IntegerField(db_default=0)),
                ("detail_revision", models.IntegerField(db_default=0)),
                ("detail_rows", models.IntegerField(db_default=0)),
                ("detail_bytes", models.BigIntegerField(db_default=0)),
                ("detail_states", models.TextField(db_default="{}", help_text="Rows by state.")),
                (
                    "detail_truncated",
                    models.IntegerField(db_default=0, help_text="Rows that dropped events."),
                ),
                ("detail_events", models.IntegerField(db_default=0)),
                (
                    "truncated",
                    models.BooleanField(db_default=False, help_text="Some nodes have no row."),
                ),
                ("published_at", django_ray.models.fields.InstantField(null=True)),
                (
                    "expires_at",
                    django_ray.models.fields.InstantField(
                        help_text="Set when the attempt ends.", null=True
                    ),
                ),
                (
                    "cleaned_at",
                    django_ray.models.fields.InstantField(
                        help_text="When its expired detail was deleted.", null=True
                    ),
                ),
                (
                    "manifest",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.workflowmanifest",
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="workflow_runs",
                        to="django_ray.taskexecution",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_workflow_run",
            },
        ),
        migrations.CreateModel(
            name="WorkflowNodeDetail",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "run_id",
                        "step_id",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("key", models.TextField()),
                ("state", models.TextField()),
                ("payload", models.TextField()),
                ("digest", models.TextField()),
                (
                    "stamp",
                    models.TextField(
                        help_text="Differs from the step's once the step has changed."
                    ),
                ),
                ("topology_version", models.IntegerField()),
                ("detail_revision", models.IntegerField()),
                (
                    "step",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="details",
                        to="django_ray.workflowrun",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_workflow_detail",
            },
        ),
        migrations.CreateModel(
            name="WorkflowManifestPage",
            fields=[
                ("created_at", django_ray.models.fields.InstantField()),
                ("cleanup_error", models.TextField(null=True)),
                ("cleanup_failed_at", django_ray.models.fields.InstantField(null=True)),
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
                ("digest", models.TextField()),
                ("payload", models.TextField()),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="pages",
                        to="django_ray.workflowrun",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_workflow_page",
            },
        ),
        migrations.AddField(
            model_name="workflowmanifest",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="manifests",
                to="django_ray.workflowrun",
            ),
        ),
        migrations.CreateModel(
            name="WorkflowSignal",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.TextField()),
                ("value", models.TextField(null=True)),
                ("sent_at", django_ray.models.fields.InstantField()),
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
                (
                    "value_payload",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskinputpayload",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_workflow_signal",
            },
        ),
        migrations.CreateModel(
            name="Permit",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.TextField()),
                ("period", models.FloatField()),
                ("expires_at", django_ray.models.fields.InstantField(null=True)),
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
                "db_table": "django_ray_permit",
                "indexes": [
                    models.Index(fields=["key", "expires_at"], name="django_ray_permit_key"),
                    models.Index(fields=["task"], name="django_ray_permit_task"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Action",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", django_ray.models.fields.InstantField()),
                ("by", models.TextField()),
                ("verb", models.TextField()),
                ("target", models.TextField()),
                ("count", models.IntegerField(help_text="How many things it changed.")),
                ("note", models.TextField(blank=True, help_text="Why.")),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_action",
                "indexes": [models.Index(fields=["task"], name="django_ray_action_task")],
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.TextField(unique=True)),
                ("task_name", models.TextField()),
                ("backend", models.TextField(default="default")),
                ("queue_name", models.TextField(default="default")),
                ("priority", models.SmallIntegerField(default=0)),
                ("options", models.TextField(help_text="Per-call options.", null=True)),
                ("input", models.TextField(help_text="[args, kwargs]", null=True)),
                ("cron", models.TextField(null=True)),
                ("every", models.FloatField(help_text="Seconds.", null=True)),
                ("timezone", models.TextField()),
                (
                    "overlap",
                    models.BooleanField(
                        default=False, help_text="May fire before its last task ends."
                    ),
                ),
                (
                    "catch_up",
                    models.IntegerField(
                        default=1, help_text="Missed slots that fire after an outage."
                    ),
                ),
                ("fingerprint", models.TextField(null=True)),
                (
                    "superseded",
                    models.JSONField(default=list, help_text="Its earlier fingerprints."),
                ),
                (
                    "seen_at",
                    django_ray.models.fields.InstantField(
                        help_text="When a worker last vouched for the fingerprint.", null=True
                    ),
                ),
                ("paused", models.BooleanField(default=False)),
                (
                    "starts_at",
                    django_ray.models.fields.InstantField(help_text="Intervals count from here."),
                ),
                (
                    "next_run_at",
                    django_ray.models.fields.InstantField(
                        help_text="Null while it is paused or retired.", null=True
                    ),
                ),
                (
                    "owed_until",
                    django_ray.models.fields.InstantField(
                        help_text="Slots up to here wait for the last task; later ones are skipped.",
                        null=True,
                    ),
                ),
                ("last_run_at", django_ray.models.fields.InstantField(null=True)),
                (
                    "skipped",
                    models.IntegerField(
                        default=0, help_text="Times that its last task was in the way."
                    ),
                ),
                (
                    "error",
                    models.TextField(help_text="Why it could not fire, until it does.", null=True),
                ),
                ("failed_at", django_ray.models.fields.InstantField(null=True)),
                (
                    "last_task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskexecution",
                    ),
                ),
                (
                    "input_payload",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_ray.taskinputpayload",
                    ),
                ),
            ],
            options={
                "db_table": "django_ray_schedule",
                "indexes": [models.Index(fields=["next_run_at"], name="django_ray_schedule_due")],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("cron", None), ("every__isnull", False)),
                            models.Q(("cron__isnull", False), ("every", None)),
                            _connector="OR",
                        ),
                        name="django_ray_schedule_timing",
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("hold", ""), ("state", "QUEUED")),
                fields=["queue_name", "pool", "-priority", "id"],
                name="django_ray_ready",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("hold", "deferred")),
                fields=["due_at"],
                name="django_ray_deferred",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("state", "RUNNING")),
                fields=["worker"],
                name="django_ray_running",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("state", "CANCELLING")),
                fields=["worker"],
                name="django_ray_cancelling",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("expires_at__isnull", False)),
                fields=["expires_at"],
                name="django_ray_expiring",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(
                    ("token__gte", 0),
                    models.Q(
                        ("finished_at__isnull", False),
                        ("state", "WAITING"),
                        ("hold__gt", ""),
                        _connector="OR",
                    ),
                ),
                fields=["state", "hold", "name", "queue_name", "id"],
                name="django_ray_listed",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("token__gte", 0), ("state", "FAILED")),
                fields=[
                    "id",
                    "name",
                    "queue_name",
                    "reason",
                    "error_class",
                    "finished_at",
                    "cause",
                ],
                name="django_ray_dead",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("token__gte", 0), ("unique_key__isnull", False)),
                fields=["unique_key", "id"],
                name="django_ray_keyed",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("token__gte", 0), ("schedule_name__isnull", False)),
                fields=["schedule_name", "id"],
                name="django_ray_scheduled",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("hold", "limited")),
                fields=["limit_key", "-priority", "id"],
                name="django_ray_limited",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("finished_at", None), ("limit_key__isnull", False)),
                fields=["limit_key", "hold", "id"],
                name="django_ray_gated",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("hold", ""), ("limit_key__isnull", False), ("state", "QUEUED")),
                fields=["queue_name", "pool", "priority", "id"],
                name="django_ray_admitted",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("input_payload__isnull", False)),
                fields=["input_payload"],
                name="django_ray_input_payload",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("result_payload__isnull", False)),
                fields=["result_payload"],
                name="django_ray_result_payload",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("checkpoint_payload__isnull", False)),
                fields=["checkpoint_payload"],
                name="django_ray_checkpoint_payload",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(
                    ("finished_at__isnull", False), ("parent", None), ("retention__isnull", False)
                ),
                fields=["retention", "finished_at"],
                name="django_ray_retained",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("root__isnull", False)),
                fields=["root"],
                name="django_ray_rooted",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("kind", "run")), fields=["id"], name="django_ray_runs"
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(
                    ("kind", "run"),
                    models.Q(
                        ("finished_at", None),
                        models.Q(("state", "SUCCEEDED"), _negated=True),
                        _connector="OR",
                    ),
                ),
                fields=["id"],
                name="django_ray_unsuccessful_runs",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("phase__isnull", False), ("state", "WAITING")),
                fields=["id"],
                name="django_ray_begun",
            ),
        ),
        migrations.AddIndex(
            model_name="taskexecution",
            index=models.Index(
                condition=models.Q(("unpublished__isnull", False)),
                fields=["id"],
                name="django_ray_unpublished",
            ),
        ),
        migrations.AddConstraint(
            model_name="taskexecution",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("finished_at", None), ("state", "QUEUED")),
                    models.Q(("finished_at", None), ("hold", ""), ("state", "WAITING")),
                    models.Q(
                        ("finished_at", None),
                        ("hold", ""),
                        ("state__in", ("RUNNING", "CANCELLING")),
                        ("worker__isnull", False),
                    ),
                    models.Q(
                        ("finished_at__isnull", False),
                        ("hold", ""),
                        ("state__in", ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED", "SKIPPED")),
                    ),
                    _connector="OR",
                ),
                name="django_ray_task_state",
            ),
        ),
        migrations.AddConstraint(
            model_name="taskexecution",
            constraint=models.UniqueConstraint(
                condition=models.Q(("unique_slot__isnull", False)),
                fields=("name", "unique_key", "unique_slot"),
                name="django_ray_unique",
            ),
        ),
        migrations.AddConstraint(
            model_name="taskexecution",
            constraint=models.UniqueConstraint(
                condition=models.Q(("parent__isnull", False)),
                fields=("parent", "position"),
                name="django_ray_member",
            ),
        ),
        migrations.AddIndex(
            model_name="workflowevent",
            index=models.Index(fields=["run", "id"], name="django_ray_event_run"),
        ),
        migrations.AddIndex(
            model_name="workflowrun",
            index=models.Index(fields=["task"], name="django_ray_run_task"),
        ),
        migrations.AddIndex(
            model_name="workflowrun",
            index=models.Index(
                condition=models.Q(("cleaned_at", None), ("expires_at__isnull", False)),
                fields=["expires_at"],
                name="django_ray_run_expiry",
            ),
        ),
        migrations.AddIndex(
            model_name="workflowmanifest",
            index=models.Index(fields=["run"], name="django_ray_manifest_run"),
        ),
        migrations.AddIndex(
            model_name="workflowsignal",
            index=models.Index(fields=["run", "id"], name="django_ray_signal_run"),
        ),
        migrations.AddIndex(
            model_name="workflowsignal",
            index=models.Index(
                condition=models.Q(("value_payload__isnull", False)),
                fields=["value_payload"],
                name="django_ray_signal_payload",
            ),
        ),
    ]
