"""Users' values as ASCII JSON, which keeps NUL, NaN and lone surrogates on every database.

A value that JSON has no type for is the object `{<tab>"$type":"uuid","value":"..."}`. Each one is
marked separately, so encoded texts can be concatenated.
"""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from functools import partial
from io import IOBase
from itertools import chain
from typing import Any

from django.core.files import File
from django.db.models import QuerySet
from django.utils.functional import Promise

from django_ray import conf
from django_ray.exceptions import InvalidValue, PayloadTooLarge
from django_ray.payloads import markers
from django_ray.values import EncodedValue, arrays, registry, restore_values

# Deeper values might be written here and then overflow the stack of the process that reads them.
MAX_DEPTH = 200
_SCALARS = (str, int, float, type(None))
# A value this little over the limit is still encoded, so that the caller can report its size.
_SIZE_MARGIN_BYTES = 4 * 2**20
# Containers of this size are measured once, however often a value refers to them.
_MEMOIZED_BYTES = 1000
_encode_string = json.encoder.encode_basestring_ascii
# Only a key that JSON has turned into text can collide with another, as 1 does with "1".
_CONVERTED_KEY = re.compile(r'"(?:[-0-9][-+.e0-9]*|true|false|null|NaN|-?Infinity)":')
_scan_value = json.JSONDecoder().scan_once  # type: ignore[attr-defined]

TOO_LARGE_HINT = "Pass save_artifact(data), or store the data elsewhere and pass its name."


def _coerce_value(value: Any) -> Any:
    """Accept what Django's own backends accept."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError


def _convert_value(buffers: list[bytes | bytearray], value: Any) -> Any:
    """Return the JSON object for a typed value, or else do as `_coerce_value` does."""
    if type(value) is arrays.ArrayBytes:
        buffers.append(value.content)
        return markers.BINARY_KEY
    if isinstance(value, bytes | Mapping | Sequence):
        return _coerce_value(value)
    if (encoded := registry.encode_value(value)) is None:
        raise TypeError
    # Only now is it known what a registered `encode` returns. An array is already measured.
    if not arrays.is_array(value):
        _measure_items((encoded.data,), conf.get_config().max_payload_bytes, 0, {})
    converted = {markers.TYPE_KEY: encoded.type_name, "value": encoded.data}
    return converted | {"optional": True} if encoded.is_optional else converted


def _encode(value: Any, convert: Callable[[Any], Any], sort_keys: bool = False) -> str:
    """Encode like `json.dumps`, without its setup, which takes longer than most values do."""
    encoder = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
        {}, convert, _encode_string, None, ":", ",", sort_keys, False, True
    )
    return "".join(encoder(value, 0))


def _decode_object(
    buffers: list[bytearray], deferred: list[EncodedValue], decode_pure: bool, item: dict[str, Any]
) -> Any:
    if markers.BINARY_KEY in item:
        return arrays.ArrayBytes(buffers[item[markers.BINARY_KEY]])
    if markers.TYPE_KEY not in item:
        return item
    encoded = EncodedValue(str(item[markers.TYPE_KEY]), item.get("value"), "optional" in item)
    value_type = registry.get_type(encoded.type_name)
    if decode_pure and value_type and value_type.is_pure and value_type.decode:
        # This process may lack NumPy or a time zone. `restore_values` reports the error.
        with suppress(Exception):
            return value_type.decode(encoded.data)
    deferred.append(encoded)
    return encoded


def has_types(text: str) -> bool:
    """Return whether `text` may hold a value that is not plain JSON."""
    return "\t" in text


def loads(text: str, deferred: list[EncodedValue] | None = None, decode_pure: bool = True) -> Any:
    """Decode text that `dumps` or `dumps_call` produced, without running SQL or project code.

    A model instance or a registered type stays an EncodedValue, which is also appended to
    `deferred`, and which `dumps` encodes unchanged. Without `decode_pure`, every typed value does.
    """
    if "\t" in text:
        text, buffers = markers.extract_markers(text)
        hook = partial(_decode_object, buffers, [] if deferred is None else deferred, decode_pure)
        return json.loads(text, object_hook=hook)
    try:
        return _scan_value(text, 0)[0]
    except StopIteration as error:
        raise json.JSONDecodeError("Expecting value", text, error.value) from None


def restore(text: str, *, is_strict: bool = True, fetch_instances: bool = True) -> Any:
    """Decode `text` for application code. See `restore_values` for the options and errors."""
    deferred: list[EncodedValue] = []
    value = loads(text, deferred)
    if not deferred:
        return value
    return restore_values(value, is_strict=is_strict, fetch_instances=fetch_instances)


def dumps(value: Any, what: str, allow_types: bool = True) -> str:
    """Encode `value` as JSON. Raises InvalidValue or PayloadTooLarge.

    `what` names the value in the error, such as "the result".
    """
    if value is None:
        return "null"
    # Counts and primary keys are the most common results, and need none of the checks.
    if type(value) is int and value.bit_length() < 64:
        return str(value)
    return _dumps(value, {what: value}, (value,), 0, allow_types)


def dumps_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Encode a call as the JSON `[args, kwargs]`. Raises InvalidValue or PayloadTooLarge."""
    parts = {"args": args, "kwargs": kwargs}
    return _dumps((args, kwargs), parts, (*args, *kwargs.values()), 2, True)


