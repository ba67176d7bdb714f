"""The supervisor's end of its connection to a runner. `protocol` describes the pipes."""

import asyncio
import fcntl
import os
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from django_ray.supervision import protocol
from django_ray.supervision.protocol import COMMAND, EVENT_HEADER, SEQUENCE_NUMBER, STOP_REASONS

# Kind, sequence number and body.
type RunnerEvent = tuple[int, int, bytes]


class SupervisorChannel:
    """Sends claims and commands to one runner and reads its events, without blocking."""

    def __init__(
        self, path: str, on_notify: Callable[[], None], on_close: Callable[[], None]
    ) -> None:
        self._on_notify, self._on_close = on_notify, on_close
        self._loop = asyncio.get_running_loop()
        self._unsent, self._unread = bytearray(), b""
        #: Sequence numbers that were still in the start pipe at the last read.
        self.unstarted: deque[int] = deque()
        self.is_start_pipe_closed = False
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._start_pipe_reader, self._start_pipe = os.pipe()
        self._event_pipe, event_writer = os.pipe()
        control_reader, self._control_pipe = os.pipe()
        liveness_reader, self._liveness_pipe = os.pipe()
        for pipe in (
            self._start_pipe_reader,
            self._start_pipe,
            self._event_pipe,
            event_writer,
            self._control_pipe,
        ):
            os.set_blocking(pipe, False)
        runner_ends = [event_writer, control_reader, liveness_reader]
        socket.send_fds(self._socket, [b"!"], [self._start_pipe_reader, *runner_ends])
        for pipe in runner_ends:
            os.close(pipe)
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._read_socket)

    def send_dispatch(self, dispatch: protocol.Dispatch) -> range:
        """Send `dispatch`, and return the sequence numbers that did not fit in the start pipe.

        Linux reduces the capacity of new pipes for a user who has many.
        """
        self._unsent += protocol.encode_frame(dispatch)
        self._flush()
        count = 0
        with suppress(BlockingIOError):
            packed = struct.pack(f"<{dispatch.count}Q", *dispatch.sequence_numbers)
            count = os.write(self._start_pipe, packed) // SEQUENCE_NUMBER.size
        self.unstarted += dispatch.sequence_numbers[:count]
        return dispatch.sequence_numbers[count:]

    def revoke_unstarted(self) -> list[int]:
        """Empty the start pipe, and return the sequence numbers that were still in it."""
        count = 0
        with suppress(BlockingIOError):
            while self.unstarted and (data := os.read(self._start_pipe_reader, 2**16)):
                count += len(data) // SEQUENCE_NUMBER.size
        return [self.unstarted.pop() for _ in range(count)][::-1]

    def read_events(self) -> tuple[set[int], list[RunnerEvent]]:
        """Return the sequence numbers started and the events written since the last call."""
        chunks = [self._unread]
        with suppress(BlockingIOError):
            while chunk := os.read(self._event_pipe, 2**16):
                chunks.append(chunk)
                if len(chunk) < 2**15 or len(chunks) > 64:
                    break
        # Counted after reading the events, so that every task that they mention is in `started`.
        (unread_bytes,) = struct.unpack(
            "i", fcntl.ioctl(self._start_pipe_reader, termios.FIONREAD, b"\0" * 4)
        )
        pop_unstarted = self.unstarted.popleft
        started = {
            pop_unstarted()
            for _ in range(len(self.unstarted) - unread_bytes // SEQUENCE_NUMBER.size)
        }
        return started, self._parse_events(b"".join(chunks))

    def send_command(
        self, command: int, sequence_number: int = 0, reason: str | None = None
    ) -> None:
        """Write `command` to the control pipe, or drop it if the pipe is full or closed."""
        # A runner that is too unresponsive to read its commands will be killed instead.
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(
                self._control_pipe,
                COMMAND.pack(
                    command, STOP_REASONS.index(reason or STOP_REASONS[0]), sequence_number
                ),
            )

    def close_start_pipe(self) -> None:
        """Close the start pipe, which tells the runner to exit."""
        if not self.is_start_pipe_closed:
            self.is_start_pipe_closed = True
            os.close(self._start_pipe)

    def close(self) -> None:
        """Close the socket and all pipes. On Linux, that kills a runner that is still alive."""
        self.close_start_pipe()
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        for pipe in (
            self._start_pipe_reader,
            self._event_pipe,
            self._control_pipe,
            self._liveness_pipe,
        ):
            os.close(pipe)

    def _parse_events(self, data: bytes) -> list[RunnerEvent]:
        events, start, header_size = [], 0, EVENT_HEADER.size
        while len(data) - start >= header_size:
            kind, sequence_number, length = EVENT_HEADER.unpack_from(data, start)
            if (end := start + header_size + length) > len(data):
                break
            events.append((kind, sequence_number, data[start + header_size : end]))
            start = end
        self._unread = data[start:]
        return events

    def _flush(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._socket, self._resume_flush)

    def _resume_flush(self) -> None:
        self._loop.remove_writer(self._socket)
        self._flush()

    def _read_socket(self) -> None:
        try:
            is_alive = bool(self._socket.recv(4096))
        except BlockingIOError:
            return
        except OSError:
            is_alive = False
        if is_alive:
            self._on_notify()
        else:
            self._on_close()
