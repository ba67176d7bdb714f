"""Parsing of a pool's name into the requirements of its runners."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from django_ray.conf import task_options
from django_ray.exceptions import PayloadCorrupt
from django_ray.states import FAIR_POOL_SUFFIX


@dataclass(frozen=True)
class PoolRequirements:
    """The Ray resources, runtime environment and kind of runner that a pool requires."""

    # Keyword arguments for Ray.
    placement: dict[str, Any]
    runtime_env: str | None
    is_async: bool

    @property
    def resources(self) -> dict[str, float]:
        """The amounts that each runner reserves, by Ray's resource names."""
        requested, names = (
            self.placement,
            {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"},
        )
        reserved = {
            name: requested[option] for option, name in names.items() if option in requested
        }
        if accelerator_type := requested.get("accelerator_type"):
            reserved[f"accelerator_type:{accelerator_type}"] = 0.001
        return {**reserved, **requested.get("resources", {})}

    def find_placement_error(self, cluster: dict[str, Any]) -> str | None:
        """Return why no node of `cluster` could run such a runner even when empty, or None."""
        selector = self.placement.get("label_selector", {})
        for node in cluster["nodes"]:
            if all(
                node["resources"].get(name, 0) >= amount for name, amount in self.resources.items()
            ) and all(
                _matches_selector(node["labels"].get(label), expression)
                for label, expression in selector.items()
            ):
                return None
        requested = ", ".join(f"{option}={value!r}" for option, value in self.placement.items())
        return f"no Ray node offers {requested}"


@lru_cache(maxsize=1024)
def parse_pool(pool: str) -> PoolRequirements:
    """Parse the name `pool`. Raises PayloadCorrupt if it is invalid."""
    try:
        placement = json.loads(pool.removesuffix(FAIR_POOL_SUFFIX) or "{}")
        # An unknown option may come from a newer release, so its tasks wait instead of failing.
        task_options.parse_options(
            {key: placement[key] for key in placement.keys() & task_options.PARSERS}, "pool"
        )
    except (ValueError, AttributeError) as error:
        raise PayloadCorrupt(f"The stored placement {pool[:100]!r} is invalid: {error}") from None
    runtime_env, is_async = placement.pop("runtime_env", None), placement.pop("async", False)
    return PoolRequirements(placement, runtime_env, is_async)


def _matches_selector(value: str | None, selector: str) -> bool:
    """Return whether `value` matches a Ray selector: `x`, `!x`, `in(x,y)` or `!in(x,y)`."""
    expression = selector.removeprefix("!")
    choices = expression[3:-1].split(",") if expression.startswith("in(") else [expression]
    return (value in [choice.strip() for choice in choices]) != selector.startswith("!")
