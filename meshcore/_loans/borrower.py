"""The borrower's side: one open borrow, and the views that it can make."""

import contextlib
import enum
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from meshcore._actors.client.calls import ask
from meshcore._actors.client.streams import Stream, StreamCall
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.messages import Ref
from meshcore._base.errors import ActorDied, TransferError, UsageError
from meshcore._delivery.bulk.receiver import BulkReceiver
from meshcore._loans.changes import Original
from meshcore._loans.lender import ENDED, GpuShare, HostShare, Share, lenders
from meshcore._loans.trees import Leaf
from meshcore._memory.copying import copy_array
from meshcore._memory.flat import is_on_gpu
from meshcore._memory.gpu import GpuJob
from meshcore._memory.kinds import GpuKind
from meshcore._memory.libraries import kind_of
from meshcore._memory.mappings import Access, Mapping, SegmentName
from meshcore._memory.regions import Region
from meshcore._native import dlpack


class Use(enum.Enum):
    COPY = enum.auto()  # the user's code never sees the arrays
    READ = enum.auto()
    WRITE = enum.auto()


class Borrow:
    def __init__(self, runtime: Runtime, ref: Ref, leaves: list[Leaf], use: Use) -> None:
        self.shared: dict[int, Any] = {}  # by index: views of the lender's own memory
        self._bulk_transport = runtime.payloads.bulk_transport
        self.copier = self._bulk_transport.resources.copier
        self._sender = runtime.client.current_sender()
        self._remoting = runtime.remoting
        self._ref = ref
        self._leaves = {leaf.index: leaf for leaf in leaves}
        self._use = use
        self._originals: dict[int, Original] = {}
        self._loop = runtime.guard.loop
        self._target = runtime.client.target(ref, "the loan")
        self._send = StreamCall(self._target, "hold", (list(self._leaves),), {})
        self._mappings: dict[SegmentName, Mapping | None] = {}

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """The lender's block does not end before this one."""
        async with Stream[dict[int, Share]](lambda: self._send, self._loop, bare=True) as stream:
            with self._explaining():
                shares = await anext(stream)
            await self._make_views(shares)
            try:
                yield
            finally:
                await self._wait_for_the_gpu()

    def job(self) -> GpuJob:
        return GpuJob(self.copier, self._sender.contexts_now)

    async def read(self) -> dict[int, Any]:
        """Every array: the lender's own memory, or else a copy."""
        rest = [index for index in self._leaves if index not in self.shared]
        with self._explaining():
            copies = await ask(self._target, "read", rest) if rest else []
        return self.shared | dict(zip(rest, copies, strict=True))

    async def note_originals(self, values: dict[int, Any]) -> None:
        for index in values.keys() - self.shared.keys():
            self._originals[index] = Original(self.copier, self._sender.contexts_now)
            await self._originals[index].record(values[index])

    async def write_back(self, values: dict[int, Any]) -> None:
        """Of a copy, only what has changed, so that other borrowers' changes stay."""
        for index, original in self._originals.items():
            if changes := await original.changes(values[index]):
                values[index] = changes
            else:
                del values[index]
        await self.write(values)

    async def write(self, values: dict[int, Any]) -> None:
        """It asks the lender even if there is nothing to send, so as to hear of a death (G6).

        Host memory is written by the lender, which alone knows whether the loan still stands.
        """
        values = {at: value for at, value in values.items() if value is not self.shared.get(at)}
        direct = {at: values.pop(at) for at in list(values) if is_on_gpu(self.shared.get(at))}
        with self._explaining():
            await ask(self._target, "write", values, bool(direct))
        for index, value in direct.items():
            await copy_array(self.copier, self.job(), self.shared[index], value)

    async def _make_views(self, shares: dict[int, Share]) -> None:
        if self._ref.home.id == self._remoting.ref.id:
            values = lenders[self._ref].values
            self.shared = {at: values[at] for at in self._leaves if self._may_have(values[at])}
        for index, share in shares.items():
            if index in self.shared:
                continue
            if isinstance(share, HostShare):
                array = self._map_segment(share, self._leaves[index])
            else:
                array = await self._map_gpu_memory(share)
            if array is not None:
                self.shared[index] = share.dress(array) if share.dress else array

    def _may_have(self, own: object) -> bool:
        """Whether a borrower in the lender's node gets the very array that was lent."""
        return self._use is not Use.READ or is_on_gpu(own)

    def _map_segment(self, share: HostShare, leaf: Leaf) -> Any:
        """In a read-only loan the mapping is private, so no write can reach the lender."""
        if share.name not in self._mappings:
            access = Access.SHARED if self._use is Use.WRITE else Access.PRIVATE
            # A reader cannot be kept from writing, and the next borrow must not see that.
            keep = self._use is not Use.READ
            self._mappings[share.name] = self._receiver().mapping_of(share.name, access, keep=keep)
        if (mapping := self._mappings[share.name]) is None or leaf.shape is None:
            return None
        memory = Region(mapping.address, mapping.size, mapping).view()
        return share.kind.view(memory, leaf.dtype, leaf.shape, share.start, share.strides)

    async def _map_gpu_memory(self, share: GpuShare) -> Any:
        if (device := share.name.find_device()) is None:
            return None
        if (imported := self._receiver().import_of(share.name, is_lent=True)) is None:
            return None
        try:
            address = await imported.open(device) + share.tensor.address
        except TransferError:
            return None
        where = dlpack.on_gpu(device.ordinal)
        tensor = msgspec.structs.replace(share.tensor, address=address, device=where)
        return share.kind.from_dlpack(dlpack.Offer(tensor, imported))

    def _receiver(self) -> BulkReceiver:
        return self._bulk_transport.receiver(self._remoting.peer(self._ref.home))

    async def _wait_for_the_gpu(self) -> None:
        """Work that is queued on the views counts as part of the borrow."""
        job = self.job()
        for value in self.shared.values():
            if isinstance(kind := kind_of(value), GpuKind):
                job.follow(kind, kind.undress(value)[0])
        await job.settle(to_the_end=True)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ActorDied:
            home = self._ref.home
            if down_reason := self._remoting.peer(home).down_reason:
                raise ActorDied(f"the lender {home.place} {down_reason.reason}") from None
            raise UsageError(f"the loan {home.place} {ENDED}") from None
