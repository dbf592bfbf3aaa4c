"""An array as an outline and its items in host memory, for a library that stores it."""

from typing import Any

import msgspec

from meshcore._memory.copier import Copier
from meshcore._memory.copying import assign, failing
from meshcore._memory.gpu import GpuJob, region_of
from meshcore._memory.kinds import Dress, GpuKind, HostKind, Kind, Shape
from meshcore._memory.libraries import kind_of
from meshcore._memory.regions import Region
from meshcore._memory.streams import Contexts


class Outline(msgspec.Struct, frozen=True):
    kind: Kind
    dtype: Any
    shape: Shape
    dress: Dress


def is_array(value: object) -> bool:
    return kind_of(value) is not None


def is_on_gpu(value: object) -> bool:
    return isinstance(kind_of(value), GpuKind)


async def flatten(value: Any, copier: Copier, contexts: Contexts) -> tuple[Outline, memoryview]:
    """The items are in C order, and may be `value`'s own memory. Raises `TransferError`."""
    kind = kind_of(value)
    assert kind is not None
    job = GpuJob(copier, contexts)
    array, dress = job.undress(kind, value)
    outline = Outline(kind, kind.dtype(array), tuple(array.shape), dress)
    if isinstance(kind, HostKind) and array.nbytes and kind.is_dense(array):
        return outline, region_of(kind, array).view()
    with failing("an array could not be copied"):
        items = memoryview(bytearray(array.nbytes))
        if isinstance(kind, GpuKind):
            await job.copy([(Region.of(items), await job.dense(kind, array))])
        elif isinstance(kind, HostKind) and items:
            await assign(copier, kind, kind.view(items, outline.dtype, outline.shape), array)
    return outline, items


async def rebuild(outline: Outline, items: memoryview, copier: Copier, contexts: Contexts) -> Any:
    """An array in host memory is a view of `items`. Raises `TransferError`."""
    kind = outline.kind
    if isinstance(kind, HostKind):
        array = kind.view(items, outline.dtype, outline.shape)
    else:
        assert isinstance(kind, GpuKind)
        with failing("an array could not be put on a GPU"):
            job = GpuJob(copier, contexts)
            (array,) = await job.new(kind, [(outline.dtype, outline.shape)])
            await job.copy([(region_of(kind, array), Region.of(items))])
    return outline.dress(array) if outline.dress else array
