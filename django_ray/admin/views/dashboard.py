"""The dashboard page and the data of its charts."""

from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from django_ray import operations
from django_ray.admin.views.base import SLOW_REFRESH_SECONDS, AdminView
from django_ray.admin.views.workers import attach_counts
from django_ray.operations import metrics
from django_ray.utils import clock

WINDOWS = ("15m", "1h", "6h", "24h", "7d")
# The last point is omitted until it is this old, because a rate over less time is too noisy.
MIN_POINT_AGE_SECONDS = 10
LEVEL_ORDER = ("error", "warning", "ok")


class DashboardView(AdminView):
    """Shows statistics and charts for `?window=`, with queues, workers and health checks."""

    def get(self, request: HttpRequest) -> HttpResponse:
        window = request.GET.get("window", "")
        window = window if window in WINDOWS else "1h"
        workers = operations.list_workers()
        queues = operations.list_queues(workers)
        check_results = operations.run_health_checks(thorough=False, workers=workers, queues=queues)
        return self.render(
            "dashboard",
            refresh=SLOW_REFRESH_SECONDS,
            window=window,
            windows=WINDOWS,
            stats=operations.stats(workers, queues),
            activity=operations.activity(window),
            charts=_build_charts(operations.series(window)),
            slo=operations.slo_status(),
            queues=queues,
            workers=attach_counts(workers),
            clusters=operations.list_clusters(workers),
            check_results=sorted(
                check_results, key=lambda check_result: LEVEL_ORDER.index(check_result.level)
            ),
        )


def _build_charts(points: list[metrics.SeriesPoint]) -> dict[str, Any]:
    """Return the JSON that charts.js draws."""
    if clock.now() - clock.to_seconds(points[-1].start) < MIN_POINT_AGE_SECONDS:
        points = points[:-1]

    def build_series(
        label: str, status_class: str, get_value: Callable[[metrics.Activity], Any]
    ) -> dict[str, Any]:
        values = [get_value(point.activity) for point in points]
        return {"label": label, "status_class": status_class, "values": values}

    return {
        "timezone": str(timezone.get_current_timezone()),
        "times": [clock.to_seconds(point.start) for point in points],
        "charts": {
            "throughput": {
                "unit": "count",
                "series": [
                    build_series("Succeeded", "good", lambda a: _to_per_minute(a.succeeded, a))
                ],
            },
            "failures": {
                "unit": "count",
                "series": [
                    build_series("Attempts", "wait", lambda a: _to_per_minute(a.failed, a)),
                    build_series("For good", "bad", lambda a: _to_per_minute(a.dead_letters, a)),
                ],
            },
            "latency": {
                "unit": "seconds",
                "series": [
                    build_series("Wait", "held", lambda a: a.mean_wait),
                    build_series("Run, p95", "busy", lambda a: a.p95),
                ],
            },
        },
    }


def _to_per_minute(count: int, activity: metrics.Activity) -> float:
    # Derived from `per_second`, which accounts for the last point's incomplete interval.
    return 60 * activity.per_second * count / (activity.attempts or 1)
