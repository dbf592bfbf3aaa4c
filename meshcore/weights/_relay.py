"""Serving other pulls from the arrays that one has filled, so that a relay needs no second copy.

During the pull the arrays are ours, and a box is served as soon as it has landed. Afterwards they
are the user's, who may change or free them at any moment, on any thread. So from then on:
- They are not kept alive, and are read through the kernel, for which a bad address is an error.
- What is read is served only if its checksum is that of what landed there.
- Only dense arrays in host memory are read at all.
Whatever cannot be served is `None`, and its reader goes to a publisher.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import anyio
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from meshcore._base.errors import TransferError
from meshcore._base.loop import Notifier
from meshcore._memory.gpu import region_of
from meshcore._memory.kinds import HostKind
from meshcore._memory.libraries import TORCH
from meshcore.weights._boxes import Box
from meshcore.weights._copying import Copying, gather
from meshcore.weights._layouts import Layout
from meshcore.weights._values import Local

# With a relay that says nothing. One that is only waiting says so four times as soon.
PATIENCE = 2.0
_MOST_OVERREAD = 32  # afterwards, a box is read with all that lies between its rows
_BLOCK = 128 << 10

# GMAC, as a checksum of 128 bits: with the processor's help it is ten times as fast as SHA-256.
_checksum = functools.partial(AESGCM(bytes(16)).encrypt, bytes(12), b"")


class _Landing:
    """Of one array, by blocks of its bytes in C order."""

    def __init__(self, local: Local) -> None:
        self.shard = local.shard
        self.pending = [0] * -(-local.shard.nbytes // _BLOCK)  # how many pieces each awaits
        self.checksums: dict[int, bytes] = {}
        self.address = local.kind.address(local.array)
        self.owner: Callable[[], object] | None = None
        if isinstance(local.kind, HostKind) and local.kind.is_dense(local.array):
            self.owner = weakref.ref(_owner_of(local))

    def blocks(self, box: Box) -> range:
        span, itemsize = box.span(self.shard.box), self.shard.itemsize
        return _blocks(span.start * itemsize, len(span) * itemsize)

    async def read_checked(self, start: int, size: int) -> memoryview:
        """Raises `OSError` if those bytes are not as they landed."""
        blocks = _blocks(start, size)
        first, stop = blocks.start * _BLOCK, min(blocks.stop * _BLOCK, self.shard.nbytes)
        with open("/proc/self/mem", "rb", buffering=0) as file:  # noqa: ASYNC230 - it is no disk
            run = memoryview(os.pread(file.fileno(), stop - first, self.address + first))
        for at, block in enumerate(blocks):
            if _checksum(run[at * _BLOCK :][:_BLOCK]) != self.checksums[block]:
                raise OSError("the array has changed")
        return run[start - first :][:size]


def _blocks(start: int, size: int) -> range:
    return range(start // _BLOCK, (start + size - 1) // _BLOCK + 1)


def _owner_of(local: Local) -> object:
    """What lives for as long as the memory does. The array may be a view that is soon dropped."""
    array = local.array
    if local.kind is TORCH:
        return array.untyped_storage()
    while hasattr(array.base, "base"):
        array = array.base
    return array


class Relay:
    """One is made before its pull asks for a lease, since its readers may be told first."""

    def __init__(self, layout: Layout, locals: list[Local], copying: Copying) -> None:
        self.layout = layout
        self._locals: list[Local] | None = locals
        self._copying = copying
        self._landings: list[_Landing] = []
        self._overlapping: set[int] = set()
        self._is_whole = False
        self._changed = Notifier()

    @property
    def is_pulling(self) -> bool:
        return self._locals is not None

    def begin(self, pieces: Iterable[tuple[int, Box]]) -> None:
        """With all that is to land."""
        self._landings = [_Landing(local) for local in self._locals or ()]
        self._overlapping = _overlapping(self._locals or [])
        for index, box in pieces:
            for block in self._landings[index].blocks(box):
                self._landings[index].pending[block] += 1

    def land(self, pieces: Iterable[tuple[int, Box]]) -> None:
        if not (self._landings and self._locals):
            return
        for index, box in pieces:
            landing, local = self._landings[index], self._locals[index]
            memory = region_of(local.kind, local.array).view() if landing.owner else None
            for block in landing.blocks(box):
                landing.pending[block] -= 1
                if memory and not landing.pending[block]:
                    landing.checksums[block] = _checksum(memory[block * _BLOCK :][:_BLOCK])
        self._changed.notify()

    def end(self, *, is_whole: bool) -> None:
        self._locals, self._is_whole = None, is_whole
        self._changed.notify()

    async def read(self, pieces: list[tuple[int, Box]]) -> list[Any] | None:
        """The bytes of each, or `None` if they have yet to land."""
        with anyio.move_on_after(PATIENCE / 4) as scope:
            for index, box in pieces:
                while self.is_pulling and not self._has(index, box):
                    await self._changed.wait()
        if scope.cancelled_caught:
            return None
        return [await self._read(index, box) for index, box in pieces]

    def _has(self, index: int, box: Box) -> bool:
        if not self._landings:
            return False
        blocks = self._landings[index].blocks(box)
        return not any(self._landings[index].pending[blocks.start : blocks.stop])

    async def _read(self, index: int, box: Box) -> Any:
        if not self._landings or index in self._overlapping:
            return None
        landing = self._landings[index]
        with contextlib.suppress(OSError, TransferError):
            if self._locals is not None:
                items = await self._copying.items_of(self._locals[index], box)
                if self.is_pulling:  # or else the user may have written meanwhile
                    return items
            is_compact = len(box.span(landing.shard.box)) <= _MOST_OVERREAD * box.size
            if self._is_whole and is_compact and landing.owner and landing.owner() is not None:
                return await gather(landing.read_checked, landing.shard, box)
        return None


def _overlapping(locals: list[Local]) -> set[int]:
    """Those that may share memory with another, which could then overwrite what has landed."""
    extents = [local.kind.extent(local.array) for local in locals]
    found, end, furthest = set(), 0, 0
    for index, extent in sorted(enumerate(extents), key=lambda it: it[1].start):
        if extent.start < end:
            found |= {index, furthest}
        if extent.stop > end:
            end, furthest = extent.stop, index
    return found
