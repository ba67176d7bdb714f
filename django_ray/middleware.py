"""HTTP middleware for the ADMISSION setting."""

import math

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.deprecation import MiddlewareMixin

from django_ray.exceptions import AdmissionRejected


class AdmissionMiddleware(MiddlewareMixin):
    """Respond with 429 and Retry-After when a view raises AdmissionRejected."""

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        if not isinstance(exception, AdmissionRejected):
            return None
        seconds = max(1, math.ceil(exception.retry_after))
        # The exception's message names settings, which the client must not see.
        body = {"detail": "Too many requests. Try again later.", "retry_after": seconds}
        return JsonResponse(body, status=429, headers={"Retry-After": str(seconds)})
