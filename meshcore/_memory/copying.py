"""Copying one array into another, whatever their libraries, devices and strides."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from meshcore._base.errors import MeshError, TransferError, summarize
from meshcore._memory.copier import SLICE, Copier
from meshcore._memory.gpu import GpuJob, region_of
from meshcore._memory.kinds import GpuKind, HostKind, Kind
from meshcore._memory.libraries import BYTES, NUMPY, RawArray, kind_of
from meshcore._memory.mappings import Mapping
from meshcore._memory.pieces import cut, pieces
from meshcore._memory.regions import Region


async def assign(copier: Copier, kind: HostKind, to: Any, source: Any) -> None:
    """`to[...] = source`, a slice at a time."""
    for piece in pieces(source.shape, source.itemsize, SLICE):
        await copier.pace(piece.size)
        kind.assign(cut(to, piece), cut(source, piece))


async def copy_arrays(copier: Copier, job: GpuJob, pairs: Iterable[tuple[Any, Any]]) -> None:
    """Each pair is to and from, of one shape and dtype. Raises `TransferError`.

    A source may be a `Region` with its items in C order, if no stream of the user's writes it.
    """
    direct = []
    with failing("the array could not be copied"):
        for value, source in pairs:
            to_kind = kind_of(value)
            assert to_kind is not None
            to_kind.note_write(value)
            to, _ = job.undress(to_kind, value)
            if isinstance(source, Region):
                if source.device and to_kind.is_dense(to):
                    direct.append((job.follow(to_kind, to), source))
                    continue
                source = array_like(source, value)
            kind = kind_of(source)
            assert kind is not None
            source, _ = job.undress(kind, source)
            is_on_gpu = isinstance(to_kind, GpuKind) or isinstance(kind, GpuKind)
            if is_on_gpu and to_kind.is_dense(to) and kind.is_dense(source):
                direct.append((job.follow(to_kind, to), job.follow(kind, source)))
            else:
                for piece in pieces(source.shape, source.itemsize):
                    await _copy(copier, job, to_kind, cut(to, piece), kind, cut(source, piece))
        if direct:
            await job.copy(direct)


def shaped(kind: Kind, value: Any) -> Any:
    """What has the shape and dtype of `value`. Undressing it might compute something."""
    return memoryview(value) if kind is BYTES else value


def array_like(region: Region, value: Any) -> Any:
    """The bytes of `region` as an array that `value` can be copied to or from."""
    kind = kind_of(value)
    assert kind is not None
    array = shaped(kind, value)
    dtype, shape = kind.dtype(array), tuple(array.shape)
    if region.device is not None:
        return RawArray(region, str(dtype), array.itemsize, shape)
    if isinstance(kind, HostKind) and kind is not BYTES:
        return kind.view(region.view(), dtype, shape)
    return NUMPY.view(region.view(), f"V{array.itemsize}", shape)


async def _copy(
    copier: Copier, job: GpuJob, to_kind: Kind, to: Any, kind: Kind, source: Any
) -> None:
    if to_kind is kind and isinstance(kind, HostKind):
        return await assign(copier, kind, to, source)
    dense = await _dense(copier, job, kind, source)
    if isinstance(to_kind, HostKind):
        if dense.device is not None:
            on_host = scratch(copier, dense.size)
            await job.copy([(on_host, dense)])
            dense = on_host
        view = to_kind.view(dense.view(), to_kind.dtype(to), tuple(to.shape))
        return await assign(copier, to_kind, to, view)
    assert isinstance(to_kind, GpuKind)
    if to_kind.is_dense(to):
        return await job.copy([(job.follow(to_kind, to), dense)])
    copy, region = job.new_like(to_kind, to)
    await job.copy([(region, dense)])
    await job.assign(to_kind, [(to, copy)])


async def _dense(copier: Copier, job: GpuJob, kind: Kind, array: Any) -> Region:
    if isinstance(kind, GpuKind):
        return await job.dense(kind, array)
    assert isinstance(kind, HostKind)
    if kind.is_dense(array):
        return region_of(kind, array)
    region = scratch(copier, array.nbytes)
    await assign(copier, kind, kind.view(region.view(), kind.dtype(array), array.shape), array)
    return region


def scratch(copier: Copier, size: int) -> Region:
    mapping = Mapping(copier, size)
    return Region(mapping.address, size, mapping)


@contextlib.contextmanager
def failing(what: str) -> Iterator[None]:
    """Whatever a library raises here is about this one transfer (G9)."""
    try:
        yield
    except Exception as error:
        error.__traceback__ = None  # its frames may hold much memory, on a GPU that is full
        why = str(error) if isinstance(error, MeshError) else summarize(error)
        raise TransferError(f"{what}: {why}") from error
