"""The lender's side of one loan: a system actor, which knows who is borrowing."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio

from meshcore._actors.endpoints import Actor, endpoint
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.messages import Ref
from meshcore._actors.running.callers import Caller, current_caller
from meshcore._base.errors import TransferError, UsageError
from meshcore._base.loop import Notifier
from meshcore._base.waits import Waiting
from meshcore._loans import changes
from meshcore._loans.shares import GpuShare, HostShare, Landed, RemoteShare, Share
from meshcore._loans.trees import Found
from meshcore._loans.wrappers import Wrap
from meshcore._memory.copier import BLOCKING
from meshcore._memory.copying import copy_arrays
from meshcore._memory.flat import is_on_gpu
from meshcore._memory.gpu import GpuJob, region_of
from meshcore._memory.ipc import Export
from meshcore._memory.kinds import Dress, GpuKind, HostKind
from meshcore._memory.libraries import BYTES, kind_of
from meshcore._memory.parts import Part
from meshcore._memory.pieces import Piece, cut
from meshcore._memory.pool import Block
from meshcore._memory.regions import Region
from meshcore._memory.shared import segment_around
from meshcore._native import dlpack

ENDED = "has ended"


lenders: weakref.WeakValueDictionary[Ref, "Lender"] = weakref.WeakValueDictionary()


class Lender(Actor):
    """A borrow is a stream that stays open. So it ends if the borrower dies, as any stream does."""

    def __init__(self, runtime: Runtime, found: list[Found]) -> None:
        self.values = [each.plain for each in found]
        self._wraps = [each.wrap for each in found]
        self._node = runtime.remoting.ref
        self._bulk_transport = runtime.payloads.bulk_transport
        self._shares: dict[int, HostShare | GpuShare] = {}
        self._landings: dict[int, Region] = {}  # by the id under which each is exposed
        self._blocks: dict[int, Block] = {}  # that the shares are in, by address
        self._users: list[Caller] = []
        self._on_unused: Callable[[], object] | None = None  # set once it refuses new borrows
        self._has_ended = False
        self._writes: dict[anyio.CancelScope, None] = {}
        self._changed = Notifier()

    async def prepare(self, job: GpuJob) -> None:
        """Find what can be shared, and wait for the GPU work that the lender has queued."""
        for index, value in enumerate(self.values):
            if (kind := kind_of(value)) and kind is not BYTES:
                array, dress = job.undress(kind, value)
                share: HostShare | GpuShare | None = None
                if isinstance(kind, GpuKind):
                    share = self._share_gpu_memory(job, kind, array, dress)
                elif isinstance(kind, HostKind) and (found := segment_around(kind.address(array))):
                    self._blocks[found.address] = found
                    start = kind.address(array) - found.address
                    share = HostShare(kind, dress, found.name, start, kind.strides(array))
                if share is not None and array.nbytes:
                    self._shares[index] = share
        await job.settle()

    def close(self, on_unused: Callable[[], object]) -> None:
        self._on_unused = on_unused
        self._end_if_unused()

    async def wait_until_unused(self) -> None:
        while self._users:
            await self._changed.wait()

    async def end(self) -> None:
        """Nothing is written back after this. It waits only for a copy that a GPU has begun."""
        self._has_ended = True
        for scope in self._writes:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            while self._writes:
                await self._changed.wait()

    def _describe_wait(self) -> Waiting | None:
        if self._on_unused is None or not self._users:
            return None
        first, *others = dict.fromkeys(user.name for user in self._users)
        who = f"{first} and {len(others)} more have" if others else f"{first} has"
        text = f"waits to end a loan that {who} borrowed"
        return Waiting(text, [user.awaited for user in self._users])

    @endpoint(concurrent=True)
    async def hold(
        self, indices: list[int], by_ucx: list[int], puts: bool
    ) -> AsyncIterator[dict[int, Share]]:
        """`by_ucx` are those that the borrower would get by UCX, or with `puts` would put."""
        if self._on_unused is not None:
            raise UsageError(f"the loan {self._node.place} {ENDED}")
        with self._in_use(), contextlib.ExitStack() as exposed:
            remote = {index: self._expose(index, puts, exposed) for index in by_ucx}
            yield self._shares_for_caller(indices) | {at: it for at, it in remote.items() if it}
            await anyio.sleep_forever()

    @endpoint(concurrent=True)
    async def read(self, indices: list[int]) -> list[Any]:
        return [self.values[index] for index in indices]

    @endpoint(concurrent=True)
    async def read_pieces(self, wanted: list[tuple[int, Piece]], ordinal: int | None) -> list[Part]:
        """Of GPU arrays. Each arrives as a `Region`, for that GPU of the borrower's."""
        parts = []
        for index, piece in wanted:
            kind = kind_of(self.values[index])
            assert kind is not None
            array, _ = kind.undress(cut(self.values[index], piece))
            parts.append(Part.as_region(kind, array, ordinal))
        return parts

    @endpoint(concurrent=True)
    async def wraps(self, indices: list[int]) -> list[Wrap | None]:
        """Only those who borrow ask for these, since a tensor's attributes may be anything."""
        return [self._wraps[index] for index in indices]

    @endpoint(concurrent=True)
    async def write(self, values: dict[int, Any], is_writing_directly: bool) -> None:
        """Each is a whole array, or the changes to one. In host memory they land in one step."""
        if values or is_writing_directly:
            await self._write([(self.values[index], value) for index, value in values.items()])

    @endpoint(concurrent=True)
    async def write_pieces(self, wanted: list[tuple[int, Piece]], regions: list[Region]) -> None:
        """Of GPU arrays."""
        places = [cut(self.values[index], piece) for index, piece in wanted]
        await self._write(list(zip(places, regions, strict=True)))

    async def _write(self, pairs: list[tuple[Any, Any]]) -> None:
        copier = self._bulk_transport.resources.copier
        with self._in_use(), anyio.CancelScope() as scope:
            self._writes[scope] = None
            try:
                for mine, value in () if self._has_ended else pairs:
                    job = GpuJob(copier if is_on_gpu(mine) else BLOCKING, {})
                    if isinstance(value, Landed):
                        value = self._landings[value.id]
                    if isinstance(value, list):
                        await changes.apply(value, mine, job)
                    else:
                        await copy_arrays(BLOCKING, job, [(mine, value)])
                if not self._has_ended:
                    return
            finally:
                del self._writes[scope]
        place = self._node.place
        raise UsageError(f"the loan {place} {ENDED}, so nothing more can be written to it")

    def _share_gpu_memory(
        self, job: GpuJob, kind: GpuKind, array: Any, dress: Dress
    ) -> GpuShare | None:
        region = job.follow(kind, array)
        assert region.device is not None
        try:
            allocation = region.size and region.device.allocation_around(region.address)
            if not allocation:  # expandable segments, pools and managed memory have no handle
                return None
            base, size = allocation
            if base not in self._blocks:
                self._blocks[base] = Export(region.device, base, size, [])
            with kind.on_device(region.device.ordinal):
                capsule = array.__dlpack__(stream=-1)  # `job` does the waiting
        except (BufferError, TransferError):  # DLPack lacks some dtypes
            return None
        export: Any = self._blocks[base]
        export.owner.append(capsule)
        tensor = dlpack.read(capsule)
        layout = tensor.dtype, tensor.shape, tensor.strides
        return GpuShare(
            kind, dress, export.name, region.address - base, kind.is_dense(array), layout
        )

    def _expose(self, index: int, puts: bool, exposed: contextlib.ExitStack) -> RemoteShare | None:
        """A put cannot be stopped once the loan has ended, so it is not into the array itself."""
        value, transport = self.values[index], self._bulk_transport
        kind = kind_of(value)
        if kind is None or kind is BYTES or kind.attributes(value):
            return None
        rma = transport.rma(current_caller().peer, on_gpu=isinstance(kind, GpuKind))
        if rma is None or not (puts or kind.is_dense(value)):
            return None
        array, dress = kind.undress(value)
        if kind.address(array) != kind.address(value):  # it has had to be computed
            return None
        try:
            pool = transport.resources.pool
            region = pool.private(array.nbytes).region if puts else region_of(kind, array)
            memory = rma.expose(region, writable=puts)
        except TransferError:
            return None
        exposed.callback(rma.revoke, memory)
        if puts:
            self._landings[memory.id] = region
            exposed.callback(self._landings.pop, memory.id)
        return RemoteShare(kind, dress, memory)

    def _shares_for_caller(self, indices: list[int]) -> dict[int, Share]:
        bulk_transport, peer = self._bulk_transport, current_caller().peer
        if not bulk_transport.resources.is_near(peer):
            return {}
        shares = {index: self._shares[index] for index in indices if index in self._shares}
        if peer.ref.id == self._node.id:  # CUDA lets no process map its own memory
            shares = {index: it for index, it in shares.items() if isinstance(it, HostShare)}
        names = {share.name for share in shares.values()}
        for block in self._blocks.values():
            if block.name in names:
                bulk_transport.bulk_sender.expose(peer, block)
        return {**shares}

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._users.append(caller := current_caller())
        try:
            yield
        finally:
            self._users.remove(caller)
            self._changed.notify()
            self._end_if_unused()

    def _end_if_unused(self) -> None:
        if self._on_unused is not None and not self._users and self.values:
            self.values, self._wraps = [], []
            while self._blocks:
                self._bulk_transport.bulk_sender.withdraw(self._blocks.popitem()[1])
            self._on_unused()
