"""Copying one array into another, whatever their libraries, devices and strides."""

import contextlib
from collections.abc import Iterator
from typing import Any

from meshcore._base.errors import MeshError, TransferError, summarize
from meshcore._memory.copier import SLICE, Copier
from meshcore._memory.gpu import GpuJob
from meshcore._memory.kinds import GpuKind, HostKind, Kind
from meshcore._memory.libraries import kind_of
from meshcore._memory.mappings import Mapping
from meshcore._memory.regions import Region


async def assign(copier: Copier, kind: HostKind, to: Any, source: Any) -> None:
    """`to[...] = source`, a slice at a time."""
    for into, piece in _slices(to, source):
        await copier.pace(piece.nbytes)
        kind.assign(into, piece)


def _slices(to: Any, source: Any) -> Iterator[tuple[Any, Any]]:
    if source.nbytes <= SLICE or not source.shape:
        yield to, source
        return
    length = source.shape[0]
    rows = SLICE // (source.nbytes // length)
    for start in range(0, length, rows or 1):
        if rows or len(source.shape) == 1:
            yield to[start : start + (rows or 1)], source[start : start + (rows or 1)]
        else:
            yield from _slices(to[start], source[start])


async def copy_array(copier: Copier, job: GpuJob, to: Any, source: Any) -> None:
    """The two have the same shape and dtype. Raises `TransferError`."""
    to_kind, kind = kind_of(to), kind_of(source)
    assert to_kind is not None and kind is not None
    to_kind.note_write(to)
    (to, _), (source, _) = to_kind.undress(to), kind.undress(source)
    if source.nbytes:
        with failing("the array could not be copied"):
            await _copy(copier, job, to_kind, to, kind, source)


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
        return await job.copy([(job.follow(to_kind, to)[0], dense)])
    copy, region = job.new_like(to_kind, to)
    await job.copy([(region, dense)])
    await job.assign(to_kind, to, copy)


async def _dense(copier: Copier, job: GpuJob, kind: Kind, array: Any) -> Region:
    if isinstance(kind, GpuKind):
        return await job.dense(kind, array)
    assert isinstance(kind, HostKind)
    if kind.is_dense(array):
        return Region(kind.address(array), array.nbytes, array)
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
        why = str(error) if isinstance(error, MeshError) else summarize(error)
        raise TransferError(f"{what}: {why}") from error
