"""The types that a stored value can hold besides JSON's, and their conversion to and from JSON."""

from django_ray.values import arrays, model_instances, standard_types  # noqa: F401
from django_ray.values.registry import EncodedValue, register_type
from django_ray.values.restore import restore_values

__all__ = ["EncodedValue", "register_type", "restore_values"]
