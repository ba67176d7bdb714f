"""Set up and flush OpenTelemetry providers, unless the project has configured its own."""

import logging
import threading
import time
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from django_ray.conf.opentelemetry import get_variable, is_signal_enabled
from django_ray.tracing.redaction import RedactingExporter

logger = logging.getLogger("django_ray")

PROTOCOLS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
# The minimum time between flushes of an idle runner, and the longest wait for a flush at exit.
FLUSH_INTERVAL_SECONDS, EXIT_FLUSH_TIMEOUT_SECONDS = 1.0, 2.0

_install_lock = threading.Lock()
_flush_requested = threading.Event()


def install_providers() -> None:
    """Install the trace and metric providers that the OTEL_* variables enable.

    An invalid variable is only logged, because it must not fail enqueues or tasks.
    """
    with _install_lock:
        for signal, set_up in (("TRACES", _set_up_traces), ("METRICS", _set_up_metrics)):
            try:
                if is_signal_enabled(signal):
                    set_up()
            except ValueError as error:
                logger.error("OpenTelemetry %s are not exported: %s", signal.lower(), error)


def request_flush(*, exiting: bool = False, **kwargs: Any) -> None:
    """Flush telemetry in a background thread, so that a slow collector does not delay tasks.

    Runners are terminated by SIGKILL, so they flush when they become idle. If `exiting`, wait up to
    EXIT_FLUSH_TIMEOUT_SECONDS.
    """
    if exiting:
        thread = threading.Thread(
            target=_flush_providers, name="django-ray-last-flush", daemon=True
        )
        thread.start()
        thread.join(EXIT_FLUSH_TIMEOUT_SECONDS)
    else:
        _start_flush_thread()
        _flush_requested.set()


@cache
def _start_flush_thread() -> None:
    def flush_on_request() -> None:
        while _flush_requested.wait():
            _flush_requested.clear()
            _flush_providers()
            time.sleep(FLUSH_INTERVAL_SECONDS)

    threading.Thread(target=flush_on_request, name="django-ray-flush", daemon=True).start()


def _flush_providers() -> None:
    for provider in (trace.get_tracer_provider(), metrics.get_meter_provider()):
        if isinstance(provider, TracerProvider | MeterProvider):
            try:
                provider.force_flush()
            except Exception as error:  # The SDK raises a plain Exception.
                logger.warning("OpenTelemetry could not flush: %s", error)


def _set_up_traces() -> None:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        provider = TracerProvider()
        for exporter in _load_exporters("TRACES"):
            provider.add_span_processor(BatchSpanProcessor(RedactingExporter(exporter)))
        trace.set_tracer_provider(provider)


def _set_up_metrics() -> None:
    if not isinstance(metrics.get_meter_provider(), MeterProvider):
        readers = [
            exporter
            if isinstance(exporter, MetricReader)
            else PeriodicExportingMetricReader(exporter)
            for exporter in _load_exporters("METRICS")
        ]
        metrics.set_meter_provider(MeterProvider(readers))


def _load_exporters(signal: str) -> list[Any]:
    installed = entry_points(group=f"opentelemetry_{signal.lower()}_exporter")
    names = (get_variable(f"OTEL_{signal}_EXPORTER") or "otlp").lower().replace(",", " ").split()
    names = [_get_otlp_exporter_name(signal) if name == "otlp" else name for name in names]
    for name in names:
        if name not in installed.names:
            raise ValueError(
                f"OTEL_{signal}_EXPORTER must be one of {sorted(installed.names)}, got {name!r}."
            )
    return [installed[name].load()() for name in names]


def _get_otlp_exporter_name(signal: str) -> str:
    signal_protocol = get_variable(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL")
    protocol = (signal_protocol or get_variable("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc").lower()
    if protocol not in PROTOCOLS:
        raise ValueError(f"The OTLP protocol must be one of {sorted(PROTOCOLS)}, got {protocol!r}.")
    return PROTOCOLS[protocol]
