"""OpenTelemetry support: a built-in TASK_MIDDLEWARE layer enabled by the OTEL_* variables."""

from django_ray.conf.opentelemetry import get_middleware_paths


def configure() -> None:
    """Set up the exporters now, before the first request, instead of at the first enqueue."""
    if get_middleware_paths():
        from django_ray.tracing import providers

        providers.install_providers()
