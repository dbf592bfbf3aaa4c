"""A pipe that any number of processes on this host can put small, tagged values into.

It costs a microsecond more than a ring in shared memory. For that the kernel orders memory, which
Python has no way to do, and wakes a reader that sleeps. A write of up to PIPE_BUF bytes is never
torn, so a value goes in packets of that size. If the pipe fills, the writer gives the value up.
"""

import select
import struct
from collections.abc import Callable

from meshcore._transport.platform import Platform
from meshcore.abc import Pipe

MAX_VALUE = 64 << 10
_ROOM = 256 << 10
_HEAD = struct.Struct("<QqII")  # the writer, the tag, where this piece starts, and the whole size
_PIECE = select.PIPE_BUF - _HEAD.size
_NUDGE = _HEAD.pack(0, 0, 0, 0)


class PipeReader:
    """For one thread at a time, apart from `nudge`. Making one may raise `OSError`."""

    def __init__(self, platform: Platform, on_value: Callable[[int, bytes], object]) -> None:
        self._pipe = pipe = platform.pipes.create(_ROOM)
        self.name = pipe.name
        self.block = pipe.block
        self.wait = pipe.wait
        self._clock = platform.clock
        self._yield_core = platform.yield_core
        self._is_open = True
        self._on_value = on_value
        self._buffer = memoryview(bytearray(_ROOM))
        self._pieces: dict[int, list[bytes]] = {}

    def spin(self, seconds: float) -> bool:
        """Poll until there is something to read, and say whether there is."""
        is_readable, now = self._pipe.is_readable, self._clock
        until = now() + seconds
        while not is_readable():
            if now() > until:
                return False
            self._yield_core()  # whoever we wait for may need this very core
        return True

    def nudge(self) -> None:
        """End a wait. If the pipe is too full for that, no wait will last."""
        if self._is_open:
            self._pipe.write(_NUDGE)

    def read(self) -> None:
        """The buffer holds all that the pipe can, so no packet is ever cut."""
        data, at = self._buffer, 0
        end = self._pipe.read_into(data) or 0
        while at < end:
            writer, tag, start, size = _HEAD.unpack_from(data, at)
            at += _HEAD.size
            piece = bytes(data[at : at + min(size - start, _PIECE)])
            at += len(piece)
            if len(piece) < size:
                self._gather(writer, tag, start, size, piece)
            elif writer:
                self._on_value(tag, piece)

    def close(self) -> None:
        self._is_open = False
        self._pipe.close()
        self._on_value = lambda tag, value: None

    def _gather(self, writer: int, tag: int, start: int, size: int, piece: bytes) -> None:
        if not start:
            self._pieces[writer] = []  # in place of any value that was given up
        self._pieces[writer].append(piece)
        if start + len(piece) == size:
            self._on_value(tag, b"".join(self._pieces.pop(writer)))


class PipeWriter:
    def __init__(self, pipe: Pipe, id: int) -> None:
        """`id` is not 0, and no other writer has it."""
        self._pipe = pipe
        self._id = id

    def write(self, tag: int, value: bytes) -> bool:
        """Whether it went. If not, the reader will never see any of it."""
        size, write = len(value), self._pipe.write
        if size <= _PIECE:
            return bool(write(_HEAD.pack(self._id, tag, 0, size) + value))
        return size <= MAX_VALUE and all(
            write(_HEAD.pack(self._id, tag, start, size) + value[start : start + _PIECE])
            for start in range(0, size, _PIECE)
        )

    def close(self) -> None:
        self._pipe.close()
