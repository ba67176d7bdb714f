"""`parallel_map()`: parallel calls of a plain function from inside a task."""

from collections.abc import Callable, Iterable
from typing import Any

from django.tasks import Task

from django_ray.conf import task_options
from django_ray.exceptions import InvalidOption
from django_ray.runtime.context import active_attempt, current_task
from django_ray.utils import parsing


def parallel_map[Item, Result](
    fn: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    limit: int | None = None,
    **placement: Any,
) -> list[Result]:
    """`[fn(item) for item in items]`, spread over Ray, at most `limit` at a time.

    Nothing is stored, so a retry of the task starts again. Without Ray it is a plain loop.
    """
    if isinstance(fn, Task):
        raise TypeError(f"fn must be a plain function, got the task {fn.name}. Use fan_out.")
    parsers = {name: task_options.PARSERS[name] for name in task_options.PLACEMENT_OPTIONS} | {
        "limit": parsing.parse_count
    }
    try:
        options = parsing.parse_keys({**placement, "limit": limit}, parsers, "option")
    except ValueError as error:
        raise InvalidOption(f"parallel_map: {error}") from None
    item_list, attempt, context = list(items), active_attempt.get(), current_task()
    if attempt is None:
        return [fn(item) for item in item_list]
    results = []
    limit = options.pop("limit")
    for result in attempt.environment.parallel_map(
        attempt, fn, items=item_list, limit=limit, placement=options
    ):
        results.append(result)
        context.report_progress(len(results), len(item_list))
    return results
