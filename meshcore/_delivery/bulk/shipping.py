"""The sending side: which peer may be using which of this node's memory."""

import itertools
import os
from collections.abc import Sequence

from meshcore._base.config import Bulk
from meshcore._base.loop import Signal, start_protected
from meshcore._delivery.bulk.conveyor import convey, each_directly
from meshcore._delivery.bulk.depot import Depot
from meshcore._delivery.bulk.messages import (
    CUDA_IPC,
    LINK,
    SHM,
    Forget,
    Manifest,
    Offer,
    Place,
    Receipts,
    encode,
    tell,
)
from meshcore._delivery.bulk.shipment import Shipment
from meshcore._delivery.peer import Peer
from meshcore._delivery.relay import Multicast
from meshcore._memory.ipc import Export
from meshcore._memory.parts import Staged
from meshcore._memory.pins import keep_until_exit
from meshcore._memory.pool import Block, Hold
from meshcore._native.cuda import Device

_MAPPED = (SHM, CUDA_IPC)


class _Account:
    def __init__(self) -> None:
        self.shipments: dict[int, Shipment] = {}
        # What it may keep a mapping of. GPU memory must outlast that, so it is held here (G11).
        self.exposed: dict[bytes, Export | None] = {}
        # Whose memory it maps: the host's, as a rule, and a GPU's once that has been seen to work.
        self.maps: set[Device | None] = {None}


class Shipping:
    def __init__(self, depot: Depot) -> None:
        self._depot = depot
        self._accounts: dict[Peer, _Account] = {}
        self._next_id = itertools.count(1).__next__
        self._changed = Signal()
        depot.pool.on_drop = self.withdraw
        depot.pool.make_room = self._give_away_a_segment

    def ship(
        self,
        body: bytes,
        parts: Sequence[Staged],
        peers: Sequence[Peer],
        *,
        bulk: Bulk,
        may_write: bool,
        multicast: Multicast = each_directly,
    ) -> tuple[bytes, list[Shipment]]:
        """A manifest, which the caller must send to `peers` with no checkpoint in between."""
        depot, shipments = self._depot, []
        holds = {hold: at for at, hold in enumerate(dict.fromkeys(part.hold for part in parts))}
        offers = [self._offer(hold, bulk, may_write) for hold in holds]
        for hold, offer in zip(holds, offers, strict=True):
            by_link = []
            for peer in peers:
                if peer.fate is None:
                    path = offer.path(is_near=depot.is_near(peer))
                    shipments.append(shipment := Shipment(offer.id, hold, peer, path, self._on_end))
                    self._account(peer).shipments[offer.id] = shipment
                    if path == LINK:
                        by_link.append(shipment)
                    elif path in _MAPPED:
                        depot.bytes_by_path[path] += offer.size
                        self.expose(peer, hold.block)
                        shipment.will_be_mapped = hold.region.device in self._account(peer).maps
            if by_link:
                start_protected(depot.post.group, convey, depot, hold.region, by_link, multicast)
        places = [Place(holds[part.hold], part.start, part.size, part.form) for part in parts]
        return encode(Manifest(body, offers, places)), shipments

    def shipments_to(self, peer: Peer) -> dict[int, Shipment]:
        return self._account(peer).shipments

    def expose(self, peer: Peer, block: Block) -> None:
        """`peer` is about to be told the name of `block`."""
        assert block.name is not None
        if peer.fate is None:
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
            if shipment := account.shipments.get(id):
                account.maps.add(shipment.hold.region.device)
                shipment.is_mapped = True
                shipment.changed.notify()
        for id in receipts.spoiled:
            if shipment := account.shipments.get(id):
                self._give_away(shipment)
        for id in receipts.released:
            if shipment := account.shipments.get(id):
                shipment.end()
        for key in receipts.closed:
            if account.exposed.get(key):  # a segment may have been exposed again since
                del account.exposed[key]
        self._changed.notify()

    def on_wanted(self, peer: Peer, id: int) -> None:
        if shipment := self._account(peer).shipments.get(id):
            if shipment.path in _MAPPED:
                self._depot.bytes_by_path[shipment.path] -= shipment.hold.region.size
                self._account(peer).maps.discard(shipment.hold.region.device)
            shipment.path, shipment.will_be_mapped = LINK, False
            depot, region = self._depot, shipment.hold.region
            start_protected(depot.post.group, convey, depot, region, [shipment], each_directly)

    async def drain(self) -> None:
        """Wait until no peer needs this node for data that it has been promised."""
        while any(
            not (shipment.is_mapped and shipment.path == SHM)
            for account in self._accounts.values()
            for shipment in account.shipments.values()
        ):
            await self._changed.wait()

    async def wait_until_closed(self) -> None:
        """Wait until no peer has any of this node's GPU memory mapped."""
        while any(any(account.exposed.values()) for account in self._accounts.values()):
            await self._changed.wait()

    def _offer(self, hold: Hold, bulk: Bulk, may_write: bool) -> Offer:
        name = hold.block.name if bulk == "auto" else None
        by_ucx = self._depot.fabric.reach if bulk == "ucx" and self._depot.fabric else None
        from_gpu = hold.region.device is not None and self._depot.ucx_has_cuda
        return Offer(self._next_id(), hold.region.size, name, by_ucx, may_write, from_gpu)

    def _account(self, peer: Peer) -> _Account:
        if peer not in self._accounts:
            self._accounts[peer] = _Account()
            peer.on_death.append(self._on_death)
        return self._accounts[peer]

    def _on_end(self, shipment: Shipment) -> None:
        if account := self._accounts.get(shipment.peer):
            del account.shipments[shipment.id]
        self._changed.notify()

    def _give_away(self, shipment: Shipment) -> None:
        """The memory is the receiver's from now on, and goes when that unmaps it."""
        self._depot.pool.spoil(shipment.hold.block)
        shipment.end()

    def _give_away_a_segment(self) -> None:
        """Receivers are keeping what they get, so the oldest is the least likely to come back."""
        kept = [
            shipment
            for account in self._accounts.values()
            for shipment in account.shipments.values()
            if shipment.is_mapped and shipment.path == SHM
        ]
        oldest = min((shipment.id for shipment in kept), default=0)
        for shipment in kept:
            if shipment.id == oldest:
                self._give_away(shipment)

    def _on_death(self, peer: Peer) -> None:
        """Its node has ended, but its process may not have, and may still hold arrays (G11)."""
        account = self._accounts.pop(peer)
        for shipment in account.shipments.values():
            if shipment.path in _MAPPED:
                self._depot.pool.spoil(shipment.hold.block)
            shipment.end()
        exports = [export for export in account.exposed.values() if export]
        if exports and peer.ref.pid != os.getpid():
            start_protected(self._depot.post.group, keep_until_exit, peer.ref.pid, exports)
        self._changed.notify()
