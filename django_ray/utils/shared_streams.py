"""Text streams that all tasks of a process share, and that none of them can close."""

import io
from collections.abc import Buffer

#: Set by each write, so that a runner need not flush after a task that printed nothing.
may_have_output = False


class _SharedBuffer(io.BufferedWriter):
    def write(self, data: Buffer) -> int:
        global may_have_output
        may_have_output = True
        return super().write(data)

    def close(self) -> None:
        self.flush()


class _SharedText(io.TextIOWrapper):
    def close(self) -> None:
        self.flush()

    def detach(self) -> io.BufferedWriter:
        return self.buffer  # type: ignore[return-value]


def open_shared_stream(raw: io.RawIOBase, encoding: str) -> io.TextIOWrapper:
    """Wrap `raw` in a line-buffered text stream whose `close()` only flushes."""
    return _SharedText(
        _SharedBuffer(raw), encoding, "backslashreplace", line_buffering=True, write_through=True
    )
