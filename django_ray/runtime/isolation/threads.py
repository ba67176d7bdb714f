"""Threads that a task leaves running, and thread-local variables that it leaves set."""

import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import thread as futures_thread
from functools import cache
from typing import Any

from django.apps import apps

from django_ray import conf

#: The names of this package's threads start with it.
THREAD_PREFIX = "django-ray-"
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), "<frozen ")
_POOL_WORKER, _POOL_WORK_ITEM = (
    futures_thread._worker.__code__,
    futures_thread._WorkItem.run.__code__,
)


class ThreadWatch:
    """Tells the threads that work for a task from those that libraries start for themselves."""

    def __init__(self) -> None:
        self._known = {*threading.enumerate()}
        self._expected_count = len(self._known)

    def has_changed(self) -> bool:
        """Return False only if `find_task_threads` need not be called."""
        return threading.active_count() != self._expected_count

    def adopt_threads(self, before: list[threading.Thread]) -> None:
        """Ignore from now on the threads that are not in `before`."""
        self._known |= {*threading.enumerate()} - {*before}

    def find_task_threads(self) -> list[threading.Thread]:
        """Return the new threads that run the project's code or a thread pool's work item."""
        threads, frames = threading.enumerate(), sys._current_frames()
        found, has_thread_pool = [], False
        for thread in {*threads} - self._known - {threading.current_thread()}:
            if thread.name.startswith(THREAD_PREFIX) or thread.ident not in frames:
                continue
            stack = [frame for frame, _ in traceback.walk_stack(frames[thread.ident])]
            has_thread_pool |= any(frame.f_code is _POOL_WORKER for frame in stack)
            if isinstance(thread, threading.Timer) or any(
                frame.f_code is _POOL_WORK_ITEM or _is_project_module(frame.f_globals)
                for frame in stack
            ):
                found.append(thread)
        # An idle pool thread may be given work by any later task.
        self._expected_count = 0 if found or has_thread_pool else len(threads)
        return found


def find_thread_locals(module_names: list[str]) -> Iterator[threading.local]:
    """Yield the global `threading.local` objects of the project's and its apps' modules."""
    packages = tuple(f"{app.name}." for app in apps.get_app_configs())
    for name in module_names:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        is_app = f"{name}.".startswith(packages) and not name.startswith(("django.", "django_ray"))
        if is_app or _is_project_module(namespace):
            # isinstance would evaluate lazy objects.
            values = [*namespace.values()]
            yield from (value for value in values if issubclass(type(value), threading.local))


def _is_project_module(namespace: dict[str, Any]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    path = str(namespace.get("__file__") or "<frozen ")
    is_library = path.startswith(_LIBRARY_DIRECTORIES) or "-packages/" in path
    return package in _get_project_packages() or not (is_library or package == "django_ray")


@cache
def _get_project_packages() -> set[str]:
    """The project may be installed like a library."""
    modules = (conf.get_settings_module(), *conf.get_config().task_modules)
    return {module.partition(".")[0] for module in modules}
