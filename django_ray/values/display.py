"""Short descriptions of typed values for operators. Nothing is fetched."""

import reprlib
from typing import Any

from django.db.models import Model

from django_ray.values import arrays, model_instances
from django_ray.values.registry import EncodedValue, encode_value

_MAX_SHOWN_ITEMS = 6
_format_data = reprlib.Repr(maxstring=200, maxother=200, maxdict=20, maxlist=20).repr


def has_ambiguous_text(value: Any) -> bool:
    """Return whether `value` holds a model instance or an array, whose text others may share."""
    if isinstance(value, list | tuple):
        return any(map(has_ambiguous_text, value))
    return isinstance(value, Model) or arrays.is_array(value)


def describe_value(value: Any) -> str:
    """Describe a value that JSON has no type for, as in "<decimal 1.50>"."""
    if arrays.is_array(value):
        items = [*map(str, value.flat[:_MAX_SHOWN_ITEMS])]
        items += ["..."] * (value.size > _MAX_SHOWN_ITEMS)
        return f"<ndarray {value.dtype} {value.shape} [{', '.join(items)}]>"
    if type(value) is not EncodedValue:
        encoded = encode_value(value)
        return f"<{encoded.type_name} {value}>" if encoded else str(value)
    match value:
        case EncodedValue(model_instances.TYPE_NAME, {"model": label, "pk": pk}):
            return f"<{label} pk={pk}>"
    return f"<{value.type_name} {_format_data(value.data)}>"


def describe_typed_parts(value: Any) -> Any:
    """Return a copy of a decoded value, with a description in place of each typed part."""
    if isinstance(value, list):
        return [*map(describe_typed_parts, value)]
    if isinstance(value, dict):
        return {key: describe_typed_parts(item) for key, item in value.items()}
    return (
        value if value is None or type(value) in (str, int, float, bool) else describe_value(value)
    )
