"""A message on its way out, from its pickling to the last of its outcomes.

A send serialises, waits for room at every rank, and then commits with no checkpoint. Cancelled
before that, nothing was sent. After it, each rank's `Leg` ends in exactly one way (G2).
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import anyio

from meshcore._actors import messages
from meshcore._actors.contact import Contact
from meshcore._actors.context import express_var
from meshcore._actors.messages import Mode, Request
from meshcore._actors.routes import Channel, Lane, Routes
from meshcore._actors.sender import Sender
from meshcore._base.errors import (
    ActorDied,
    CallError,
    SerializationError,
    Undeliverable,
    summarize,
)
from meshcore._base.loop import Signal
from meshcore._codec.values import BadValue, Parcel
from meshcore._delivery.relay import Dispatch
from meshcore._protocol.frames import ACTORS, Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange

MAX_KEYWORDS = 10_000


class Target:
    """Some ranks of a mesh, as one node reaches them."""

    __slots__ = ("_channels", "_lane", "exchange", "ranks", "routes")

    def __init__(self, exchange: Exchange, routes: Routes, ranks: Sequence[int]) -> None:
        self.exchange = exchange
        self.routes = routes
        self.ranks = ranks
        self._lane: Lane | None = None
        self._channels: list[Channel] = []

    def channels(self, lane: Lane) -> list[Channel]:
        if lane is not self._lane:
            self._channels = [self.routes[rank].channel(lane) for rank in self.ranks]
            self._lane = lane
        return self._channels

    def pack(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Parcel:
        try:
            return self.exchange.pack((*args, *kwargs.values()) if kwargs else args)
        except BadValue as bad:
            which = messages.name_of_argument(bad.index, len(args), list(kwargs))
            raise SerializationError(
                f"{which} of {self.routes.spec.name}.{method} {bad.why}"
            ) from bad.__cause__


class Leg:
    """One rank's share of a committed send."""

    __slots__ = ("channel", "contact", "holds_room", "index", "send")

    def __init__(self, send: Send, index: int, channel: Channel, contact: Contact | None) -> None:
        self.send = send
        self.index = index
        self.channel = channel
        self.contact = contact
        self.holds_room = contact is not None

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

    def close(self) -> None:
        """The outcome has been passed on."""
        self.channel.route.load -= 1
        self.release_room()


class Send:
    """Subclasses say what each outcome of a leg means."""

    MODE: ClassVar[Mode]

    __slots__ = (
        "arity",
        "changed",
        "dispatch",
        "id",
        "interruption",
        "keywords",
        "lane",
        "legs",
        "method",
        "parcels",
        "sender",
        "size",
        "target",
        "version",
        "windows",
    )

    def __init__(
        self,
        target: Target,
        method: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        firsts: Sequence[object] | None = None,
    ) -> None:
        """With `firsts`, each rank gets its own one of those before the other arguments."""
        self.target = target
        self.method = method
        self.sender = sender = target.exchange.current_sender()
        if len(kwargs) > MAX_KEYWORDS:
            raise SerializationError(f"a message takes at most {MAX_KEYWORDS} keyword arguments")
        self.keywords = tuple(kwargs) if kwargs else ()
        if firsts is None:
            self.arity = len(args)
            self.parcels = [parcel := target.pack(method, args, kwargs)]
            self.size = len(parcel.body)
        else:
            self.arity = len(args) + 1
            self.parcels = [target.pack(method, (first, *args), kwargs) for first in firsts]
            self.size = max(len(parcel.body) for parcel in self.parcels)
        right = express_var.get()
        self.lane = sender.express if right and right.valid else sender.ordinary
        self.windows = target.channels(self.lane)
        self.id = 0  # until it commits
        self.legs: list[Leg] = []
        self.changed = Signal()
        self.interruption: Exception | None = None

    @property
    def destination(self) -> Hashable:
        return self.target.routes, self.target.ranks

    def start(self) -> None:
        """Commit now, or as soon as there is room."""
        for channel in self.windows:
            channel.route.load += 1
        self.lane.enter(self)

    def commit(self) -> None:
        exchange = self.target.exchange
        self.id = id = exchange.next_id()
        self.version = self.target.routes.roster.version
        live, dead = [], []
        for index, channel in enumerate(self.windows):
            contact = channel.route.contact
            if contact is not None and contact.peer.fate is not None:
                contact = None
            leg = Leg(self, index, channel, contact)
            self.legs.append(leg)
            if contact is None:
                dead.append(leg)
            else:
                channel.take(self.size)
                contact.legs[id] = leg
                live.append(leg)
        self.dispatch = self._transmit(live)
        self.committed(live)
        for leg in dead:
            route = leg.channel.route
            death = route.contact and route.contact.peer.fate
            self.missed(leg, route.fate or (death and death.reason) or "", maybe_ran=False)
            leg.close()

    def withdraw(self) -> None:
        """Take back what can be: the whole send if it is waiting, or else its unfinished legs."""
        if not self.id:
            self.lane.leave(self)
            for channel in self.windows:
                channel.route.load -= 1
        for leg in self.legs:
            if leg.contact is not None and leg.is_open:
                leg.contact.send(messages.Cancel(self.id))

    def interrupt(self, error: Exception) -> None:
        self.interruption = error
        self.changed.notify()

    def describe_wait(self) -> str:
        if self.id:
            return _describe_legs(self.legs) or f"is sending {self.method}"
        route = self.windows[self.lane.position_of(self)].route
        what = "room at" if route.contact and not route.held else "the start of"
        return f"waits for {what} {route.label}, to send it {self.method}"

    def _transmit(self, legs: list[Leg]) -> Dispatch:
        exchange = self.target.exchange
        request = Request(
            self.id,
            self.target.routes.spec.id,
            self.method,
            self.MODE,
            self.arity,
            self.keywords,
            self.sender.id,
            self.sender.name,
            self.version,
            self.lane.express,
        )
        if len(self.parcels) == 1 and len(legs) > 1:
            contacts = {leg.channel.route.proc: leg.contact for leg in legs if leg.contact}
            dispatch = exchange.multicast(
                self.target.routes.roster, contacts, request, *self.parcels
            )
        else:
            dispatch = Dispatch([])
            for leg in legs:
                assert leg.contact is not None
                parcel = self.parcels[leg.index % len(self.parcels)]
                if parcel.classes or parcel.attachments or request.ports:
                    request.ports = exchange.prepare(leg.contact, parcel)
                leg.contact.peer.send(ACTORS, messages.encode(request), parcel.body)
                dispatch.first_hops.append(leg.contact.peer)
        for parcel in self.parcels:
            parcel.attachments = ()  # the receivers hold them now
        return dispatch

    def committed(self, legs: list[Leg]) -> None:
        self.parcels = []

    def answered(self, leg: Leg, body: Bytes, attachments: Sequence[object]) -> None:
        """A reply, or one item of a stream."""

    def raised(self, leg: Leg, error: Exception) -> None:
        pass

    def finished(self, leg: Leg) -> None:
        """It ended with nothing to say."""

    def missed(self, leg: Leg, reason: str, *, maybe_ran: bool) -> None:
        outcome = "got no answer" if maybe_ran else "did not run"
        self.raised(leg, ActorDied(f"the call to {self.method} {outcome}: {leg.who} {reason}"))

    def unreadable(self, leg: Leg, bad: BadValue) -> SerializationError:
        error = SerializationError(
            f"the result of {self.method}, from {leg.who}, cannot be unpickled here: {bad.why}"
        )
        error.__cause__ = bad.__cause__
        return error

    def call_error(self, errors: dict[int, Exception]) -> CallError:
        first, error = next(iter(errors.items()))
        others = f" and {len(errors) - 1} more" if len(errors) > 1 else ""
        where = self.windows[first].route.label
        return CallError(f"{self.method} failed on {where}{others}: {summarize(error)}", errors)


