"""System calls that `os` and `signal` lack, always or when built against an old libc, as in conda.

Each raises `OSError` as theirs do, and no descriptor is inherited across an exec.
"""

import ctypes
import errno
import functools
import os

_SYS_PIDFD_OPEN = 434  # on x86-64, ARM and POWER alike; it has no wrapper before glibc 2.36
_CLOCK_MONOTONIC = 1
_MFD_CLOEXEC = 1
PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER, PR_SET_PTRACER = 1, 15, 36, 0x59616D61


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    return _checked(libc().memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(libc().syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def open_timerfd(period: float) -> int:
    """It becomes readable again every `period` seconds, and reading it does not block."""
    fd = _checked(libc().timerfd_create(_CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC))
    timespec = divmod(round(period * 1e9), 10**9)
    _checked(libc().timerfd_settime(fd, 0, (ctypes.c_long * 4)(*timespec, *timespec), None))
    return fd


def prctl(option: int, value: int | bytes) -> None:
    word = value if isinstance(value, bytes) else ctypes.c_ulong(value)
    _checked(libc().prctl(option, word, *[ctypes.c_ulong(0)] * 3))


def read_stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name: the state, the parent, and so on."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()
    except FileNotFoundError:
        raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH)) from None


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
