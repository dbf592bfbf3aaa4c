"""Hearing of a process's end, with no thread and no signal handler.

That takes a pidfd. Linux before 5.3, gVisor and older seccomp profiles have none, so there a timer
has the waiter look in /proc.
"""

import contextlib
import errno
import os
import select
import time

import anyio

from meshcore._native.linux import open_timerfd, pidfd_open, read_stat

_LOOK_EVERY = 0.05  # seconds
_STATE, _THREADS, _STARTED = 0, 17, 19  # among `read_stat`'s


class ExitWatch:
    """It owns a descriptor, which becomes readable when `has_exited` is worth asking."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def fileno(self) -> int:
        return self._fd

    def has_exited(self) -> bool:
        """It reaps nothing."""
        return self._poll(0)

    async def wait(self) -> None:
        await anyio.lowlevel.checkpoint()
        while not self.has_exited():
            await anyio.wait_readable(self._fd)

    def block(self, seconds: float) -> None:
        """Until it has exited, or for that long."""
        deadline = time.monotonic() + seconds
        while not self.has_exited() and (left := deadline - time.monotonic()) > 0:
            self._poll(left)

    def close(self) -> None:
        os.close(self._fd)

    def _poll(self, seconds: float) -> bool:
        (poll := select.poll()).register(self._fd, select.POLLIN)
        return bool(poll.poll(seconds * 1000))


class _ByTimer(ExitWatch):
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._started = read_stat(pid)[_STARTED]  # which tells it from a later one of that number
        super().__init__(open_timerfd(_LOOK_EVERY))

    def has_exited(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            os.read(self._fd, 8)
        try:
            stat = read_stat(self._pid)
        except OSError as error:  # any other, such as a want of descriptors, shows nothing
            return isinstance(error, ProcessLookupError)
        # A process shows as a zombie as soon as its first thread has ended.
        is_zombie = stat[_STATE] in b"ZX" and int(stat[_THREADS]) <= 1
        return is_zombie or stat[_STARTED] != self._started


def watch_exit(pid: int) -> ExitWatch:
    """It raises `ProcessLookupError` if there is no such process."""
    try:
        return ExitWatch(pidfd_open(pid))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):
            raise
    return _ByTimer(pid)