class Call(Send):
    MODE = Mode.CALL

    __slots__ = ("_missing", "_patient", "errors", "results")

    def start(self, *, patient: bool = False) -> None:
        """A `patient` call waits for every rank. Any other is over at its first error."""
        self._patient = patient
        self._missing = len(self.windows)
        self.results: list[Any] = [None] * self._missing
        self.errors: dict[int, Exception] = {}
        super().start()

    async def run(self, *, patient: bool = False) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self.start(patient=patient)
        wait = self.sender.turn and self.target.exchange.deadlocks.watch(self)
        try:
            if self._is_over():
                await anyio.lowlevel.checkpoint()
            while not self._is_over():
                await self.changed.wait()
                if self.interruption:
                    raise self.interruption
        finally:
            if wait:
                self.sender.wait = None
            if self._missing:
                self._missing = 0
                self.withdraw()
            self.legs = []

    async def wait_until_over(self) -> None:
        """For a call that was only started. Cancelling this leaves the call alone."""
        while not self._is_over():
            await self.changed.wait()

    def _is_over(self) -> bool:
        return not self._missing or (bool(self.errors) and not self._patient)

    def answered(self, leg: Leg, body: Bytes, attachments: Sequence[object]) -> None:
        if not self._missing:
            return
        try:
            (self.results[leg.index],) = self.target.exchange.codec.unpack(body, 1, attachments)
        except BadValue as bad:
            return self.raised(leg, self.unreadable(leg, bad))
        self._missing -= 1
        if not self._missing:
            self.changed.notify()

    def raised(self, leg: Leg, error: Exception) -> None:
        if self._missing:
            self._missing -= 1
            self.results[leg.index] = self.errors[leg.index] = error
            if self._is_over():
                self.changed.notify()


class Cast(Send):
    MODE = Mode.CAST

    __slots__ = ()

    async def run(self) -> None:
        await anyio.lowlevel.checkpoint()
        self.start()
        if not self.id:
            await self._wait_for_room()
        for peer in self.dispatch.first_hops:
            if not peer.is_written:
                await peer.wait_written()

    async def _wait_for_room(self) -> None:
        wait = self.sender.turn and self.target.exchange.deadlocks.watch(self)
        try:
            while not self.id:
                await self.changed.wait()
                if self.interruption and not self.id:
                    raise self.interruption
        finally:
            if wait:
                self.sender.wait = None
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
        try:
            values = exchange.codec.unpack(self.parcels[0].body, self.arity + len(self.keywords))
        except BadValue:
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

    def describe_wait(self) -> str:
        return _describe_legs(self.legs) or "waits for on_undeliverable"

    async def run(self) -> None:
        await anyio.lowlevel.checkpoint()
        sender = self.sender
        wait = sender.turn and self.target.exchange.deadlocks.watch(self)
        try:
            for leg in self.legs:
                while leg in sender.casts:
                    await sender.changed.wait()
                    if self.interruption:
                        raise self.interruption
        finally:
            if wait:
                sender.wait = None
        if sender is self.target.exchange.sender:
            await self.target.exchange.returns.wait_until_handled()


def _describe_legs(legs: Sequence[Leg]) -> str | None:
    unfinished = [leg for leg in legs if leg.is_open]
    if not unfinished:
        return None
    labels = list(dict.fromkeys(leg.channel.route.label for leg in unfinished))
    shown = ", ".join(labels[:4]) + (f" and {len(labels) - 4} more" if len(labels) > 4 else "")
    return f"waits for {shown} to finish {unfinished[0].send.method}"
