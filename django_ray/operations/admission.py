"""Inspect and reset admission control (the ADMISSION setting)."""

from dataclasses import dataclass

from django_ray import conf
from django_ray.operations.base import OperationResult, format_count, record_action
from django_ray.queue import admission


@dataclass(frozen=True)
class AdmissionStatus:
    """The state of admission control. The fields of a limit that is not set are None."""

    #: OFF, ALLOWING or SHEDDING.
    status: str
    admitted: int | None
    limit: int | None
    window: float | None
    #: Counted up to `max_backlog`.
    backlog: int | None
    max_backlog: int | None
    retry_after: float


def admission_status() -> AdmissionStatus:
    """Return the usage of each admission limit, and whether enqueues are rejected."""
    limits = conf.get_config().admission
    rate, max_backlog = limits.get("rate_limit"), limits.get("max_backlog")
    backlog = admission.count_backlog(max_backlog) if max_backlog else None
    retry_after = admission.get_retry_after(rate) if rate else 0
    if max_backlog and backlog == max_backlog:
        retry_after = max(retry_after, admission.BACKLOG_RETRY_AFTER_SECONDS)
    return AdmissionStatus(
        status="SHEDDING" if retry_after else "ALLOWING" if rate or max_backlog else "OFF",
        admitted=admission.count_admitted(rate) if rate else None,
        limit=rate.starts if rate else None,
        window=rate.seconds if rate else None,
        backlog=backlog,
        max_backlog=max_backlog,
        retry_after=retry_after,
    )


def reset_admission(*, by: str | None = None, note: str = "") -> OperationResult:
    """Clear the rate limit's window. A full backlog still rejects enqueues until it shrinks."""
    if not (rate := conf.get_config().admission.get("rate_limit")):
        return OperationResult(0, "ADMISSION has no rate_limit; nothing to reset")
    if not (count := admission.count_admitted(rate)):
        return OperationResult(0, "the admission window is empty; nothing to reset")
    admission.reset_admission()
    record_action("reset", "admission", by=by, note=note, count=count)
    return OperationResult(
        count, f"cleared {format_count(count, 'enqueue')} from the admission window"
    )
