"""A pipe that any number of processes on this host can put small, tagged values into.

It costs a microsecond more than a ring in shared memory. For that the kernel orders memory, which
Python has no way to do, and wakes a reader that sleeps. A write of up to PIPE_BUF bytes is never
torn, so a value goes in packets of that size. If the pipe fills, the writer gives the value up.
"""

import contextlib
import fcntl
import io
import os
import select
import struct
import time
from collections.abc import Callable

import anyio
import msgspec

from meshcore._memory.descriptors import open_theirs, place_of

MAX_VALUE = 64 << 10
_ROOM = 256 << 10
_HEAD = struct.Struct("<QqII")  # the writer, the tag, where this piece starts, and the whole size
_PIECE = select.PIPE_BUF - _HEAD.size
_NUDGE = _HEAD.pack(0, 0, 0, 0)
# With both ends open, a reader never sees the end and a writer never gets SIGPIPE (G9).
_FLAGS = os.O_RDWR | os.O_NONBLOCK


class PipeName(msgspec.Struct, frozen=True, array_like=True):
    place: bytes
    link: str


class PipeReader:
    """For one thread at a time, apart from `nudge`. Making one may raise `OSError`."""

    def __init__(self, on_value: Callable[[int, bytes], object]) -> None:
        ends = os.pipe()
        try:
            self._file = io.FileIO(os.open(f"/proc/self/fd/{ends[0]}", _FLAGS), "r+")
        finally:
            for end in ends:
                os.close(end)
        fd = self._file.fileno()
        with contextlib.suppress(OSError):  # the user's pipes may have had their share
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _ROOM)
        self.name = PipeName(place_of(fd), f"pipe:[{os.fstat(fd).st_ino}]")
        self._on_value = on_value
        self._buffer = memoryview(bytearray(_ROOM))
        self._pieces: dict[int, list[bytes]] = {}
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def spin(self, seconds: float) -> bool:
        """Poll until there is something to read, and say whether there is."""
        poll, now = self._poll.poll, time.perf_counter
        until = now() + seconds
        while not poll(0):
            if now() > until:
                return False
            os.sched_yield()  # whoever we wait for may need this very core
        return True

    def block(self) -> None:
        self._poll.poll()

    async def wait(self) -> None:
        await anyio.wait_readable(self._file.fileno())

    def nudge(self) -> None:
        """End a wait. If the pipe is too full for that, no wait will last."""
        if not self._file.closed:
            self._file.write(_NUDGE)

    def read(self) -> None:
        """The buffer holds all that the pipe can, so no packet is ever cut."""
        data, at = self._buffer, 0
        end = self._file.readinto(data) or 0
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
        self._file.close()
        self._on_value = lambda tag, value: None

    def _gather(self, writer: int, tag: int, start: int, size: int, piece: bytes) -> None:
        if not start:
            self._pieces[writer] = []  # in place of any value that was given up
        self._pieces[writer].append(piece)
        if start + len(piece) == size:
            self._on_value(tag, b"".join(self._pieces.pop(writer)))


class PipeWriter:
    def __init__(self, fd: int, id: int) -> None:
        self._file = io.FileIO(fd, "r+")
        self._id = id

    @classmethod
    def open(cls, name: PipeName, id: int) -> "PipeWriter | None":
        """`id` is not 0, and no other writer has it."""
        fd = open_theirs(name.place, name.link, _FLAGS)
        return None if fd is None else cls(fd, id)

    def write(self, tag: int, value: bytes) -> bool:
        """Whether it went. If not, the reader will never see any of it."""
        size, write = len(value), self._file.write
        if size <= _PIECE:
            return bool(write(_HEAD.pack(self._id, tag, 0, size) + value))
        return size <= MAX_VALUE and all(
            write(_HEAD.pack(self._id, tag, start, size) + value[start : start + _PIECE])
            for start in range(0, size, _PIECE)
        )

    def close(self) -> None:
        self._file.close()
