"""Workflows: durable graphs of tasks.

Importing this package loads no model, so `tasks` modules may import it.
"""

from django_ray.workflows.decorators import Workflow, asend_signal, send_signal, workflow
from django_ray.workflows.nodes import child, fan_out, first_of, sleep, step, wait_for_signal

__all__ = [
    "Workflow",
    "asend_signal",
    "child",
    "fan_out",
    "first_of",
    "send_signal",
    "sleep",
    "step",
    "wait_for_signal",
    "workflow",
]
