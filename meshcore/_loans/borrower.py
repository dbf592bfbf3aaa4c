"""The borrower's side of one open borrow: asking the lender, and mapping its memory."""

import contextlib
import enum
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeAlias

from meshcore._actors.client.calls import ask
from meshcore._actors.client.streams import Stream, StreamCall
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.messages import Ref
from meshcore._base.errors import ActorDied, TransferError, UsageError
from meshcore._codec.extraction import LARGE
from meshcore._delivery.bulk.receiver import BulkReceiver
from meshcore._delivery.bulk.ucx_rma import UcxRma
from meshcore._loans.lender import ENDED, lenders
from meshcore._loans.shares import GpuShare, HostShare, RemoteShare, Share
from meshcore._loans.trees import Leaf
from meshcore._memory.copying import failing
from meshcore._memory.flat import is_on_gpu
from meshcore._memory.gpu import GpuJob
from meshcore._memory.ipc import Import
from meshcore._memory.kinds import GpuKind, HostKind
from meshcore._memory.libraries import BYTES, kind_of
from meshcore._memory.mappings import Access, Mapping, SegmentName
from meshcore._memory.pieces import PIECE, Piece
from meshcore._memory.regions import Region
from meshcore._memory.streams import Contexts
from meshcore._native import dlpack
from meshcore._native.cuda import Device

Batch: TypeAlias = list[tuple[int, Piece]]


class Use(enum.Enum):
    READ_INTO = enum.auto()  # in these two, the user's code never sees the lender's arrays
    WRITE_FROM = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()


