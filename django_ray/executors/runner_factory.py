"""Creation of the runner in a Ray actor or a Ray Job."""

from collections.abc import Iterator
from typing import Any

from django_ray.executors import bootstrap
from django_ray.runtime import output
from django_ray.supervision.loop_runner import RUNNER_CLASSES
from django_ray.supervision.runner import Runner
from django_ray.supervision.runner_channel import RunnerChannel


def create_runner(kind: str, channel: RunnerChannel, slots: int) -> Runner:
    """Return a runner whose `parallel_map` uses Ray. Call `bootstrap.load_project` first."""
    output.prefix_standard_streams()
    runner = RUNNER_CLASSES[kind](channel, slots)
    runner.setup_context, runner.parallel_map = bootstrap.setup_context, _map_on_ray
    return runner


def _map_on_ray(*args: Any, **kwargs: Any) -> Iterator[Any]:
    # A Ray Job does not otherwise import Ray.
    from django_ray.executors.ray_parallel import map_on_ray

    return map_on_ray(*args, **kwargs)
