"""Decoding of the values that parsing leaves encoded: model instances and registered types."""

from collections.abc import Iterator
from typing import Any

from django.db import Error as DatabaseError

from django_ray.exceptions import SoftTimeout, UndecodableValue
from django_ray.values import model_instances, registry
from django_ray.values.registry import EncodedValue


def restore_values(value: Any, *, is_strict: bool = True, fetch_instances: bool = True) -> Any:
    """Return a copy of `value` in which each EncodedValue is decoded.

    This runs SQL and project code. One that cannot be decoded raises UndecodableValue if
    `is_strict` and it is not optional, and otherwise stays encoded.
    """
    fetcher = model_instances.InstanceFetcher(_find_model_references(value))

    def restore_part(part: Any, is_required: bool) -> Any:
        kind = type(part)
        if kind is list or kind is tuple:
            return kind([restore_part(item, is_required) for item in part])
        if kind is dict:
            return {key: restore_part(item, is_required) for key, item in part.items()}
        if kind is not EncodedValue:
            return part
        try:
            if part.type_name != model_instances.TYPE_NAME:
                return _decode_registered(part.type_name, restore_part(part.data, True))
            if not fetch_instances:
                raise UndecodableValue("A model instance was not fetched.")
            return fetcher.get_instance(part.data)
        except UndecodableValue:
            if is_required and not part.is_optional:
                raise
            return EncodedValue(part.type_name, part.data)

    return restore_part(value, is_strict)


def _find_model_references(value: Any) -> Iterator[Any]:
    unvisited = [value]
    while unvisited:
        part = unvisited.pop()
        if type(part) in (list, tuple, dict):
            unvisited += part.values() if type(part) is dict else part
        elif type(part) is EncodedValue:
            if part.type_name == model_instances.TYPE_NAME:
                yield part.data
            else:
                unvisited.append(part.data)


def _decode_registered(name: str, data: Any) -> Any:
    value_type = registry.get_type(name)
    if value_type is None or value_type.decode is None:
        raise UndecodableValue(
            f"The type {name!r} is not registered in this process. Call register_type() in the "
            "module that defines the task, or in AppConfig.ready()."
        )
    try:
        return value_type.decode(data)
    except DatabaseError, SoftTimeout:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UndecodableValue(f"Decoding a value of type {name!r} raised {cause}") from error
