"""A message on its way out, from its pickling to the last of its outcomes.

A send serialises, waits for room at every rank, and then commits with no checkpoint. Cancelled
before that, nothing was sent. After it, each rank's `Leg` ends in exactly one way (G2).
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import anyio

from meshcore._actors import messages
from meshcore._actors.contact import Contact
from meshcore._actors.context import express_var
from meshcore._actors.endpoints import VISIT
from meshcore._actors.legs import Leg, describe_legs
from meshcore._actors.messages import Mode, Request
from meshcore._actors.routes import Channel, Lane, Routes
from meshcore._base.config import Bulk
from meshcore._base.errors import (
    ActorDied,
    CallError,
    SerializationError,
    TransferError,
    summarize,
)
from meshcore._base.loop import Signal
from meshcore._base.waits import Awaited, Waiting
from meshcore._codec.values import BadValue, Parcel
from meshcore._delivery.bulk.arrival import Arrival
from meshcore._delivery.relay import Dispatch
from meshcore._memory.parts import Staged
from meshcore._protocol.frames import ACTORS, Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange

NOTHING = object()
MAX_KEYWORDS = 100_000  # characters: they go in a message's head, which has to fit in one frame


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


class Send:
    """Subclasses say what each outcome of a leg means."""

    MODE: ClassVar[Mode]
    LOAD: ClassVar[int] = 1  # what it counts for in `choose`

    __slots__ = (
        "actor",
        "arity",
        "began",
        "changed",
        "dispatch",
        "id",
        "interruption",
        "is_ready",
        "is_withdrawn",
        "keywords",
        "lane",
        "legs",
        "may_write",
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
        self.began = time.monotonic() if target.exchange.tracer else 0.0
        self.method = method
        self.sender = sender = target.exchange.current_sender()
        self.keywords = tuple(kwargs)
        if kwargs and not (
            (names := " ".join(kwargs)).isprintable() and len(names) <= MAX_KEYWORDS
        ):
            raise SerializationError(
                f"the keywords of {method} must be printable, and {MAX_KEYWORDS} characters at most"
            )
        if firsts is None:
            self.arity = len(args)
            self.parcels = [parcel := target.pack(method, args, kwargs)]
            self.size, self.is_ready = parcel.size, not parcel.parts
        else:
            self.arity = len(args) + 1
            self.parcels = [target.pack(method, (first, *args), kwargs) for first in firsts]
            self.size = max(parcel.size for parcel in self.parcels)
            self.is_ready = not any(parcel.parts for parcel in self.parcels)
        right = express_var.get()
        self.lane = sender.express if right and right.valid else sender.ordinary
        self.windows = target.channels(self.lane)
        self.id = 0  # until it commits
        self.is_withdrawn = self.may_write = False
        self.legs: list[Leg] = []
        self.changed = Signal()
        self.interruption: Exception | None = None

    @property
    def destination(self) -> Hashable:
        return self.target.routes, self.target.ranks

    def checkpoint(self) -> Awaitable[None]:
        """Before `start`. No other task runs while there are arrays that it could change."""
        lowlevel = anyio.lowlevel
        return lowlevel.checkpoint() if self.is_ready else lowlevel.checkpoint_if_cancelled()

    def start(self) -> None:
        """Commit now, or as soon as there is room."""
        for channel in self.windows:
            channel.route.load += self.LOAD
        self.lane.enter(self)

    @property
    def bulk(self) -> Bulk:
        theirs = self.target.routes.spec.bulk
        return self.target.exchange.post.config.bulk if theirs == "auto" else theirs

    async def stage(self) -> None:
        """Copy its large parts, with no checkpoint since they were pickled."""
        freight, parts = self.target.exchange.freight, [parcel.parts for parcel in self.parcels]
        try:
            staged = await freight.stage_each(parts, self.bulk, self.sender.contexts_now)
        except TransferError as error:
            what = f"{self.target.routes.spec.name}.{self.method}"
            raise TransferError(f"the message to {what} was not sent: {error}") from error.__cause__
        for parcel, some in zip(self.parcels, staged, strict=True):
            parcel.parts = some
        # A cast may come back, a recipe is sent again, and a scatter's ranks may share a block.
        holds = [hold for some in staged for hold in {part.hold for part in some}]
        self.may_write = (
            self.MODE is not Mode.CAST
            and len(holds) == len(set(holds))
            and not any(isinstance(part, Staged) for some in parts for part in some)
        )
        self.is_ready = True
        self.lane.resume(self)

    def commit(self) -> None:
        exchange = self.target.exchange
        self.id = id = exchange.next_id()
        self.actor, self.version = self.target.routes.spec.id, self.target.routes.roster.version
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
        self.is_withdrawn = True
        if not self.id:
            self.lane.leave(self)
            self.parcels = []
            for channel in self.windows:
                channel.route.load -= self.LOAD
        for leg in self.legs:
            if leg.contact is not None and leg.is_open:
                leg.contact.send(messages.Cancel(self.id, self.sender.fate))
            leg.hand_over()

    def trace(self) -> None:
        """For when its caller is done with it, if it `began` under a tracer."""
        if (tracer := self.target.exchange.tracer) and self.method != VISIT:
            tracer.sent(self)

    def interrupt(self, error: Exception) -> None:
        self.interruption = error
        self.changed.notify()

    def _describe_wait(self) -> Waiting | None:
        if self.id:
            return describe_legs(self.legs)
        if not self.is_ready:
            return None
        route = self.windows[self.lane.position_of(self)].route
        what = "room at" if route.contact and not route.held else "the start of"
        on = [Awaited(route.routes.spec.id, route.contact.peer.ref.id)] if route.contact else []
        return Waiting(f"waits for {what} {route.label}, to send it {self.method}", on)

    def _transmit(self, legs: list[Leg]) -> Dispatch:
        exchange = self.target.exchange
        request = Request(
            self.id,
            self.actor,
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
                self.target.routes.roster, contacts, request, self.parcels[0], self.bulk
            )
        else:
            dispatch = Dispatch([])
            for leg in legs:
                assert leg.contact is not None
                parcel = self.parcels[leg.index % len(self.parcels)]
                if parcel.definitions or parcel.attachments or request.attached:
                    request.attached = exchange.prepare(leg.contact, parcel)
                body, request.bulk = parcel.body, bool(parcel.parts)
                if request.bulk:
                    body = self._ship(parcel, leg.contact, dispatch)
                leg.contact.peer.send(ACTORS, messages.encode(request), body)
                dispatch.first_hops.append(leg.contact.peer)
        for parcel in self.parcels:
            parcel.attachments = ()  # the receivers hold them now
        return dispatch

    def _ship(self, parcel: Parcel, contact: Contact, dispatch: Dispatch) -> bytes:
        manifest, shipments = self.target.exchange.freight.shipping.ship(
            parcel.body, parcel.parts, [contact.peer], bulk=self.bulk, may_write=self.may_write
        )
        dispatch.shipments = [*dispatch.shipments, *shipments]
        return manifest

    def committed(self, legs: list[Leg]) -> None:
        self.parcels = []

    def answered(
        self, leg: Leg, body: Bytes, attachments: Sequence[object], arrival: Arrival | None
    ) -> None:
        """A reply, or one item of a stream."""

    def raised(self, leg: Leg, error: Exception) -> None:
        pass

    def finished(self, leg: Leg) -> None:
        """It ended with nothing to say."""

    def missed(self, leg: Leg, reason: str, *, maybe_ran: bool) -> None:
        outcome = "got no answer" if maybe_ran else "did not run"
        self.raised(leg, ActorDied(f"the call to {self.method} {outcome}: {leg.who} {reason}"))

    def unpack(
        self, leg: Leg, body: Bytes, attachments: Sequence[object], arrival: Arrival | None
    ) -> Any:
        """The value of an answer. If it has none, `raised` is told why and this gives `NOTHING`."""
        error: Exception
        try:
            buffers = arrival.take() if arrival else ()
            return self.target.exchange.codec.unpack(body, 1, attachments, buffers)[0]
        except TransferError as failure:
            error = TransferError(
                f"the result of {self.method}, from {leg.who}, did not get here: {failure}"
            )
        except BadValue as bad:
            error = SerializationError(
                f"the result of {self.method}, from {leg.who}, cannot be unpickled here: {bad.why}"
            )
            error.__cause__ = bad.__cause__
        self.raised(leg, error)
        return NOTHING

    async def before_raising(self, errors: dict[int, Exception]) -> None:
        if self.sender.before_raising and all(type(it) is ActorDied for it in errors.values()):
            await self.sender.before_raising(self.target.routes.spec)

    def call_error(self, errors: dict[int, Exception]) -> CallError:
        first, error = next(iter(errors.items()))
        others = f" and {len(errors) - 1} more" if len(errors) > 1 else ""
        where = self.windows[first].route.label
        return CallError(f"{self.method} failed on {where}{others}: {summarize(error)}", errors)
