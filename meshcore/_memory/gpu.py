"""Copies to and from GPU arrays, in order with the work that the user has queued on them.

- A snapshot is queued among the user's own work, and nothing on the host waits for it.
- Any other copy is queued only once it can run, on a stream of meshcore's own, and is complete
  before anyone is told of it. So what arrives is ready on any stream.
- No stream ever waits for another process, which might die (G6).
- The loop never blocks on a GPU. It polls an event between its turns.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from meshcore._memory.consumers import Consumer
from meshcore._memory.copier import Copier
from meshcore._memory.kinds import Dress, GpuKind, Kind, Shape
from meshcore._memory.pieces import cut, pieces
from meshcore._memory.regions import Region
from meshcore._memory.streams import (
    Contexts,
    catch_up,
    check_not_capturing,
    current_contexts,
    current_device,
    user_streams,
)
from meshcore._native.cuda import Device, Event, RelaxedCapture, Stream, devices

__all__ = ["GpuJob", "RelaxedCapture", "hold_until", "region_of"]

Copies: TypeAlias = Sequence[tuple[Region, Region]]  # to, and from


def region_of(kind: Kind, array: Any) -> Region:
    """It is all of `array` only if that is dense."""
    device = devices()[kind.ordinal(array)] if isinstance(kind, GpuKind) else None
    return Region(kind.address(array), array.nbytes, array, device)


def hold_until(events: list[Event], held: object) -> None:
    """Blocks. `held` is what the work before those events touches (G11)."""
    for event in events:
        event.synchronize()


class GpuJob:
    """One message's or loan's dealings with the GPUs."""

    def __init__(self, copier: Copier, contexts: Contexts) -> None:
        self._copier = copier
        self._contexts = contexts
        self._behind: dict[tuple[GpuKind, Device], list[Event]] = {}
        self._has_caught_up = False

    def undress(self, kind: Kind, value: Any) -> tuple[Any, Dress]:
        """As `Kind.undress`, which may queue work that reads `value`."""
        if isinstance(kind, GpuKind) and not self._has_caught_up:
            self._has_caught_up = True
            catch_up(self._contexts)
        array, dress = kind.undress(value)
        if isinstance(kind, GpuKind) and kind.address(array) != kind.address(value):
            self._mark(kind, devices()[kind.ordinal(array)])
        return array, dress

    def follow(self, kind: Kind, array: Any) -> Region:
        """Put this job behind the user's streams. It gives `region_of(kind, array)`."""
        region = region_of(kind, array)
        if (
            isinstance(kind, GpuKind)
            and region.device
            and (kind, region.device) not in self._behind
        ):
            self._mark(kind, region.device)
        return region

    async def settle(self, *, to_the_end: bool = False) -> None:
        """Wait for all that this job is behind; with `to_the_end`, even if cancelled."""
        events = [event for some in self._behind.values() for event in some]
        self._behind.clear()
        await self._copier.poll(lambda: all(map(Event.is_done, events)), to_the_end=to_the_end)

    def new_now(self, kind: GpuKind, outlines: Sequence[tuple[str, Shape]]) -> list[Any]:
        """Arrays on the current device, from the library's own allocator. See consumers.py."""
        device = current_device(kind, self._contexts)
        streams = user_streams(kind, device, self._contexts)
        if all(stream.handle for stream in streams):  # this may be an actor's thread, not its loop
            streams.append(Stream(device, 0))
        consumer = Consumer(self._copier, device, streams, (self._contexts, current_contexts()))
        with _working_on(kind, device):
            return kind.allocate(consumer, outlines)

    def new_for_any_stream(self, kind: GpuKind, outlines: Sequence[tuple[str, Shape]]) -> list[Any]:
        """The same, for someone else to fill after `settle`: an allocation may be queued work."""
        arrays, device = self.new_now(kind, outlines), current_device(kind, self._contexts)
        self._behind.setdefault((kind, device), []).append(device.stream.record())
        return arrays

    async def new(self, kind: GpuKind, outlines: Sequence[tuple[str, Shape]]) -> list[Any]:
        """As `new_now`, but before it fails it has meshcore give back all that it can."""
        with contextlib.suppress(Exception):  # each library has its own for a GPU that is full
            return self.new_now(kind, outlines)
        await self._copier.reclaim()
        return self.new_now(kind, outlines)

    def new_like(self, kind: GpuKind, array: Any) -> tuple[Any, Region]:
        """A dense array to work with. Queued work may still use its memory, so it is followed."""
        with _working_on(kind, device := devices()[kind.ordinal(array)]):
            dense = kind.empty_like(array)
        self._mark(kind, device)
        return dense, region_of(kind, dense)

    async def dense(self, kind: GpuKind, array: Any) -> Region:
        """The items of `array` in C order: its own memory, or a copy."""
        if kind.is_dense(array):
            return self.follow(kind, array)
        copy, region = self.new_like(kind, array)
        await self.assign(kind, [(copy, array)])
        return region

    async def assign(self, kind: GpuKind, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Each `to[...] = source` by the library, which is how strides and casts are dealt with."""
        by_device: dict[Device, list[tuple[Any, Any]]] = {}
        for to, source in pairs:
            self.follow(kind, source)
            device = self.follow(kind, to).device
            assert device is not None
            by_device.setdefault(device, []).append((to, source))
        await self.settle()
        for device, some in by_device.items():
            try:
                with _working_on(kind, device):
                    for to, source in some:
                        kind.assign(to, source)
            finally:  # G11
                self._mark(kind, device)
                await self.settle(to_the_end=True)

    def snapshot(self, kind: GpuKind, device: Device, arrays: Sequence[tuple[Region, Any]]) -> None:
        """Copy each to its region, after the work queued so far and before what is queued later.

        The regions are of one block, whose event says when that is done. If it is in host memory
        it has none, and this blocks.
        """
        stream, *others = streams = user_streams(kind, device, self._contexts)
        check_not_capturing(streams)
        for other in others:
            stream.wait_for(other)
        try:
            dense = []
            for to, array in arrays:
                if not kind.is_dense(array):
                    _snapshot_in_pieces(stream, to, kind, array)
                elif to.size:
                    dense.append((to.address, kind.address(array), to.size))
            stream.copy(dense)
        finally:
            event = stream.record(written := arrays[0][0].written)
        for other in others:
            other.wait_for(stream)
        if written is None:
            event.synchronize()

    async def copy(self, copies: Copies) -> None:
        """Cancelling this either copies nothing more, or waits for what it has begun."""
        await self.settle()
        for event in {source.written for _, source in copies if source.written}:
            await self._copier.poll(event.is_done)
        by_stream: dict[Stream, list[tuple[Region, Region]]] = {}
        for to, source in copies:
            device = to.device or source.device
            assert device is not None
            if source.size:
                stream = device.stream if to.device and source.device else device.host_stream
                by_stream.setdefault(stream, []).append((to, source))
        for stream, some in by_stream.items():
            if stream is stream.device.stream:
                await self._copier.poll(_enqueue(stream, some).is_done, to_the_end=True)
            else:
                await self._copier.run_to_the_end(functools.partial(_copy_blocking, stream, some))

    def copy_in_order(self, kind: GpuKind, copies: Copies) -> None:
        """Into new arrays, among the user's own work, for a caller that cannot wait."""
        device = copies[0][0].device
        assert device is not None
        stream, *others = streams = user_streams(kind, device, self._contexts)
        check_not_capturing(streams)
        stream.wait_for(device.stream)
        for event in {source.written for _, source in copies if source.written}:
            stream.wait_until(event)
        done = _enqueue(stream, [each for each in copies if each[1].size])
        self._copier.dispose(functools.partial(hold_until, [done], copies))
        for other in others:
            other.wait_until(done)

    def _mark(self, kind: GpuKind, device: Device) -> None:
        check_not_capturing(streams := user_streams(kind, device, self._contexts))
        self._behind.setdefault((kind, device), []).extend(each.record() for each in streams)


@contextlib.contextmanager
def _working_on(kind: GpuKind, device: Device) -> Iterator[None]:
    with RelaxedCapture(), kind.on_device(device.ordinal):
        yield


def _snapshot_in_pieces(stream: Stream, to: Region, kind: GpuKind, array: Any) -> None:
    """The library reuses each piece's memory only in the order of `stream`."""
    for piece in pieces(array.shape, array.itemsize):
        with _working_on(kind, stream.device):
            dense = kind.empty_like(part := cut(array, piece))
            kind.assign(dense, part)
        stream.copy([(to.address + piece.start, kind.address(dense), piece.size)])
        del dense


def _enqueue(stream: Stream, copies: Copies) -> Event:
    try:
        stream.copy((to.address, source.address, source.size) for to, source in copies)
        return stream.record()
    except BaseException:
        stream.record().synchronize()  # those before it are under way (G11)
        raise


def _copy_blocking(stream: Stream, copies: Copies) -> None:
    stream.wait_for(stream.device.stream)  # on which a new array may have yet to be allocated
    _enqueue(stream, copies).synchronize()
