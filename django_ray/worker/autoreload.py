"""The `--reload` flag: restart the worker when the project's code changes."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.utils import autoreload

from django_ray.tasks import registry

logger = logging.getLogger("django_ray")

LOAD_CHECK_SCRIPT = f"import django; django.setup(); import {__name__} as m; m._load_tasks()"


def _load_tasks() -> None:
    registry.discover_tasks()


class Reloader(autoreload.StatReloader):
    """Calls `restart` when a source file changes, provided that the project still loads."""

    def __init__(self, restart: Callable[[], None]) -> None:
        super().__init__()
        self._restart = restart
        # Runners import modules that the worker never does.
        for app in apps.get_app_configs():
            if "site-packages" not in app.path:
                self.watch_dir(app.path, "**/*.py")

    def start(self) -> None:
        """Record the files' modification times, then watch them from a daemon thread."""
        ticker: Any = self.tick()
        next(ticker)
        threading.Thread(target=list, args=(ticker,), name="reload", daemon=True).start()

    def notify_file_changed(self, path: str | os.PathLike[str]) -> None:
        # A worker that restarted into a syntax error would exit, and miss the fix.
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        load_check = subprocess.run(
            [sys.executable, "-c", LOAD_CHECK_SCRIPT], env=env, capture_output=True, text=True
        )
        if load_check.returncode:
            logger.error("%s changed, but the project does not load:\n%s", path, load_check.stderr)
        else:
            logger.info("%s changed.", path)
            self._restart()