def dumps_canonical(value: Any) -> str:
    """Encode a result of `loads` with sorted keys, so that equal values give the same text."""
    buffers: list[bytes | bytearray] = []
    text = _encode(value, partial(_convert_value, buffers), sort_keys=True)
    return markers.insert_markers(text, buffers)


def _dumps(
    value: Any, parts: dict[str, Any], items: Iterable[Any], depth: int, allow_types: bool
) -> str:
    """`items` are the members of `value` at `depth`. They are measured before any is encoded."""
    limit = conf.get_config().max_payload_bytes
    buffers: list[bytes | bytearray] | None = None
    try:
        _measure_items(items, limit + _SIZE_MARGIN_BYTES, depth, {})
        try:
            text = _encode(value, _coerce_value)
        except TypeError:
            # A second pass, so that plain JSON pays nothing for types.
            if not allow_types:
                raise
            buffers = []
            text = _encode(value, partial(_convert_value, buffers))
    except OverflowError:
        raise PayloadTooLarge(
            f"The JSON of {' and '.join(parts)} would exceed MAX_PAYLOAD_BYTES, which is "
            f"{limit:,}. {TOO_LARGE_HINT}"
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(
            _find_first_error(parts, allow_types) or f"A value cannot be stored: {error}"
        ) from None
    if _CONVERTED_KEY.search(text):
        json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    return text if buffers is None else markers.insert_markers(text, buffers)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidValue(
            f"A dict has two keys that are both {key!r} in JSON, whose keys are text."
        )


def _measure_items(
    items: Iterable[Any], budget: int, depth: int, memo: dict[tuple[int, int], tuple[int, Any]]
) -> int:
    """Return a lower bound of the JSON size of `items`, without building it.

    Raises OverflowError above `budget` bytes, and RecursionError past MAX_DEPTH levels. A lazy
    sequence, or many references to one object, can be far larger as JSON than in memory.
    """
    size = 0
    for item in items:
        kind = type(item)
        if kind is str and len(item) < 100 and item.isascii():
            size += len(item) + 2
        elif kind is int:
            size += item.bit_length() // 4 + 1
        elif kind is float or kind is bool or item is None:
            size += 4
        elif isinstance(item, str):
            size += len(item) if len(item) > budget else len(_encode_string(item))
        elif isinstance(item, bytes):
            size += len(item) + 2
        elif known := memo.get((id(item), depth)):
            size += known[0]
        elif (is_list := kind is list) or kind is dict or isinstance(item, Mapping | Sequence):
            if depth > MAX_DEPTH + 1:
                raise RecursionError
            is_mapping = kind is dict or (not is_list and isinstance(item, Mapping))
            members = chain(item, item.values()) if is_mapping else item
            if len(item) > budget:
                raise OverflowError
            member_size = 2 + _measure_items(members, budget - size, depth + 1, memo)
            if member_size >= _MEMOIZED_BYTES:
                # The reference keeps a temporary object's id from being reused.
                memo[id(item), depth] = member_size, item
            size += member_size
        elif arrays.is_array(item):
            size += item.nbytes * 4 // 3
        if size > budget:
            raise OverflowError
    return size


def _find_first_error(parts: dict[str, Any], allow_types: bool) -> str | None:
    errors = (_find_error(part, path, [], allow_types) for path, part in parts.items())
    return next(filter(None, errors), None)


def _find_error(value: Any, path: str, parents: list[int], allow_types: bool) -> str | None:
    """Return a message naming the part of `value` that cannot be stored, or None.

    It shows no repr: that may run SQL, and errors are logged unencrypted.
    """
    if isinstance(value, (*_SCALARS, arrays.ArrayBytes)):
        return None
    kind = value.__class__.__qualname__
    if id(value) in parents:
        return f"{path} is a {kind} that contains itself, which JSON cannot hold."
    if len(parents) >= MAX_DEPTH:
        return f"{path[:40]}... is nested more than {MAX_DEPTH} deep."
    parents = [*parents, id(value)]
    try:
        plain = _coerce_value(value)
    except UnicodeDecodeError:
        return f"{path} is bytes that are not UTF-8. Pass save_artifact(value), or base64 text."
    except TypeError:
        if not allow_types:
            return (
                f"{path} is a {kind}, which JSON cannot hold. Use text, numbers, lists and dicts."
            )
        try:
            encoded = registry.encode_value(value)
        except InvalidValue as error:
            return f"{path} is a {kind} {error}"
        if encoded is None:
            return f"{path} is a {kind}, which cannot be stored. {_suggest_conversion(value)}"
        return _find_error(encoded.data, f"encode({path})", parents, allow_types)
    if isinstance(plain, str):
        return None
    for key, item in plain.items() if isinstance(plain, dict) else enumerate(plain):
        if not isinstance(key, _SCALARS):
            return f"{path} has a {type(key).__qualname__} as a key; JSON keys are text: use str()."
        if message := _find_error(item, f"{path}[{reprlib.repr(key)}]", parents, allow_types):
            return message
    return None


def _suggest_conversion(value: Any) -> str:
    if isinstance(value, Promise):
        return "Pass str(value)."
    if isinstance(value, IOBase | File):
        return "Pass save_artifact(value)."
    if isinstance(value, QuerySet | Set | Iterator | ValuesView):
        return "Pass list(value)."
    if hasattr(value.__class__, "__array__"):
        return "Pass numpy.asarray(value)."
    return (
        "Convert it to text, numbers, lists and dicts, or call django_ray.register_type("
        f"{value.__class__.__name__}, name=..., encode=..., decode=...)."
    )
