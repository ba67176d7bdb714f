import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from django.apps import apps
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage
from django.db import connection, transaction

from django_ray.models import PayloadChunk, TaskExecution
from django_ray.payloads import django_storage, ownership
from django_ray.queue import claim
from django_ray.runtime.attempt import Attempt
from django_ray.runtime.environment import ExecutionEnvironment
from django_ray.testing import advance_clock, drain
from django_ray.worker.periodic_jobs import retention as passes
from tests.app.tasks import echo

LARGE = "0123456789" * 30


class FlakyStorage(FileSystemStorage):
    """Fails the operations that a test names in `failing`."""

    failing = ()

    def _open(self, name, mode="rb"):
        self._check("open")
        return super()._open(name, mode)

    def _save(self, name, content):
        self._check("save")
        return super()._save(name, content)

    def delete(self, name):
        self._check("delete")
        super().delete(name)

    def _check(self, operation):
        if operation in self.failing:
            raise OSError("nfs://files:hunter2-hunter2@storage is not responding")


def get_row(result):
    """Return the TaskExecution of `result`."""
    return TaskExecution.objects.get(pk=get_pk(result))


def get_pk(result):
    return int(result.id.partition("-")[0])


def reload_result(result):
    """Load `result` again. Unlike `refresh()`, this also reloads the arguments."""
    return result.task.get_backend().get_result(result.id)


def claim_one():
    return claim.claim_tasks(0, ["default"], "", claim.ClaimCapacity(1, 1))[0]


def run_attempt(claim):
    host = ExecutionEnvironment()
    with host.isolate_tasks(is_own_process=False):
        return contextvars.copy_context().run(Attempt(claim, host).run)


def run_cleanup(after=0):
    advance_clock(after)
    drain(raise_errors=False)
    for run in (
        passes.RetentionCleanup(),
        passes.delete_by_task_retention,
        passes.delete_unreferenced_payloads,
    ):
        while run():
            pass


def add_finished(count):
    """Create `count` copies of one finished task."""
    echo.enqueue()
    drain()
    columns = ", ".join(f'"{f.column}"' for f in TaskExecution._meta.fields if not f.primary_key)
    with connection.cursor() as cursor:
        cursor.execute(
            f"""INSERT INTO django_ray_task ({columns})
            WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
            SELECT {columns} FROM n, (SELECT * FROM django_ray_task ORDER BY id DESC LIMIT 1) t"""
        )


def list_stored_objects(storage):
    """Return what is stored outside the task table: object names, or payload keys."""
    if storage is None:
        return set(PayloadChunk.objects.values_list("payload_key", flat=True))
    return {
        name
        for names in django_storage.list_objects("blobs", ownership.get_own_directory())
        for name in names
    }


def corrupt_payload(payload, storage):
    """Change one character of its content, leaving valid JSON or base64."""

    def changed(text):
        return text[:50] + ("1" if text[50] != "1" else "2") + text[51:]

    if storage is None:
        chunk = PayloadChunk.objects.get(payload_key=payload.key, number=0)
        chunk.text = changed(chunk.text)
        chunk.save()
    else:
        text = django_storage.read_object("blobs", payload.location).decode()
        storage.delete(payload.location)
        storage.save(payload.location, ContentFile(changed(text).encode()))


def dump_stored_data(storage=None):
    models = apps.get_app_config("django_ray").get_models()
    rows = [list(model._default_manager.values()) for model in models]
    return repr(
        [
            rows,
            storage
            and [
                django_storage.read_object("blobs", name) for name in list_stored_objects(storage)
            ],
        ]
    )


@contextmanager
def open_transaction(work, *, commit=True):
    """Run `work` in a transaction on another connection, which ends when the block exits."""
    done, should_end, results = threading.Event(), threading.Event(), []

    def run():
        try:
            with transaction.atomic():
                results.append(work())
                done.set()
                should_end.wait(60)
                transaction.set_rollback(not commit)
        finally:
            done.set()
            connection.close()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run)
        try:
            assert done.wait(60)
            yield results[0] if results else future.result()
        finally:
            should_end.set()
        future.result()


def run_and_roll_back(work):
    with transaction.atomic():
        work()
        transaction.set_rollback(True)
