"""Loading of the Django project in a process on the cluster."""

import contextvars
import os
import runpy
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import version
from pathlib import Path
from typing import Any

import django

import django_ray
from django_ray.exceptions import WorkerError
from django_ray.executors import verification
from django_ray.supervision.protocol import BootConfig
from django_ray.utils import setter_watch

# Ray expands $NAME in env_vars and logs their values, so `load_project` sets them instead, except
# for these, which must be set before Python starts.
EARLY_VARIABLE_PREFIXES = (
    "LD_",
    "DYLD_",
    "PYTHON",
    "RAY_",
    "PATH",
    "CUDA_",
    "OMP_",
    "MKL_",
    "OPENBLAS_",
)
FORWARDED_VARIABLE_PREFIXES = ("DJANGO_RAY_", "DJANGO_CONFIGURATION", "OTEL_")
# Without it, a runner that reserved no GPU sees all of them.
DEFAULT_VARIABLES = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
# Alongside working_dir, these keys install the packages that the project needs.
INSTALLER_KEYS = ("pip", "uv", "conda")
# This module already depends on them, so they cannot be imported again.
LOADED_PACKAGES = {"django", "django_ray", "msgspec", "ray", *sys.stdlib_module_names}

# How this process was booted, for the Ray tasks that it starts.
current_boot_config: BootConfig | None = None
# The context variables as `django.setup()` left them.
setup_context: contextvars.Context | None = None


def get_versions() -> dict[str, str]:
    """Return this process's versions of django-ray-tasks, Django, Python and Ray."""
    return {
        "django_ray": django_ray.__version__,
        "django": django.__version__,
        "python": ".".join(map(str, sys.version_info[:3])),
        "ray": version("ray"),
    }


def build_boot_config(
    name: str | None, *, is_local: bool = False, is_public: bool = False
) -> tuple[dict[str, Any], BootConfig]:
    """Merge RUNTIME_ENV and RUNTIME_ENVS[`name`] into Ray's runtime_env and a BootConfig.

    `is_public` omits the worker's secrets, for a BootConfig that is stored on the cluster. Raises
    ValueError for an unknown `name`.
    """
    from django_ray import conf
    from django_ray.utils import parsing

    config = conf.get_config()
    if name and name not in config.runtime_envs:
        hint = parsing.format_suggestion(name, config.runtime_envs)
        raise ValueError(f"{name!r} is not in this worker's RUNTIME_ENVS.{hint}")
    base, named = config.runtime_env, config.runtime_envs[name] if name else {}
    configured = {**DEFAULT_VARIABLES, **base.get("env_vars", {}), **named.get("env_vars", {})}
    variables = {key: str(value) for key, value in configured.items()}
    early_variables = {
        key: value for key, value in variables.items() if key.startswith(EARLY_VARIABLE_PREFIXES)
    }
    environ = {
        "DJANGO_SETTINGS_MODULE": conf.get_settings_module(),
        **_get_forwarded_variables(is_public),
        **{key: value for key, value in variables.items() if key not in early_variables},
    }
    runtime_env = {**(named if name else base), "env_vars": early_variables}
    sys_path = [os.path.abspath(entry) for entry in sys.path] if is_local else []
    # Local runners can import the project already. A copy of working_dir would also duplicate its
    # SQLite file and media.
    if (working_directory := runtime_env.get("working_dir")) and os.path.abspath(
        working_directory
    ) in sys_path:
        skipped_keys = ("working_dir",) if name else ("working_dir", *INSTALLER_KEYS)
        runtime_env = {key: value for key, value in runtime_env.items() if key not in skipped_keys}
    boot = BootConfig(environ, sys_path, get_versions(), *verification.describe_project())
    boot.has_own_packages = bool(name) or not {*INSTALLER_KEYS, "py_modules"}.isdisjoint(
        runtime_env
    )
    uploaded_directory = runtime_env.get("working_dir") or (
        None if is_local else base.get("working_dir")
    )
    boot.script = _find_script(uploaded_directory)
    return runtime_env, boot


def load_project(boot: BootConfig, *, waits_for_database: bool = True) -> None:
    """Set up Django once, and verify that the project matches the worker's.

    Raises WorkerError, with a message for the operator.
    """
    global current_boot_config, setup_context
    if current_boot_config:
        return
    setter_watch.watch_setters()
    os.environ.update(boot.environ)
    _apply_import_path(boot)
    try:
        _run_script(boot.script)
        django.setup()
        setup_context = contextvars.copy_context()
        from django_ray import db
        from django_ray.runtime import output
        from django_ray.tasks import middleware, registry

        db.configure_worker_connections(boot.session_name)
        registry.discover_tasks()
        output.set_up_logging()
        # Importing middleware may be slow, and must not count against a task's timeout.
        middleware.get_layers()
    except (Exception, SystemExit) as error:
        raise WorkerError(
            f"The project cannot be loaded on the cluster: {type(error).__name__}: {error}. "
            "Install it there, or ship it with DJANGO_RAY['RUNTIME_ENV'] (working_dir, pip, "
            "env_vars)."
        ) from None
    verification.verify_project(boot, waits_for_database=waits_for_database)
    current_boot_config = boot


def _find_script(working_directory: str | None) -> str | None:
    """Return the path at which runners find the script, such as manage.py, that ran the worker."""
    script = Path(sys.argv[0]).absolute()
    # Any other script may do more than dispatch its arguments, so it must not run again.
    if sys.argv[1:2] != ["django_ray_worker"] or script.parent == Path(django.__path__[0]):
        return None
    if working_directory is None:
        return str(script)
    with suppress(ValueError):
        return str(script.relative_to(Path(working_directory).absolute()))
    return script.name


def _run_script(script: str | None) -> None:
    """Run the code that manage.py runs before any command, such as loading a .env file."""
    if not script or not os.path.isfile(script):
        return
    if (directory := os.path.dirname(os.path.realpath(script))) not in sys.path:
        sys.path.insert(0, directory)
    settings_module, arguments = os.environ["DJANGO_SETTINGS_MODULE"], sys.argv
    sys.argv = [script, "django_ray_setup", f"--settings={settings_module}"]
    try:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as error:
        if error.code:
            raise
    finally:
        sys.argv = arguments


def _apply_import_path(boot: BootConfig) -> None:
    if boot.has_own_packages or not boot.sys_path:
        sys.path.extend(entry for entry in boot.sys_path if entry not in sys.path)
        return
    sys.path[:] = dict.fromkeys([*boot.sys_path, *sys.path])
    # Ray has imported modules that the project's own may shadow.
    for name, module in [*sys.modules.items()]:
        if "." not in name and name not in LOADED_PACKAGES and getattr(module, "__file__", None):
            spec = PathFinder.find_spec(name, boot.sys_path)
            if spec and spec.origin and not name.startswith("_") and spec.origin != module.__file__:
                for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                    del sys.modules[loaded]


def _get_forwarded_variables(is_public: bool) -> dict[str, str]:
    from django_ray import conf

    secret_names = {
        conf.ENV_PREFIX + key
        for key, field in conf.SETTING_FIELDS.items()
        if field.metadata["secret"]
    }
    return {
        key: value
        for key, value in os.environ.items()
        if key.startswith(FORWARDED_VARIABLE_PREFIXES)
        and not (is_public and (key in secret_names or key.endswith("_HEADERS")))
    }
