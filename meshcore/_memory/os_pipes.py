"""The kernel's pipes, which another process opens as it does a segment, through /proc."""

import contextlib
import fcntl
import io
import os
import select

import anyio
import msgspec

from meshcore._memory.descriptors import open_theirs, place_of
from meshcore.abc import Pipe, Pipes

# With both ends open, a reader never sees the end and a writer never gets SIGPIPE (G9).
_FLAGS = os.O_RDWR | os.O_NONBLOCK


class PipeName(msgspec.Struct, frozen=True, array_like=True):
    place: bytes
    link: str


class OsPipes(Pipes):
    def create(self, size: int) -> Pipe:
        ends = os.pipe()
        try:
            fd = os.open(f"/proc/self/fd/{ends[0]}", _FLAGS)
        finally:
            for end in ends:
                os.close(end)
        with contextlib.suppress(OSError):  # the user's pipes may have had their share
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)
        return _OsPipe(fd, PipeName(place_of(fd), f"pipe:[{os.fstat(fd).st_ino}]"))

    def open(self, name: PipeName) -> Pipe | None:
        fd = open_theirs(name.place, name.link, _FLAGS)
        return None if fd is None else _OsPipe(fd, name)


class _OsPipe(Pipe):
    def __init__(self, fd: int, name: PipeName) -> None:
        self.name = name
        self._file = io.FileIO(fd, "r+")
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def write(self, packet: bytes) -> bool:
        return not self._file.closed and bool(self._file.write(packet))

    def read_into(self, room: memoryview) -> int:
        return self._file.readinto(room) or 0

    def is_readable(self) -> bool:
        return bool(self._poll.poll(0))

    def block(self) -> None:
        self._poll.poll()

    async def wait(self) -> None:
        await anyio.wait_readable(self._file.fileno())

    def close(self) -> None:
        self._file.close()
