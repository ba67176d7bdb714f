"""Settings, read once: from the environment, else from DJANGO_RAY, else the default."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from django_ray.conf import task_options
from django_ray.utils import parsing
from django_ray.utils.parsing import Parser, parse_keys

ENV_PREFIX = "DJANGO_RAY_"
_ENV_PARSERS: dict[str, Parser] = {"env_vars": parsing.parse_dict}


def _drop_unset(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _build_dict_parser(parse: Parser) -> Parser:
    def parse_entries(raw_value: Any) -> dict[str, Any]:
        for name in parsing.parse_dict(raw_value):
            parsing.parse_indexed_text(name)
        return _drop_unset(parse_keys(raw_value, dict.fromkeys(raw_value, parse)))

    return parse_entries


def _parse_queue_limit(raw_value: Any) -> dict[str, Any] | None:
    parsers: dict[str, Parser] = {
        "concurrency_limit": parsing.parse_count,
        "rate_limit": parsing.parse_rate,
    }
    return _drop_unset(parse_keys(raw_value, parsers)) or None


def _parse_admission(raw_value: Any) -> dict[str, Any]:
    return _drop_unset(
        parse_keys(
            raw_value, {"rate_limit": parsing.parse_rate, "max_backlog": parsing.parse_count}
        )
    )


def _parse_runtime_env(raw_value: Any) -> dict[str, Any]:
    """Check the part that django_ray reads. Ray validates the rest."""
    variables = parse_keys(
        {"env_vars": parsing.parse_dict(raw_value).get("env_vars")}, _ENV_PARSERS
    )
    return _drop_unset(raw_value | variables)


def _parse_slo_target(raw_value: Any) -> float:
    if not 0 < (target := float(raw_value)) < 1:
        raise ValueError(f"{raw_value!r} is not a fraction between 0 and 1, such as 0.999")
    return target


def _define_setting(default: Any, parse: Parser, *, secret: bool = False) -> Any:
    return field(
        default_factory=lambda: default,
        repr=not secret,
        metadata={"parse": parse, "secret": secret},
    )


@dataclass(frozen=True, slots=True)
class Config:
    """The parsed settings. Each field is a DJANGO_RAY key in lower case; durations are seconds."""

    cluster: str | None = _define_setting(None, parsing.parse_text)
    concurrency: int = _define_setting(10, parsing.parse_count)
    async_concurrency: int = _define_setting(500, parsing.parse_count)
    async_connections: int = _define_setting(20, parsing.parse_count)
    task_defaults: dict[str, Any] = _define_setting({}, task_options.parse_defaults)
    task_middleware: tuple[str, ...] = _define_setting((), parsing.parse_text_list)
    task_modules: tuple[str, ...] = _define_setting((), parsing.parse_text_list)
    lease: float = _define_setting(20.0, parsing.parse_positive_duration)
    shutdown_timeout: float = _define_setting(25.0, parsing.parse_duration)
    cancel_grace: float = _define_setting(3.0, parsing.parse_duration)
    runner_idle_timeout: float = _define_setting(60.0, parsing.parse_duration)
    unknown_task_timeout: float = _define_setting(900.0, parsing.parse_duration)
    job_start_timeout: float = _define_setting(900.0, parsing.parse_positive_duration)
    poll_interval: float = _define_setting(0.1, parsing.parse_positive_duration)
    poll_max_interval: float = _define_setting(0.5, parsing.parse_positive_duration)
    notify: bool = _define_setting(True, parsing.parse_bool)
    listen_database: str | None = _define_setting(None, parsing.parse_text)
    runtime_env: dict[str, Any] = _define_setting({}, _parse_runtime_env, secret=True)
    runtime_envs: dict[str, dict[str, Any]] = _define_setting(
        {}, _build_dict_parser(_parse_runtime_env), secret=True
    )
    max_inline_bytes: int = _define_setting(256 * 2**10, parsing.parse_byte_size)
    max_payload_bytes: int = _define_setting(100 * 2**20, parsing.parse_byte_size)
    payload_storage: str | None = _define_setting(None, parsing.parse_text)
    artifact_cache_directory: str | None = _define_setting(None, parsing.parse_text)
    artifact_cache_bytes: int = _define_setting(10 * 2**30, parsing.parse_byte_size)
    encryption_keys: tuple[str, ...] = _define_setting((), parsing.parse_text_list, secret=True)
    queue_limits: dict[str, dict[str, Any]] = _define_setting(
        {}, _build_dict_parser(_parse_queue_limit)
    )
    admission: dict[str, Any] = _define_setting({}, _parse_admission)
    retention: float | None = _define_setting(None, parsing.parse_duration_with_unit)
    progress_retention: float = _define_setting(7 * 86400.0, parsing.parse_duration_with_unit)
    slo_target: float = _define_setting(0.999, _parse_slo_target)
    metrics_token: str | None = _define_setting(None, parsing.parse_text, secret=True)


SETTING_FIELDS = {entry.name.upper(): entry for entry in fields(Config)}


def get_source(key: str) -> str:
    """Return the source of setting `key`: "environment", "settings" or "default"."""
    if os.environ.get(ENV_PREFIX + key, "").strip():
        return "environment"
    return "default" if _get_declared_settings().get(key) is None else "settings"


def load_config() -> tuple[Config, list[str]]:
    """Return the valid settings, and an error message for each invalid one."""
    if not isinstance(_get_declared_settings(), dict):
        return Config(), ["DJANGO_RAY must be a dict."]
    problems = [
        f"DJANGO_RAY has an unknown key {key!r}.{parsing.format_suggestion(key, SETTING_FIELDS)}"
        for key in _get_declared_settings()
        if key not in SETTING_FIELDS
    ]
    values = {}
    for key, entry in SETTING_FIELDS.items():
        if (source := get_source(key)) == "default":
            continue
        try:
            raw_value = (
                _read_environment(key) if source == "environment" else _get_declared_settings()[key]
            )
            values[entry.name] = entry.metadata["parse"](raw_value)
        except (TypeError, ValueError) as error:
            setting_name = ENV_PREFIX + key if source == "environment" else f"DJANGO_RAY[{key!r}]"
            is_secret_text = entry.metadata["parse"] in (
                parsing.parse_text,
                parsing.parse_text_list,
            )
            hide = entry.metadata["secret"] and is_secret_text
            problems.append(f"{setting_name}: {'it must be printable text' if hide else error}")
    return Config(**values), problems


@cache
def get_config() -> Config:
    """Return the cached settings. Raises ImproperlyConfigured if any is invalid."""
    loaded, problems = load_config()
    if problems:
        raise ImproperlyConfigured("\n".join(problems))
    return loaded


def get_settings_module() -> str:
    """Return the import path of the project's settings module."""
    # `settings.SETTINGS_MODULE` is None under override_settings.
    return settings.SETTINGS_MODULE or os.environ.get("DJANGO_SETTINGS_MODULE", "")


def _get_declared_settings() -> Any:
    return getattr(settings, "DJANGO_RAY", {})


def _read_environment(key: str) -> Any:
    import environ

    # Not Env()(name), which would read a secret that starts with $ as another variable's name.
    casts: dict[type, Any] = {dict: json.loads, tuple: list}
    cast = casts.get(type(getattr(Config(), key.lower())), str)
    try:
        return environ.Env.parse_value(os.environ[ENV_PREFIX + key], cast)
    except json.JSONDecodeError as error:
        raise ValueError(f'it must be JSON, such as {{"key": "value"}} ({error})') from None


_cache_resets: list[Callable[[], None]] = [get_config.cache_clear]


def register_cache_reset(reset: Callable[[], None]) -> None:
    """Call `reset` whenever a test overrides settings, to clear a cache derived from them."""
    _cache_resets.append(reset)


@receiver(setting_changed)
def _reset_caches(**kwargs: Any) -> None:
    for reset in _cache_resets:
        reset()
