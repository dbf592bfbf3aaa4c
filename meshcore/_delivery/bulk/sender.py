"""The sending side: which peer may be using which of this node's memory."""

import itertools
import os
from collections.abc import Sequence
from typing import TypeAlias

from meshcore._base.config import Bulk
from meshcore._base.loop import Notifier, start_protected
from meshcore._delivery.bulk.chunking import send_chunks
from meshcore._delivery.bulk.messages import (
    CUDA_IPC,
    LINK,
    SHM,
    Aborted,
    Forget,
    Manifest,
    Offer,
    Place,
    Receipts,
    encode,
    tell,
)
from meshcore._delivery.bulk.resources import BulkResources
from meshcore._delivery.bulk.transfers import OutboundTransfer
from meshcore._delivery.peer import Peer
from meshcore._delivery.relays.node import Multicast, each_directly
from meshcore._memory.ipc import Export
from meshcore._memory.parts import Staged
from meshcore._memory.pins import keep_until_exit
from meshcore._memory.pool import Block, BlockRef
from meshcore._native.cuda import Device

Offers: TypeAlias = dict[BlockRef, Offer]

_MAPPED = (SHM, CUDA_IPC)


class _Account:
    def __init__(self) -> None:
        self.transfers: dict[int, OutboundTransfer] = {}
        # What it may keep a mapping of. GPU memory must outlast that, so it is held here (G11).
        self.exposed: dict[bytes, Export | None] = {}
        # Whose memory it maps: the host's, as a rule, and a GPU's once that has been seen to work.
        self.maps: set[Device | None] = {None}


