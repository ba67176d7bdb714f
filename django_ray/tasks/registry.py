"""Resolving stored names to tasks. A name never resolves to anything but a declared task."""

import inspect
import json
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from contextlib import ContextDecorator
from dataclasses import fields
from functools import cache, lru_cache
from importlib import import_module
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from django.apps import apps
from django.tasks import Task
from django.tasks.exceptions import InvalidTask
from django.utils.module_loading import autodiscover_modules

from django_ray import conf
from django_ray.conf import option_hints
from django_ray.exceptions import InvalidOption, UnknownTask
from django_ray.states import MOVED_PATHS
from django_ray.tasks import declarations
from django_ray.utils import parsing
from django_ray.utils.task_types import AnyTask

ROUTE_FIELDS = ("backend", "queue_name", "priority")


class _Origin(NamedTuple):
    """One execution of a module's top-level code."""

    module: str | None
    code: CodeType | None


# By stored name.
_tasks: dict[str, AnyTask] = {}
_origins: WeakKeyDictionary[Callable[..., Any], _Origin] = WeakKeyDictionary()


def register_task(task: AnyTask) -> None:
    """Register a task when it is declared. Copies made by `.using()` do not replace it.

    Raises InvalidTask if another function has the same name, unless its module was reloaded.
    """
    if task.func in _origins:
        return
    name, origin = get_task_name(task), _get_origin()
    if registered := _tasks.get(name):
        earlier = _origins[registered.func]
        if earlier.module != origin.module or earlier.code is origin.code:
            raise InvalidTask(
                f"Two functions are declared as task {name!r}, so a worker could run the wrong "
                "one. Give each its own def, or a distinct name=... option."
            )
    _tasks[name], _origins[task.func] = task, origin


def _get_origin() -> _Origin:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return _Origin(frame.f_globals.get("__name__"), frame.f_code) if frame else _Origin(None, None)


def get_task_name(task: AnyTask) -> str:
    """Return the name that `task` is stored under: its `name` option, else its import path."""
    return declarations.get_declared_options(task.func).get("name") or task.module_path


