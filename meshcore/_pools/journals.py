"""A batch's results, written as they come to where they outlast the process that runs it.

A batch is answered as a whole, so a death would lose its results, and hide which item caused it.
The journal is a pipe of the caller's, and is read only if there is no answer.
- No item begins until the result before it has been written. So the first item that has no result
  there is the only one that may have run in vain.
- There is none on another host. Then any item of the batch may have run.
"""

import contextlib
import select
import struct
from typing import Self

from meshcore.abc import Pipe, Pipes

_SIZE = 256 << 10
_LENGTH = struct.Struct("I")


class Journal:
    def __init__(self, pipe: Pipe) -> None:
        self.name = pipe.name
        self.close = pipe.close
        self._pipe = pipe

    @classmethod
    def create(cls, pipes: Pipes) -> Self | None:
        with contextlib.suppress(OSError):
            return cls(pipes.create(_SIZE))
        return None

    @classmethod
    def open(cls, pipes: Pipes, name: object) -> Self | None:
        """For writing. An empty record tells the reader that it is in use."""
        if (pipe := pipes.open(name)) is None:
            return None
        if (journal := cls(pipe)).write(b""):
            return journal
        pipe.close()
        return None

    def write(self, record: bytes) -> bool:
        """Whether there was room. If not, nothing more may be written."""
        data, most = _LENGTH.pack(len(record)) + record, select.PIPE_BUF
        if len(data) <= most:
            return bool(self._pipe.write(data))
        return all(self._pipe.write(data[at : at + most]) for at in range(0, len(data), most))

    def take(self, room: memoryview) -> memoryview:
        """All that it holds, after which it can be used again."""
        return room[: self._pipe.read_into(room) or 0]


def new_room() -> memoryview:
    return memoryview(bytearray(_SIZE))


def records_in(data: memoryview) -> list[bytes] | None:
    """The whole ones, or `None` if the journal was not in use."""
    records, at = [], 0
    while at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size
        if (at := start + _LENGTH.unpack_from(data, at)[0]) <= len(data):
            records.append(bytes(data[start:at]))
    return records[1:] if records else None
