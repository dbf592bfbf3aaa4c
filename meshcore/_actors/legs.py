"""What one rank has of a message that has been sent, until its outcome is known (G2)."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from meshcore._actors.contact import Contact
from meshcore._actors.endpoints import VISIT
from meshcore._actors.routes import Channel
from meshcore._base.waits import Awaited, Waiting, name_ranks
from meshcore._delivery.bulk.arrival import Arrival

if TYPE_CHECKING:
    from meshcore._actors.sending import Send


class Leg:
    """One rank's share of a committed send."""

    __slots__ = ("arriving", "channel", "contact", "holds_room", "index", "is_closed", "send")

    def __init__(self, send: Send, index: int, channel: Channel, contact: Contact | None) -> None:
        self.send = send
        self.index = index
        self.channel = channel
        self.contact = contact
        self.holds_room = contact is not None
        self.is_closed = False
        self.arriving: deque[tuple[Callable[[], object], Arrival | None]] | None = None

    @property
    def who(self) -> str:
        return self.channel.route.describe(self.contact.peer.ref if self.contact else None)

    @property
    def is_open(self) -> bool:
        return self.contact is not None and self.send.id in self.contact.legs

    def release_room(self) -> None:
        if self.holds_room:
            self.holds_room = False
            self.channel.release(self.send.size)

    def in_turn(self, hand_over: Callable[[], object], arrival: Arrival | None = None) -> None:
        """Pass an answer on, once its large data and that of the answers before it are here."""
        if self.arriving is None:
            self.arriving = deque()
        self.arriving.append((hand_over, arrival))
        if arrival is not None:
            arrival.on_ready = self.hand_over
        self.hand_over()

    def hand_over(self) -> None:
        while self.arriving:
            hand_over, arrival = self.arriving[0]
            if arrival is not None and self.send.is_withdrawn:
                arrival.cancel()
            elif arrival is not None and not arrival.is_ready:
                return
            self.arriving.popleft()
            hand_over()

    def cut_off(self, reason: str) -> None:
        """Its peer has died. The answers that were all here by then still count (G2)."""

        def miss() -> None:
            if not self.is_closed:
                self.send.missed(self, reason, maybe_ran=True)
                self.close()

        queue = self.arriving or deque()
        while any(arrival and arrival.needs_sender for _, arrival in queue):
            if arrival := queue.pop()[1]:
                arrival.cancel()
        self.in_turn(miss)

    def close(self) -> None:
        """The outcome has been passed on."""
        self.is_closed = True
        self.channel.route.load -= self.send.LOAD
        self.release_room()


def describe_legs(legs: Sequence[Leg]) -> Waiting | None:
    """A route's oldest stands for them all."""
    oldest = {leg.channel.route: leg for leg in reversed(legs) if leg.is_open}
    if not oldest:
        return None
    route, leg = next(reversed(oldest.items()))
    spec, ranks = route.routes.spec, [route.rank for route in oldest]
    who = route.label if len(oldest) == 1 else f"{spec.name} {name_ranks(ranks)}"
    on = [
        Awaited(spec.id, each.contact.peer.ref.id, request=each.send.id)
        for each in reversed(oldest.values())
        if each.contact
    ]
    what = "what it was sent" if leg.send.method == VISIT else leg.send.method
    return Waiting(f"waits for {who} to finish {what}", on)