class Borrow:
    def __init__(
        self, runtime: Runtime, ref: Ref, leaves: list[Leaf], use: Use, mine: dict[int, Any]
    ) -> None:
        """`mine` are the arrays to read into or write from, by index like everything here."""
        self.leaves = {leaf.index: leaf for leaf in leaves}
        self.shares: dict[int, Share] = {}
        self.shared: dict[int, Any] = {}  # views of the lender's own memory
        self._bulk_transport = runtime.payloads.bulk_transport
        self.copier = self._bulk_transport.resources.copier
        self.pool = self._bulk_transport.resources.pool
        self._sender = runtime.client.current_sender()
        self._ref = ref
        self._is_own = ref.home.id == runtime.remoting.ref.id
        self._use = use
        self._loop = runtime.guard.loop
        self._target = runtime.client.target(ref, "the loan")
        self._peer = runtime.remoting.peer(ref.home)
        is_near = self._bulk_transport.resources.is_near(self._peer)
        by_ucx = [
            it.index for it in leaves if not is_near and self._suits_ucx(it, mine.get(it.index))
        ]
        self.may_skip_messages = bool(by_ucx) or is_near
        wishes = list(self.leaves), by_ucx, use is Use.WRITE_FROM
        self._send = StreamCall(self._target, "hold", wishes, {})
        self._mappings: dict[SegmentName, Mapping | None] = {}

    @property
    def contexts(self) -> Contexts:
        return self._sender.contexts_now

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """The lender's block does not end before this one."""
        async with Stream[dict[int, Share]](lambda: self._send, self._loop, bare=True) as stream:
            with self.explaining():
                shares = await anext(stream)
                self.shares = {at: it for at, it in shares.items() if await self._can_use(it)}
            await self._make_views()
            try:
                yield
            finally:
                if self._use in (Use.READ, Use.WRITE):
                    await self._wait_for_the_gpu()

    def job(self) -> GpuJob:
        return GpuJob(self.copier, self.contexts)

    async def ask(self, method: str, *args: object) -> Any:
        with self.explaining():
            return await ask(self._target, method, *args)

    def batches(self, indices: list[int]) -> Iterator[Batch]:
        """All the pieces of those arrays, as many at a time as come to one large piece."""
        batch, size = Batch(), 0
        for index in indices:
            for piece in self.leaves[index].pieces(PIECE):
                if size + piece.size > PIECE:
                    yield batch
                    batch, size = [], 0
                batch.append((index, piece))
                size += piece.size
        if batch:
            yield batch

    def rma(self, *, on_gpu: bool) -> UcxRma:
        """For a `RemoteShare`."""
        if (rma := self._bulk_transport.rma(self._peer, on_gpu=on_gpu)) is None:
            raise TransferError("the lender has died")
        return rma

    async def map_gpu_memory(self, index: int, device: Device | None) -> Region | None:
        """A dense array of the lender's, for copies by `device` or else by its own GPU."""
        if not isinstance(share := self.shares.get(index), GpuShare) or not share.is_dense:
            return None
        if (device := device or share.name.find_device()) is None:
            return None
        imported, address = await self._open(share, device)
        return Region(address, self.leaves[index].size, imported, device) if imported else None

    def check_lender_lives(self) -> None:
        """What is read from its GPU memory means nothing otherwise."""
        if down_reason := self._peer.down_reason:
            raise ActorDied(f"the lender {self._ref.home.place} {down_reason.reason}") from None

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except ActorDied:
            self.check_lender_lives()
            raise UsageError(f"the loan {self._ref.home.place} {ENDED}") from None
        except TransferError:
            self.check_lender_lives()
            raise

    def _suits_ucx(self, leaf: Leaf, mine: Any) -> bool:
        if leaf.size < LARGE:
            return False
        if self._use is Use.WRITE_FROM:
            kind = kind_of(mine)
            if leaf.on_gpu or not isinstance(kind, HostKind) or kind is BYTES:
                return False
        elif leaf.on_gpu and self._use is Use.READ_INTO and not is_on_gpu(mine):
            return False  # this process may not want CUDA
        rma = self._bulk_transport.rma(self._peer, on_gpu=leaf.on_gpu)
        return rma is not None and not rma.is_unsafe

    async def _can_use(self, share: Share) -> bool:
        return not isinstance(share, RemoteShare) or (
            await self.rma(on_gpu=share.memory.on_gpu).check()
        )

    async def _make_views(self) -> None:
        if self._is_own:
            values = lenders[self._ref].values
            self.shared = {at: values[at] for at in self.leaves if self._may_have(values[at])}
        for index, share in self.shares.items():
            array = None
            if isinstance(share, HostShare) and index not in self.shared:
                array = self._view_of_segment(share, self.leaves[index])
            elif isinstance(share, GpuShare) and self._use in (Use.READ, Use.WRITE):
                array = await self._view_on_gpu(share)
            if array is not None:
                self.shared[index] = share.dress(array) if share.dress else array

    def _may_have(self, own: object) -> bool:
        """Whether a borrower in the lender's node gets the very array that was lent."""
        return self._use is not Use.READ or is_on_gpu(own)

    def _view_of_segment(self, share: HostShare, leaf: Leaf) -> Any:
        """In a read-only loan the mapping is private, so no write can reach the lender."""
        if share.name not in self._mappings:
            is_writer = self._use in (Use.WRITE, Use.WRITE_FROM)
            access = Access.SHARED if is_writer else Access.PRIVATE
            # A reader cannot be kept from writing, and the next borrow must not see that.
            keep = self._use is not Use.READ
            self._mappings[share.name] = self._receiver().mapping_of(share.name, access, keep=keep)
        if (mapping := self._mappings[share.name]) is None or leaf.shape is None:
            return None
        memory = Region(mapping.address, mapping.size, mapping).view()
        return share.kind.view(memory, leaf.dtype, leaf.shape, share.start, share.strides)

    async def _view_on_gpu(self, share: GpuShare) -> Any:
        if (device := share.name.find_device()) is None:
            return None
        imported, address = await self._open(share, device)
        if imported is None:
            return None
        imported.expose()
        tensor = dlpack.Tensor(address, dlpack.on_gpu(device.ordinal), *share.layout)
        with failing("a lent array has no view here"), share.kind.on_device(device.ordinal):
            return share.kind.from_dlpack(dlpack.Offer(tensor, imported))

    async def _open(self, share: GpuShare, device: Device) -> tuple[Import | None, int]:
        imported = self._receiver().import_of(share.name)
        if imported is None or (base := await imported.open(device)) is None:
            return None, 0
        return imported, base + share.start

    def _receiver(self) -> BulkReceiver:
        return self._bulk_transport.receiver(self._peer)

    async def _wait_for_the_gpu(self) -> None:
        """Work that is queued on the views counts as part of the borrow."""
        job = self.job()
        for value in self.shared.values():
            if isinstance(kind := kind_of(value), GpuKind):
                job.follow(kind, value)
        await job.settle(to_the_end=True)
