"""The context variables that a task starts with."""

import contextvars
import decimal
from collections.abc import Callable
from contextlib import suppress

from django.conf import settings
from django.core.cache import caches
from django.tasks import task_backends
from django.urls import set_script_prefix

_IMMUTABLE_TYPES = (str, bytes, int, float, tuple, frozenset, type(None))


def build_context_factory(
    setup_context: contextvars.Context | None = None,
    prepare: Callable[[contextvars.Context], object] = lambda base: None,
) -> Callable[[], contextvars.Context]:
    """Return a function that creates the context for one task on the current thread.

    `setup_context` is the context in which `django.setup()` ran. Its mutable values are left out,
    because all tasks would share them. asgiref's Local copies its value on each write. `prepare`
    may add variables for all tasks.
    """
    base, decimal_context = contextvars.Context(), None
    for variable, value in (setup_context or {}).items():
        if isinstance(value, _IMMUTABLE_TYPES) or variable.name == "asgiref.local":
            base.run(variable.set, value)
        elif isinstance(value, decimal.Context):
            decimal_context = value.copy()
            decimal_context.clear_flags()
    base.run(set_script_prefix, settings.FORCE_SCRIPT_NAME or "/")
    # These are stored in the context too. Created here, they are not reconnected for each task.
    for handler in (caches, task_backends):
        with suppress(Exception):
            base.run(handler.all)
    prepare(base)
    # A task that has none gets a default context on first use.
    if decimal_context is None or repr(decimal_context) == repr(decimal.Context()):
        return base.copy

    def create_context() -> contextvars.Context:
        context = base.copy()
        context.run(decimal.setcontext, decimal_context.copy())
        return context

    return create_context
