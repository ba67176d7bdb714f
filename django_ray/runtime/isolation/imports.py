"""Telling what an import does from what a task does.

A module is imported once for all tasks, so its effects on the process must outlast the task that
happened to import it. Python has no public hook at the end of an import.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import _bootstrap  # type: ignore[attr-defined,unused-ignore]
from typing import Any


@contextmanager
def wrap_imports(around: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Run each outermost import of a module that is not loaded yet inside `around()`."""
    bootstrap: Any = _bootstrap
    find_and_load, state = bootstrap._find_and_load, threading.local()

    def load_module(name: str, *args: Any) -> Any:
        if name in sys.modules or getattr(state, "is_importing", False):
            return find_and_load(name, *args)
        state.is_importing = True
        try:
            with around():
                return find_and_load(name, *args)
        finally:
            state.is_importing = False

    bootstrap._find_and_load = load_module
    try:
        yield
    finally:
        bootstrap._find_and_load = find_and_load
