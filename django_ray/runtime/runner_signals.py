"""Django signals that a runner sends."""

from django.dispatch import Signal

# Sent when a runner has been idle briefly, and with `exiting` before it exits.
runner_idle = Signal()
