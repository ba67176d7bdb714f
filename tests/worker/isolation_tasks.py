"""Tasks that leak process state, and tasks that report the state that they find."""

import asyncio
import contextvars
import decimal
import gc
import io
import locale
import logging
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.contenttypes.models import ContentType
from django.db import connection, transaction
from django.db.models import Func, TextField, Value
from django.tasks import task
from django.test import override_settings
from django.urls import get_script_prefix
from django.utils import dates, timezone, translation

from django_ray import SoftTimeout, current_task, parallel_map, wait_result
from tests.app.models import Note
from tests.app.tasks import echo
from tests.support.waiting import record_start, wait_for_file

tenant_variable = contextvars.ContextVar("tenant", default=None)
tenant_local = threading.local()
shared_executor = ThreadPoolExecutor(1)


class LanguageMiddleware:
    isolates_keys = False

    def capture(self):
        return {"language": translation.get_language()}

    @contextmanager
    def around(self, context, values):
        with translation.override(values.get("language")):
            yield


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return list(cursor.fetchone() or ()) if cursor.description else None


def read_session():
    if connection.vendor == "sqlite":
        return query("PRAGMA cache_size") + query("SELECT count(*) FROM sqlite_temp_master")
    return query(
        """SELECT current_setting('search_path'), current_setting('TimeZone'), current_user,
            coalesce(current_setting('app.tenant', true), ''), to_regclass('pg_temp.scratch')::text,
            (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
            (SELECT count(*) FROM pg_prepared_statements WHERE name = 'mine')"""
    )


def change_session():
    query("CREATE TEMP TABLE scratch (id int)")
    if connection.vendor == "sqlite":
        query("PRAGMA cache_size = 7")
        return
    query("SET app.tenant = 'acme'; SET search_path = acme; SET TIME ZONE 'Asia/Tokyo'")
    query("SELECT pg_advisory_lock(1)")
    query("PREPARE mine AS SELECT 1")


def set_tenant_through_orm():
    if connection.vendor == "postgresql":
        arguments = Value("app.tenant"), Value("acme"), Value(False)
        setter = Func(*arguments, function="set_config", output_field=TextField())
        list(ContentType.objects.annotate(tenant=setter)[:1])


def set_tenant_through_driver():
    connection.ensure_connection()
    if connection.vendor == "postgresql":
        connection.connection.execute("SET app.tenant = 'acme'")


def read_state():
    shared_session = shared_executor.submit(read_session).result()
    return read_process() | {"session": read_session(), "shared thread": shared_session}


def read_process():
    print("a task can print")
    return {
        "connection": [getattr(connection, "schema_name", None), connection.in_atomic_block],
        "environ": os.environ.get("TENANT"),
        "directory": os.getcwd(),
        "path": "/nowhere" in sys.path,
        "streams": [isinstance(sys.stdout, io.StringIO), sys.stdout.closed],
        "settings": [settings.DEFAULT_FROM_EMAIL, settings.EMAIL_SUBJECT_PREFIX],
        "context": [tenant_variable.get(), timezone.get_current_timezone_name()],
        "precision": decimal.getcontext().prec,
        "thread local": getattr(tenant_local, "name", None),
        "logging": [logging.root.manager.disable, len(logging.root.handlers)],
        "interpreter": [gc.isenabled(), sys.getrecursionlimit(), socket.getdefaulttimeout()],
        "warnings": len(warnings.filters),
        "locale": locale.setlocale(locale.LC_NUMERIC),
    }


CHANGES = {
    "session": change_session,
    "orm function": set_tenant_through_orm,
    "driver": set_tenant_through_driver,
    "shared thread": lambda: shared_executor.submit(change_session).result(),
    "connection": lambda: setattr(connection, "schema_name", "acme"),
    "transaction": lambda: transaction.atomic().__enter__(),
    "environ": lambda: os.environ.update(TENANT="acme"),
    "directory": lambda: os.chdir("/"),
    "path": lambda: sys.path.append("/nowhere"),
    "closed stream": lambda: sys.stdout.close(),
    "replaced stream": lambda: setattr(sys, "stdout", io.StringIO()),
    "setting": lambda: setattr(settings, "DEFAULT_FROM_EMAIL", "acme@example.com"),
    "override": lambda: override_settings(EMAIL_SUBJECT_PREFIX="acme").enable(),
    "variable": lambda: tenant_variable.set("acme"),
    "time zone": lambda: timezone.activate("Asia/Tokyo"),
    "precision": lambda: setattr(decimal.getcontext(), "prec", 3),
    "thread local": lambda: setattr(tenant_local, "name", "acme"),
    "logging": lambda: (logging.disable(), logging.root.addHandler(logging.NullHandler())),
    "interpreter": lambda: (gc.disable(), sys.setrecursionlimit(500), socket.setdefaulttimeout(9)),
    "warnings": lambda: warnings.filterwarnings("error", "anything"),
    "locale": lambda: locale.setlocale(locale.LC_NUMERIC, "C.UTF-8"),
}


