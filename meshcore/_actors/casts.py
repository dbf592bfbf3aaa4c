"""One-way sends, and waiting for them."""

import anyio

from meshcore._actors.legs import Leg, describe_legs
from meshcore._actors.messages import Mode
from meshcore._actors.sender import Sender
from meshcore._actors.sending import Send, Target
from meshcore._base.errors import TransferError, Undeliverable
from meshcore._base.waits import Waiting
from meshcore._codec.values import BadValue


class Cast(Send):
    MODE = Mode.CAST

    __slots__ = ()

    async def run(self) -> None:
        if self.target.exchange.post.seams.is_real and self.sender.is_in_stride():
            await self.target.exchange.checkpoint_if_cancelled()
        else:
            await self.checkpoint()
        self.start()
        if not self.id:
            await self._wait_for_room()
        for shipment in self.dispatch.shipments:
            await shipment.wait_until_handed_over()
        for peer in self.dispatch.first_hops:
            if not peer.is_written:
                await peer.wait_written()
        if self.began:
            self.trace()

    async def _wait_for_room(self) -> None:
        wait = self.target.exchange.deadlocks.watch(self.sender, self)
        try:
            if not self.is_ready:
                await self.stage()
                await anyio.lowlevel.cancel_shielded_checkpoint()
            while not self.id:
                await self.changed.wait()
                if self.interruption and not self.id:
                    raise self.interruption
        finally:
            if wait:
                self.target.exchange.deadlocks.unwatch(wait)
            if not self.id:
                self.withdraw()

    def committed(self, legs: list[Leg]) -> None:
        self.legs = []
        self.sender.casts_sent += 1
        for leg in legs:
            self.sender.casts[leg] = None
        self.changed.notify()

    def finished(self, leg: Leg) -> None:
        self.sender.casts.pop(leg, None)
        self.sender.changed.notify()

    def missed(self, leg: Leg, reason: str, *, maybe_ran: bool) -> None:
        exchange, route = self.target.exchange, leg.channel.route
        parcel, count = self.parcels[0], self.arity + len(self.keywords)
        try:
            buffers = parcel.parts and exchange.freight.unload(parcel.parts, self.sender.contexts)
            values = exchange.codec.unpack(parcel.body, count, (), buffers)
        except (BadValue, TransferError):
            values = []
        message = Undeliverable(
            sender=f"{self.sender.name} {exchange.post.ref.place}",
            destination=route.routes.spec.name,
            rank=route.rank,
            method=self.method,
            args=tuple(values[: self.arity]),
            kwargs=dict(zip(self.keywords, values[self.arity :], strict=False)),
            reason=f"{leg.who} {reason}",
            via=self.dispatch.via(route.routes.roster.layout, route.proc),
            maybe_ran=maybe_ran,
        )
        self.sender.give_back(message, route)
        self.finished(leg)


class Flush:
    """A wait for a sender's earlier casts to some ranks."""

    method = "flush"

    def __init__(self, target: Target, *, spare_self: bool = False) -> None:
        self.target = target
        self.sender: Sender = target.exchange.current_sender()
        self.interruption: Exception | None = None
        ranks = set(target.ranks)
        self.legs = [
            leg
            for leg in self.sender.casts
            if leg.channel.route.routes is target.routes
            and leg.channel.route.rank in ranks
            and not (spare_self and self.sender.is_at(leg.channel.route))
        ]

    def interrupt(self, error: Exception) -> None:
        self.interruption = error
        self.sender.changed.notify()

    def _describe_wait(self) -> Waiting:
        return describe_legs(self.legs) or Waiting("waits for on_undeliverable")

    async def run(self) -> None:
        await anyio.lowlevel.checkpoint()
        sender = self.sender
        wait = self.target.exchange.deadlocks.watch(sender, self)
        try:
            for leg in self.legs:
                while leg in sender.casts:
                    await sender.changed.wait()
                    if self.interruption:
                        raise self.interruption
        finally:
            if wait:
                self.target.exchange.deadlocks.unwatch(wait)
        if sender is self.target.exchange.sender:
            await self.target.exchange.returns.wait_until_handled()
