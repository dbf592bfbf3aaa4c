"""Copying boxes between the user's arrays and plain memory, with a cast where the types differ.

The array's own library deals with strides and casts, on the host or on its GPU. Nothing here takes
more than `_SCRATCH` bytes at a time besides the two ends. Each function raises `TransferError`.
"""

import math
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import anyio
import msgspec

from meshcore._memory.copier import Copier
from meshcore._memory.copying import array_like, assign, copy_arrays, failing
from meshcore._memory.gpu import GpuJob
from meshcore._memory.kinds import GpuKind, HostKind, Kind
from meshcore._memory.libraries import NUMPY, TORCH, TORCH_CUDA, RawArray
from meshcore._memory.regions import Region as Memory
from meshcore._memory.streams import Contexts
from meshcore.weights._boxes import Box
from meshcore.weights._dtypes import itemsize_in
from meshcore.weights._layouts import Shard
from meshcore.weights._values import Local

_SCRATCH, _SCRATCH_ITEMS = 4 << 20, 256 << 10


class Copy(msgspec.Struct, frozen=True):
    """Of `box`, between an array and some memory that has all of `shard`."""

    local: Local
    box: Box
    shard: Shard
    memory: Memory

    @property
    def array(self) -> Any:
        return part_of(self.local, self.box)

    @property
    def is_cast(self) -> bool:
        return self.local.shard.dtype != self.shard.dtype


def part_of(local: Local, box: Box) -> Any:
    return local.array if box == local.shard.box else local.array[box.index(local.shard.box)]


def can_view(local: Local, shard: Shard) -> bool:
    """Whether the array's library can read items of that shard's type."""
    return shard.dtype == local.shard.dtype or itemsize_in(local.kind, shard.dtype) is not None


class Copying:
    def __init__(self, copier: Copier, contexts: Contexts) -> None:
        self._copier = copier
        self._contexts = contexts

    async def load(self, copies: Iterable[Copy]) -> None:
        """Into the arrays. Memory on a GPU must be mapped for that of its array."""
        on_gpus = []
        with failing("the weights could not be copied"):
            for copy in copies:
                if copy.memory.device is not None:
                    on_gpus.append(copy)
                elif isinstance(kind := copy.local.kind, HostKind) and can_view(
                    copy.local, copy.shard
                ):
                    await assign(self._copier, kind, copy.array, _host_view(kind, copy))
                else:
                    for box in copy.box.split(_SCRATCH_ITEMS):
                        await self._load_by_way_of_a_copy(msgspec.structs.replace(copy, box=box))
            await self._on_gpus(on_gpus, lambda array, other: (array, other))

    async def store(self, copies: Iterable[Copy]) -> None:
        """Into the memory, which is where its array is."""
        on_gpus = []
        with failing("the weights could not be copied"):
            for copy in copies:
                if isinstance(kind := copy.local.kind, HostKind):
                    await assign(self._copier, kind, _host_view(kind, copy), copy.array)
                else:
                    on_gpus.append(copy)
            await self._on_gpus(on_gpus, lambda array, other: (other, array))

    async def compare(self, copy: Copy) -> bool:
        """Whether storing it would change no bit."""
        local, kind = copy.local, _host_kind(copy.local)
        for box in copy.box.split(_SCRATCH_ITEMS):
            ours = memoryview(await self.items_of(local, box))
            if copy.is_cast:
                with failing("the weights could not be cast"):
                    _, ours = _cast(kind, kind.view(ours, local.shard.dtype, box.shape), copy.shard)
            if ours.tobytes() != (await self.items_in(copy.memory, copy.shard, box)).tobytes():
                return False
        return True

    async def items_of(self, local: Local, box: Box) -> Any:
        """A copy of that box of the array, as bytes in host memory."""
        import numpy

        items, array = numpy.empty(box.size * local.shard.itemsize, "u1"), part_of(local, box)
        await copy_arrays(self._copier, self._job(), [(array_like(Memory.of(items), array), array)])
        return items

    async def items_in(self, memory: Memory, shard: Shard, box: Box) -> Any:
        """The bytes of one box of that shard. In host memory they are a view."""

        async def download(start: int, size: int) -> Any:
            import numpy

            items = numpy.empty(size, "u1")
            with failing("the weights could not be read from the GPU"):
                await self._job().copy([(Memory.of(items), memory.part(start, size))])
            return items

        if memory.device is not None:
            return await gather(download, shard, box)
        items = NUMPY.view(memory.view(), "u1", (*shard.box.shape, shard.itemsize))
        return items[box.index(shard.box)]

    def _job(self) -> GpuJob:
        return GpuJob(self._copier, self._contexts)

    async def _load_by_way_of_a_copy(self, copy: Copy) -> None:
        """From host memory, to a GPU or to NumPy from a type that it lacks."""
        kind = _host_kind(copy.local)
        if can_view(copy.local, copy.shard):
            source = _host_view(kind, copy)
        else:  # bfloat16 is the upper half of a float32
            source = (_host_view(NUMPY, copy, "uint16").astype("uint32") << 16).view("float32")
        if copy.is_cast:
            source, _ = _cast(kind, source, copy.local.shard)
        await copy_arrays(self._copier, self._job(), [(copy.array, source)])

    async def _on_gpus(
        self, copies: list[Copy], to_and_from: Callable[[Any, Any], tuple[Any, Any]]
    ) -> None:
        """All are queued before any is waited for."""
        job, dense = self._job(), []
        by_library: dict[GpuKind, list[tuple[Any, Any]]] = {}
        for copy in copies:
            kind, array, itemsize = copy.local.kind, copy.array, copy.shard.itemsize
            assert isinstance(kind, GpuKind)
            span = copy.box.span(copy.shard.box)
            if not copy.is_cast and len(span) == copy.box.size and kind.is_dense(array):
                memory = copy.memory.part(span.start * itemsize, len(span) * itemsize)
                dense.append(to_and_from(job.follow(kind, array), memory))
            else:
                by_library.setdefault(kind, []).append(to_and_from(array, _gpu_view(kind, copy)))
        if dense:
            await job.copy(dense)
        for kind, pairs in by_library.items():
            await job.assign(kind, pairs)


