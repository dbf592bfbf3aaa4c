"""Trays: tagged values from node to node, with no mailbox, order, window or reply.

They are for a library that has bounds and acknowledgements of its own. A value is sent as a `Slip`,
which arrives once unless either node dies, and is unpickled when its receiver chooses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from meshcore._actors.contact import Contact
from meshcore._actors.messages import Ref, Slip
from meshcore._base.config import Bulk
from meshcore._base.errors import SerializationError, TransferError
from meshcore._codec.script.definitions import Definition
from meshcore._codec.values import BadValue, Codec, Parcel
from meshcore._delivery.bulk.arrival import Arrival
from meshcore._delivery.bulk.shipment import Shipment
from meshcore._delivery.peer import Peer
from meshcore._memory.parts import HostForm, Staged
from meshcore._protocol.frames import PING, Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange


class Laden(msgspec.Struct, frozen=True):
    """A pickle that has ports, definitions or large data with it."""

    body: Bytes
    held: Sequence[object]
    arrival: Arrival | None


Sealed: TypeAlias = Bytes | Laden


class Tray:
    """`pack` and `open` may be used on any one thread at a time, and the rest on the loop."""

    def __init__(
        self, exchange: Exchange, on_slip: Callable[[int, Sealed], object], bulk: Bulk = "auto"
    ) -> None:
        """`bulk` overrides the node's own setting, unless it is "auto"."""
        self.sender = exchange.current_sender()
        self.exchange = exchange
        self.ref = Ref(exchange.post.ref, exchange.post.seams.new_id())
        self.config = exchange.post.config
        self.bulk = self.config.bulk if bulk == "auto" else bulk
        self.mover = exchange.freight.depot.mover
        self._on_slip = on_slip
        self._codec = Codec(exchange, exchange.codec.definitions)
        self._arriving: set[Arrival] = set()
        self._couriers: list[Courier] = []
        exchange.trays[self.ref.id] = self

    def pack(self, value: object, what: str) -> Parcel:
        """If it has `parts`, it must be staged before `value` can change."""
        try:
            return self.exchange.pack((value,), self._codec)
        except BadValue as bad:
            raise SerializationError(f"{what} {bad.why}") from bad.__cause__

    async def stage(self, parcel: Parcel, what: str) -> None:
        await self.stage_each([parcel], what)

    async def stage_each(self, parcels: Sequence[Parcel], what: str) -> None:
        """All as they are now. They share one copy of whatever they have in common."""
        messages, contexts = [parcel.parts for parcel in parcels], self.sender.contexts_now
        try:
            staged = await self.exchange.freight.stage_each(messages, self.bulk, contexts)
        except TransferError as error:
            raise TransferError(f"{what} was not sent: {error}") from error.__cause__
        for parcel, parts in zip(parcels, staged, strict=True):
            parcel.parts = parts

    def allocate(self, size: int) -> tuple[Staged, memoryview]:
        """Something to pack that needs no staging, and its bytes. It arrives as a `memoryview`."""
        pool = self.exchange.freight.depot.pool
        hold = (pool.shared if self.bulk == "auto" else pool.private)(size)
        return Staged(hold, 0, size, HostForm.VIEW), hold.region.view()

    def open(self, sealed: Sealed, what: str) -> Any:
        try:
            if type(sealed) is not Laden:
                return self._codec.unpack(sealed, 1)[0]  # type: ignore[arg-type]
            buffers = sealed.arrival.take() if sealed.arrival else ()
            return self._codec.unpack(sealed.body, 1, sealed.held, buffers)[0]
        except TransferError as error:
            raise TransferError(f"{what} did not arrive: {error}") from None
        except BadValue as bad:
            raise SerializationError(f"{what} cannot be unpickled: {bad.why}") from bad.__cause__

    def courier(self, to: Ref, on_death: Callable[[str], object]) -> Courier:
        """`on_death` is told how that node ended, in words that read on from its name."""
        self._couriers.append(courier := Courier(self, to, on_death))
        return courier

    def close(self) -> None:
        del self.exchange.trays[self.ref.id]
        while self._arriving:
            self._arriving.pop().cancel()
        while self._couriers:
            self._couriers.pop().close()
        del self._on_slip  # a cycle would keep all that its owner holds until a collection

    def take(self, tag: int, sealed: Sealed) -> None:
        def on_ready() -> None:
            self._arriving.remove(arrival)
            self._on_slip(tag, sealed)

        if isinstance(sealed, Laden) and sealed.arrival and not sealed.arrival.is_ready:
            self._arriving.add(arrival := sealed.arrival)
            arrival.on_ready = on_ready
        else:
            self._on_slip(tag, sealed)


