"""HTTP endpoints: `metrics/` for Prometheus, and `health/` for load balancers."""

import logging
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.db import Error, connections
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from django_ray import conf, db
from django_ray.models import TaskExecution
from django_ray.redaction.errors import redact

logger = logging.getLogger("django_ray")

PROMETHEUS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def _configure_probe_view(view: Any) -> Any:
    """Exempt `view` from login redirects, caching and ATOMIC_REQUESTS, which connects too early."""
    view._non_atomic_requests = set(connections)
    return login_not_required(never_cache(require_safe(view)))


@_configure_probe_view
def metrics(request: HttpRequest) -> HttpResponse:
    """Serve Prometheus metrics to a request with METRICS_TOKEN or from a staff user."""
    if not (_has_token(request) or _is_staff(request)):
        return HttpResponse(
            "Present METRICS_TOKEN as a bearer token, or log in as staff.\n",
            "text/plain",
            status=401,
            headers={"WWW-Authenticate": "Bearer"},
        )
    from prometheus_client import generate_latest

    from django_ray.operations.prometheus import TaskCollector

    return HttpResponse(generate_latest(TaskCollector()), PROMETHEUS_CONTENT_TYPE)


@_configure_probe_view
def health(request: HttpRequest) -> HttpResponse:
    """Report whether this process can read the task table. It is public, so it gives no details."""
    try:
        db.run_with_reconnect(db.get_queryset(TaskExecution).filter(pk=0).exists)
    except Error as error:
        logger.error("The health check cannot read the task table: %s", redact(str(error)))
        return JsonResponse({"status": "unavailable"}, status=503)
    return JsonResponse({"status": "ok"})


def _has_token(request: HttpRequest) -> bool:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    token = conf.get_config().metrics_token
    return bool(
        token and scheme.lower() == "bearer" and constant_time_compare(credentials.strip(), token)
    )


def _is_staff(request: HttpRequest) -> bool:
    user = getattr(request, "user", None)
    return bool(user and user.is_active and getattr(user, "is_staff", False))
