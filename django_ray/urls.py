"""URL patterns of the metrics and health endpoints."""

from django.urls import path

from django_ray import views

app_name = "django_ray"
urlpatterns = [
    path("metrics/", views.metrics, name="metrics"),
    path("health/", views.health, name="health"),
]
