"""The OTEL_* environment variables, read without importing OpenTelemetry."""

import os


def is_signal_enabled(signal: str) -> bool:
    """Return whether `signal` (TRACES or METRICS) has an exporter or endpoint set.

    There is no default destination.
    """
    exporter = get_variable(f"OTEL_{signal}_EXPORTER").lower()
    if exporter == "none" or get_variable("OTEL_SDK_DISABLED").lower() == "true":
        return False
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    return bool(exporter) or any(map(get_variable, endpoints))


def get_variable(name: str) -> str:
    """Return the stripped value of environment variable `name`, or "" if it is unset."""
    return os.environ.get(name, "").strip()


TRACING_MIDDLEWARE = "django_ray.tracing.layer.Tracing"


def is_export_enabled() -> bool:
    """Return whether the environment enables the export of traces or metrics."""
    return is_signal_enabled("TRACES") or is_signal_enabled("METRICS")


def get_middleware_paths() -> tuple[str, ...]:
    """Return the paths of the task middleware that wraps the project's TASK_MIDDLEWARE."""
    if not is_export_enabled():
        return ()
    from importlib.metadata import distributions

    return (TRACING_MIDDLEWARE,) if any(distributions(name="opentelemetry-sdk")) else ()
