"""Temporary files, and running out of descriptors."""

import errno
import io
import os
import tempfile

from meshcore._base.system import resource


def open_temporary(folder: str | None) -> io.FileIO:
    """It has no name, so it goes with this process however that ends (G1)."""
    try:
        return tempfile.TemporaryFile(buffering=0, dir=folder)
    except OSError as error:  # the search for a default folder hides why each one failed
        raise lack_of_descriptors() or error from None


def name_folder(folder: str | None) -> str:
    folder = folder or tempfile.tempdir
    return repr(folder) if folder else "the temporary folder"


def lack_of_descriptors() -> OSError | None:
    """An error that says so, if this process cannot open one more."""
    try:
        os.close(os.open("/", os.O_RDONLY))
    except OSError as error:
        if error.errno == errno.ENFILE:
            return OSError(error.errno, "its host has too few file descriptors (fs.file-max)")
        if error.errno == errno.EMFILE:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            why = f"it has too few file descriptors: all {limit} are open; raise `ulimit -n`"
            return OSError(error.errno, why)
    return None


def write_at(file: io.FileIO, at: int, data: memoryview) -> None:
    while data:
        done = os.pwrite(file.fileno(), data, at)
        at, data = at + done, data[done:]


def read_at(file: io.FileIO, at: int, room: memoryview) -> None:
    while room:
        done = os.preadv(file.fileno(), [room], at)
        if not done:
            raise OSError("the file is shorter than what was written to it")
        at, room = at + done, room[done:]
