"""The admin pages. Views are imported on first request, so they do not slow process startup."""

from django.contrib import admin

from django_ray.admin.model_admins import MODEL_ADMINS

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    """Add the pages to a custom admin site. The default site has them already."""
    for model, model_admin in MODEL_ADMINS.items():
        site.register(model, model_admin)


register(admin.site)
