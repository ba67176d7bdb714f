"""Encryption of the task-supplied text in outcomes."""

from msgspec.structs import replace

from django_ray import conf, payloads
from django_ray.queue.records import Outcome

_TEXT_FIELDS = ("error", "traceback", "progress", "metadata")


def encrypt_outcomes(outcomes: list[Outcome]) -> list[Outcome]:
    """Return the outcomes as they are stored.

    With ENCRYPTION_KEYS these are copies, because the originals are stored again after a failure.
    """
    if not conf.get_config().encryption_keys:
        return outcomes
    return [_encrypt_outcome(outcome) for outcome in outcomes]


def _encrypt_outcome(outcome: Outcome) -> Outcome:
    encrypted = {
        name: payloads.encrypt_text(text)
        for name in _TEXT_FIELDS
        if (text := getattr(outcome, name)) is not None
    }
    return replace(outcome, **encrypted)
