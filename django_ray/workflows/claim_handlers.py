"""The system task, through which a runner does the engine's slow work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from django_ray.queue.records import Claim
from django_ray.tasks import declarations
from django_ray.workflows.engine import system_tasks


@dataclass(frozen=True, kw_only=True)
class SystemTask(declarations.RayTask):
    """An internal task whose function receives its `Claim` as the first argument."""

    def __post_init__(self) -> None:
        """Skip validation, because the row inherits the backend and queue of its node."""

    def get_claim_handler(self, claim: Claim) -> Callable[..., None]:
        """Return the task's function, bound to `claim`."""
        return partial(self.func, claim)


def _declare_system_task(func: Callable[..., None]) -> SystemTask:
    return SystemTask(func=declarations.options(timeout=None, soft_timeout=None)(func))


@_declare_system_task
def run_system_task(claim: Claim, signalled_run_id: int | None = None) -> None:
    """Start or finish the claim's node, or deliver the signals of `signalled_run_id`.

    Rows store the name `graph.SYSTEM_TASK_NAME`, which `states.MOVED_PATHS` maps to this task.
    """
    system_tasks.execute_system_task(claim, signalled_run_id)
