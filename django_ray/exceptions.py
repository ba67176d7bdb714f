"""The exceptions that tasks raise, catch or are recorded with."""

from django_ray.utils import parsing


class PermanentError(Exception):
    """Raise in a task to fail it permanently, even if attempts remain."""


class Retry(Exception):
    """Raise in a task to run it again later, without counting against `max_attempts`.

    With `pause_key`, every task under the same limit key waits as long.
    """

    def __init__(self, after: parsing.Duration = 0, *, pause_key: bool = False) -> None:
        self.after, self.pause_key = parsing.parse_duration(after), pause_key
        super().__init__(self.after)


class SoftTimeout(Exception):
    """Raised inside a task that has run for its `soft_timeout`."""


class Interrupted(BaseException):
    """Raised inside a task that must stop now. `except Exception` does not catch it."""


class TaskTimeout(Exception):
    """The error of an attempt that was stopped at its `timeout`."""


class TaskCancelled(Exception):
    """The error of a cancelled task."""


class TaskExpired(Exception):
    """The error of a task that did not start before `expires`."""


class TaskLost(Exception):
    """The error of an attempt whose runner, worker or Ray node was lost."""


class UnknownTask(LookupError):
    """No task of this name and version is known to this code."""


class InvalidOption(ValueError):
    """A task option is unknown, or its value is wrong."""


class InvalidValue(TypeError, ValueError):
    """A value cannot be stored. Django's own backends raise either base class."""


class PayloadTooLarge(InvalidValue):
    """A value is larger than MAX_PAYLOAD_BYTES."""


class UndecodableValue(PermanentError):
    """A stored value's row no longer exists, its type is not registered, or `decode` failed."""


class PayloadCorrupt(Exception):
    """A stored value differs from what was written. A retry cannot succeed."""


class PayloadUnavailable(Exception):
    """A stored value is temporarily unavailable. A retry may succeed."""


class AdmissionRejected(Exception):
    """ADMISSION refused an enqueue. Try again in `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message, retry_after)
        self.retry_after = retry_after

    def __str__(self) -> str:
        return str(self.args[0])


class WorkerError(Exception):
    """The worker cannot continue, for a reason that its operator must fix."""


def get_class_path(cls: type) -> str:
    """Return the dotted path of `cls`, as stored in `error_class`."""
    return f"{cls.__module__}.{cls.__qualname__}"


class InvalidWorkflow(PermanentError, ValueError):
    """A workflow function describes something that cannot run."""