async def gather(read: Callable[[int, int], Awaitable[Any]], shard: Shard, box: Box) -> Any:
    """The bytes of one box of a shard, given a way to read so many of its bytes from some start."""
    import numpy

    itemsize, outer = shard.itemsize, shard.box
    items = numpy.empty((*box.shape, itemsize), "u1")
    strides = [math.prod(outer.shape[at + 1 :]) * itemsize for at in range(len(outer.shape))]
    for part in box.split(_SCRATCH // itemsize, outer):
        await anyio.lowlevel.checkpoint()
        span = part.span(outer)
        run = await read(span.start * itemsize, len(span) * itemsize)
        items[part.index(box)] = NUMPY.view(run, "u1", (*part.shape, itemsize), 0, [*strides, 1])
    return items


def _host_kind(local: Local) -> HostKind:
    """The library that has its types in host memory."""
    return TORCH if local.kind in (TORCH, TORCH_CUDA) else NUMPY


def _cast(kind: HostKind, source: Any, like: Shard) -> tuple[Any, memoryview]:
    """A new array, and its bytes."""
    shape = tuple(source.shape)
    memory = memoryview(bytearray(math.prod(shape) * like.itemsize))
    kind.assign(cast := kind.view(memory, like.dtype, shape), source)
    return cast, memory


def _host_view(kind: Kind, copy: Copy, dtype: str | None = None) -> Any:
    assert isinstance(kind, HostKind)
    shard = copy.shard
    whole = kind.view(copy.memory.view(), dtype or shard.dtype, shard.box.shape)
    return whole[copy.box.index(shard.box)]


def _gpu_view(kind: GpuKind, copy: Copy) -> Any:
    shard = copy.shard
    is_exotic = shard.dtype.startswith(("float8", "float4"))  # as bytes, for an older DLPack
    raw = RawArray(
        copy.memory, "uint8" if is_exotic else shard.dtype, shard.itemsize, shard.box.shape
    )
    with kind.on_device(kind.ordinal(copy.local.array)):
        whole = kind.from_dlpack(raw)
    if is_exotic:
        whole = whole.view(getattr(sys.modules["torch"], shard.dtype))
    return whole[copy.box.index(shard.box)]
