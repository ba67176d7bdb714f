"""Querysets as Ray Datasets, and back. This needs the `data` extra."""

from importlib.util import find_spec

if not (find_spec("pyarrow") and find_spec("pandas")):
    raise ImportError(f"{__name__} needs Ray Data: pip install 'django-ray-tasks[data]'.")

from django_ray.contrib.ray_data.reading import read_queryset
from django_ray.contrib.ray_data.writing import write_queryset

__all__ = ["read_queryset", "write_queryset"]