def bind_arguments(
    task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    """Bind the arguments to the task's function. Raises TypeError if they do not match."""
    return declarations.get_signature(task.func).bind(*[None] * task.takes_context, *args, **kwargs)


@lru_cache(maxsize=4096)
def check_arguments(func: Callable[..., Any], positional_count: int, *keywords: str) -> None:
    """Raise TypeError if `func` cannot take such a call. Each valid combination is cached."""
    # Any other decorator may add or remove arguments, so its own signature is the one that counts.
    target = inspect.unwrap(func, stop=lambda wrapper: not _is_context_decorator(wrapper))
    signature = inspect.signature(target, follow_wrapped=False, annotation_format=Format.FORWARDREF)
    try:
        signature.bind(*[None] * positional_count, **dict.fromkeys(keywords))
    except TypeError as error:
        unknown = (name for name in keywords if name not in signature.parameters)
        hint = next((option_hints.get_hint(name, None) for name in unknown), "")
        raise TypeError(f"The arguments do not fit {func.__name__}(): {error}.{hint}") from None


def _is_context_decorator(wrapper: Any) -> bool:
    """Return whether `wrapper` comes from a decorator such as `transaction.atomic`."""
    return getattr(wrapper, "__code__", None) in ContextDecorator.__call__.__code__.co_consts


def dump_reference(task: AnyTask) -> dict[str, Any]:
    """Return what `load_reference` needs: the name, route and per-call options of `task`."""
    reference = {"name": get_task_name(task), **{key: getattr(task, key) for key in ROUTE_FIELDS}}
    return reference | {"options": options} if (options := dump_overrides(task)) else reference


def load_reference(reference: Mapping[str, Any]) -> AnyTask:
    """Return the task that `dump_reference` was given. Raises UnknownTask."""
    task = copy_with_fields(
        resolve_task(reference["name"]), **{key: reference[key] for key in ROUTE_FIELDS}
    )
    return apply_overrides(task, options) if (options := reference.get("options")) else task


def dump_overrides(task: AnyTask) -> str | None:
    """Return the per-call options as JSON. Of a function, only the name is kept."""

    def encode(value: Any) -> Any:
        if isinstance(value, Task):
            return dump_reference(value)
        return getattr(value, "__qualname__", type(value).__qualname__)

    overrides = getattr(task, "overrides", None)
    return json.dumps(overrides, default=encode, sort_keys=True) if overrides else None


def apply_overrides(task: AnyTask, options: str | None) -> AnyTask:
    """Return `task` with the options from `dump_overrides`. Raises UnknownTask."""
    overrides = json.loads(options or "{}")
    if overrides.get("rate_limit"):
        overrides["rate_limit"] = parsing.Rate(*overrides["rate_limit"])
    if isinstance(overrides.get("on_failure"), dict):
        overrides["on_failure"] = load_reference(overrides["on_failure"])
    return declarations.extend_task(task, overrides=overrides)


def require_storable(task: AnyTask, location: str) -> None:
    """Raise InvalidOption if `task` has per-call options that a reference would lose."""
    if task.run_after is not None:
        raise InvalidOption(f"{location}: its task cannot have a run_after.")
    for option, value in getattr(task, "overrides", {}).items():
        if isinstance(value, Task):
            require_storable(value, location)
        elif callable(value):
            problem = f"a {option} function cannot be stored; set it with @options"
            raise InvalidOption(f"{location}: {problem}.")


@cache
def discover_tasks() -> None:
    """Import each app's `tasks` module and TASK_MODULES, once."""
    autodiscover_modules("tasks")
    for module in conf.get_config().task_modules:
        import_module(module)


def get_all_tasks() -> dict[str, AnyTask]:
    """Return all registered tasks by stored name."""
    discover_tasks()
    return dict(_tasks)


def resolve_task(name: str) -> AnyTask:
    """Return the task with this name, alias or import path, importing its module if allowed.

    Raises UnknownTask.
    """
    discover_tasks()
    if found := _find_registered(name):
        return found
    parts = (MOVED_PATHS.get(name) or declarations.declared_names.get(name, name)).split(".")
    import_error = None
    # The path of a static method has classes between its module and its name.
    for length in range(len(parts) - 1, 0, -1):
        module = ".".join(parts[:length])
        try:
            if _may_import(module):
                import_module(module)
        except Exception as error:
            import_error = import_error or error
        if module in sys.modules:
            # A task that is declared for another backend has not been registered.
            if found := _find_registered(name) or _find_member(module, parts[length:]):
                return found
            break
    if import_error:
        message = f"The module of task {name!r} cannot be imported: {import_error!r}"
        raise UnknownTask(message) from import_error
    raise UnknownTask(f"No task is named {name!r}.")


def _find_registered(name: str) -> AnyTask | None:
    """Return the task with this name, else the only one with this alias or import path."""
    if name in _tasks:
        return _tasks[name]
    matches = [
        task
        for task in list(_tasks.values())
        if name
        in (task.module_path, *(declarations.get_declared_options(task.func).get("aliases") or ()))
    ]
    return matches[0] if len(matches) == 1 else None


def _find_member(module: str, attributes: Sequence[str]) -> AnyTask | None:
    member: Any = sys.modules[module]
    for attribute in attributes:
        member = getattr(member, "__dict__", {}).get(attribute)
    member = member.__func__ if isinstance(member, staticmethod) else member
    return member if isinstance(member, Task) else None


def resolve_or_placeholder(name: str) -> AnyTask:
    """Return the task, or a placeholder with its name, so that old results stay readable."""
    try:
        return resolve_task(name)
    except UnknownTask:

        def missing(*args: Any, **kwargs: Any) -> None:
            raise UnknownTask(f"No task is named {name!r}.")

        missing.__module__, _, missing.__name__ = name.rpartition(".")
        missing.__qualname__ = missing.__name__
        placeholder = object.__new__(Task)
        for entry in fields(Task):
            object.__setattr__(placeholder, entry.name, entry.default)
        object.__setattr__(placeholder, "func", missing)
        return placeholder


def copy_with_fields(task: AnyTask, **values: Any) -> AnyTask:
    """Like `task.using()`, but without validation: a row's queue may no longer be in TASKS."""
    if all(getattr(task, key) == value for key, value in values.items()):
        return task
    copy = object.__new__(type(task))
    for entry in fields(task):
        object.__setattr__(copy, entry.name, values.get(entry.name, getattr(task, entry.name)))
    return copy


def require_importable(task: AnyTask) -> None:
    """Raise InvalidTask if workers cannot import the module of `task`."""
    module = task.func.__module__
    if module in ("__main__", "__mp_main__"):
        raise InvalidTask(
            f"Task {task.name!r} is defined in __main__, which workers cannot import. "
            "Move it to a module, such as an app's tasks.py."
        )
    if not _may_import(module):
        raise InvalidTask(
            f"Workers would not find {task.module_path}: {module!r} is outside the project's apps. "
            "Add it to DJANGO_RAY['TASK_MODULES']."
        )


def _may_import(module: str) -> bool:
    parts = module.split(".")
    if not all(part.isidentifier() and part != "__main__" for part in parts):
        return False
    return parts[-1] == "tasks" or f"{module}.".startswith(_get_allowed_packages())


@cache
def _get_allowed_packages() -> tuple[str, ...]:
    project = conf.get_settings_module().partition(".")[0]
    installed = (app.name for app in apps.get_app_configs())
    return tuple(f"{name}." for name in (project, *installed, *conf.get_config().task_modules))


conf.register_cache_reset(discover_tasks.cache_clear)
conf.register_cache_reset(_get_allowed_packages.cache_clear)
