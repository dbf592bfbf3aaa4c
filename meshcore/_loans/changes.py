"""What a borrower has changed in its copy of an array, and writing just that into the lender's.

Items are compared as bits, so a NaN equals itself. Each field of a record is an item of its own.
NumPy does the work, whichever library the array is of.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from meshcore._memory.copier import SLICE, Copier
from meshcore._memory.copying import assign, failing, scratch
from meshcore._memory.flat import flatten
from meshcore._memory.gpu import GpuJob
from meshcore._memory.kinds import GpuKind, HostKind
from meshcore._memory.libraries import BYTES, NUMPY, kind_of
from meshcore._memory.regions import Region
from meshcore._memory.streams import Contexts


class Change(msgspec.Struct, frozen=True):
    """To one field of a run of items, which are counted in C order."""

    offset: int  # of the field, in its item
    start: int
    count: int
    mask: Any  # a bit for each item of the run, or `None` if all of them have changed
    values: Any


class Original:
    """The items of a borrowed copy, as they arrived."""

    _items: memoryview

    def __init__(self, copier: Copier, contexts: Contexts) -> None:
        self._copier = copier
        self._contexts = contexts

    async def record(self, value: Any) -> None:
        _, items = await flatten(value, self._copier, self._contexts)
        with failing("there is no room to note what the borrower changes"):
            self._items = scratch(self._copier, len(items) or 1).view()[: len(items)]
        await assign(self._copier, BYTES, self._items, items)

    async def changes(self, value: Any) -> list[Change]:
        """`value` is that copy, or what has been put in its place."""
        import numpy

        outline, items = await flatten(value, self._copier, self._contexts)
        if not items:
            return []
        size, changes = len(items) // int(numpy.prod(outline.shape)), []
        for offset, width in _fields(outline.dtype) if outline.kind is NUMPY else [(0, size)]:
            before, after = (
                numpy.ndarray(len(items) // size, _bits(width), each, offset, size)
                for each in (self._items, items)
            )
            for start in range(0, len(after), step := max(SLICE // size, 1)):
                await self._copier.pace(SLICE)
                values = after[start : start + step]
                mask = before[start : start + step] != values
                if mask.all():
                    changes.append(Change(offset, start, len(mask), None, values))
                elif mask.any():
                    bits = numpy.packbits(mask)
                    changes.append(Change(offset, start, len(mask), bits, values[mask]))
        return changes


async def apply(changes: list[Change], value: Any, job: GpuJob) -> None:
    """It writes to no other item, since those may be being written at this very moment.

    In host memory there is no checkpoint. Raises `TransferError`.
    """
    kind = kind_of(value)
    assert kind is not None
    array, _ = job.undress(kind, value)
    with failing("the array could not be written to"):
        kind.note_write(value)
        if isinstance(kind, GpuKind):
            region = job.follow(kind, array)
            runs = (run for each in changes for run in _runs(each, kind, array, region))
            return await job.copy(list(runs))
        assert isinstance(kind, HostKind)
        for change in changes:
            field, chosen = _field_of(kind, array, change), _chosen(change)
            (field.reshape(-1) if kind.is_dense(array) else field.flat)[chosen] = change.values


def _fields(dtype: Any, offset: int = 0) -> Iterator[tuple[int, int]]:
    """The offset and width of each."""
    if dtype.subdtype is not None:
        for start in range(0, dtype.itemsize, dtype.base.itemsize or 1):
            yield from _fields(dtype.base, offset + start)
    elif dtype.names is not None:
        for name in dtype.names:
            yield from _fields(dtype.fields[name][0], offset + dtype.fields[name][1])
    elif dtype.itemsize:
        yield offset, dtype.itemsize


def _bits(width: int) -> str:
    return f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"


def _chosen(change: Change) -> Any:
    import numpy

    if change.mask is None:
        return slice(change.start, change.start + change.count)
    return change.start + numpy.flatnonzero(numpy.unpackbits(change.mask))


def _field_of(kind: HostKind, array: Any, change: Change) -> Any:
    extent = kind.extent(array)
    memory = Region(extent.start, len(extent), array).view()
    start = kind.address(array) - extent.start + change.offset
    return NUMPY.view(memory, change.values.dtype, tuple(array.shape), start, kind.strides(array))


def _runs(
    change: Change, kind: GpuKind, array: Any, first: Region
) -> Iterator[tuple[Region, Region]]:
    """A copy for each run of changed items that lie side by side on the GPU."""
    import numpy

    chosen, size = numpy.r_[_chosen(change)], array.itemsize
    places = numpy.dot(kind.strides(array) or [0], numpy.unravel_index(chosen, array.shape or (1,)))
    cuts = [0, *(numpy.flatnonzero(numpy.diff(places) != size) + 1).tolist(), len(places)]
    values = Region.of(change.values)
    for start, stop in itertools.pairwise(cuts):
        source = values.part(start * size, (stop - start) * size)
        address = first.address + int(places[start])
        yield Region(address, source.size, first.owner, first.device), source
