"""The interface between the worker loop and the processes that run its tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from django_ray.queue.claim import ClaimCapacity
from django_ray.queue.records import Claim, ClaimKey, CompletedClaim

# Whether force may be used, by claim.
type Cancellations = Mapping[ClaimKey, bool]


class Executor(ABC):
    """Runs claimed tasks, and returns their outcomes to the worker loop.

    All methods but `renew_lease` and `cancel` are called from one thread.
    """

    mode: str
    address = ""
    #: Once the worker's process has ended, peers may take its tasks without waiting for the lease.
    dies_with_worker = True
    #: Its tasks keep running without the worker, and another worker adopts them.
    outlives_worker = False
    #: Set by the worker loop, so that the executor's other threads can trigger a `collect`.
    wake: Callable[[], None] = staticmethod(lambda: None)

    @abstractmethod
    def describe(self) -> str:
        """Return where tasks run, for the worker's startup message."""

    @abstractmethod
    def get_claim_capacity(self, pool: str) -> ClaimCapacity | None:
        """Return how much of `pool`'s work could start soon, or None if nothing could."""

    @abstractmethod
    def submit(self, pool: str, claims: list[Claim]) -> None:
        """Start `claims`, which all belong to `pool`."""

    @abstractmethod
    def collect(self) -> list[CompletedClaim]:
        """Do any due work, and return the claims that have completed. Raises WorkerError."""

    @abstractmethod
    def get_claims(self) -> Iterable[Claim]:
        """Return the claims that were submitted and not yet collected."""

    @abstractmethod
    def cancel(self, cancellations: Cancellations) -> None:
        """Record which claims users have cancelled."""

    @abstractmethod
    def drain(self) -> None:
        """Release unstarted claims, and notify running tasks that the worker is shutting down."""

    def open(self) -> None:
        """Acquire the executor's resources, such as its connection to Ray."""
        return

    def close(self) -> None:
        """Release the executor's resources."""
        return

    @property
    def is_ready(self) -> bool:
        """Whether the executor can run tasks now."""
        return True

    def fileno(self) -> int | None:
        """Return a file descriptor that is readable when `collect` has work, if there is one."""
        return None

    def get_poll_timeout(self) -> float:
        """Return the maximum number of seconds until the next call to `collect`."""
        return 1.0

    def scale_up(self, pool: str, count_ready: Callable[[int], int]) -> None:
        """Add runners if needed: `pool` may have more ready tasks than there was capacity for.

        `count_ready(limit)` queries the number of ready tasks.
        """
        return

    def can_place(self, pool: str) -> bool:
        """Return False if it is known that no runner for `pool` can start."""
        return True

    def is_drained(self) -> bool:
        """Return whether the worker can exit without losing a claim."""
        return not any(self.get_claims())

    def interrupt(self, grace: float) -> None:
        """Stop all running tasks for a shutdown, by force after `grace` seconds."""
        return

    def interrupt_inline(self) -> None:
        """Interrupt a task that is blocking the worker loop. Called from a signal handler."""
        return

    def abandon_claims(self) -> None:
        """Discard all claims, which are invalid because the worker was declared dead."""
        return

    def adopt_claims(self, claims: list[Claim], *, may_be_unsent: bool = False) -> None:
        """Take over running `claims`. With `may_be_unsent`, some may never have been submitted."""
        raise TypeError(f"The {self.mode} executor's tasks do not outlive their worker.")

    def set_worker_identity(self, identity: dict[str, Any]) -> None:
        """Record the field values that identify the worker's row, after it has registered."""
        return

    def renew_lease(self, lease_age: float) -> None:
        """Tell supervisors that the worker is alive, with a lease renewed `lease_age` s ago."""
        return

    def release_idle_runners(self, resources: set[str]) -> None:
        """Stop idle runners that reserve any of `resources`, for which a worker is waiting."""
        return

    def list_pending_resources(self) -> list[str]:
        """Return the names of the Ray resources for which this worker's runners are waiting."""
        return []

    def get_status(self) -> dict[str, Any]:
        """Return the status of the runners and of Ray, for the worker's row."""
        return {"runners": [], "unplaceable": {}, "connected": self.is_ready, "ray": None}
