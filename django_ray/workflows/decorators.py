"""Declare a workflow, start a run, and send a signal to a run."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack, cast, overload
from uuid import UUID

from asgiref.sync import sync_to_async
from django.tasks import Task, TaskResult
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist

from django_ray.backends import RayTaskBackend
from django_ray.conf import task_options
from django_ray.conf.task_options import Options
from django_ray.exceptions import InvalidOption
from django_ray.queue.records import Claim
from django_ray.states import Kind
from django_ray.tasks import declarations
from django_ray.tasks.enqueuing import Call, enqueue_calls
from django_ray.utils import parsing
from django_ray.utils.public_ids import parse_public_id
from django_ray.utils.task_types import AnyResult

type Function = Callable[..., Any]
_ROUTING_OPTIONS = ("queue_name", "priority", "backend")
# A run occupies no process, so these options would apply only while it is compiled.
_PROCESS_OPTIONS = ("timeout", "soft_timeout", *task_options.PLACEMENT_OPTIONS)


@dataclass(frozen=True, kw_only=True)
class Workflow[**P = ..., R = Any](declarations.RayTask[P, R]):
    """A task whose function declares a graph of nodes. Enqueuing it starts a run."""

    deadline: float | None = None

    def __post_init__(self) -> None:
        options = {**declarations.get_declared_options(self.func), **self.overrides}
        if invalid_names := [name for name in _PROCESS_OPTIONS if options.get(name) is not None]:
            raise InvalidOption(
                f"{self.module_path}: {invalid_names[0]} belongs on a step. "
                "To limit a run's time, write @workflow(deadline=...)."
            )
        super().__post_init__()

    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskResult[P, R]:
        """Start a run, which commits or rolls back with the caller's transaction."""
        return cast("TaskResult[P, R]", start_runs([(self, args, kwargs)])[0])

    async def astart(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskResult[P, R]:
        """See `start()`."""
        return await sync_to_async(lambda: self.start(*args, **kwargs))()

    enqueue, aenqueue = start, astart

    def enqueue_with_others(self, calls: Sequence[Call]) -> list[AnyResult]:
        """Enqueue `calls`, of which at least one is a call of this workflow."""
        return start_runs(calls)

    def get_claim_handler(self, claim: Claim) -> Callable[..., None]:
        """Return a function that compiles the claimed run and creates its nodes."""
        from django_ray.workflows.compiler import compile_workflow
        from django_ray.workflows.engine import create

        def create_nodes(*args: Any, **kwargs: Any) -> None:
            create.create_claimed_nodes(claim, compile_workflow(self, args, kwargs))

        return create_nodes


def start_runs(calls: Sequence[Call]) -> list[AnyResult]:
    """Enqueue `calls` atomically, and create the nodes of the workflows among them in bulk.

    Raise InvalidTask if the backend of a workflow is not a RayTaskBackend.
    """
    from django_ray import db
    from django_ray.workflows.compiler import compile_workflow
    from django_ray.workflows.engine import create

    compiled_by_index = {}
    for index, (task, args, kwargs) in enumerate(calls):
        if not isinstance(task, Workflow):
            continue
        if not isinstance(backend := task.get_backend(), RayTaskBackend):
            raise InvalidTask(
                f"Workflow {task.name} needs RayTaskBackend, and TASKS[{task.backend!r}] is a "
                f"{type(backend).__name__}. In tests, keep it and call django_ray.testing.drain()."
            )
        compiled_by_index[index] = compile_workflow(task, args, kwargs)
    with db.atomic():
        return enqueue_calls(calls, partial(create.enqueue_with_nodes, compiled_by_index))


@overload
def workflow[**P, R](func: Callable[P, R], /) -> Workflow[P, R]: ...
@overload
def workflow[**P, R](
    *,
    deadline: parsing.Duration | None = None,
    queue_name: str = ...,
    priority: int = ...,
    backend: str = ...,
    **options: Unpack[Options],
) -> Callable[[Callable[P, R]], Workflow[P, R]]: ...
def workflow(
    func: Function | None = None, /, *, deadline: parsing.Duration | None = None, **options: Any
) -> Any:
    """Declare a workflow.

    `deadline` limits the duration of each run. `queue_name`, `priority`, `backend` and the task
    options are accepted too.
    """
    routing = {key: options.pop(key) for key in _ROUTING_OPTIONS if key in options}

    def decorate(func: Function) -> Workflow:
        if isinstance(func, Task):
            raise InvalidTask(f"{func.module_path}: write @workflow in place of @task.")
        if inspect.iscoroutinefunction(func) or inspect.isgeneratorfunction(func):
            raise InvalidTask(
                f"Workflow {func.__name__} must be a plain def, not a coroutine function or a "
                "generator, because it only declares steps."
            )
        try:
            seconds = None if deadline is None else parsing.parse_positive_duration(deadline)
        except ValueError as error:
            raise InvalidOption(f"The deadline of {func.__name__}: {error}") from None
        declared = declarations.options(**options)(func)
        return Workflow(func=declared, deadline=seconds, columns={"kind": Kind.RUN}, **routing)

    return decorate(func) if func else decorate


def send_signal(
    run_id: str, name: str, value: Any = None, idempotency_key: str | int | UUID | None = None
) -> bool:
    """Send `value` to a current or future `wait_for_signal(name)` of the run or a descendant.

    The signal commits with the caller's transaction. It is ignored if the run has received one with
    the same `name` and `idempotency_key`. Return False if the run has already ended. Raise
    TaskResultDoesNotExist if no run has `run_id`.
    """
    from django_ray.workflows.engine.signals import SendResult, store_signal

    pk, token = parse_public_id(run_id)
    if (result := store_signal(pk, token, name, value, idempotency_key)) is SendResult.NO_SUCH_RUN:
        raise TaskResultDoesNotExist(f"No run has the id {run_id!r}.")
    return result is not SendResult.RUN_ENDED


async def asend_signal(
    run_id: str, name: str, value: Any = None, idempotency_key: str | int | UUID | None = None
) -> bool:
    """See `send_signal()`."""
    return await sync_to_async(send_signal)(run_id, name, value, idempotency_key)
