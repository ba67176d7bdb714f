import asyncio
import decimal
import os
import threading

from django.db import connection, transaction
from django.tasks import task
from django.utils import timezone, translation

from django_ray import PermanentError, Retry, current_task, options
from tests.app.models import Note

# What tasks did in this process, for tests that run them with drain().
seen = []


class NeedsKeywords(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class ListOfProblems(Exception):
    """False in an `if`, like any empty collection."""

    def __len__(self):
        return 0


def _recurse(depth):
    return _recurse_again(depth + 1)


def _recurse_again(depth):
    return _recurse(depth + 1)


ERRORS = {
    "value": lambda: ValueError("bad value"),
    "key": lambda: KeyError("missing"),
    "connection": lambda: ConnectionResetError("reset"),
    "permanent": lambda: PermanentError("no such card"),
    "keywords": lambda: NeedsKeywords(code=7),
    "lock": HoldsALock,
    "unprintable": Unprintable,
    "falsy": ListOfProblems,
    "group": lambda: ExceptionGroup("several", [ValueError("one"), KeyError("two")]),
    "odd text": lambda: ValueError("nul \0 surrogate \ud800 é"),
    "huge": lambda: ValueError(f"HEAD{'x' * 20_000_000}TAIL"),
    "recursion": lambda: _recurse(0),
    "exit": lambda: SystemExit(3),
    "interrupt": KeyboardInterrupt,
    "cancelled": asyncio.CancelledError,
    "stop": StopAsyncIteration,
}


@task
def throw(kind):
    seen.append(kind)
    raise ERRORS[kind]()


@task
async def async_throw(kind):
    raise ERRORS[kind]()


@task
def record(*args, **kwargs):
    seen.append(args[0] if len(args) == 1 and not kwargs else (args, kwargs))
    return [args, kwargs]


@task(priority=7, queue_name="mail", backend="narrow")
def send_mail(to):
    return f"sent to {to}"


@task
async def async_note(text):
    await asyncio.sleep(0)
    return (await Note.objects.acreate(text=text)).text, current_task().id


@task(takes_context=True)
@options(max_attempts=2, backoff=0)
def describe(context, word):
    result = context.task_result
    if context.attempt == 1:
        raise ValueError("first")
    return [word, context.attempt, result.id, result.status, result.args, len(result.errors)]


@task
def look_at_self():
    result = look_at_self.get_result(current_task().id)
    return [result.status, result.attempts, result.started_at is not None, result.finished_at]


def _circular():
    loop = []
    loop.append(loop)
    return loop


UNSTORABLE = {
    "Note": lambda: Note(text="unsaved"),
    "QuerySet": lambda: Note.objects.all(),
    "list": _circular,
    "set": lambda: {"deep": [{1}]},
    "complex": lambda: 1j,
    "generator": lambda: (n for n in range(3)),
    "bytes": lambda: b"\xff",
    "tuple": lambda: {(1, 2): 3},
}


@task
@options(max_attempts=3, backoff=0)
def work_then_return(kind):
    Note.objects.create(text="done")
    return UNSTORABLE[kind]()


@task
def snooze(times, after):
    seen.append(current_task().attempt)
    if len(seen) <= times:
        raise Retry(after=after)
    return "awake"


def _backoff(attempt, error):
    seen.append((attempt, type(error).__name__))
    return f"{attempt}h"


@task
@options(backoff=_backoff)
def with_backoff_function():
    raise KeyError


@task
@options(backoff=lambda attempt, error: 1 / 0)
def with_broken_backoff():
    raise KeyError


@task
@options(max_attempts=2, backoff="1m", on_failure=record)
def declared(kind):
    raise ERRORS[kind]()


@task
def make_a_mess(how):
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    decimal.getcontext().prec = 3
    if how == "atomic":
        transaction.atomic().__enter__()
    elif how == "autocommit":
        transaction.set_autocommit(False)
    elif how == "begin":
        connection.cursor().execute("BEGIN")
    Note.objects.create(text=how)
    return os.getpid()


@task
def report_state():
    Note.objects.create(text="clean")
    return {
        "pid": os.getpid(),
        "language": translation.get_language(),
        "zone": timezone.get_current_timezone_name(),
        "precision": decimal.getcontext().prec,
        "in transaction": connection.in_atomic_block or not connection.get_autocommit(),
    }


def not_a_task(*args):
    seen.append("a plain function ran")
