"""A runner's end of its connection to the supervisor. `protocol` describes the pipes."""

import fcntl
import io
import os
import secrets
import select
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from collections import deque
from typing import Any

import msgspec

from django_ray.queue.records import Claim
from django_ray.supervision import protocol
from django_ray.supervision.protocol import EVENT_HEADER, SEQUENCE_NUMBER, Dispatch
from django_ray.utils.shared_streams import open_shared_stream

ATTACH_TIMEOUT_SECONDS = 120
_decode_claims = msgspec.msgpack.Decoder(list[Claim]).decode


class ChannelClosed(Exception):
    """The supervisor has closed the channel, so the runner must exit."""


class RunnerChannel:
    """Receives claims from the supervisor, and sends it events."""

    def __init__(self) -> None:
        self._decoder = protocol.FrameDecoder()
        self._claims: deque[tuple[int, Claim]] = deque()
        # Re-entrant, since a signal handler may print.
        self._write_lock = threading.RLock()
        self.is_open = False
        #: The last sequence number of each dispatch that has arrived and not yet finished.
        self.dispatch_ends: set[int] = set()

    def listen(self) -> str:
        """Open the listening socket, and return the address that the supervisor connects to."""
        name = f"django-ray-{secrets.token_hex(8)}"
        # An abstract socket on Linux needs no file, which a killed runner would leave behind.
        address = f"\0{name}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/{name}"
        self._listen_socket = socket.create_server(address, family=socket.AF_UNIX)
        self._address = address
        return address

    def accept(self) -> None:
        """Wait for the supervisor to connect, and receive the four pipes from it."""
        self._listen_socket.settimeout(ATTACH_TIMEOUT_SECONDS)
        with self._listen_socket:
            while not _is_same_user(peer := self._listen_socket.accept()[0]):
                peer.close()
        self._socket = peer
        if sys.platform != "linux":
            os.unlink(self._address)
        self._socket.setblocking(True)
        pipes = socket.recv_fds(self._socket, 1, 4)[1]
        self.start_pipe, self._event_pipe, self.control_pipe, self._liveness_pipe = pipes
        for pipe in pipes:
            os.set_inheritable(pipe, False)
        self._arm_liveness_pipe()
        self.is_open = True
        os.register_at_fork(after_in_child=self.close)

    def read_next_task(self) -> tuple[int, Claim] | None:
        """Return the sequence number and claim of the next task, if any. Not thread-safe."""
        try:
            data = os.read(self.start_pipe, SEQUENCE_NUMBER.size)
        except BlockingIOError:
            return None
        if not data:
            raise ChannelClosed
        (sequence_number,) = SEQUENCE_NUMBER.unpack(data)
        while True:
            while not self._claims:
                self._receive_dispatches()
            # Claims with lower sequence numbers were revoked.
            if (entry := self._claims.popleft())[0] == sequence_number:
                return entry
            self.dispatch_ends.discard(entry[0])

    def refuse_tasks(self) -> None:
        """Leave unstarted tasks for the supervisor to revoke.

        Raises ChannelClosed once the supervisor has closed the start pipe.
        """
        poller = select.poll()
        poller.register(self.start_pipe, select.POLLIN)
        for _, events in poller.poll(0):
            if events & select.POLLHUP:
                raise ChannelClosed
            # The caller would otherwise spin until the supervisor has emptied the pipe.
            time.sleep(0.001)

    def wait_for_task(self, timeout: float | None) -> bool:
        """Wait up to `timeout` seconds, and return whether the start pipe is readable."""
        poller = select.poll()
        poller.register(self.start_pipe, select.POLLIN)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def write_event(self, kind: int, sequence_number: int, body: bytes) -> None:
        """Write an event to the event pipe, blocking while the pipe is full."""
        event = EVENT_HEADER.pack(kind, sequence_number, len(body)) + body
        with self._write_lock:
            while True:
                try:
                    written = os.write(self._event_pipe, event)
                except BlockingIOError:
                    written = 0
                if written == len(event):
                    return
                event = event[written:]
                self.notify()
                poller = select.poll()
                poller.register(self._event_pipe, select.POLLOUT)
                poller.poll()

    def notify(self) -> None:
        """Wake the supervisor, so that it reads the event pipe now."""
        self._socket.send(b"!")

    def _receive_dispatches(self) -> None:
        if not (data := self._socket.recv(2**18)):
            raise ChannelClosed
        for dispatch in self._decoder.feed(data):
            assert isinstance(dispatch, Dispatch)
            self._claims.extend(
                enumerate(_decode_claims(dispatch.claims), dispatch.first_sequence_number)
            )
            self.dispatch_ends.add(dispatch.sequence_numbers[-1])

    def _arm_liveness_pipe(self) -> None:
        """Have the kernel kill this process group when the liveness pipe closes.

        Unlike a handler or a thread, this works even while C code holds the GIL.
        """
        if os.getpgid(0) != os.getpid():
            os.setpgid(0, 0)
        if hasattr(fcntl, "F_SETSIG"):
            fcntl.fcntl(self._liveness_pipe, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(self._liveness_pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self._liveness_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        """Close the socket. Forked children do too, or the runner's exit would go undetected."""
        if self.is_open:
            self.is_open = False
            self._socket.close()


def _is_same_user(peer: socket.socket) -> bool:
    """Return whether `peer` has this process's UID: abstract sockets have no permissions."""
    if sys.platform != "linux":
        return True
    _, uid, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


class ForwardedOutput(io.RawIOBase):
    """Sends stdout or stderr through the event pipe, so none is lost if the runner is killed."""

    def __init__(self, descriptor: int, channel: RunnerChannel) -> None:
        self._descriptor, self._channel = descriptor, channel

    def as_text(self) -> io.TextIOWrapper:
        """Return a UTF-8 text stream that writes to this one."""
        return open_shared_stream(self, "utf-8")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if not self._channel.is_open:
            return os.write(self._descriptor, data)
        # Writes of up to PIPE_BUF bytes are atomic, so an interrupt cannot truncate the event.
        chunk = bytes(data[: select.PIPE_BUF - EVENT_HEADER.size])
        self._channel.write_event(protocol.PRINT, self._descriptor, chunk)
        return len(chunk)
