"""Encrypt the user's text in a `NodeSpec`: the dict keys in its paths, and its key options.

The structure stays readable, so that a worker without ENCRYPTION_KEYS can still update a run's
counters and stop it.
"""

import json
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from django_ray import conf, payloads
from django_ray.workflows.graph import NodeSpec, Path, Source, TaskSpec


def encrypt_spec(spec: NodeSpec) -> NodeSpec:
    """Return `spec` with its text encrypted, or unchanged if ENCRYPTION_KEYS is empty."""
    if not conf.get_config().encryption_keys:
        return spec
    encrypted = _map_values(spec, lambda value: payloads.encrypt_text(json.dumps(value)))
    return replace(encrypted, is_encrypted=encrypted != spec)


def decrypt_spec(spec: NodeSpec) -> NodeSpec:
    """Return `spec` with its text decrypted. Raise the same errors as decoding a payload."""
    if not spec.is_encrypted:
        return spec
    decrypted = _map_values(spec, lambda stored: payloads.load_value(stored, None))
    return replace(decrypted, is_encrypted=False)


def has_stale_text(stored: str, header: str) -> bool:
    """Return whether a `plan` column has text that is not ciphertext starting with `header`."""
    spec = NodeSpec.loads(stored)
    values: list[Any] = []
    _map_values(spec, values.append)
    return any(not spec.is_encrypted or not value.startswith(header) for value in values)


def reencrypt_plan(stored: str) -> str:
    """Return a `plan` column encrypted with the current key."""
    return encrypt_spec(decrypt_spec(NodeSpec.loads(stored))).dumps()


def _map_values(spec: NodeSpec, convert: Callable[[Any], Any]) -> NodeSpec:
    def map_path(path: Path) -> Path:
        return [convert(key) if isinstance(key, str) else key for key in path]

    def map_source(source: Source) -> Source:
        return replace(source, path=map_path(source.path))

    def map_keys(keys: dict[str, Any] | None) -> dict[str, Any] | None:
        return keys and {option: convert(value) for option, value in keys.items()}

    def map_task_spec(task_spec: TaskSpec | None) -> TaskSpec | None:
        return task_spec and replace(task_spec, keys=map_keys(task_spec.keys))

    return replace(
        spec,
        slots=[(map_path(path), map_source(source)) for path, source in spec.slots],
        conditions=[(map_source(source), expected) for source, expected in spec.conditions],
        choices=[map_source(source) for source in spec.choices],
        keys=map_keys(spec.keys),
        undo=map_task_spec(spec.undo),
        item=map_task_spec(spec.item),
    )
