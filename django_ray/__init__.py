"""Run django.tasks on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from django.apps import apps as _apps

__version__ = "0.1.0"

# Django imports this package before models may load, so every public name resolves on first use.
_NAMES_BY_MODULE = {
    "tasks.enqueuing": ["aenqueue_many", "call", "enqueue_many"],
    "exceptions": [
        "AdmissionRejected",
        "InvalidOption",
        "InvalidValue",
        "InvalidWorkflow",
        "PayloadTooLarge",
        "PermanentError",
        "Retry",
        "SoftTimeout",
        "TaskCancelled",
        "TaskExpired",
        "TaskLost",
        "TaskTimeout",
        "UndecodableValue",
        "UnknownTask",
    ],
    "values": ["EncodedValue", "register_type"],
    "tasks.declarations": ["options", "with_options"],
    "runtime.artifacts": ["Artifact", "asave_artifact", "save_artifact"],
    "runtime.context": ["current_task"],
    "runtime.parallel": ["parallel_map"],
    "schedules": ["schedule"],
    "operations.waiting": ["await_result", "wait_result"],
    "workflows": [
        "asend_signal",
        "child",
        "fan_out",
        "first_of",
        "send_signal",
        "sleep",
        "step",
        "wait_for_signal",
        "workflow",
    ],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
# These import models, and export only functions.
_MODULES_WITH_MODELS = ("runtime.context", "runtime.parallel", "operations.waiting")

if TYPE_CHECKING:
    from django_ray.exceptions import *  # noqa: F403
    from django_ray.operations.waiting import await_result as await_result
    from django_ray.operations.waiting import wait_result as wait_result
    from django_ray.runtime.artifacts import Artifact as Artifact
    from django_ray.runtime.artifacts import asave_artifact as asave_artifact
    from django_ray.runtime.artifacts import save_artifact as save_artifact
    from django_ray.runtime.context import current_task as current_task
    from django_ray.runtime.parallel import parallel_map as parallel_map
    from django_ray.schedules import schedule as schedule
    from django_ray.tasks.declarations import options as options
    from django_ray.tasks.declarations import with_options as with_options
    from django_ray.tasks.enqueuing import *  # noqa: F403
    from django_ray.values import EncodedValue as EncodedValue
    from django_ray.values import register_type as register_type
    from django_ray.workflows import *  # noqa: F403
else:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if _MODULE_BY_NAME[name] in _MODULES_WITH_MODELS and not _apps.apps_ready:
            # A module that an apps.py imports may import the function now, and call it later.
            return lambda *args, **kwargs: _import_name(name)(*args, **kwargs)
        return _import_name(name)

    def _import_name(name: str) -> Any:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
