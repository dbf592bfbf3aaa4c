"""System calls that `os` and `signal` lack, always or when built against an old libc, as in conda.

Each raises `OSError` as theirs do, and no descriptor is inherited across an exec.
"""

import ctypes
import os

# These two have the same numbers on x86-64, ARM and POWER, and no wrappers before glibc 2.36.
SYS_PIDFD_SEND_SIGNAL, SYS_PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1
PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER, PR_SET_PTRACER = 1, 15, 36, 0x59616D61

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _syscall(SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def prctl(option: int, value: int | bytes) -> None:
    word = value if isinstance(value, bytes) else ctypes.c_ulong(value)
    _checked(_libc.prctl(option, word, *[ctypes.c_ulong(0)] * 3))


def _syscall(*words: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, words)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
