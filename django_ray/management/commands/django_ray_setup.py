"""`manage.py django_ray_setup`: lets a runner set up Django through the project's manage.py."""

from typing import Any

from django.core.management.base import BaseCommand


class Command(BaseCommand):
    help = "Load the project and exit. Each runner passes this to manage.py as it starts."
    requires_system_checks: list[str] = []

    def handle(self, *args: Any, **options: Any) -> None:
        """Do nothing: Django is set up by now, which is all that a runner needs."""
