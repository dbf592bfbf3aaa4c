"""The server's half of one request, from its arrival to its outcome.

The handler, a cancellation and the actor's end all race to settle a call. They do not coordinate:
the first wins, and the rest do nothing.
- Exactly one outcome is sent (G2), and a call is in the server's table until then and no longer.
- Settling lets go of unopened arguments and cancels their transfer, so a refused call pins no port
  or memory.
"""

import time
from collections.abc import Callable, Hashable
from typing import Any

import anyio

from meshcore._actors.endpoints import IN_ACTOR
from meshcore._actors.model.context import Identity
from meshcore._actors.model.messages import (
    RESERVE,
    STREAM,
    Item,
    Raised,
    Refused,
    Request,
    Result,
    Trace,
    name_of_argument,
)
from meshcore._actors.model.states import Retryability
from meshcore._actors.server.mailbox import Limiter
from meshcore._actors.server.streams import StreamWindow
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.payloads import InboundPayload, Payloads, discard, pending_buffers
from meshcore._actors.wire.return_paths import ReturnPath
from meshcore._codec.values import Payload


class ServerCall:
    __slots__ = (
        "_inbound",
        "_owner",
        "_path",
        "_payloads",
        "_table",
        "association",
        "began",
        "begin_span",
        "has_returned",
        "is_ready",
        "is_settled",
        "items",
        "limiter",
        "order",
        "request",
        "scope",
        "sender",
        "senders_exit_reason",
        "window",
    )

    limiter: Limiter  # these two are the mailbox's
    order: int
    begin_span: Callable[[Trace], None]  # if its request has a trace

    def __init__(
        self,
        payloads: Payloads,
        table: "dict[int, ServerCall]",
        association: Association,
        request: Request,
        inbound: InboundPayload,
        owner: str,
    ) -> None:
        """`table` has the unsettled calls from that peer. `owner` names the recipient in errors."""
        self.association = association
        self.request = request
        self.sender: Hashable = (association, request.sender)
        self.is_ready = True
        self.is_settled = False
        self.has_returned = False  # its handler, though what follows may fail or be cancelled
        self.scope: anyio.CancelScope | None = None  # its handler's, once that has started
        self.senders_exit_reason: str | None = None  # if that is why it was cancelled
        self._payloads = payloads
        self._table = table
        self._inbound = inbound
        self._owner = owner
        # A driver's: how many ran well, and whether one did not.
        self.items: tuple[int, bool] | None = None
        self._path: ReturnPath | None = None
        if request.mode is STREAM:
            self.window = StreamWindow(request, association.ref)
        elif number := association.peer.multicast_number:
            self._path = ReturnPath(payloads.relays.answers[association.peer], number)
        table[request.id] = self

    @property
    def needs_sender(self) -> bool:
        """Whether its large data would never be whole if its sender died now."""
        buffers = pending_buffers(self._inbound)
        return buffers is not None and buffers.needs_sender

    def start(self, scope: anyio.CancelScope) -> None:
        self.scope, self.began = scope, time.monotonic()
        (self._path or self.association).note_started(self.request.id)

    def open(self) -> tuple[list[Any], dict[str, Any]]:
        """The arguments. Raises `SerializationError` or `TransferError`."""
        inbound, self._inbound = self._inbound, b""
        arity, keywords = self.request.arity, self.request.keywords
        values = self._payloads.open(inbound, arity + len(keywords), self._name_argument)
        if keywords:
            return values[:arity], dict(zip(keywords, values[arity:], strict=True))
        return values, {}

    def pack(self, value: object) -> Payload:
        """If it has `parts`, `stage` it before anything else can run."""
        return self._payloads.pack((value,), self._name_result)

    async def stage(self, payload: Payload, actor: Identity) -> None:
        what = f"the result of {actor.name}.{self.request.method}"
        await self._payloads.stage([payload], actor.contexts, what)

    def send_item(self, payload: Payload) -> None:
        if not self.is_settled:
            self._payloads.send(self.association, Item(self.request.id), payload)
        self.window.sent(payload.size)

    # The four outcomes

    def reply(self, payload: Payload) -> None:
        if self._settle():
            self._answer(Result(self.request.id), payload)

    def raise_(self, error: BaseException, where: str) -> None:
        if self._settle():
            self._answer(Raised(self.request.id), self._payloads.pack_error(error, where))

    def refuse(self, reason: str, retryability: Retryability, *, maybe_ran: bool = False) -> None:
        if self._settle():
            self.association.before_outcome(id := self.request.id)
            send = self.association.send if self._path is None else self._path.end
            send(Refused(id, reason, retryability, maybe_ran))

    def done(self, *, more_to_come: bool = False) -> None:
        if self._settle():
            (self._path or self.association).note_done(self.request.id, more_to_come=more_to_come)

    async def wait_until_answer_is_taken(self) -> None:
        """Until this process could die, and its caller would still have all of the outcome."""
        peer = self.association.peer
        if peer.down_reason is None:
            transfers = self._payloads.bulk_transport.bulk_sender.transfers_to(peer)
            for transfer in list(transfers.values()):
                while transfer.needs_sender:
                    await transfer.changed.wait()
        await peer.wait_acknowledged()

    def _answer(self, head: Result | Raised, payload: Payload) -> None:
        self.association.before_outcome(self.request.id)
        if self._path is None:
            self._payloads.send(self.association, head, payload)
        else:
            self._payloads.answer(self.association, self._path, head, payload)

    def _settle(self) -> bool:
        """Whether this is the first to."""
        if self.is_settled:
            return False
        self.is_settled = True
        if self._inbound:
            discard(self._inbound)
            self._inbound = b""
        del self._table[self.request.id]
        return True

    def _name_argument(self, index: int | None) -> str:
        request, endpoint = self.request, f"{self._owner}.{self.request.method}"
        if index is None:
            sender = f"{request.sender_name} {self.association.ref.place}"
            return f"the message to {endpoint}, from {sender},"
        index, arity = index - request.has_driver, request.arity - request.has_driver
        return f"{name_of_argument(index, arity, request.keywords)} of {endpoint}"

    def _name_result(self, index: int | None) -> str:
        return f"the result of {self._owner}.{self.request.method}"


def is_users(call: ServerCall) -> bool:
    return call.request.method != IN_ACTOR and call.request.mode is not RESERVE