def on_slip(exchange: Exchange, contact: Contact, slip: Slip, body: Bytes) -> None:
    tray, arrival = exchange.trays.get(slip.tray), None
    held = slip.attached and exchange.take(contact, slip.attached)
    if slip.bulk:
        arrival = exchange.freight.land(contact.peer, body, tray.sender.contexts if tray else {})
        body = arrival.body
    if tray is not None:
        tray.take(slip.tag, Laden(body, held, arrival) if held or arrival else body)
    elif arrival is not None:
        arrival.cancel()


class Courier:
    """The way from one tray to another."""

    def __init__(self, tray: Tray, to: Ref, on_death: Callable[[str], object]) -> None:
        self._exchange = exchange = tray.exchange
        self._bulk = tray.bulk
        self._to = to.id
        self._contact = exchange.contact(to.home)
        self._peer = peer = self._contact.peer
        self._on_death = on_death
        self._shipments: list[Shipment] = []
        self._defined: dict[Definition, int] = {}  # and the frame after each
        self.is_near = exchange.freight.depot.is_near(peer)
        if peer.fate is None:
            peer.on_death.append(self._note_death)
        else:
            self._note_death(peer)

    @property
    def is_dead(self) -> bool:
        return self._peer.fate is not None

    async def connect(self) -> None:
        """Return once there is a link to that node, or it is dead."""
        await self._peer.wait_linked()

    def send(self, tag: int, parcel: Parcel, *, is_only: bool = True) -> None:
        """It never waits. `is_only` says that nobody else is sent this parcel."""
        exchange, peer, body = self._exchange, self._peer, parcel.body
        attached = exchange.prepare(self._contact, parcel)
        if parcel.parts:
            body, self._shipments = exchange.freight.shipping.ship(
                body, parcel.parts, [peer], bulk=self._bulk, may_write=is_only
            )
        self._contact.send(Slip(self._to, tag, attached, bool(parcel.parts)), body)
        if new := [each for each in parcel.definitions if each not in self._defined]:
            self._defined.update(dict.fromkeys(new, peer.session.sent))
            peer.signal(PING)

    def send_from_anywhere(self, tag: int, parcel: Parcel, *, is_only: bool = True) -> None:
        if self._exchange.is_on_its_loop():
            return self.send(tag, parcel, is_only=is_only)
        self._exchange.call_soon(functools.partial(self.send, tag, parcel, is_only=is_only))

    def needs_only_its_body(self, parcel: Parcel) -> bool:
        """Whether that node could open `parcel.body`, were it to get there by some other way."""
        if parcel.parts or parcel.attachments:
            return False
        return not parcel.definitions or all(
            self._defined.get(each, math.inf) <= self._peer.session.acked
            for each in parcel.definitions
        )

    @property
    def is_clear(self) -> bool:
        """Whether what was last sent will arrive even if this loop now blocks."""
        return not self._shipments and self._peer.is_written

    async def wait_until_clear(self) -> None:
        while self._shipments:
            await self._shipments.pop().wait_until_handed_over()
        await self._peer.wait_written()

    def close(self) -> None:
        if self._peer.fate is None:
            self._peer.on_death.remove(self._note_death)
        self._on_death = lambda how: None

    def _note_death(self, peer: Peer) -> None:
        assert peer.fate is not None
        self._on_death(peer.fate.reason)
