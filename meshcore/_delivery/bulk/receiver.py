"""The receiving side: getting hold of each block that one peer offers."""

import functools
from collections import Counter
from collections.abc import Callable

from meshcore._base.errors import ProtocolError, TransferError
from meshcore._base.system import register_at_fork
from meshcore._delivery.bulk.messages import (
    CUDA_IPC,
    LINK,
    SHM,
    Chunk,
    Offer,
    Receipts,
    Wanted,
    tell,
)
from meshcore._delivery.bulk.resources import BulkResources
from meshcore._delivery.bulk.transfers import InboundTransfer
from meshcore._delivery.peer import Peer
from meshcore._memory.ipc import Import, IpcName
from meshcore._memory.mappings import Access, Exclusive, Mapping, SegmentName, open_segment
from meshcore._memory.regions import Finalizer, Region
from meshcore._native.cuda import Device
from meshcore._protocol.frames import Bytes

_forks = 0
_in_use: dict[Mapping, Callable[[], None]] = {}  # those that arrays are made of


def _before_fork() -> None:
    """What was received is private, so neither process may see the other's writes to it."""
    global _forks
    _forks += 1  # first, so that no mapping is both made private and released for reuse
    for make_private in list(_in_use.values()):
        make_private()


register_at_fork(before=_before_fork)


