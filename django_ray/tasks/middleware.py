"""TASK_MIDDLEWARE: capturing a caller's context, and restoring it around the task."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from django_ray import conf, payloads
from django_ray.conf import opentelemetry
from django_ray.payloads import codec

# The `captured` column stays a JSON object, because a workflow adds its run id to it.
ENCRYPTED_KEY = "django_ray.encrypted"
_CAPTURE_LABEL = "TASK_MIDDLEWARE's capture()"


@cache
def get_layers() -> dict[str, Any]:
    """Return the middleware instances by import path, outermost first."""
    paths = (*opentelemetry.get_middleware_paths(), *conf.get_config().task_middleware)
    return {path: import_string(path)() for path in paths}


conf.register_cache_reset(get_layers.cache_clear)


def capture_values() -> dict[str, Any]:
    """Return the caller's context, by middleware path."""
    return {
        path: values
        for path, layer in get_layers().items()
        if hasattr(layer, "capture") and (values := layer.capture())
    }


def encode_context(captured: dict[str, Any]) -> str | None:
    """Return the result of `capture_values` as it is stored."""
    if not captured:
        return None
    text = codec.dumps(captured, _CAPTURE_LABEL, allow_types=False)
    if not conf.get_config().encryption_keys:
        return text
    return json.dumps({ENCRYPTED_KEY: payloads.encrypt_text(text)})


def decode_context(captured: str | None) -> dict[str, Any]:
    """Return the stored context, by middleware path. Raises as `payloads.load_value` does."""
    values: dict[str, Any] = payloads.load_value(captured, None) if captured else {}
    if ENCRYPTED_KEY in values:
        values |= payloads.load_value(values.pop(ENCRYPTED_KEY), None)
    return values


def get_key_scope(captured: Mapping[str, Any] | None = None) -> str:
    """Return a digest of what the layers with `isolates_keys` captured, or "" if nothing.

    Without `captured`, their `capture()` is called now. Raises ImproperlyConfigured.
    """
    isolating = {
        path: values
        for path, layer in get_layers().items()
        if isolates_keys(path, layer)
        and (values := layer.capture() if captured is None else captured.get(path))
    }
    if not isolating:
        return ""
    # Decoded first, so that live and stored values give the same text.
    decoded = codec.loads(codec.dumps(isolating, _CAPTURE_LABEL, allow_types=False))
    text = json.dumps(decoded, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def isolates_keys(path: str, layer: Any) -> bool:
    """Return what a middleware class declares. Raises ImproperlyConfigured if it is unset."""
    if path == opentelemetry.TRACING_MIDDLEWARE or not hasattr(layer, "capture"):
        return False
    if not isinstance(declared := getattr(layer, "isolates_keys", None), bool):
        raise ImproperlyConfigured(
            f"TASK_MIDDLEWARE: {path} must set isolates_keys, because a task has a unique_key. "
            "Set it to True if calls with different captured values are different work, as for a "
            "tenant, or to False if they are duplicates, as for a request id."
        )
    return declared


def enter_layers(context: Any, values: dict[str, Any]) -> ExitStack:
    """Enter each layer's `around()`. `values` is the result of `decode_context`."""
    with ExitStack() as stack:
        for path, layer in get_layers().items():
            if hasattr(layer, "around"):
                stack.enter_context(layer.around(context, values.get(path) or {}))
        return stack.pop_all()
