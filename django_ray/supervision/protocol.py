"""Messages between the worker, the driver, supervisors and runners.

Each dispatch of a claim to a runner is identified by a sequence number.
"""

import struct
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

# One `def` task on the main thread; several on threads; or `async def` tasks on an event loop.
type RunnerKind = Literal["main", "threads", "loop"]


class Message(Struct, tag=True, array_like=True, gc=False):
    """Base class of messages, which are encoded by class name and field position."""


class BootConfig(Struct):
    """The configuration with which a process on the cluster loads the Django project."""

    environ: dict[str, str]
    # Only for local Ray, whose runners share the worker's file system.
    sys_path: list[str]
    # The process verifies that its own values match these values of the worker.
    versions: dict[str, str]
    settings: dict[str, Any]
    database: str
    # The model and field values of a row that only the worker's database has.
    proof: tuple[str, dict[str, int | str]] | None = None
    # The prefix of its connections' application_name.
    session_name: str = ""
    # The script that started the worker, such as manage.py.
    script: str | None = None
    # A runtime environment brings packages, which take precedence over `sys_path`.
    has_own_packages: bool = False


class Connect(Message):
    """Worker to driver: connect to Ray at `address`, or start local Ray if it is None."""

    address: str | None
    runtime_env: dict[str, Any]
    lease: float
    cancel_grace: float


class LaunchRunner(Message):
    """Worker to driver: start a runner actor."""

    runner: int
    kind: RunnerKind
    slots: int
    placement: dict[str, Any]
    runtime_env: dict[str, Any]
    boot: BootConfig
    measures_memory: bool


class AttachRunner(Message):
    """Driver to supervisor: connect to a booted runner and start monitoring it."""

    runner: int
    kind: RunnerKind
    pid: int
    socket_path: str
    measures_memory: bool


class Dispatch(Message):
    """Worker to runner: `count` encoded claims with consecutive sequence numbers."""

    runner: int
    first_sequence_number: int
    count: int
    claims: Raw
    # The sequence numbers of the tasks that must stop when the worker's lease expires.
    exclusive: list[int] = []

    @property
    def sequence_numbers(self) -> range:
        return range(self.first_sequence_number, self.first_sequence_number + self.count)


class StopTask(Message):
    """Worker to supervisor: ask a task to stop, and force it after `grace` seconds if set."""

    runner: int
    sequence_number: int
    reason: str
    grace: float | None


class RevokeUnstarted(Message):
    """Worker to supervisor: return the tasks that a runner has not started."""

    runner: int


class StopRunner(Message):
    """Worker to supervisor: stop a runner, gracefully if it is idle, else by killing it."""

    runner: int


class EvictRunner(Message):
    """Driver to supervisor: kill a runner because its Ray node is out of memory."""

    runner: int


class Drain(Message):
    """Worker to all supervisors: return unstarted tasks, and notify running ones of shutdown."""


class LeaseRenewal(Message):
    """Worker to all supervisors: it is alive, and renewed its lease `lease_age` seconds ago."""

    lease_age: float


class ClusterSnapshot(Message):
    """Driver to worker: Ray's nodes and resources. The first one confirms the connection."""

    snapshot: dict[str, Any]


class DriverFailure(Message):
    """Driver to worker: the driver is exiting. Unless `final`, a new driver may succeed."""

    text: str
    final: bool


class RunnerReady(Message):
    """Driver to worker: a runner has booted and accepts tasks."""

    runner: int
    name: str


class LaunchFailed(Message):
    """Driver to worker: a runner did not start. If `final`, a retry would fail as well."""

    runner: int
    text: str
    final: bool


