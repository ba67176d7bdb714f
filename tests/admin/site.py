"""A project with a strict content security policy, and an admin site of its own."""

from django.contrib import admin
from django.http import HttpResponse
from django.urls import path

import django_ray.admin

POLICY = "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'self'"

ops = admin.AdminSite(name="ops")
django_ray.admin.register(ops)

urlpatterns = [
    path("admin/", admin.site.urls),
    path("ops/", ops.urls),
    path("favicon.ico", lambda request: HttpResponse(status=204)),
]


def strict_policy(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = POLICY
        return response

    return middleware
