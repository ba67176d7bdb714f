"""Task middleware that records a span for each attempt, in the trace of the enqueuing code."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import metrics, propagate, trace
from opentelemetry.context import attach, detach
from opentelemetry.trace import Span, SpanKind, StatusCode

from django_ray import __version__
from django_ray.exceptions import Interrupted, Retry
from django_ray.redaction import errors
from django_ray.runtime import runner_signals
from django_ray.runtime.context import CurrentTask, active_attempt
from django_ray.states import Ending, StopReason
from django_ray.tracing import providers

SYSTEM_ATTRIBUTES = {"messaging.system": "django_ray"}
# The SDK's default bounds suit milliseconds. These match the Prometheus histogram.
HISTOGRAM_BOUNDS = [4**power / 1000 for power in range(12)]
ENDING_BY_STOP_REASON: dict[str, str] = {
    StopReason.TIMEOUT: Ending.TIMED_OUT,
    StopReason.USER: Ending.CANCELLED,
    StopReason.SHUTDOWN: Ending.INTERRUPTED,
}


class Tracing:
    """Propagates the trace context to tasks, and records a span and a duration for each attempt."""

    def __init__(self) -> None:
        providers.install_providers()
        runner_signals.runner_idle.connect(providers.request_flush)
        self.tracer = trace.get_tracer("django_ray", __version__)
        self.duration = metrics.get_meter("django_ray", __version__).create_histogram(
            "django_ray.attempt.duration",
            unit="s",
            description="Attempts' run time.",
            explicit_bucket_boundaries_advisory=HISTOGRAM_BOUNDS,
        )

    def capture(self) -> dict[str, str]:
        """Return the current trace context, to be stored with the task."""
        carrier: dict[str, str] = {}
        if trace.get_current_span().get_span_context().is_valid:
            propagate.inject(carrier)
        else:
            # Without a parent, each retry and each step would begin a trace of its own.
            with self.tracer.start_as_current_span(
                "enqueue", None, SpanKind.PRODUCER, SYSTEM_ATTRIBUTES
            ):
                propagate.inject(carrier)
        return carrier

    @contextmanager
    def around(self, ctx: CurrentTask, captured: dict[str, str]) -> Iterator[None]:
        """Run the attempt in a span that is a child of the `captured` context."""
        labels = {
            "django_ray.task": ctx.name or "",
            "messaging.destination.name": ctx.queue_name or "",
        }
        attributes: dict[str, str | int] = {
            "messaging.operation.type": "process",
            "messaging.message.id": ctx.id or "",
            "django_ray.attempt": ctx.attempt,
            **({"django_ray.run_id": ctx.run_id} if ctx.run_id else {}),
        }
        parent = propagate.extract(captured)
        span = self.tracer.start_span(
            ctx.name or "", parent, SpanKind.CONSUMER, SYSTEM_ATTRIBUTES | labels
        )
        span.set_attributes(attributes)
        token = attach(trace.set_span_in_context(span, parent))
        ending: str = Ending.SUCCEEDED
        start_time = time.perf_counter()
        try:
            yield
        except BaseException as error:
            if (ending := _classify_ending(error)) in (Ending.FAILED, Ending.TIMED_OUT):
                _record_error(span, error)
            raise
        finally:
            labels["django_ray.ending"] = ending
            self.duration.record(time.perf_counter() - start_time, labels)
            span.set_attribute("django_ray.ending", ending)
            span.end()
            detach(token)


def _classify_ending(error: BaseException) -> str:
    if isinstance(error, Retry):
        return Ending.SNOOZED
    attempt = active_attempt.get()
    if attempt and attempt.stop_reason and attempt.stop_acknowledged:
        return ENDING_BY_STOP_REASON[attempt.stop_reason]
    return Ending.INTERRUPTED if isinstance(error, Interrupted) else Ending.FAILED


def _record_error(span: Span, error: BaseException) -> None:
    """Add `error` to the span with the text stored in the task's row: truncated and redacted."""
    error_fields = errors.describe_error(error)
    span.set_status(StatusCode.ERROR, error_fields["error"])
    span.set_attribute("error.type", error_fields["error_class"])
    span.add_event(
        "exception",
        {
            "exception.type": error_fields["error_class"],
            "exception.message": error_fields["error"],
            "exception.stacktrace": error_fields["traceback"],
        },
    )
