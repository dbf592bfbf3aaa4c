"""Copies of what is being inserted, taken with no checkpoint, since the original may change.

All the inserts that are under way at a rank share some memory for them. What does not fit there is
written to a file, and read back as there is room to send it (G7).
"""

import functools
import io
from collections.abc import Sequence
from typing import TypeAlias

import msgspec

from meshcore import TransferError
from meshcore._memory.copier import Copier
from meshcore.shuffle._files import name_folder, open_temporary, read_at, write_at


class Written(msgspec.Struct, frozen=True):
    start: int
    size: int

    def __len__(self) -> int:
        return self.size


Kept: TypeAlias = bytes | memoryview | Written

_TRIFLE = 1 << 10  # less than its task takes


class Snapshots:
    """One rank's."""

    def __init__(self, room: float, folder: str | None, copier: Copier) -> None:
        self.room = room
        self.copier = copier
        self._folder = folder
        self._file: io.FileIO | None = None
        self._size = 0
        self.writers: set[Snapshot] = set()  # the file is kept for as long as there are any

    def write(self, writer: "Snapshot", pieces: Sequence[bytes | memoryview]) -> Written:
        start = self._size
        self.writers.add(writer)
        try:
            self._file = self._file or open_temporary(self._folder)
            for piece in pieces:
                write_at(self._file, self._size, memoryview(piece))
                self._size += len(piece)
        except OSError as error:
            raise TransferError(
                "nothing was inserted: a copy that does not fit in memory_limit could not be "
                f"written to {name_folder(self._folder)}: {error.strerror}"
            ) from error
        return Written(start, self._size - start)

    async def read(self, start: int, size: int) -> memoryview:
        assert self._file is not None
        room = memoryview(bytearray(size))
        try:  # to the end, since the file may be closed as soon as this is cancelled
            await self.copier.run_to_the_end(functools.partial(read_at, self._file, start, room))
        except OSError as error:
            raise TransferError(f"a copy that was written out cannot be read: {error}") from error
        return room

    def forget(self, writer: "Snapshot") -> None:
        self.writers.remove(writer)
        if self._file is not None and not self.writers:
            self.copier.dispose(self._file.close)  # freeing its pages may take a while
            self._file, self._size = None, 0


class Snapshot:
    """One insert's."""

    __slots__ = ("_all", "_taken")

    def __init__(self, snapshots: Snapshots) -> None:
        self._all = snapshots
        self._taken = 0

    def make_room(self, size: int) -> bool:
        """For a copy in memory, if it fits."""
        if size > self._all.room:
            return False
        self._all.room -= size
        self._taken += size
        return True

    def keep(self, pieces: Sequence[bytes | memoryview]) -> Kept:
        """A copy of them, end to end. Raises `TransferError`, as does `read`."""
        size = sum(map(len, pieces))
        if size < _TRIFLE or self.make_room(size):
            return b"".join(pieces)
        return self._all.write(self, pieces)

    async def read(self, kept: Kept, start: int = 0, size: int | None = None) -> bytes | memoryview:
        if not isinstance(kept, Written):
            return kept if size is None else memoryview(kept)[start : start + size]
        size = kept.size if size is None else min(size, kept.size - start)
        return await self._all.read(kept.start + start, size)

    def close(self) -> None:
        self._all.room += self._taken
        if self in self._all.writers:
            self._all.forget(self)
