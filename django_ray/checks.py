"""System checks, which report configuration errors before they fail at run time."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import filterfalse
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.utils.module_loading import import_string

from django_ray import conf, schedules
from django_ray.backends import list_ray_backends
from django_ray.conf import task_options
from django_ray.exceptions import InvalidOption, UnknownTask
from django_ray.tasks import declarations, middleware, registry
from django_ray.utils import parsing

MIN_SQLITE_VERSION = (3, 35)


@checks.register("django_ray")
def check_configuration(**kwargs: Any) -> list[checks.CheckMessage]:
    """Check DJANGO_RAY, TASKS and the database configuration."""
    config, problems = conf.load_config()
    problems += _check_references(config)
    # Resolving the defaults reads the settings, which must be valid by then.
    problems = problems or [*_check_task_defaults(config), *_check_early_schedules()]
    return [
        *(checks.Error(problem, id="django_ray.E002") for problem in problems),
        *(
            checks.Warning(f"QUEUE_LIMITS: {problem}", id="django_ray.W003")
            for problem in check_queue_names(config.queue_limits)
        ),
        *(() if problems else _check_key_isolation(config)),
        *_check_ignored_options(),
        *_check_database(),
    ]


def check_queue_names(names: Iterable[str]) -> Iterator[str]:
    """Yield a message for each of `names` that no backend declares. Empty QUEUES allow any name."""
    declared = [backend.queues for backend in list_ray_backends()]
    if declared and all(declared):
        known = set().union(*declared)
        for name in sorted(set(names) - known):
            hint = parsing.format_suggestion(name, known)
            yield f"No backend's QUEUES has {name!r}, so nothing can be enqueued on it.{hint}"


def _check_references(config: conf.Config) -> Iterator[str]:
    from django_ray.payloads import encryption

    for key, name, setting in [
        ("LISTEN_DATABASE", config.listen_database, "DATABASES"),
        ("PAYLOAD_STORAGE", config.payload_storage, "STORAGES"),
    ]:
        if name and name not in (known := getattr(settings, setting)):
            yield f"{key}: {name!r} is not in {setting}.{parsing.format_suggestion(name, known)}"
    if config.poll_interval > config.poll_max_interval:
        yield (
            f"POLL_INTERVAL ({config.poll_interval:g} s) must not be longer than "
            f"POLL_MAX_INTERVAL ({config.poll_max_interval:g} s)."
        )
    yield from encryption.check_keys(config)
    for path in config.task_middleware:
        try:
            middleware_class = import_string(path)
        except ImportError as error:
            yield f"TASK_MIDDLEWARE: {error}"
        else:
            if not isinstance(middleware_class, type):
                yield f"TASK_MIDDLEWARE: {path} is not a class."
            elif not hasattr(middleware_class, "capture") and not hasattr(
                middleware_class, "around"
            ):
                yield f"TASK_MIDDLEWARE: {path} has neither capture() nor around()."
    # Modules of tasks can be slow to import, and every management command runs these checks.
    for module in filterfalse(_module_exists, config.task_modules):
        yield f"TASK_MODULES: there is no module {module!r}."


def _module_exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False


def _check_task_defaults(config: conf.Config) -> Iterator[str]:
    """Yield the errors in TASK_DEFAULTS, which would otherwise fail every enqueue."""
    defaults = config.task_defaults
    # The other combinations may be completed by a task's own options.
    standalone_options = {
        key: defaults.get(key) for key in ("timeout", "soft_timeout", "runtime_env")
    }
    try:
        options = task_options.TaskOptions(**standalone_options)  # type: ignore[arg-type]
        declarations.validate_options(options, "TASK_DEFAULTS")
        if isinstance(handler := defaults.get("on_failure"), str):
            registry.resolve_task(handler)
    except InvalidOption as error:
        yield str(error)
    except UnknownTask as error:
        yield f"TASK_DEFAULTS: on_failure: {error}"


def _check_early_schedules() -> Iterator[str]:
    try:
        schedules.declare_pending()
    except InvalidOption as error:
        yield str(error)


def _check_key_isolation(config: conf.Config) -> Iterator[checks.CheckMessage]:
    for path in config.task_middleware:
        try:
            middleware.isolates_keys(path, import_string(path))
        except ImproperlyConfigured as error:
            # Only a project with such a class pays for importing its task modules.
            for name, task in registry.get_all_tasks().items():
                if declarations.merge_options(task.func, {}).unique_key is not None:
                    yield checks.Error(str(error), hint=f"See task {name}.", id="django_ray.E006")
                    break


def _check_ignored_options() -> Iterator[checks.CheckMessage]:
    for alias, entry in getattr(settings, "TASKS", {}).items():
        if entry.get("OPTIONS") and entry.get("BACKEND") == "django_ray.backends.RayTaskBackend":
            yield checks.Warning(
                f"TASKS[{alias!r}]['OPTIONS'] has no effect on RayTaskBackend.",
                hint="Its settings go in DJANGO_RAY.",
                id="django_ray.W002",
            )


def _check_database() -> Iterator[checks.CheckMessage]:
    aliases = {router.db_for_write(m) for m in apps.get_app_config("django_ray").get_models()}
    if len(aliases) > 1:
        yield checks.Error(
            f"A router spreads django_ray's tables over {sorted(aliases)}.",
            hint="Route the whole app to one database.",
            id="django_ray.E005",
        )
        return
    (alias,) = aliases
    connection: Any = connections[alias]
    if connection.vendor not in ("postgresql", "sqlite"):
        yield checks.Error(
            f"django_ray needs PostgreSQL or SQLite, but {alias!r} is {connection.display_name}.",
            hint="A database router can send django_ray to a database of its own.",
            id="django_ray.E004",
        )
    elif (
        connection.vendor == "sqlite"
        and connection.Database.sqlite_version_info < MIN_SQLITE_VERSION
    ):
        yield checks.Error("django_ray needs SQLite 3.35 or later.", id="django_ray.E004")
    if alias != DEFAULT_DB_ALIAS:
        yield checks.Warning(
            f"Tasks are stored in {alias!r}, so a rollback on 'default' does not undo an enqueue.",
            hint="Enqueue in transaction.on_commit(), and then silence this check.",
            id="django_ray.W001",
        )
