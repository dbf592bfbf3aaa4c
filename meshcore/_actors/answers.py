"""What comes back about this node's requests, handed to each send in the order it was said."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshcore._actors.contact import Contact
from meshcore._actors.messages import Item, Raised, Refused, Reply
from meshcore._codec.exceptions import unpack_exception
from meshcore._delivery.bulk.arrival import Arrival
from meshcore._protocol.frames import Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange
    from meshcore._actors.legs import Leg


class Answers:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def on_reply(self, contact: Contact, reply: Reply, body: Bytes) -> None:
        if reply.bulk:
            return self.on_item(contact, reply, body)
        leg = contact.legs.pop(reply.id)
        held = reply.attached and self._exchange.take(contact, reply.attached)
        leg.send.answered(leg, body, held, None)
        leg.close()

    def on_item(self, contact: Contact, item: Item | Reply, body: Bytes) -> None:
        leg, arrival = contact.legs[item.id], None
        held = item.attached and self._exchange.take(contact, item.attached)
        if item.bulk:
            leg.release_room()
            arrival = self._exchange.freight.land(contact.peer, body, leg.send.sender.contexts)
            body = arrival.body
        hand_over = self._reply if isinstance(item, Reply) else leg.send.answered
        leg.in_turn(functools.partial(hand_over, leg, body, held, arrival), arrival)

    def on_raised(self, contact: Contact, raised: Raised, body: Bytes) -> None:
        def hand_over(held: Sequence[object]) -> None:
            contact.legs.pop(raised.id, None)
            leg.send.raised(leg, unpack_exception(self._exchange.codec, body))
            leg.close()

        leg = contact.legs[raised.id]
        leg.in_turn(functools.partial(hand_over, self._exchange.take(contact, raised.attached)))

    def on_refused(self, contact: Contact, refused: Refused, body: Bytes) -> None:
        def hand_over() -> None:
            contact.legs.pop(refused.id, None)
            leg.send.missed(leg, refused.reason, maybe_ran=refused.maybe_ran)
            leg.close()

        leg = contact.legs[refused.id]
        if leg.send.actor == leg.channel.route.routes.spec.id:  # or that has been found again
            leg.channel.route.refused(refused.reason, refused.loss, leg.send.version)
        leg.in_turn(hand_over)

    def on_done(self, contact: Contact, id: int) -> None:
        leg = contact.legs[id]
        if leg.arriving:
            return leg.in_turn(functools.partial(self._done, contact, leg))
        self._done(contact, leg)

    def _done(self, contact: Contact, leg: Leg) -> None:
        contact.legs.pop(leg.send.id, None)
        leg.send.finished(leg)
        leg.close()

    def _reply(
        self, leg: Leg, body: Bytes, held: Sequence[object], arrival: Arrival | None
    ) -> None:
        assert leg.contact is not None
        leg.contact.legs.pop(leg.send.id, None)
        leg.send.answered(leg, body, held, arrival)
        leg.close()
