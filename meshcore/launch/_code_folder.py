"""The temporary folder that has a job's `code=` on a host.

The template removes it. If that is killed, a shell that was left waiting does. If both are, as
with a whole control group, the next agent on the host finds the folder unlocked, and does (G1).
"""

import contextlib
import os
import shutil
import socket
import tempfile
from pathlib import Path

from meshcore._base.system import fcntl


def make_code_folder() -> str:
    """It forks. The lock and the pipe stay open, in this process and its later forks."""
    draft = tempfile.mkdtemp(prefix="meshcore-")  # under a name that nobody sweeps, until locked
    with contextlib.suppress(OSError):  # where there are no locks, nobody can sweep either
        fcntl.flock(os.open(draft, os.O_RDONLY), fcntl.LOCK_EX)
    os.rename(draft, folder := f"{draft}{_suffix()}")
    read_end, _ = os.pipe()
    if not os.fork():
        try:
            os.setsid()
            os.dup2(read_end, 0)
            os.closerange(1, 3)  # or a launcher would wait for their end
            os.execlp("sh", "sh", "-c", 'read _; rm -rf "$0"', folder)
        finally:
            os._exit(1)
    os.close(read_end)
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
