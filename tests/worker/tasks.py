import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections import UserList
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from django.db import connection, transaction
from django.tasks import task

from django_ray import Retry, SoftTimeout, current_task, options, parallel_map
from tests.app.models import Note
from tests.app.tasks import held
from tests.support.waiting import record_start, wait_for_file, wait_until

if TYPE_CHECKING:
    from decimal import Decimal

logger = logging.getLogger("tests.app.jobs")
MODELS = {}


@task
def pid():
    return os.getpid()


@task
def usually_quick(log, number, fault=None, path=None):
    """Return instantly, so that calls share a dispatch, unless asked to simulate a fault."""
    with open(log, "a") as file:
        file.write(f"{number}\n")
    if fault == "segfault":
        ctypes.string_at(0)
    elif fault == "hold":
        record_start(path)
        wait_for_file(path)
    return number


@task
def holds_the_gil(path):
    record_start(path)
    ctypes.PyDLL(None).sleep(150)


@task
async def async_held(path):
    record_start(path)
    while not os.path.exists(path):
        await asyncio.sleep(0.01)
    return os.getpid()


@task
async def blocks_the_loop(path):
    record_start(path)
    wait_for_file(path)


def start_children(path):
    sleeper = [sys.executable, "-c", "import time; time.sleep(150)"]
    children = [subprocess.Popen(sleeper, start_new_session=own).pid for own in (False, True)]
    orphan = subprocess.check_output("sleep 150 >/dev/null & echo $!", shell=True)
    Path(f"{path}.children").write_text(" ".join(map(str, [*children, int(orphan)])))
    record_start(path)


@task
def has_children(path):
    start_children(path)
    wait_for_file(path)


@task
async def async_has_children(path):
    start_children(path)
    await asyncio.sleep(150)


@task
@options(soft_timeout=0.2, timeout=60)
def cleans_up():
    try:
        for _ in range(15_000):
            time.sleep(0.01)
    except SoftTimeout:
        return "cleaned up"


@task
@options(soft_timeout=0.2, timeout=60)
async def async_cleans_up():
    try:
        await asyncio.sleep(150)
    except SoftTimeout:
        await asyncio.sleep(0)
        return "cleaned up"


@task
def obeys_cancel(path):
    record_start(path)
    wait_until(lambda: current_task().cancel_requested)
    Path(f"{path}.noticed").touch()


@task
def checkpoints_for_deploys(path):
    context = current_task()
    if context.checkpoint:
        return context.checkpoint
    record_start(path)
    wait_until(lambda: context.stop_requested)
    context.save_checkpoint("halfway")
    raise Retry


@task
def returns_half_done(path):
    record_start(path)
    wait_until(lambda: current_task().stop_requested)
    return "half"


@task
def swallows_interrupts(path):
    try:
        record_start(path)
        wait_for_file(path)
    except BaseException:
        return "half"


@task
def kills_itself(path):
    record_start(path)
    os.kill(os.getpid(), signal.SIGKILL)


@task
def exits():
    sys.exit(3)


@task
def speaks(word):
    print(f"printed {word}")
    print(f"complained {word}", file=sys.stderr)
    logger.info("logged %s", word)
    raise ValueError("raised " + word)


@task
def leaks_the_password():
    raise ConnectionError(f"cannot log in with {connection.settings_dict['PASSWORD']}")


@task
def queries_after(path):
    Note.objects.count()
    record_start(path)
    wait_for_file(path)
    return "done"


@task
def holds_a_write_lock(path):
    with transaction.atomic():
        Note.objects.create(text="locked")
        record_start(path)
        wait_for_file(path)


@task
async def async_note(text):
    return (await Note.objects.acreate(text=text)).text


@task
def thread_of(path):
    record_start(path)
    wait_for_file(path)
    return [os.getpid(), threading.get_ident()]


@task
def hoards(megabytes):
    MODELS[len(MODELS)] = b"x" * (megabytes * 2**20)
    return os.getpid()


@task
def eats_memory(megabytes):
    hoard = b"x" * (megabytes * 2**20)
    time.sleep(60)
    return len(hoard)


@task
def whereabouts():
    import ray

    context = ray.get_runtime_context()
    loads = MODELS["loads"] = MODELS.get("loads", 0) + ("model" not in MODELS)
    MODELS.setdefault("model", object())
    return {
        "node": context.get_node_id(),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        "pid": os.getpid(),
        "loads": loads,
    }


@task
def variable(name):
    return os.environ.get(name)


@task
def uses_ray():
    import ray

    return ray.get(ray.remote(num_cpus=1)(lambda: 42).remote())


def square_with_django(number):
    if number < 0:
        raise ValueError("negative")
    return [number * number, Note._meta.label, os.getpid()]


@task
def squares(numbers):
    return [os.getpid(), parallel_map(square_with_django, numbers, limit=2)]


@task
def forks():
    if (child := os.fork()) == 0:
        sys.exit(7)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@task
def queries_in_threads():
    def session(_):
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            return cursor.fetchone()[0]

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(session, range(8)))


@task
def returns_slow_sequence(path):
    class SlowSequence(UserList):
        def __iter__(self):
            return iter([held.func(path)])

    return SlowSequence()


@task
def get_working_directory():
    return os.getcwd()


@task
def map_annotated_function(numbers):
    def double(number: Decimal) -> Decimal:
        return 2 * number

    return parallel_map(double, numbers)


@task
def raises_code_point(number):
    raise ValueError(chr(number))
