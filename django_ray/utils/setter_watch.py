"""Counting calls of the functions that change process-wide state.

Reading all of that state after each task would take a tenth of an empty task's time.
"""

import gc
import locale
import logging
import os
import random
import signal
import socket
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from django.conf import LazySettings

_SETTERS: dict[object, tuple[str, ...]] = {
    os: ("chdir", "fchdir", "umask", "putenv", "unsetenv"),
    signal: ("signal", "alarm", "setitimer"),
    locale: ("setlocale",),
    gc: ("enable", "disable"),
    logging: ("disable",),
    random: ("seed", "setstate"),
    socket: ("setdefaulttimeout",),
    sys: ("setrecursionlimit",),
    LazySettings: ("__setattr__", "__delattr__"),
}

#: The number of calls so far, or None if they are not counted.
call_count: int | None = None


def watch_setters() -> None:
    """Start counting. Call it before the project is imported, which may bind these names."""
    global call_count
    if call_count is None:
        call_count = 0
        for owner, names in _SETTERS.items():
            for name in names:
                setattr(owner, name, _count_calls(getattr(owner, name)))


def _count_calls(setter: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(setter)
    def call_setter(*args: Any, **kwargs: Any) -> Any:
        global call_count
        try:
            return setter(*args, **kwargs)
        finally:
            call_count = (call_count or 0) + 1

    return call_setter
