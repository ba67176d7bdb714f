"""`parallel_map` on Ray, for tasks in runners and jobs."""

import atexit
import logging
from annotationlib import Format, get_annotations
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import Context
from functools import cache
from io import BytesIO
from itertools import batched, islice
from typing import TYPE_CHECKING, Any

import ray
from msgspec.structs import replace
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from django_ray.executors import bootstrap, ray_cluster
from django_ray.supervision.protocol import BootConfig

# Ray loads this module before Django is set up.
if TYPE_CHECKING:
    from django_ray.runtime.attempt import Attempt
    from django_ray.runtime.environment import ExecutionEnvironment

# Ray runs about 1,000 tasks a second, so a long list is split into this many chunks for each
# concurrent slot.
CHUNKS_PER_SLOT = 16


class _Pickler(cloudpickle.Pickler):
    """Tolerates annotations that name TYPE_CHECKING imports, which cloudpickle evaluates."""

    def reducer_override(self, obj: Any) -> Any:
        reduce: Callable[[Any], Any] = super().reducer_override
        try:
            return reduce(obj)
        except NameError:
            obj.__annotations__ = get_annotations(obj, format=Format.STRING)
            return reduce(obj)


def _pickle_value(value: Any) -> bytes:
    _Pickler(buffer := BytesIO()).dump(value)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


def map_on_ray(
    attempt: Attempt,
    fn: Callable[[Any], Any],
    items: list[Any],
    limit: int | None,
    placement: dict[str, Any],
) -> Iterator[Any]:
    """Yield `fn(item)` for each of `items` in order, from at most `limit` concurrent Ray tasks."""
    if not ray.is_initialized():
        ray.init("auto", logging_level=logging.ERROR)
    # The caller may hold the only CPU, so chunks reserve one only if `placement` requests it.
    placement = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **placement}
    limit = limit or max(1, int(ray.cluster_resources().get("CPU", 1)))
    placement, limit = _avoid_deadlock(attempt.claim.pool, placement, limit)
    chunk_size = max(1, len(items) // (limit * CHUNKS_PER_SLOT))
    # Pickled explicitly: unpickling the function and items may require Django to be set up.
    claim = replace(attempt.claim, input=None, checkpoint=None, metadata=None)
    function = ray.put(_pickle_value((fn, claim, attempt.middleware_context)))
    remote_function: Any = ray.remote(max_retries=0, **placement)(_map_chunk)
    chunks = map(_pickle_value, batched(items, chunk_size, strict=False))
    ordered: deque[Any] = deque()
    unfinished: list[Any] = []
    try:
        while True:
            for chunk in islice(chunks, limit - len(unfinished)):
                ordered.append(
                    remote_function.remote(bootstrap.current_boot_config, function, chunk)
                )
                unfinished.append(ordered[-1])
            if not unfinished:
                return
            (done,), unfinished = ray.wait(unfinished)
            _raise_if_failed(done)
            while ordered and ordered[0] not in unfinished:
                yield from ray.get(ordered.popleft())
    finally:
        for reference in unfinished:
            ray.cancel(reference, force=True)


def _raise_if_failed(reference: Any) -> None:
    """Raise the original exception of a failed Ray task, instead of Ray's wrapper."""
    try:
        ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error


def _avoid_deadlock(pool: str, placement: dict[str, Any], limit: int) -> tuple[dict[str, Any], int]:
    """Return the placement and limit to use, given that the caller keeps its own reservation."""
    from django_ray.executors.placement import PoolRequirements, parse_pool

    requirements, reserved = PoolRequirements(placement, None, False), parse_pool(pool).resources
    requested = {name: amount for name, amount in requirements.resources.items() if amount}
    if not requested.keys() & reserved.keys():
        return placement, limit
    own_node = ray.get_runtime_context().get_node_id()
    cluster = ray_cluster.get_snapshot(None)
    was_placeable = not requirements.find_placement_error(cluster)
    for node in cluster["nodes"]:
        if node["id"] == own_node:
            node["resources"] = {
                name: amount - reserved.get(name, 0) for name, amount in node["resources"].items()
            }
    is_deadlock = was_placeable and requirements.find_placement_error(cluster)
    is_cpu_only = requested.keys() == {"CPU"} and "label_selector" not in placement
    # Ray's count of available resources can be a second old.
    if (
        is_cpu_only
        and requested["CPU"] <= reserved["CPU"]
        and (is_deadlock or ray.available_resources().get("CPU", 0) < requested["CPU"])
    ):
        # The caller only waits, so the work may use the cores that it has reserved.
        affinity = NodeAffinitySchedulingStrategy(own_node, soft=False)
        slot_count = int(reserved["CPU"] / requested["CPU"])
        return {**placement, "num_cpus": 0, "scheduling_strategy": affinity}, min(limit, slot_count)
    if is_deadlock:
        raise RuntimeError(
            f"parallel_map would wait forever: it asks for {requested}, but the calling task has "
            f"reserved {reserved} and no other Ray node offers that. "
            "Reserve it in only one of them."
        )
    return placement, limit


@cache
def _get_environment() -> tuple[ExecutionEnvironment, Callable[[], Context]]:
    """Isolate this process like a runner, since Ray reuses it for other tasks' calls."""
    from django_ray.runtime.environment import ExecutionEnvironment
    from django_ray.runtime.isolation.context import build_context_factory

    environment, isolation = ExecutionEnvironment(), ExitStack()
    environment.reports_live = False
    isolation.enter_context(environment.isolate_tasks())
    # Garbage collection at interpreter exit would run the cleanup after its modules are cleared.
    atexit.register(isolation.close)
    return environment, build_context_factory(bootstrap.setup_context)


def _map_chunk(boot: BootConfig, function: bytes, chunk: bytes) -> list[Any]:
    bootstrap.load_project(boot)
    from django_ray.runtime.attempt import Attempt
    from django_ray.tasks import middleware

    environment, create_context = _get_environment()
    fn, claim, middleware_context = cloudpickle.loads(function)
    attempt = Attempt(claim, environment)
    attempt.scope = environment.get_scope()

    def map_items() -> list[Any]:
        with middleware.enter_layers(attempt.context, middleware_context):
            return [fn(item) for item in cloudpickle.loads(chunk)]

    try:
        return create_context().run(map_items)
    finally:
        environment.clean_up(attempt)
        environment.pool.close_idle(expired_only=True)
