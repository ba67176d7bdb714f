"""Typed values: encoding costs, an array beside a list, and a 2 GB artifact between two steps."""

import statistics
import tempfile
import time
import timeit
import uuid
from functools import partial
from pathlib import Path

import numpy as np
from django.conf import settings
from django.tasks import task
from django.test import override_settings

from benchmarks import harness
from django_ray import save_artifact, step, wait_result, workflow
from django_ray.payloads import codec

ROUNDS = 9
ARTIFACT_BYTES = 2 * 10**9


@task
def echo(value):
    return value


@task
def save_array():
    reset_peak_memory()
    array, started = np.arange(ARTIFACT_BYTES // 8), time.perf_counter()
    artifact = save_artifact(array)
    return {"artifact": artifact, "cost": [time.perf_counter() - started, get_peak_memory()]}


@task
def sum_array(artifact):
    reset_peak_memory()
    started, array = time.perf_counter(), artifact.load()
    assert array.sum() == array.size * (array.size - 1) // 2
    return [time.perf_counter() - started, get_peak_memory()]


@workflow
def pass_array():
    saved = step(save_array)
    return {"save": saved["cost"], "load and sum": step(sum_array, saved["artifact"])}


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


def get_peak_memory():
    """Return this process's peak resident bytes, which include mapped files."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def run():
    yield from measure_codec()
    with harness.run_worker("--local", "--concurrency=2"):
        wait_result(echo.enqueue(np.zeros(1)), timeout=120)
        for dtype in ("float32", "float64"):
            yield from measure_round_trips(np.dtype(dtype))
    yield from measure_artifact()


def measure_artifact():
    with tempfile.TemporaryDirectory() as directory:
        backend = "django.core.files.storage.FileSystemStorage"
        files = {"BACKEND": backend, "OPTIONS": {"location": f"{directory}/storage"}}
        storages = {**settings.STORAGES, "payloads": files}
        config = {"PAYLOAD_STORAGE": "payloads", "ARTIFACT_CACHE_DIRECTORY": directory}
        with (
            override_settings(STORAGES=storages, DJANGO_RAY=settings.DJANGO_RAY | config),
            harness.run_worker("--local", settings={"STORAGES": storages}, **config),
        ):
            costs = wait_result(pass_array.start(), timeout=300).return_value
    for action, (seconds, peak_bytes) in costs.items():
        yield f"{action} a 2 GB array (files)", seconds, "s"
        yield "  peak memory of its runner", peak_bytes / 1e6, "MB"


def measure_codec():
    for label, args in (("plain JSON", [7, "text"]), ("a UUID", [7, uuid.uuid4()])):
        encode = partial(codec.dumps_call, args, {})
        for action, function in (("encode", encode), ("decode", partial(codec.loads, encode()))):
            seconds = min(timeit.repeat(function, number=10_000, repeat=5)) / 10_000
            yield f"{action} a call with {label}", seconds * 1e6, "µs"


def measure_round_trips(dtype):
    generator, durations = np.random.default_rng(0), {"list": [], "array": []}
    for _ in range(ROUNDS):
        # New numbers in each round, because equal payloads are stored once.
        array = generator.random(10**6 // dtype.itemsize, dtype)
        for label, value in (("list", array.tolist()), ("array", array)):
            started = time.perf_counter()
            returned = wait_result(echo.enqueue(value), timeout=120).return_value
            durations[label].append(time.perf_counter() - started)
            assert np.array_equal(returned, array)
    for label, seconds in durations.items():
        yield f"1 MB of {dtype} there and back ({label})", statistics.median(seconds) * 1000, "ms"
