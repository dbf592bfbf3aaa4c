"""Copies to and from GPU arrays, in order with the work that the user has queued on them.

Each copy is on a stream of meshcore's own, and is complete before anyone is told of it. So no
process's stream ever waits for another process, which might die (G6), and what arrives is ready
on any stream.
"""

import functools
import time
from collections.abc import Sequence
from typing import Any, TypeAlias

from meshcore._memory.copier import Copier
from meshcore._memory.kinds import GpuKind, Shape
from meshcore._memory.libraries import GPU_KINDS
from meshcore._memory.regions import Region
from meshcore._native import dlpack
from meshcore._native.cuda import Device, Stream, devices

# The contexts of an actor's own thread, as of when it last handed over to the loop.
Contexts: TypeAlias = dict[GpuKind, tuple[int, Any]]
Copies: TypeAlias = Sequence[tuple[Region, Region]]  # to, and from

_SPIN = 200e-6  # about what it costs to wait on a thread instead


def current_contexts() -> Contexts:
    return {kind: context for kind in GPU_KINDS if (context := kind.current())}


class GpuJob:
    """One message's or loan's dealings with the GPUs."""

    def __init__(self, copier: Copier, contexts: Contexts) -> None:
        self._copier = copier
        self._contexts = contexts
        self._streams: dict[Device, Stream] = {}
        self._under_way: list[tuple[Region, Region]] = []

    def follow(self, kind: GpuKind, array: Any) -> tuple[Region, dlpack.Tensor]:
        """Put this job behind the current stream, of the loop and of the actor's thread.

        The region is all of `array` only if that is dense.
        """
        device = devices()[kind.ordinal(array)]
        ordinal, theirs = self._contexts.get(kind, (None, None))
        for stream in [None, theirs] if ordinal == device.ordinal else [None]:
            with kind.using(device.ordinal, stream):
                capsule = array.__dlpack__(stream=self._stream(device).handle)
        tensor = dlpack.read(capsule)
        return Region(tensor.address, array.nbytes, capsule, device), tensor

    def new(self, kind: GpuKind, dtype: str, shape: Shape) -> tuple[Any, Region]:
        """An array on the current device, from the library's own allocator."""
        with kind.using(*self._contexts.get(kind, (None, None))):
            array = kind.empty(dtype, shape)
        return array, self.follow(kind, array)[0]

    async def assign(self, kind: GpuKind, to: Any, source: Any) -> None:
        """`to[...] = source` by the library, which is how strides are dealt with."""
        self.follow(kind, to)
        self.follow(kind, source)
        await self.settle()
        with kind.using(kind.ordinal(to)):
            kind.assign(to, source)
        self.follow(kind, to)
        await self.settle(to_the_end=True)

    def new_like(self, kind: GpuKind, array: Any) -> tuple[Any, Region]:
        with kind.using(kind.ordinal(array)):
            dense = kind.empty(kind.dtype(array), tuple(array.shape))
        return dense, self.follow(kind, dense)[0]

    async def dense(self, kind: GpuKind, array: Any) -> Region:
        """The items of `array` in C order: its own memory, or a copy."""
        if kind.is_dense(array):
            return self.follow(kind, array)[0]
        copy, region = self.new_like(kind, array)
        await self.assign(kind, copy, array)
        return region

    def snapshot(self, to: Region, kind: GpuKind, array: Any) -> None:
        """Queue a copy after the work queued so far, and before what the loop queues from now on.

        It is complete after `settle`. Only a copy to the host blocks.
        """
        source, _ = self.follow(kind, array)
        assert source.device is not None
        stream, ordinal = self._stream(source.device), source.device.ordinal
        if not kind.is_dense(array):
            dense, _ = self.new_like(kind, array)
            with kind.using(ordinal):
                stream.precede(kind.stream_handle())
                kind.assign(dense, array)
            source, _ = self.follow(kind, dense)
        if source.size:
            self._under_way.append((to, source))
            stream.copy(to.address, source.address, source.size)
            with kind.using(ordinal):
                stream.precede(kind.stream_handle())

    async def settle(self, *, to_the_end: bool = False) -> None:
        """Wait for all that this job is behind; with `to_the_end`, even if cancelled."""
        run = self._copier.run_to_the_end if to_the_end else self._copier.run_blocking
        for stream in list(self._streams.values()):
            if not _becomes_idle(stream):
                await run(functools.partial(_wait, stream, self._under_way))

    async def copy(self, copies: Copies) -> None:
        """Cancelling this either copies nothing, or waits for it all."""
        await self.settle()
        by_stream: dict[Stream, list[tuple[Region, Region]]] = {}
        for to, source in copies:
            device = to.device or source.device
            assert device is not None
            if source.size:
                by_stream.setdefault(self._stream(device), []).append((to, source))
        for stream, some in by_stream.items():
            if all(to.device and source.device for to, source in some):
                _enqueue(stream, some)
                if not _becomes_idle(stream):
                    await self._copier.run_to_the_end(functools.partial(_wait, stream, some))
            else:
                await self._copier.run_to_the_end(
                    functools.partial(_enqueue_and_wait, stream, some)
                )

    def abandon(self) -> None:
        """Hold what its snapshots touch until they are complete (G11)."""
        for stream in self._streams.values() if self._under_way else ():
            self._copier.dispose(functools.partial(_wait, stream, self._under_way))

    def _stream(self, device: Device) -> Stream:
        if device not in self._streams:
            self._streams[device] = Stream(device)
        return self._streams[device]


def _becomes_idle(stream: Stream) -> bool:
    until = time.perf_counter() + _SPIN
    while not stream.is_idle():
        if time.perf_counter() > until:
            return False
    return True


def _enqueue(stream: Stream, copies: Copies) -> None:
    try:
        for to, source in copies:
            stream.copy(to.address, source.address, source.size)
    except BaseException:
        stream.synchronize()  # those before it are under way (G11)
        raise


def _wait(stream: Stream, held: Copies) -> None:
    stream.synchronize()


def _enqueue_and_wait(stream: Stream, copies: Copies) -> None:
    _enqueue(stream, copies)
    stream.synchronize()
