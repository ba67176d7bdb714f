"""List and validate the effective settings, and change them in the project's .env file."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import Error

from django_ray import conf
from django_ray.operations import health_checks
from django_ray.operations.base import OperationError, OperationResult
from django_ray.operations.work_checks import CheckResult
from django_ray.redaction.errors import MASK
from django_ray.utils import parsing

_PRINT_VARIABLE_SCRIPT = (
    "import json, os, sys; from importlib import import_module; import_module(sys.argv[1]);"
    "print(json.dumps(os.environ.get(sys.argv[2])))"
)


@dataclass(frozen=True)
class SettingInfo:
    """A setting's effective value and its source."""

    key: str
    value: Any
    #: "environment", "settings" or "default".
    source: str


def list_settings() -> list[SettingInfo]:
    """Return every setting's effective value, with secrets masked."""
    return [
        SettingInfo(
            key,
            _get_display_value(key, getattr(conf.get_config(), entry.name)),
            conf.get_source(key),
        )
        for key, entry in conf.SETTING_FIELDS.items()
    ]


def validate_settings() -> list[CheckResult]:
    """Check the settings and environment variable names, then the database if they are valid."""
    results = list(health_checks.check_settings())
    for name in sorted(os.environ):
        key = name.removeprefix(conf.ENV_PREFIX)
        # Kubernetes generates variables with this prefix, so report only likely misspellings.
        if (
            key != name
            and key not in conf.SETTING_FIELDS
            and (hint := parsing.format_suggestion(key, conf.SETTING_FIELDS))
        ):
            results.append(CheckResult("warning", "settings", f"{name} is ignored.", hint.strip()))
    if not health_checks.has_error(results):
        try:
            results += health_checks.check_database()
        except Error as error:
            results.append(health_checks.build_connection_error(error))
    return results


def set_setting(key: str, value: str, *, file: Path | None = None) -> OperationResult:
    """Validate one setting and write it to a .env file, leaving the other lines unchanged."""
    key = key.strip().upper().replace("-", "_").removeprefix(conf.ENV_PREFIX)
    if key not in conf.SETTING_FIELDS:
        raise OperationError(
            f"There is no setting {key!r}.{parsing.format_suggestion(key, conf.SETTING_FIELDS)}"
        )
    name, value = conf.ENV_PREFIX + key, value.strip()
    _validate_variable(name, value)
    path = (file or _find_env_file()).resolve()
    try:
        old_text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        new_text = _assign_variable(old_text, name, value)
        if new_text != old_text:
            _write_atomically(path, new_text)
    except OSError as error:
        raise OperationError(f"{path} cannot be changed: {error.strerror}.") from None
    except UnicodeError as error:
        raise OperationError(f"{path} is not UTF-8 text: {error}") from None
    verb = "was already" if new_text == old_text else "is now"
    message = f"{name}={_get_display_value(key, value)} {verb} in {path}"
    if not _is_loaded_by_settings(name, value):
        advice = (
            "the settings do not load this file, so have read_env() or your process manager do it"
        )
    elif os.environ.get(name) not in (None, value, _parse_env_file(old_text).get(name)):
        advice = "this shell's environment sets it too, and takes precedence"
    else:
        advice = "restart workers and web processes to apply it"
    return OperationResult(new_text != old_text, f"{message}; {advice}")


def _get_display_value(key: str, value: Any) -> Any:
    if value and conf.SETTING_FIELDS[key].metadata["secret"]:
        return MASK
    return _mask_credentials(value)


def _mask_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _mask_credentials(item) for name, item in value.items()}
    if isinstance(value, parsing.Rate):
        return str(value)
    if isinstance(value, str) and "://" in value:
        # A URL may contain a token in its userinfo or its query string.
        return re.sub(r"(?<=://)[^/]*(?=@)|(?<=\?).+", MASK, value)
    return value


def _validate_variable(name: str, value: str) -> None:
    """Validate `value` as a new process would. Raise OperationError for the first problem."""
    if not value.isprintable():
        raise OperationError(f"{name}: the value must be one line of printable text.")
    old_value, old_results = os.environ.get(name), set(health_checks.check_settings())
    os.environ[name] = value
    try:
        problems = [problem for problem in conf.load_config()[1] if problem.startswith(f"{name}:")]
        new_results = (
            result for result in health_checks.check_settings() if result not in old_results
        )
        problems += [result.message for result in new_results if result.level == "error"]
    finally:
        del os.environ[name]
        os.environ.update({} if old_value is None else {name: old_value})
    if problems:
        raise OperationError(problems[0])


def _find_env_file() -> Path:
    """Return the .env file nearest to the settings module, or else to the current directory."""
    base = Path(getattr(settings, "BASE_DIR", Path.cwd()))
    module = getattr(sys.modules.get(settings.SETTINGS_MODULE or ""), "__file__", None)
    settings_directories = [Path(module).parent] if module else []
    directories = [*settings_directories, base, Path.cwd(), *Path.cwd().parents]
    return next(
        (directory / ".env" for directory in directories if (directory / ".env").is_file()),
        base / ".env",
    )


def _assign_variable(text: str, name: str, value: str) -> str:
    quoted_value = _quote_value(value)
    # Every assignment is replaced: readers differ on whether the first or the last counts.
    assignment = re.compile(rf"(?<![^\r\n])[ \t]*(export[ \t]+)?{name}[ \t]*=[^\r\n]*")
    if assignment.search(text):
        return assignment.sub(
            lambda old: f"{'export ' if old[1] else ''}{name}={quoted_value}", text
        )
    newline = "\r\n" if "\r\n" in text else "\n"
    terminated_text = text if not text or text.endswith(("\r", "\n")) else text + newline
    return f"{terminated_text}{name}={quoted_value}{newline}"


def _quote_value(value: str) -> str:
    """Return `value` in a form that django-environ and python-dotenv both read back."""
    if re.fullmatch(r"[\w.,:/@+=-]*", value):
        return value
    return json.dumps(value, ensure_ascii=False) if {"'", "\\"} & {*value} else f"'{value}'"


def _parse_env_file(text: str) -> dict[str, str]:
    import environ

    variables: dict[str, str] = {}
    type("Env", (environ.Env,), {"ENVIRON": variables}).read_env(io.StringIO(text))  # type: ignore[attr-defined]
    return variables


def _write_atomically(path: Path, text: str) -> None:
    """Replace the file atomically, because it may hold the only copy of secrets."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_file = Path(directory, path.name)
        temporary_file.touch(0o600)
        temporary_file.write_bytes(text.encode())
        if path.exists():
            shutil.copymode(path, temporary_file)
            os.chown(temporary_file, path.stat().st_uid, path.stat().st_gid)
        temporary_file.replace(path)


def _is_loaded_by_settings(name: str, value: str) -> bool:
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    env.pop(name, None)
    module = conf.get_settings_module()
    command = [sys.executable, "-c", _PRINT_VARIABLE_SCRIPT, module, name]
    stdout = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    return stdout.rstrip().endswith(json.dumps(value))
