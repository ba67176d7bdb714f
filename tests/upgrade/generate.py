"""Write the fixtures with release 0.1.0 (commit 37df481).

Run it with the Python of an environment that has that release and cryptography installed:

    RELEASE/.venv/bin/python tests/upgrade/generate.py
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.test import override_settings
from django.utils import timezone, translation

import django_ray

FIXTURES = Path(__file__).resolve().parent / "fixtures"
VARIANTS = ("plain", "encrypted")


def set_up(variant, database):
    """Configure Django, and return the tasks module."""
    if len(list(Path(django_ray.__file__).parent.glob("migrations/0*.py"))) != 1:
        sys.exit(f"{django_ray.__file__} is not release 0.1.0, which has one migration.")
    # Only after django_ray is imported: this directory holds the current code too.
    sys.path.insert(0, str(FIXTURES.parents[2]))
    settings.configure(
        SECRET_KEY="only-for-tests",
        TIME_ZONE="UTC",
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django_ray"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}},
        TASKS={"default": {"BACKEND": "django_ray.backends.RayTaskBackend", "QUEUES": []}},
    )
    django.setup()
    tasks = import_module("tests.upgrade.tasks")
    tasks.is_generating = True
    storages = tasks.get_storages(FIXTURES / variant / "storage")
    override_settings(DJANGO_RAY=tasks.get_config(variant), STORAGES=storages).enable()
    return tasks


def enqueue_in_storage(tasks, value):
    with override_settings(DJANGO_RAY={**settings.DJANGO_RAY, "PAYLOAD_STORAGE": "payloads"}):
        return tasks.record.enqueue(value)


def enqueue_started(tasks):
    """Enqueue what the released code runs as far as it can."""
    return {
        "finished": tasks.record.enqueue({"é": [1.5, None]}),
        "finished_large": tasks.record.enqueue(tasks.LARGE_TEXT),
        "dead_letter": tasks.fail_while_generating.enqueue("broken"),
        "retrying": tasks.succeed_on_retry.enqueue(),
        "checkpoint": tasks.resume_from_checkpoint.enqueue(7),
        "large_checkpoint": tasks.resume_from_checkpoint.enqueue(tasks.LARGE_TEXT),
        "unique_finished": tasks.run_once.enqueue("finished"),
        "rate_spent": tasks.limit_hourly.enqueue(1),
        "rate_limited": tasks.limit_hourly.enqueue(2),
        "fan_out": tasks.fan_out_flow.start(),
        "signal": tasks.signal_flow.start(),
        "parent": tasks.parent_flow.start(),
        "sleeping": tasks.sleep_flow.start(),
        "compensating": tasks.saga_flow.start(),
    }


def enqueue_unstarted(tasks):
    in_an_hour = timezone.now() + timedelta(hours=1)
    with translation.override("de"):
        with_context = tasks.get_language.enqueue()
    return {
        "queued": tasks.record.enqueue("queued"),
        "deferred": tasks.record.using(run_after=in_an_hour).enqueue("deferred"),
        "limited": tasks.limit_concurrency.enqueue("acme"),
        "monthly": tasks.limit_monthly.enqueue("monthly"),
        "unique_queued": tasks.run_once.enqueue("unique"),
        "large_in_database": tasks.record.enqueue(f"database {tasks.LARGE_TEXT}"),
        "large_in_storage": enqueue_in_storage(tasks, f"storage {tasks.LARGE_TEXT}"),
        "with_context": with_context,
        "new_parent": tasks.parent_flow.start(),
    }


def write_fixture(variant, database):
    tasks = set_up(variant, database)
    operations, testing = (
        import_module("django_ray.operations"),
        import_module("django_ray.testing"),
    )
    call_command("migrate", verbosity=0)
    results = enqueue_started(tasks)
    testing.drain(raise_errors=False)
    django_ray.send_signal(results["sleeping"].id, "early", "sent early")
    operations.save_schedule("daily", tasks.record, every="1d", args=["scheduled"], by="operator")
    results["claimed"] = tasks.kill_worker.enqueue()
    subprocess.run([sys.executable, __file__, variant, database, "worker"], timeout=60)
    results |= enqueue_unstarted(tasks)
    header = {"now": timezone.now(), "ids": {name: each.id for name, each in results.items()}}
    lines = [json.dumps(each, default=str, separators=(",", ":")) for each in (header, *get_rows())]
    text = "\n".join(lines) + "\n"
    # Stored tracebacks hold absolute paths.
    for directory in (Path(django_ray.__file__).parents[1], FIXTURES.parents[2]):
        text = text.replace(f"{directory}/", "")
    (FIXTURES / variant / "rows.jsonl").write_text(text)


def get_rows():
    for model in apps.get_app_config("django_ray").get_models():
        if model._meta.managed and not model._meta.proxy:
            for row in model.objects.values():
                yield [model.__name__, {key: v for key, v in row.items() if v is not None}]


def main(variant=None, database=None, role=None):
    # Workers and attempts store the host name.
    socket.gethostname = lambda: "fixture-host"
    if role == "worker":
        set_up(variant, database)
        call_command("django_ray_worker", "--sync", "--queues=crash,default")
    elif variant:
        write_fixture(variant, database)
    else:
        shutil.rmtree(FIXTURES, ignore_errors=True)
        for each in VARIANTS:
            (FIXTURES / each).mkdir(parents=True)
            with tempfile.TemporaryDirectory() as directory:
                arguments = each, f"{directory}/tasks.sqlite3"
                subprocess.run([sys.executable, __file__, *arguments], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