class BulkSender:
    def __init__(self, resources: BulkResources) -> None:
        self._resources = resources
        self._accounts: dict[Peer, _Account] = {}
        self._next_id = itertools.count(1).__next__
        self._changed = Notifier()
        resources.pool.on_drop = self.withdraw
        resources.pool.make_room = self._give_away_a_segment

    def describe(
        self, body: bytes, parts: Sequence[Staged], bulk: Bulk, *, may_write: bool
    ) -> tuple[bytes, Offers]:
        """A manifest. The caller must send it and then call `begin`, with no checkpoint."""
        offers: Offers = {}
        indices: dict[BlockRef, int] = {}
        for part in parts:
            if part.block_ref not in offers:
                indices[part.block_ref] = len(offers)
                offers[part.block_ref] = self._offer(part.block_ref, bulk, may_write)
        places = [Place(indices[it.block_ref], it.start, it.size, it.form) for it in parts]
        return encode(Manifest(body, list(offers.values()), places)), offers

    def begin(
        self, offers: Offers, peers: Sequence[Peer], multicast: Multicast = each_directly
    ) -> list[OutboundTransfer]:
        """Keep each block for those peers, and send its bytes to any that cannot map it."""
        resources, transfers = self._resources, []
        for block_ref, offer in offers.items():
            by_link, region = [], block_ref.region
            for peer in peers:
                if peer.down_reason is not None:
                    continue
                account, path = self._account(peer), offer.path(is_near=resources.is_near(peer))
                transfer = OutboundTransfer(offer.id, block_ref, peer, path, self._on_end)
                transfers.append(transfer)
                account.transfers[offer.id] = transfer
                if path == LINK:
                    by_link.append(transfer)
                elif path in _MAPPED:
                    resources.bytes_by_path[path] += offer.size
                    self.expose(peer, block_ref.block)
                    transfer.will_be_mapped = region.device in account.maps
            if isinstance(block := block_ref.block, Export) and block.failure:
                self.abort(block, block.failure)
            if by_link:
                group = resources.remoting.group
                start_protected(group, send_chunks, resources, region, by_link, multicast)
        return transfers

    def abort(self, block: Export, why: str) -> None:
        """Its GPU has failed, so those who map it would wait for ever for it to be written (G6)."""
        block.failure = why
        self._resources.pool.spoil(block)
        for peer, account in self._accounts.items():
            for transfer in list(account.transfers.values()):
                if transfer.path == CUDA_IPC and transfer.block_ref.block is block:
                    tell(peer, Aborted(transfer.id, why))
                    transfer.end()

    def transfers_to(self, peer: Peer) -> dict[int, OutboundTransfer]:
        return self._account(peer).transfers

    def expose(self, peer: Peer, block: Block) -> None:
        """`peer` is about to be told the name of `block`."""
        assert block.name is not None
        if peer.down_reason is None:
            self._account(peer).exposed[block.name.key] = (
                block if isinstance(block, Export) else None
            )

    def withdraw(self, block: Block) -> None:
        """Have each peer close its mapping of `block`, once no array there is using it."""
        for peer, account in self._accounts.items():
            if block.name is not None and block.name.key in account.exposed:
                tell(peer, Forget(block.name.key))
                if account.exposed[block.name.key] is None:
                    del account.exposed[block.name.key]

    def on_receipts(self, peer: Peer, receipts: Receipts) -> None:
        account = self._account(peer)
        for id in receipts.mapped:
            if transfer := account.transfers.get(id):
                account.maps.add(transfer.block_ref.region.device)
                transfer.is_mapped = True
                transfer.changed.notify()
        for id in receipts.spoiled:
            if transfer := account.transfers.get(id):
                self._give_away(transfer)
        for id in receipts.released:
            if transfer := account.transfers.get(id):
                transfer.end()
        for key in receipts.closed:
            if account.exposed.get(key):  # a segment may have been exposed again since
                del account.exposed[key]
        self._changed.notify()

    def on_wanted(self, peer: Peer, id: int) -> None:
        if transfer := self._account(peer).transfers.get(id):
            if transfer.path in _MAPPED:
                self._resources.bytes_by_path[transfer.path] -= transfer.block_ref.region.size
                self._account(peer).maps.discard(transfer.block_ref.region.device)
            transfer.path, transfer.will_be_mapped = LINK, False
            resources, region = self._resources, transfer.block_ref.region
            start_protected(
                resources.remoting.group, send_chunks, resources, region, [transfer], each_directly
            )

    async def drain(self) -> None:
        """Wait until no peer needs this node for data that it has been promised."""
        while any(
            transfer.needs_sender
            for account in self._accounts.values()
            for transfer in account.transfers.values()
        ):
            await self._changed.wait()

    async def wait_until_closed(self) -> None:
        """Wait until no peer has any of this node's GPU memory mapped."""
        while any(any(account.exposed.values()) for account in self._accounts.values()):
            await self._changed.wait()

    def _offer(self, block_ref: BlockRef, bulk: Bulk, may_write: bool) -> Offer:
        name = block_ref.block.name if bulk == "auto" else None
        by_ucx = (
            self._resources.ucx_worker.reach
            if bulk == "ucx" and self._resources.ucx_worker
            else None
        )
        from_gpu = bool(by_ucx and block_ref.region.device and self._resources.gpu_ucx_worker())
        return Offer(self._next_id(), block_ref.region.size, name, by_ucx, may_write, from_gpu)

    def _account(self, peer: Peer) -> _Account:
        if peer not in self._accounts:
            self._accounts[peer] = _Account()
            peer.on_death.append(self._on_death)
        return self._accounts[peer]

    def _on_end(self, transfer: OutboundTransfer) -> None:
        if account := self._accounts.get(transfer.peer):
            del account.transfers[transfer.id]
        self._changed.notify()

    def _give_away(self, transfer: OutboundTransfer) -> None:
        """The memory is the receiver's from now on, and goes when that unmaps it."""
        self._resources.pool.spoil(transfer.block_ref.block)
        transfer.end()

    def _give_away_a_segment(self) -> None:
        """Receivers are keeping what they get, so the oldest is the least likely to come back."""
        kept = [
            transfer
            for account in self._accounts.values()
            for transfer in account.transfers.values()
            if not transfer.needs_sender
        ]
        oldest = min((transfer.id for transfer in kept), default=0)
        for transfer in kept:
            if transfer.id == oldest:
                self._give_away(transfer)

    def _on_death(self, peer: Peer) -> None:
        """Its node has ended, but its process may not have, and may still hold arrays (G11)."""
        account = self._accounts.pop(peer)
        for transfer in account.transfers.values():
            if transfer.path in _MAPPED:
                self._resources.pool.spoil(transfer.block_ref.block)
            transfer.end()
        exports = [export for export in account.exposed.values() if export]
        if exports and peer.ref.pid != os.getpid():
            start_protected(self._resources.remoting.group, keep_until_exit, peer.ref.pid, exports)
        self._changed.notify()
