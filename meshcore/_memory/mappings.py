"""Host memory: private pages, and segments that other processes can map.

A segment is a memfd. It has no name in any file system, so it goes with its last user however
that ends (G1), and the size of /dev/shm does not limit it. Another process opens it as
/proc/PID/fd/FD.
"""

import enum
import functools
import os
import weakref
from typing import Any

import msgspec

from meshcore._memory.copier import Copier
from meshcore._memory.descriptors import open_theirs, place_of
from meshcore._native import address_of, ffi, libc
from meshcore._native.linux import memfd_create

_QUICK = 8 << 20  # unmapping this much takes a millisecond or two

# Each counts against vm.max_map_count, which is 65,530 by default.
MAX_OPENED = 32_768
_opened: weakref.WeakSet["Mapping"] = weakref.WeakSet()


class SegmentName(msgspec.Struct, frozen=True, array_like=True, tag=0):
    key: bytes
    size: int
    place: bytes


class Mapping:
    """Readable and writable pages, until the last reference goes. Making one raises `OSError`."""

    device = None
    name: SegmentName | None = None
    size = 0

    def __init__(self, copier: Copier, size: int, fd: int = -1, *, shared: bool = False) -> None:
        """Unless it is `shared`, a write copies the page, and nobody else sees it."""
        flags = libc.MAP_SHARED if shared else libc.MAP_PRIVATE
        flags |= libc.MAP_ANONYMOUS if fd < 0 else libc.MAP_NORESERVE
        protection = libc.PROT_READ | libc.PROT_WRITE
        pointer = _checked(libc.mmap(ffi.NULL, size, protection, flags, fd, 0))
        if fd < 0:
            libc.madvise(pointer, size, libc.MADV_HUGEPAGE)
        self._unmap = functools.partial(_unmap, ffi.cast("char *", pointer), size)
        self._copier = copier
        self.address = address_of(pointer)
        self.size = size

    def __del__(self) -> None:
        if self.size > _QUICK:
            self._copier.dispose(self._unmap)
        elif self.size:
            self._unmap()


def _checked(pointer: Any) -> Any:
    if int(ffi.cast("intptr_t", pointer)) == -1:
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    return pointer


def _unmap(pointer: Any, size: int) -> None:
    # In pieces, since munmap would keep every other thread from mapping anything meanwhile.
    for start in range(_QUICK, size, _QUICK):
        libc.madvise(pointer + start, min(_QUICK, size - start), libc.MADV_DONTNEED)
    libc.munmap(pointer, size)


class Segment(Mapping):
    name: SegmentName

    _fd = -1

    def __init__(self, copier: Copier, size: int) -> None:
        key = os.urandom(12)
        self._fd = memfd_create(_label(key))
        os.ftruncate(self._fd, size)
        super().__init__(copier, size, self._fd, shared=True)
        self.name = SegmentName(key, size, place_of(self._fd))

    def seal(self) -> None:
        """Nobody can open it from now on. It lives on in the mappings that there are."""
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self) -> None:
        self.seal()
        super().__del__()


class Exclusive(Mapping):
    """A segment that nobody else will read. It is shared only so that a write copies no page.

    A child of `fork` would share it too, so it can be made private in place. That takes a second
    mapping, made while the segment can still be opened.
    """

    def __init__(self, copier: Copier, size: int, fd: int) -> None:
        self._spares = [spare := Mapping(copier, size, fd)]
        _opened.add(spare)
        super().__init__(copier, size, fd, shared=True)

    def make_private(self) -> None:
        """In one step, and with every write so far kept, whatever other threads are doing."""
        if self._spares:
            spare, flags = self._spares.pop(), libc.MREMAP_MAYMOVE | libc.MREMAP_FIXED
            old, new = (ffi.cast("void *", each.address) for each in (spare, self))
            _checked(libc.mremap(old, self.size, self.size, flags, new))
            spare.size = 0  # so that it does not unmap what has taken its place


class Access(enum.IntEnum):  # a key for every large message, and an `Enum` is hashed in Python
    """What a write to another process's segment does."""

    PRIVATE = enum.auto()  # it copies the page
    EXCLUSIVE = enum.auto()
    SHARED = enum.auto()  # every other process sees it


def open_segment(copier: Copier, name: SegmentName, access: Access) -> Mapping | None:
    """`None` if its maker has gone, or is another user's or container's, or we are at a limit."""
    if len(_opened) >= MAX_OPENED:
        return None
    fd = open_theirs(name.place, f"/memfd:{_label(name.key)} (deleted)", os.O_RDWR)
    if fd is None:
        return None
    try:
        if access is Access.EXCLUSIVE:
            mapping: Mapping = Exclusive(copier, name.size, fd)
        else:
            mapping = Mapping(copier, name.size, fd, shared=access is Access.SHARED)
    except OSError:
        return None
    finally:
        os.close(fd)
    _opened.add(mapping)
    return mapping


def _label(key: bytes) -> str:
    return f"meshcore-{key.hex()}"
