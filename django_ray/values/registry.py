"""The registry of value types, by class for encoding and by name for decoding."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from django_ray.exceptions import InvalidValue, get_class_path

# JSON encodes instances of these classes itself, as Django's own backends do.
_JSON_CLASSES = (str, int, float, bytes, type(None), Mapping, Sequence)
_NAME_PATTERN = re.compile(r"[\w.:-]{1,100}", re.ASCII)


class ValueType(NamedTuple):
    """The conversion of one type. `encode` raises InvalidValue with a clause about the value."""

    name: str
    #: An import path, so that declaring NumPy's types does not import NumPy.
    class_path: str
    encode: Callable[[Any], Any]
    #: None if `restore_values` decodes all values of the type together.
    decode: Callable[[Any], Any] | None
    #: `decode` runs neither SQL nor project code, so any process may call it while it parses JSON.
    is_pure: bool = True


@dataclass(eq=False, slots=True)
class EncodedValue:
    """A value in its stored form, because its row was not fetched or it could not be decoded.

    It compares equal to the value that it encodes, and a task that is passed it receives that
    value.
    """

    #: "model", another built-in name, or the `name` given to `register_type`.
    type_name: str
    #: The result of the type's `encode`.
    data: Any
    #: If it cannot be decoded, the task receives it encoded instead of failing.
    is_optional: bool = False

    def __eq__(self, other: object) -> bool:
        with suppress(InvalidValue):
            if encoded := encode_value(other):
                return self.type_name == encoded.type_name and bool(self.data == encoded.data)
        return False

    def __repr__(self) -> str:
        return f"EncodedValue({self.type_name!r}, {self.data!r})"


_types_by_name: dict[str, ValueType] = {}
_types_by_class_path: dict[str, ValueType] = {}


def register_type[T](
    cls: type[T], *, name: str, encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Let arguments, results, checkpoints and signals hold instances of `cls` and its subclasses.

    `encode` returns any storable value, and `decode` builds the instance from that value. `name` is
    stored with each value, so it must not change. Raises TypeError or ValueError.
    """
    if not isinstance(cls, type) or cls is object:
        raise TypeError(f"cls must be a class other than object, got {cls!r}.")
    if issubclass(cls, _JSON_CLASSES):
        raise TypeError(
            f"{cls.__qualname__} cannot be registered: it is text, a number, a mapping or a "
            "sequence, which is stored as plain JSON. Use a dataclass or a plain Enum."
        )
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
        raise ValueError(f"name must be 1 to 100 letters, digits or any of '_.:-', got {name!r}.")
    if not (callable(encode) and callable(decode)):
        raise TypeError(f"encode and decode must be functions, got {encode!r} and {decode!r}.")
    add_type(ValueType(name, get_class_path(cls), encode, decode, is_pure=False))


def add_type(value_type: ValueType) -> None:
    """Add `value_type`, or replace it if a module is reloaded. Raises ValueError for a conflict."""
    name, class_path = value_type.name, value_type.class_path
    for existing in (_types_by_name.get(name), _types_by_class_path.get(class_path)):
        if existing and (existing.name, existing.class_path) != (name, class_path):
            raise ValueError(
                f"Cannot register {class_path} as {name!r}: {existing.class_path} is registered "
                f"as {existing.name!r}."
            )
    _types_by_name[name] = _types_by_class_path[class_path] = value_type


def get_type(name: str) -> ValueType | None:
    """Return the type that is registered as `name`, or None."""
    return _types_by_name.get(name)


def encode_value(value: Any) -> EncodedValue | None:
    """Encode `value` as its nearest registered class, or return None. Raises InvalidValue."""
    if type(value) is EncodedValue:
        return value
    # Unlike type(), `__class__` is that of the object behind a proxy such as `request.user`.
    for cls in value.__class__.__mro__:
        if value_type := _types_by_class_path.get(get_class_path(cls)):
            try:
                return EncodedValue(value_type.name, value_type.encode(value))
            except InvalidValue:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise InvalidValue(f"whose encode function raised {cause}") from error
    return None
