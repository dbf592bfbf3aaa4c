"""The runtime files by which a user finds their own jobs on this machine.

A job holds a lock on its file, which the kernel lets go of however the job ends. So a file that
can be locked is stale.
"""

import atexit
import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from meshcore._base.address import NodeRef
from meshcore._base.config import TLS
from meshcore._base.system import fcntl
from meshcore._transport.keys import Keyring


class Listing(msgspec.Struct, frozen=True):
    address: str
    ref: NodeRef
    keyring: Keyring
    tls: TLS | None
    encrypt: bool = True
    command: str = msgspec.field(default_factory=lambda: _command())


@contextlib.contextmanager
def listed(job: Listing) -> Iterator[None]:
    """Raises `OSError`."""
    folder, pid = _folders()[0], os.getpid()
    folder.mkdir(mode=0o700, exist_ok=True)
    _check_private(folder)
    path = folder / f"{pid}-{job.ref.id}.json"
    draft = path.with_suffix(".draft")

    def remove() -> None:
        if os.getpid() == pid:  # not in a forked child
            draft.unlink(missing_ok=True)
            path.unlink(missing_ok=True)

    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0) as file:
        atexit.register(remove)  # a portal may leave the node open
        try:
            fcntl.lockf(file, fcntl.LOCK_EX)  # of the kind that a forked child does not inherit
            file.write(msgspec.json.encode(job))
            draft.rename(path)
            yield
        finally:
            atexit.unregister(remove)
            remove()


def find_jobs() -> list[Listing]:
    """Those of other processes, by pid. Stale files are removed on the way."""
    jobs: list[Listing] = []
    for folder in _folders():
        with contextlib.suppress(OSError):
            _check_private(folder)
            # Closing a file would let go of this process's own lock on it.
            others = (
                it for it in folder.glob("*.json") if not it.name.startswith(f"{os.getpid()}-")
            )
            jobs += filter(None, map(_read, others))
    return sorted(jobs, key=lambda job: job.ref.pid)


def _read(path: Path) -> Listing | None:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return msgspec.json.decode(file.read(), type=Listing)
        path.unlink()
    return None


def _folders() -> list[Path]:
    """A job writes in the first. Batch systems often leave out the variable, or its folder."""
    runtime, fallback = os.environ.get("XDG_RUNTIME_DIR", ""), Path(f"/tmp/meshcore-{os.geteuid()}")
    is_usable = os.path.isabs(runtime) and os.access(runtime, os.W_OK)
    return [Path(runtime, "meshcore"), fallback] if is_usable else [fallback]


def _check_private(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} must be a folder that only this user can write in")


def _command() -> str:
    words = list(map(str, sys.argv))
    words[:1] = map(os.path.basename, words[:1])
    return " ".join(words)[:200].encode(errors="backslashreplace").decode()
