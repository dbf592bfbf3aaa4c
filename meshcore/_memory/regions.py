"""A stretch of memory, and what keeps it valid."""

from collections.abc import Callable
from typing import Any

import msgspec

from meshcore._native import address_of, ffi
from meshcore._native.cuda import Device, Event


class Finalizer:
    """Calls `on_release` when the last reference to it goes, on whichever thread that is."""

    __slots__ = ("_keep", "_on_release")

    def __init__(self, on_release: Callable[[], object], keep: object = None) -> None:
        self._on_release = on_release
        self._keep = keep

    def __del__(self) -> None:
        self._on_release()


class Region(msgspec.Struct, frozen=True, eq=False):
    address: int
    size: int
    owner: object
    device: Device | None = None  # None in host memory
    written: Event | None = None  # it may be read only once this is done

    @classmethod
    def of(cls, buffer: Any) -> "Region":
        """Of anything that exports contiguous bytes."""
        exported = ffi.from_buffer(buffer)
        return cls(address_of(exported), len(exported), exported)

    def part(self, start: int, size: int) -> "Region":
        """Up to `size` bytes from `start`."""
        size = min(size, self.size - start)
        return Region(self.address + start, size, self.owner, self.device, self.written)

    def view(self) -> memoryview:
        """It holds the owner, and so does any array that is made of it."""
        assert self.device is None
        pointer = ffi.gc(ffi.cast("char *", self.address), lambda _, owner=self.owner: None)
        return memoryview(ffi.buffer(pointer, self.size))
