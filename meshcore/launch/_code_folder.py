"""The temporary folder that has a job's `code=` on a host.

The template and all its forks hold a lock on it. The template removes it, or else the agent. If
both are killed at once, the next agent on that host finds it unlocked, and does.
"""

import contextlib
import os
import shutil
import socket
import tempfile
from pathlib import Path

from meshcore._base.system import fcntl


def make_code_folder() -> str:
    draft = tempfile.mkdtemp(prefix="meshcore-")  # under a name that nobody sweeps, until locked
    with contextlib.suppress(OSError):  # where there are no locks, nobody can sweep either
        fcntl.flock(os.open(draft, os.O_RDONLY), fcntl.LOCK_EX)
    os.rename(draft, folder := f"{draft}{_suffix()}")
    return folder


def remove_abandoned_code() -> None:
    with contextlib.suppress(OSError):  # there may be no temporary folder at all
        for folder in Path(tempfile.gettempdir()).glob(f"meshcore-*{_suffix()}"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, fd := os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW))
                if os.fstat(fd).st_uid == os.geteuid():
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


def _suffix() -> str:
    """A lock on a folder does not reach the other hosts that share it."""
    return f"-code-on-{socket.gethostname()}"
