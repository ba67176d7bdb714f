"""Large inputs and results at two sizes: in the database, in files, and encrypted."""

import contextlib
import random
import tempfile
import time

from django.conf import settings
from django.tasks import task
from django.test import override_settings

from benchmarks import harness
from django_ray import PayloadTooLarge, call, enqueue_many, wait_result

KEYS = ["benchmark-key-" * 3]


@task
def echo(value):
    return value


def run():
    with tempfile.TemporaryDirectory() as directory:
        files = {
            "BACKEND": "django.core.files.storage.FileSystemStorage",
            "OPTIONS": {"location": directory},
        }
        storages = {**settings.STORAGES, "payloads": files}
        for location, config in (
            ("database", {}),
            ("files", {"PAYLOAD_STORAGE": "payloads"}),
            ("database, encrypted", {"ENCRYPTION_KEYS": KEYS}),
        ):
            harness.truncate_tables()
            with (
                override_settings(STORAGES=storages, DJANGO_RAY=settings.DJANGO_RAY | config),
                harness.run_worker(
                    "--local", "--concurrency=2", settings={"STORAGES": storages}, **config
                ),
            ):
                wait_result(echo.enqueue(None), timeout=120)
                for megabytes in (5, 50):
                    yield from round_trip(location, megabytes)
                if location != "files":
                    yield from small_tasks(location)
    text, started = "x" * 101 * 2**20, time.perf_counter()
    with contextlib.suppress(PayloadTooLarge):
        echo.enqueue(text)
    yield "refusing 101 MiB", time.perf_counter() - started, "s"


def round_trip(location, megabytes):
    text = random.Random(megabytes).randbytes(megabytes * 500_000).hex()
    started = time.perf_counter()
    result = echo.enqueue(text)
    yield f"enqueue {megabytes} MB ({location})", time.perf_counter() - started, "s"
    assert wait_result(result, timeout=120).return_value == text
    yield f"{megabytes} MB there and back ({location})", time.perf_counter() - started, "s"


def small_tasks(location):
    for count in (2000, 10_000):
        started = time.time()
        enqueue_many(call(echo, number) for number in range(count))
        rate = count / (harness.wait_until_finished() - started)
        yield f"enqueue and run {count:,} small tasks ({location})", rate, "tasks/s"