class BulkReceiver:
    def __init__(self, resources: BulkResources, peer: Peer) -> None:
        self.peer = peer
        self.is_near = resources.is_near(peer)
        self._resources = resources
        self._expected: dict[int, InboundTransfer] = {}
        self._segments: dict[tuple[bytes, Access], Mapping] = {}
        self._imports: dict[bytes, Import] = {}
        self._unclosed: Counter[bytes] = Counter()  # imports, whether or not they are still kept
        self._may_import = True
        self._has_asked = False  # for the bytes of a block, since it last mapped one
        self._receipts: Receipts | None = None

    def map_segment(self, offer: Offer) -> Region | None:
        """Where others will read it too, the mapping copies a page when that is written to."""
        assert isinstance(offer.name, SegmentName)
        access = Access.EXCLUSIVE if offer.may_write else Access.PRIVATE
        mapping = self.mapping_of(offer.name, access, keep=offer.may_write)
        if mapping is None:
            return None
        on_release = functools.partial(self._on_unmapped, offer.id, mapping, _forks)
        if isinstance(mapping, Exclusive):
            _in_use[mapping] = mapping.make_private
        self._note_mapped(offer, SHM)
        return Region(mapping.address, offer.size, Finalizer(on_release, mapping))

    def await_gpu_memory(self, inbound: InboundTransfer) -> None:
        """It will be mapped once it is known for which GPU, and may be aborted meanwhile."""
        self._expected[inbound.offer.id] = inbound

    async def map_gpu_memory(self, inbound: InboundTransfer, device: Device | None) -> None:
        """For use by `device`. If that cannot be, the block comes through the host."""
        offer = inbound.offer
        assert isinstance(offer.name, IpcName)
        if inbound.is_over:  # G11: the peer may have been told that it is closed, and may free it
            return
        imported = self.import_of(offer.name) if device else None
        address = await imported.open(device) if imported and device else None
        if inbound.is_over:
            return
        if imported is None or address is None:
            return self.ask_for(inbound)
        self._note_mapped(offer, CUDA_IPC)
        await self._resources.copier.poll(lambda: inbound.is_over or imported.is_written())
        if self._expected.pop(offer.id, None):
            release = functools.partial(self._release_gpu_memory, offer.id)
            finalizer = Finalizer(functools.partial(self._resources.call_soon, release), imported)
            inbound.complete(Region(address, offer.size, finalizer, device))

    def mapping_of(self, name: SegmentName, access: Access, *, keep: bool) -> Mapping | None:
        """With `keep` it serves until the peer says `Forget`, which saves faulting every page."""
        mapping = self._segments.get((name.key, access)) if keep else None
        mapping = mapping or open_segment(self._resources.copier, name, access)
        if mapping and keep:
            self._segments[name.key, access] = mapping
        return mapping

    def import_of(self, name: IpcName) -> Import | None:
        """It is kept until the peer says `Forget`, and the peer is told when it has gone."""
        if not self._may_import:  # G11: the peer may have been told already, and may free it
            return None
        if name.key not in self._imports:
            on_closed = functools.partial(
                self._resources.call_soon, lambda: self._on_closed(name.key)
            )
            self._imports[name.key] = Import(self._resources.copier, name, on_closed)
            self._unclosed[name.key] += 1
        return self._imports[name.key]

    def ask_for(self, inbound: InboundTransfer) -> None:
        self._has_asked = True
        tell(self.peer, Wanted(inbound.offer.id))
        self.expect(inbound)

    def expect(self, inbound: InboundTransfer) -> None:
        """Its chunks will come by the link."""
        inbound.is_by_link = True
        try:
            inbound.region = self._resources.pool.private(inbound.offer.size).region
            self._expected[inbound.offer.id] = inbound
        except TransferError as error:
            self.give_up(inbound, str(error))

    def give_up(self, inbound: InboundTransfer, reason: str) -> None:
        if not inbound.is_over:
            inbound.fail(reason)
            self._expected.pop(inbound.offer.id, None)
            self.release(inbound.offer.id)

    def release(self, id: int) -> None:
        self._receipt().released.append(id)

    def on_chunk(self, chunk: Chunk, body: Bytes) -> None:
        if (inbound := self._expected.get(chunk.id)) and (region := inbound.region):
            if chunk.start != region.size - inbound.missing or len(body) > inbound.missing:
                raise ProtocolError(f"no chunk of {len(body)} bytes was due at {chunk.start}")
            region.part(chunk.start, len(body)).view()[:] = body
            self._resources.bytes_by_path[LINK] += len(body)
            inbound.add(len(body))
            if inbound.is_over:
                del self._expected[chunk.id]

    def on_aborted(self, id: int, reason: str) -> None:
        if inbound := self._expected.pop(id, None):
            inbound.fail(reason)

    def on_forget(self, key: bytes) -> None:
        for access in Access:
            self._segments.pop((key, access), None)
        self._imports.pop(key, None)
        self._report_if_closed(key)

    def close_mappings(self) -> None:
        """Arrays that are still in use keep their own. From now on, GPU memory is copied."""
        self._may_import = False
        self._segments.clear()
        self._imports.clear()

    def close(self) -> None:
        self._expected.clear()
        self.close_mappings()

    def _note_mapped(self, offer: Offer, path: str) -> None:
        self._receipt().mapped.append(offer.id)
        self._resources.bytes_by_path[path] += offer.size
        if path == CUDA_IPC or self._has_asked:  # a cast may be waiting to hear
            self._has_asked = False
            self._resources.reactor.soon(self._send_receipts)

    def _on_unmapped(self, id: int, mapping: Mapping, forks: int) -> None:
        """A finalizer. A child that was forked meanwhile has the arrays too (G11)."""
        _in_use.pop(mapping, None)
        self._resources.call_soon(
            functools.partial(self.release if forks == _forks else self._spoil, id)
        )

    def _release_gpu_memory(self, id: int) -> None:
        """Soon, or the next message would take another block of what is scarce."""
        self.release(id)
        self._resources.reactor.soon(self._send_receipts)

    def _spoil(self, id: int) -> None:
        self._receipt().spoiled.append(id)

    def _on_closed(self, key: bytes) -> None:
        self._unclosed[key] -= 1
        self._report_if_closed(key)

    def _report_if_closed(self, key: bytes) -> None:
        if not self._unclosed[key]:  # G11
            del self._unclosed[key]
            self._receipt().closed.append(key)

    def _receipt(self) -> Receipts:
        if self._receipts is None:
            self._receipts = Receipts()
            self._resources.reactor.later(self._send_receipts)
        return self._receipts

    def _send_receipts(self) -> None:
        receipts, self._receipts = self._receipts, None
        if receipts is not None:
            tell(self.peer, receipts)
