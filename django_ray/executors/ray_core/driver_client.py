"""The worker's end of its connection to a driver process."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

from django_ray.executors import ray_internals
from django_ray.supervision import protocol

EXIT_TIMEOUT_SECONDS = 5
# Under a longer directory, the paths of Ray's sockets would exceed the system's limit.
MAX_TEMP_DIRECTORY_BYTES = 21


class DriverClient:
    """Starts a driver process, and exchanges messages with it over a socket."""

    def __init__(self, settings: protocol.Connect) -> None:
        self._socket, driver_socket = socket.socketpair()
        liveness_reader, self._liveness_pipe = os.pipe()
        # Ray creates its sockets here, so the path must be short. A separate directory isolates
        # local Ray from any other Ray on the machine.
        self._temp_directory = tempfile.mkdtemp(prefix="dray-", dir=_get_temp_directory())
        descriptors = driver_socket.fileno(), liveness_reader
        self._process = subprocess.Popen(
            [sys.executable, "-c", _ENTRY_POINT, *map(str, descriptors), self._temp_directory],
            env=ray_internals.build_environment(os.environ, is_local=not settings.address),
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            # A signal to the worker's process group must not reach Ray in the middle of a drain.
            start_new_session=True,
        )
        driver_socket.close()
        os.close(liveness_reader)
        self._decoder = protocol.FrameDecoder()
        self._send_lock = threading.Lock()
        self.send(settings)

    def fileno(self) -> int:
        """Return the socket's file descriptor."""
        return self._socket.fileno()

    def send(self, message: protocol.Message) -> None:
        """Send `message`, blocking while the socket is full."""
        # If the driver has exited, `receive` reports it.
        with self._send_lock, suppress(OSError):
            self._socket.sendall(protocol.encode_frame(message))

    def try_send(self, message: protocol.Message) -> None:
        """Send a small `message`, or drop it if sending would block."""
        if self._send_lock.acquire(timeout=0.1):
            with suppress(OSError):
                self._socket.send(protocol.encode_frame(message), socket.MSG_DONTWAIT)
            self._send_lock.release()

    def wait_for_data(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and return whether the socket is readable."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return timeout > 0 and bool(poller.poll(timeout * 1000))

    def receive(self) -> list[protocol.Message] | None:
        """Return the messages that have arrived, or None once the driver has exited."""
        try:
            data = self._socket.recv(2**18, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except OSError:
            return None
        return self._decoder.feed(data) if data else None

    def close(self, *, immediately: bool = False, keep_logs: bool = False) -> str | None:
        """Stop the driver and local Ray. With `keep_logs`, return Ray's log directory, if any."""
        self._socket.close()
        os.close(self._liveness_pipe)
        if not immediately:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        log_directory = os.path.realpath(f"{self._temp_directory}/session_latest/logs")
        if keep_logs and os.path.isdir(log_directory):
            return log_directory
        shutil.rmtree(self._temp_directory, ignore_errors=True)
        return None


def _get_temp_directory() -> str:
    directory = tempfile.gettempdir()
    fits = len(os.fsencode(directory)) <= MAX_TEMP_DIRECTORY_BYTES
    return os.environ.get("RAY_TMPDIR") or (directory if fits else "/tmp")


# Import the same copy of this package as the worker did.
_ENTRY_POINT = (
    f"import sys; sys.path.append({os.path.dirname(sys.modules['django_ray'].__path__[0])!r}); "
    "from django_ray.executors.ray_core.driver_main import main; main()"
)
