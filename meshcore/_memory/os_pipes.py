"""The kernel's pipes, which another process opens as it does a segment, through /proc."""

import contextlib
import functools
import io
import os
import select

import anyio
import msgspec

from meshcore._base.system import fcntl
from meshcore._memory.descriptors import open_theirs, place_of
from meshcore.abc import Pipe, Pipes


def _flags() -> int:
    """With both ends open, a reader never sees the end and a writer never gets SIGPIPE (G9)."""
    return os.O_RDWR | os.O_NONBLOCK


class PipeName(msgspec.Struct, frozen=True, array_like=True):
    place: bytes
    link: str


class OsPipes(Pipes):
    def create(self, size: int) -> Pipe:
        ends = os.pipe()
        try:
            fd = os.open(f"/proc/self/fd/{ends[0]}", _flags())
        finally:
            for end in ends:
                os.close(end)
        with contextlib.suppress(OSError):  # the user's pipes may have had their share
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)
        return _OsPipe(fd, PipeName(place_of(fd), f"pipe:[{os.fstat(fd).st_ino}]"))

    def open(self, name: PipeName) -> Pipe | None:
        fd = open_theirs(name.place, name.link, _flags())
        return None if fd is None else _OsPipe(fd, name)


class _OsPipe:
    """Its methods are the file's own, since a wrapper would show in the time of a graph's run."""

    def __init__(self, fd: int, name: PipeName) -> None:
        self._file, poll = io.FileIO(fd, "r+"), select.poll()
        poll.register(fd, select.POLLIN)
        self.name = name
        self.write = self._file.write
        self.read_into = self._file.readinto
        self.is_readable = functools.partial(poll.poll, 0)
        self.block = poll.poll
        self.close = self._file.close

    async def wait(self) -> None:
        await anyio.wait_readable(self._file.fileno())
