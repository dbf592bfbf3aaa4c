"""Where a rank keeps its partitions: in memory up to the limit, and the rest in one file.

Everything will be read exactly once, so nothing is gained by moving what is already in memory. What
comes once that is full goes straight to the file.
"""

import array
import contextlib
import io
import mmap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from meshcore.shuffle._files import open_temporary, read_at, write_at
from meshcore.shuffle._records import ALIGNMENT

ON_DISK: Final = -1
ON_GPU: Final = -2
_BLOCK = 64 << 20
_LONG = 4 << 20  # malloc would keep one of these for each thread that has read one


class Place(NamedTuple):
    where: int  # a block of memory, `ON_DISK` or `ON_GPU`
    start: int
    size: int


class Store:
    def __init__(self, memory_limit: float, folder: str | None) -> None:
        self.folder = folder
        self.bytes_spilled = 0
        self._room = memory_limit
        self._blocks: list[memoryview] = []
        self._used = 0  # of the last block
        self._file: io.FileIO | None = None
        self._file_size = 0
        self._gpu_arrays: list[Any] = []
        # For each pile, its order and its place. There may be millions, so they are not objects.
        self._piles: dict[int, array.array[int]] = defaultdict(lambda: array.array("q"))

    def open_file(self) -> io.FileIO:
        if self._file is None:
            self._file = open_temporary(self.folder)
        return self._file

    def reserve(self, size: int) -> Place:
        taken = size + -size % ALIGNMENT
        if taken > self._room:
            self._file_size += size
            return Place(ON_DISK, self._file_size - size, size)
        if not self._blocks or self._used + taken > len(self._blocks[-1]):
            self._blocks.append(_map(int(max(taken, min(_BLOCK, self._room)))))
            self._used = 0
        self._room -= taken
        self._used += taken
        return Place(len(self._blocks) - 1, self._used - taken, size)

    def keep_on_gpu(self, chunk: Any) -> Place | None:
        if chunk.nbytes > self._room:
            return None
        self._room -= chunk.nbytes
        self._gpu_arrays.append(chunk)
        return Place(ON_GPU, len(self._gpu_arrays) - 1, chunk.nbytes)

    def view(self, place: Place) -> memoryview:
        return self._blocks[place.where][place.start : place.start + place.size]

    def spill(self, writes: Iterable[tuple[int, memoryview]]) -> None:
        """It blocks."""
        for at, data in writes:
            write_at(self.open_file(), at, data)
            self.bytes_spilled += len(data)

    def add_pile(self, partition: int, order: int, place: Place) -> None:
        self._piles[partition].extend((order, *place))

    def take_piles(self, partition: int) -> list[Place]:
        numbers = self._piles.pop(partition, array.array("q"))
        starts = sorted(range(0, len(numbers), 4), key=numbers.__getitem__)
        return [Place(*numbers[at + 1 : at + 4]) for at in starts]

    def take_from_gpu(self, place: Place) -> Any:
        chunk, self._gpu_arrays[place.start] = self._gpu_arrays[place.start], None
        return chunk

    def read(self, places: Sequence[Place]) -> list[memoryview]:
        """It blocks."""
        assert self._file is not None
        piles = [memoryview(bytearray(size)) if size < _LONG else _map(size) for *_, size in places]
        for place, room in zip(places, piles, strict=True):
            read_at(self._file, place.start, room)
        return piles

    def close(self) -> None:
        """Chunks that were given out keep their blocks (G11)."""
        self._blocks, self._gpu_arrays = [], []
        self._piles.clear()
        if self._file is not None:
            self._file.close()


def _map(size: int) -> memoryview:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # touching fresh pages is most of a shuffle's time
        block.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(block)
