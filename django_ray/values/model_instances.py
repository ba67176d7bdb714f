"""Saved model instances, stored as their label and primary key."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import connections, router
from django.db.models import CompositePrimaryKey, Model

from django_ray import conf
from django_ray.exceptions import InvalidValue, UndecodableValue, get_class_path
from django_ray.values.registry import ValueType, add_type

TYPE_NAME = "model"


class InstanceFetcher:
    """Fetches the instances that `references` encode, with one query for each model."""

    def __init__(self, references: Iterable[Any]) -> None:
        self._keys: dict[tuple[type[Model], str], set[Any]] = defaultdict(set)
        self._instances: dict[tuple[type[Model], str], dict[Any, Model]] = {}
        for reference in references:
            try:
                model, alias, pk = _parse_reference(reference)
            except UndecodableValue:
                # `get_instance` raises it again, for that value only.
                continue
            self._keys[model, alias].add(pk)

    def get_instance(self, reference: Any) -> Model:
        """Return the instance that `reference` encodes. Raises UndecodableValue."""
        model, alias, pk = _parse_reference(reference)
        if (model, alias) not in self._instances:
            # The base manager, as in `refresh_from_db`: a default manager may hide the row.
            rows = model._base_manager.using(alias)
            self._instances[model, alias] = rows.in_bulk(self._keys[model, alias])
        if pk not in self._instances[model, alias]:
            # Errors are logged unencrypted.
            key_text = "" if conf.get_config().encryption_keys else f" with pk={pk!r}"
            raise UndecodableValue(
                f"The {model._meta.label}{key_text} does not exist: "
                "its row was deleted or never committed. To handle that in the task, "
                "pass the primary key instead."
            )
        return self._instances[model, alias][pk]


def _encode_instance(instance: Model) -> dict[str, Any]:
    if instance._state.adding or instance.pk is None:
        raise InvalidValue("that is unsaved or deleted. Call save() first, or pass its fields.")
    model = instance.__class__
    reference = {"model": model._meta.label, "pk": _normalize_key(model, instance.pk)}
    # The same primary key is another row in the database that the routers would choose.
    if (alias := router.db_for_write(model, instance=instance)) != router.db_for_write(model):
        reference["database"] = alias
    return reference


def _parse_reference(reference: Any) -> tuple[type[Model], str, Any]:
    try:
        model = apps.get_model(reference["model"])
        # A replica may not have a row that was committed with the task.
        alias = reference.get("database") or router.db_for_write(model)
        pk = _normalize_key(model, reference["pk"])
    except (LookupError, TypeError, ValueError, ValidationError) as error:
        raise UndecodableValue(f"A model instance cannot be fetched: {error}") from None
    if alias not in connections:
        raise UndecodableValue(f"A {model._meta.label} is in {alias!r}, which is not in DATABASES.")
    return model, alias, tuple(pk) if isinstance(pk, list) else pk


def _normalize_key(model: type[Model], pk: Any) -> Any:
    """Return `pk` with the type that the database returns, and a composite key as a list."""
    field = model._meta.pk
    if isinstance(field, CompositePrimaryKey):
        parts: Iterable[Any] = field.fields
        return [part.to_python(value) for part, value in zip(parts, pk, strict=True)]
    return field.to_python(pk)


add_type(ValueType(TYPE_NAME, get_class_path(Model), _encode_instance, None, is_pure=False))