class RunnerReport(Message):
    """Supervisor to worker: a runner's events since its last report, by sequence number."""

    runner: int
    finished: list[int] = []
    outcomes: list[Raw] = []
    # Tasks that were revoked before they started.
    returned: list[int] = []
    # Tasks, with their start times, that have just exceeded SLOW_TASK_SECONDS.
    slow: list[tuple[int, float]] = []
    # Tasks that have reached their timeout.
    overdue: list[int] = []
    # The runner accepts no more tasks, and is about to exit or be killed.
    is_exiting: bool = False
    # Tasks that have started (True) or stopped (False) waiting for another task's result.
    waiting: dict[int, bool] = {}
    memory: int = 0
    # Seconds since the last report that the runner spent on a CPU, and waiting for one.
    cpu_seconds: float = 0
    cpu_wait_seconds: float = 0


class ExitReport(Message):
    """Supervisor or driver to worker: a runner's process has exited."""

    runner: int
    # The sequence number, start time and stop reason (if it was stopped) of each running task. None
    # if it is unknown which tasks had started.
    running: list[tuple[int, float, str | None]] | None
    # None if the runner was stopped intentionally.
    ending: str | None = None
    cause: str = ""
    # Outcomes of stopped tasks that were withheld until their threads and children had died.
    outcomes: dict[int, Raw] = {}
    # The last known size of the process, in bytes.
    memory: int = 0
    # The id and size of the supervisor's largest other runner, and the size of the node's largest
    # process.
    largest_runner: tuple[int, int] = (0, 0)
    largest_process: int = 0
    # Whether the exit was caused by the runner's own tasks, or by another runner's.
    cause_owner: Literal["own", "other", "unknown"] = "own"


class RunnerOutput(Message):
    """Supervisor to driver: bytes that a runner wrote to stdout or stderr."""

    descriptor: int
    data: bytes


AnyMessage = (
    Connect
    | LaunchRunner
    | AttachRunner
    | Dispatch
    | StopTask
    | RevokeUnstarted
    | StopRunner
    | EvictRunner
    | Drain
    | LeaseRenewal
) | (
    ClusterSnapshot
    | DriverFailure
    | RunnerReady
    | LaunchFailed
    | RunnerReport
    | ExitReport
    | RunnerOutput
)

encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(AnyMessage).decode
FRAME_HEADER = struct.Struct("<I")


def encode_frame(message: Message) -> bytes:
    """Encode `message` with a length prefix, for a byte stream."""
    body = encode(message)
    return FRAME_HEADER.pack(len(body)) + body


class FrameDecoder:
    """Reassembles messages from arbitrary chunks of a byte stream."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Append `data` to the buffer, and return the messages that are now complete."""
        buffer, start = self._buffer, 0
        messages: list[Message] = []
        buffer += data
        while len(buffer) - start >= FRAME_HEADER.size:
            end = start + FRAME_HEADER.size + FRAME_HEADER.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            messages.append(_decode(bytes(buffer[start + FRAME_HEADER.size : end])))
            start = end
        del buffer[:start]
        return messages


# A supervisor and a runner share a socket, for dispatches and notifications, and four pipes.
#
# start     The runner reads a sequence number before it starts each task. The supervisor revokes
#           tasks by reading the numbers first; the kernel gives each to exactly one reader.
# event     The runner writes an event after each task. The pipe outlives the runner. The supervisor
#           reads it only when notified or on a tick, so an event costs no context switch.
# control   Commands to stop tasks, read by a dedicated thread of the runner.
# liveness  Never written. When it closes, the kernel kills the runner's process group.
SEQUENCE_NUMBER = struct.Struct("<Q")
EVENT_HEADER = struct.Struct("<BQI")  # kind, sequence number (or descriptor), length
OUTCOME, START, BODY_ENDED, PRINT, RETIRE, WAITING = range(6)
# The body of RETIRE is whether the task's threads still run; that of WAITING, whether it waits.
TRUE, FALSE = b"1", b""
START_BODY = struct.Struct("<ddd")  # time, timeout, soft timeout; zero for none
COMMAND = struct.Struct("<BBQ")  # command, index in STOP_REASONS, sequence number
REQUEST_STOP, INTERRUPT, SOFT_TIMEOUT, DRAIN = range(4)
STOP_REASONS = ("shutdown", "timeout", "user")  # in increasing precedence
