"""The Django app configuration."""

from django.apps import AppConfig
from django.db.models.signals import post_migrate, pre_migrate


class DjangoRayConfig(AppConfig):
    """Registers system checks, the artifact type, error redaction and migration hooks."""

    name = "django_ray"
    verbose_name = "Ray tasks"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from django_ray import checks  # noqa: F401
        from django_ray.db import compression
        from django_ray.monitoring import sql_views
        from django_ray.redaction import log_records
        from django_ray.runtime import artifacts  # noqa: F401

        log_records.hide_secret_settings()
        log_records.mask_admin_mail()
        pre_migrate.connect(sql_views.drop_views, sender=self)
        post_migrate.connect(sql_views.create_views, sender=self)
        post_migrate.connect(compression.enable_lz4, sender=self)
