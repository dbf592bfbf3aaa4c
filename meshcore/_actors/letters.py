"""A request at the node that has to answer it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from meshcore._actors import messages
from meshcore._actors.contact import Contact
from meshcore._actors.messages import Loss, Mode, Request
from meshcore._base.errors import SerializationError
from meshcore._base.loop import Signal
from meshcore._codec.values import BadValue, Parcel
from meshcore._protocol.frames import Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange
    from meshcore._actors.mailbox import Gate
    from meshcore._actors.sender import Sender

STREAM_ITEMS, STREAM_BYTES = 16, 16 << 20  # how far a generator may run ahead of its consumer


class Recipient(Protocol):
    """An actor or a port."""

    def accept(self, letter: Letter) -> None: ...

    def withdraw(self, letter: Letter) -> None:
        """Its sender has cancelled it, or has died."""

    def blocker(self, contact: Contact, probe: messages.Probe) -> Sender | None:
        """The actor itself, if what `probe` is about must wait for its running serial handler."""


class Letter:
    """It is answered once. Later answers are ignored, so whoever learns first can give one."""

    __slots__ = (
        "_ahead",
        "_attachments",
        "_body",
        "_exchange",
        "_taken",
        "answered",
        "contact",
        "gate",
        "order",
        "request",
        "scope",
        "sender",
    )

    gate: Gate  # these two are the mailbox's
    order: int

    def __init__(self, exchange: Exchange, contact: Contact, request: Request, body: Bytes) -> None:
        self._exchange = exchange
        self.contact = contact
        self.request = request
        self.sender = (contact, request.sender)
        self._body = body
        self._attachments: Sequence[object] = request.ports and exchange.leases.take(request.ports)
        self.answered = False
        self.scope: anyio.CancelScope | None = None  # its handler's, once that has started
        if request.mode is Mode.STREAM:
            self._ahead: deque[int] = deque()  # the sizes of the items not yet taken
            self._taken = Signal()

    def start(self, scope: anyio.CancelScope) -> None:
        self.scope = scope
        self.contact.note_started(self.request.id)

    def open(self, owner: str) -> tuple[list[Any], dict[str, Any]]:
        """The arguments. `owner` names the recipient in a `SerializationError`."""
        request, body, attachments = self.request, self._body, self._attachments
        self._body, self._attachments = b"", ()
        arity, keywords = request.arity, request.keywords
        try:
            values = self._exchange.codec.unpack(body, arity + len(keywords), attachments)
        except BadValue as bad:
            which = messages.name_of_argument(bad.index, arity, keywords)
            raise SerializationError(
                f"{which} of {owner}.{request.method} cannot be unpickled: {bad.why}"
            ) from bad.__cause__
        if keywords:
            return values[:arity], dict(zip(keywords, values[arity:], strict=True))
        return values, {}

    def reply(self, value: object, owner: str) -> None:
        parcel = self._pack(value, owner)
        if self._answer():
            ports = self._exchange.prepare(self.contact, parcel)
            id = self.request.id
            self.contact.conclude(id, messages.Reply(id, ports), parcel.body)

    async def send_item(self, value: object, owner: str) -> None:
        """Send one item of a stream, and wait until there is room for another (G7)."""
        parcel = self._pack(value, owner)
        if not self.answered:
            ports = self._exchange.prepare(self.contact, parcel)
            self.contact.send(messages.Item(self.request.id, ports), parcel.body)
        self._ahead.append(len(parcel.body))
        del parcel, value
        await anyio.lowlevel.checkpoint_if_cancelled()
        while len(self._ahead) >= STREAM_ITEMS or sum(self._ahead) >= STREAM_BYTES:
            await self._taken.wait()

    def item_taken(self) -> None:
        self._ahead.popleft()
        self._taken.notify()

    def raise_(self, error: BaseException, where: str) -> None:
        if self._answer():
            body = self._exchange.pack_exception(self.contact, error, where)
            self.contact.conclude(self.request.id, messages.Raised(self.request.id), body)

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
        del self.contact.letters[self.request.id]
        return True

    def _pack(self, value: object, owner: str) -> Parcel:
        try:
            return self._exchange.pack((value,))
        except BadValue as bad:
            raise SerializationError(
                f"the result of {owner}.{self.request.method} {bad.why}"
            ) from bad.__cause__
