"""A request at the node that has to answer it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from meshcore._actors import messages
from meshcore._actors.contact import Contact
from meshcore._actors.messages import Loss, Mode, Request
from meshcore._base.errors import SerializationError, TransferError
from meshcore._base.loop import Signal
from meshcore._base.waits import Awaited, Waiting
from meshcore._codec.values import BadValue, Parcel
from meshcore._delivery.bulk.arrival import Arrival
from meshcore._protocol.frames import Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange
    from meshcore._actors.mailbox import Gate
    from meshcore._actors.sender import Sender

STREAM_ITEMS, STREAM_BYTES = 16, 16 << 20  # how far a generator may run ahead of its consumer


class Recipient(Protocol):
    """An actor or a port."""

    sender: Sender  # on whose current GPU arrays are to arrive

    def accept(self, letter: Letter) -> None: ...

    def arrived(self, letter: Letter) -> None:
        """It was not ready when it was accepted, and now it is."""

    def withdraw(self, letter: Letter) -> None:
        """Its sender has cancelled it, or has died."""

    def blocker(self, contact: Contact, probe: messages.Probe) -> object:
        """The task of the handler that what `probe` is about must wait for, if there is one."""


class Letter:
    """It is answered once. Later answers are ignored, so whoever learns first can give one."""

    __slots__ = (
        "_ahead",
        "_attachments",
        "_body",
        "_exchange",
        "_taken",
        "answered",
        "arrival",
        "began",
        "contact",
        "gate",
        "is_ready",
        "order",
        "request",
        "scope",
        "sender",
        "senders_fate",
    )

    gate: Gate  # these two are the mailbox's
    order: int
    senders_fate: str | None  # set when the sender cancels it

    def __init__(self, exchange: Exchange, contact: Contact, request: Request, body: Bytes) -> None:
        self._exchange = exchange
        self.contact = contact
        self.request = request
        self.sender = (contact, request.sender)
        self._body = body
        self._attachments: Sequence[object] = request.attached and exchange.take(
            contact, request.attached
        )
        self.answered = False
        self.arrival: Arrival | None = None
        self.is_ready = True
        self.scope: anyio.CancelScope | None = None  # its handler's, once that has started
        if request.mode is Mode.STREAM:
            self._ahead: deque[int] = deque()  # the sizes of the items not yet taken
            self._taken = Signal()

    def land(self, recipient: Recipient | None) -> None:
        """Begin to take in its large data."""

        def on_ready() -> None:
            assert recipient is not None
            self.is_ready = True
            recipient.arrived(self)

        contexts = recipient.sender.contexts if recipient else {}
        arrival = self.arrival = self._exchange.freight.land(
            self.contact.peer, self._body, contexts
        )
        self._body, self.is_ready = arrival.body, arrival.is_ready
        if not arrival.is_ready:
            arrival.on_ready = on_ready

    def start(self, scope: anyio.CancelScope) -> None:
        self.scope, self.began = scope, time.monotonic()
        self.contact.note_started(self.request.id)

    def open(self, owner: str) -> tuple[list[Any], dict[str, Any]]:
        """The arguments. `owner` names the recipient in an error."""
        request, body, attachments = self.request, self._body, self._attachments
        self._body, self._attachments = b"", ()
        arity, keywords = request.arity, request.keywords
        try:
            buffers = self.arrival.take() if self.arrival else ()
            values = self._exchange.codec.unpack(body, arity + len(keywords), attachments, buffers)
        except TransferError as error:
            route = f"from {request.sender_name} {self.contact.peer.ref.place}"
            route += f" to {owner} {self._exchange.post.ref.place}"
            raise TransferError(
                f"the arguments of {request.method} did not get {route}: {error}"
            ) from None
        except BadValue as bad:
            which = messages.name_of_argument(bad.index, arity, keywords)
            raise SerializationError(
                f"{which} of {owner}.{request.method} cannot be unpickled: {bad.why}"
            ) from bad.__cause__
        if keywords:
            return values[:arity], dict(zip(keywords, values[arity:], strict=True))
        return values, {}

    def pack(self, value: object, owner: str) -> Parcel:
        try:
            return self._exchange.pack((value,))
        except BadValue as bad:
            raise SerializationError(
                f"the result of {owner}.{self.request.method} {bad.why}"
            ) from bad.__cause__

    async def stage(self, parcel: Parcel, sender: Sender) -> None:
        bulk = self._exchange.post.config.bulk
        try:
            parcel.parts = await self._exchange.freight.stage(parcel.parts, bulk, sender.contexts)
        except TransferError as error:
            what = f"the result of {sender.name}.{self.request.method}"
            raise TransferError(f"{what} was not sent: {error}") from error.__cause__

    def reply(self, parcel: Parcel) -> None:
        if self._answer():
            attached = self._exchange.prepare(self.contact, parcel)
            id, body = self.request.id, self._ship(parcel) if parcel.parts else parcel.body
            self.contact.conclude(id, messages.Reply(id, attached, bool(parcel.parts)), body)

    async def send_item(self, value: object, sender: Sender, owner: str) -> None:
        """Send one item of a stream, and wait until there is room for another (G7)."""
        parcel = self.pack(value, owner)
        if parcel.parts:
            await self.stage(parcel, sender)
        if not self.answered:
            attached = self._exchange.prepare(self.contact, parcel)
            body = self._ship(parcel) if parcel.parts else parcel.body
            self.contact.send(messages.Item(self.request.id, attached, bool(parcel.parts)), body)
        self._ahead.append(parcel.size)
        del parcel, value
        await anyio.lowlevel.checkpoint_if_cancelled()
        while self.unread >= STREAM_ITEMS or sum(self._ahead) >= STREAM_BYTES:
            wait = self._exchange.deadlocks.watch(sender, self)
            try:
                await self._taken.wait()
            finally:
                if wait:
                    self._exchange.deadlocks.unwatch(wait)

    @property
    def unread(self) -> int:
        return len(self._ahead)

    def _describe_wait(self) -> Waiting | None:
        if self.request.mode is not Mode.STREAM or not self._ahead:
            return None
        reader = Awaited(self.request.sender, self.contact.peer.ref.id)
        return Waiting(f"waits for {self.request.sender_name} to read its stream", [reader])

    def item_taken(self) -> None:
        self._ahead.popleft()
        self._taken.notify()

    def raise_(self, error: BaseException, where: str) -> None:
        if self._answer():
            attached, body = self._exchange.pack_exception(self.contact, error, where)
            self.contact.conclude(self.request.id, messages.Raised(self.request.id, attached), body)

    def refuse(self, reason: str, loss: Loss, *, maybe_ran: bool = False) -> None:
        if self._answer():
            id = self.request.id
            self.contact.conclude(id, messages.Refused(id, reason, loss, maybe_ran))

    def done(self, *, more_to_come: bool = False) -> None:
        if self._answer():
            self.contact.note_done(self.request.id, more_to_come=more_to_come)

    def _answer(self) -> bool:
        if self.answered:
            return False
        self.answered = True
        self._body, self._attachments = b"", ()
        if self.arrival is not None:
            self.arrival.cancel()
        del self.contact.letters[self.request.id]
        return True

    def _ship(self, parcel: Parcel) -> bytes:
        shipping, bulk = self._exchange.freight.shipping, self._exchange.post.config.bulk
        peers = [self.contact.peer]
        return shipping.ship(parcel.body, parcel.parts, peers, bulk=bulk, may_write=True)[0]
