from django.contrib import admin
from django.urls import include, path

from example_project.texts import views

urlpatterns = [
    path("", views.home, name="home"),
    path("texts/<uuid:pk>/", views.document, name="document"),
    path("ray/", include("django_ray.urls")),
    path("admin/", admin.site.urls),
]
