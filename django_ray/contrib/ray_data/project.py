"""Access to the caller's Django project and database from Ray Data's worker processes."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import django
import ray
from django.apps import apps
from django.conf import settings
from django.db import connections
from django.db.models import QuerySet


class RemoteQuerySet:
    """A queryset that Ray can send to a process in which Django is not yet set up."""

    def __init__(self, queryset: QuerySet[Any], alias: str) -> None:
        # Pickling the queryset itself would fetch its rows, and unpickling a model needs Django.
        self._pickled_query = pickle.dumps(queryset.query)
        self._alias, self._database_name = alias, connections[alias].settings_dict["NAME"]
        # `settings.SETTINGS_MODULE` is None under override_settings.
        self._settings_module = settings.SETTINGS_MODULE or os.environ["DJANGO_SETTINGS_MODULE"]
        self._import_path = [os.path.abspath(path) for path in sys.path]

    @contextmanager
    def connect(self) -> Iterator[QuerySet[Any]]:
        """Set up Django if needed, yield the queryset, and close its connection afterwards."""
        if not apps.ready:
            sys.path += [path for path in self._import_path if path not in sys.path]
            os.environ["DJANGO_SETTINGS_MODULE"] = self._settings_module
            django.setup()
        connection = connections[self._alias]
        configured_name = connection.settings_dict["NAME"]
        # Under Django's test runner, the settings name the real database and not the caller's.
        connection.close()
        connection.settings_dict["NAME"] = self._database_name
        try:
            query = pickle.loads(self._pickled_query)
            queryset: QuerySet[Any] = QuerySet(query.model, using=self._alias)
            queryset.query = query
            yield queryset
        finally:
            connection.close()
            connection.settings_dict["NAME"] = configured_name


def require_ray(caller: str) -> None:
    """Raise RuntimeError where Ray Data would start a new Ray, which listens on the network."""
    if not (ray.is_initialized() or os.environ.get("RAY_ADDRESS")):
        raise RuntimeError(
            f"{caller} needs Ray. Call it in a task on a worker with Ray, or call ray.init() first."
        )
