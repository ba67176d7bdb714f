"""The configuration of one worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from django_ray import conf


def _default_from_setting(name: str) -> Any:
    return field(default_factory=lambda: getattr(conf.get_config(), name))


@dataclass(frozen=True)
class WorkerConfig:
    """The queues and options of one worker. Defaults come from the settings."""

    # None for all queues.
    queues: tuple[str, ...] | None = ("default",)
    concurrency: int = _default_from_setting("concurrency")
    burst: bool = False
    shutdown_timeout: float = _default_from_setting("shutdown_timeout")
    notify: bool = _default_from_setting("notify")
    poll_interval: float = _default_from_setting("poll_interval")
    poll_max_interval: float = _default_from_setting("poll_max_interval")
    # Whether the worker also runs recovery and the periodic jobs.
    maintains: bool = True
    # Seeds the jitter of poll intervals.
    seed: int | None = None
    # Called before each poll, for the polling benchmark.
    on_poll: Callable[[], None] = field(default=lambda: None)

    def serves_queue(self, queue_name: str) -> bool:
        """Return whether the worker claims tasks from `queue_name`."""
        return self.queues is None or queue_name in self.queues
