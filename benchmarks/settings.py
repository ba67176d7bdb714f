"""The tests' settings, with the tasks of the benchmark that is running."""

import environ

from tests.settings import *  # noqa: F403

_given = globals().get("DJANGO_RAY", {})
_modules = environ.Env().list("BENCHMARK_MODULES", default=[])
DJANGO_RAY = {**_given, "TASK_MODULES": [*_given.get("TASK_MODULES", []), *_modules]}