@task
def change_state(name):
    CHANGES[name]()


@task
def report_state():
    return read_state()


@task
def report_process():
    return read_process()


@task
def run_sql(sql):
    return query(sql)


@task
def return_set():
    return {1}


@task
async def change_state_async(name):
    await sync_to_async(CHANGES[name])()


@task
async def report_state_async():
    return await sync_to_async(read_state)()


@task
def change_signals_and_seed():
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.alarm(100)
    os.umask(0o777)
    random.seed(1)


@task
def report_signals_and_seed():
    os.umask(umask := os.umask(0))
    is_seeded = random.random() == random.Random(1).random()
    return [signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN, signal.alarm(0), umask, is_seeded]


@task
def import_module_from(directory):
    sys.path.append(directory)
    import sets_environ  # noqa: F401

    os.environ["TENANT"] = "acme"


@task
def read_environ(*names):
    return [os.environ.get(name) for name in names]


@task
def get_backend_pid():
    return query("SELECT pg_backend_pid()")[0]


@task
def get_pid():
    return os.getpid()


@task
def report_script_prefix():
    return get_script_prefix()


def select_number(number):
    return query(f"SELECT {number}, pg_backend_pid(), pg_sleep(0.01)")[:2]


@task
def query_in_forked_pool():
    own_pid = query("SELECT pg_backend_pid()")[0]
    with multiprocessing.get_context("fork").Pool(3) as pool:
        rows = pool.map(select_number, range(30), chunksize=1)
    return [number for number, _ in rows], own_pid in {pid for _, pid in rows}


@task
def recover_from_slow_query():
    try:
        query("SELECT pg_sleep(60)")
    except SoftTimeout:
        return query("SELECT 1")


@task
async def recover_from_slow_query_async():
    try:
        await sync_to_async(query)("SELECT pg_sleep(60)")
    except SoftTimeout:
        return await sync_to_async(query)("SELECT 1")


@task
def insert_slowly():
    query("INSERT INTO app_note (text) SELECT 'late' FROM pg_sleep(60)")


@task
async def insert_slowly_async():
    await sync_to_async(insert_slowly.func)()


def hold_gate(path):
    record_start(path)
    wait_for_file(path)
    Path(f"{path}.finished").touch()


@task
async def wait_in_thread(path):
    await asyncio.to_thread(hold_gate, path)


@task
async def wait_in_sync_to_async(path):
    await sync_to_async(hold_gate)(path)


@task
async def leave_subtask(path):
    async def wait_for_cancellation():
        try:
            await asyncio.Event().wait()
        finally:
            Path(path).touch()

    await asyncio.shield(wait_for_cancellation())


@task
def leave_thread(path, waits_for_cancel=False):
    threading.Thread(target=hold_gate, args=(path,)).start()
    while waits_for_cancel and not current_task().cancel_requested:
        time.sleep(0.01)
    return os.getpid()


@task
async def keep_tenant_across_calls(name, path):
    await sync_to_async(query)(f"SET app.tenant = '{name}'")
    await asyncio.to_thread(hold_gate, path)
    return (await sync_to_async(query)("SHOW app.tenant"))[0]


@task
async def query_then_wait(path):
    await Note.objects.acount()
    await asyncio.to_thread(hold_gate, path)
    return await Note.objects.acount()


@task
def start_detached_child(path):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True, env={"PATH": os.defpath})
    Path(f"{path}.child").write_text(str(child.pid))
    hold_gate(path)


@task
def checkpoint_in_transaction(path):
    with transaction.atomic():
        current_task().save_checkpoint(1)
        hold_gate(path)


@task
def report_then_checkpoint(path):
    with transaction.atomic():
        Note.objects.count()
        current_task().report_progress(1, 2)
        hold_gate(path)
        current_task().save_checkpoint(1)


@task
def report_and_wait(path):
    current_task().report_progress(1, 2)
    hold_gate(path)


def describe_monday(index):
    session = read_session()
    change_session()
    return str(dates.WEEKDAYS[0]), session


@task
def map_weekday():
    return parallel_map(describe_monday, range(3), limit=1)


@task
def map_with_reservation(**placement):
    return parallel_map(abs, [-1, -2, -3], **placement)


@task
def wait_for_child():
    return wait_result(echo.enqueue(1)).return_value


@task
def return_text(size):
    return "x" * size


@task
def allocate_when_told(path, mebibytes):
    hold_gate(path)
    blocks = []
    while len(blocks) < mebibytes:
        blocks.append(b"x" * 2**20)
    time.sleep(120)


@task
def read_checkpoint_after_rollback():
    context = current_task()
    with transaction.atomic():
        context.save_checkpoint("committed")
    with transaction.atomic():
        context.save_checkpoint("rolled back")
        transaction.set_rollback(True)
    return context.checkpoint
