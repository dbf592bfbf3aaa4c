"""Handing each arriving request to its recipient, or refusing it.

- Every request gets a `ServerCall`, and so an outcome, even if nobody is there for it (G2).
- A request for a recipient that has gone is refused with the reason why it went.
- A dead sender's calls are cancelled. Its casts are still handled, up to the first whose data it
  had not finished sending; those after that one go too, or they would overtake it (G3).
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Protocol

from meshcore._actors.model.counts import Counts
from meshcore._actors.model.messages import CAST, Acks, AllEnded, Cancel, Request
from meshcore._actors.model.observers import Observer
from meshcore._actors.model.spans import Spans
from meshcore._actors.model.states import ExitKind, ExitReason
from meshcore._actors.model.waits import Waits
from meshcore._actors.server.calls import ServerCall
from meshcore._actors.server.holds import Holds
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.payloads import Payloads, pending_buffers
from meshcore._agent.introspection.status_table import StatusTable
from meshcore._delivery.peer import DownReason
from meshcore._delivery.remoting import Remoting
from meshcore._memory.streams import Contexts
from meshcore._protocol.frames import Bytes

_REMEMBERED_EXITS = 4096
_UNKNOWN = ExitReason(ExitKind.FAILED, "is not there")  # a restart may yet put it there


class Recipient(Protocol):
    """An actor or a port."""

    @property
    def name(self) -> str: ...

    @property
    def contexts(self) -> Contexts:
        """They say on which GPU arrays are to arrive."""

    def accept(self, call: ServerCall) -> None:
        """It must see that the call is settled, at the latest when it is removed."""

    def arrived(self, call: ServerCall) -> None:
        """It was not ready when it was accepted, and now it is."""

    def withdraw(self, call: ServerCall) -> None:
        """Its sender has cancelled it, or has died."""

    def blocker(self, sender: Hashable, call: ServerCall | None, queued: int) -> object:
        """The task that has to move on before `call` can end, if there is one.

        With no call, it is about room for a sender that believes it has `queued` messages here.
        """


class Server:
    def __init__(
        self,
        remoting: Remoting,
        dispatcher: Dispatcher,
        payloads: Payloads,
        waits: Waits,
        observers: Sequence[Observer],
        counts: Counts,
        spans: Spans,
    ) -> None:
        self.reactor = remoting.reactor
        self.payloads = payloads
        self.waits = waits
        self.observers = observers
        self.counts = counts
        self.spans = spans
        self.status_table = StatusTable()
        self.holds = Holds()
        self.recipients: dict[int, Recipient] = {}
        self._unsettled: defaultdict[Association, dict[int, ServerCall]] = defaultdict(dict)
        self._exits: dict[int, ExitReason] = {}
        dispatcher.on(Request, self._on_request)
        dispatcher.on(Cancel, self._on_cancel)
        dispatcher.on(Acks, self._on_acks)
        dispatcher.on(AllEnded, self._on_all_ended)
        dispatcher.on_peer_down(self._on_peer_down)

    def find(self, association: Association, id: int) -> ServerCall | None:
        return self._unsettled.get(association, {}).get(id)

    def remove(self, id: int, reason: ExitReason) -> None:
        del self.recipients[id]
        self._exits[id] = reason
        if len(self._exits) > _REMEMBERED_EXITS:
            del self._exits[next(iter(self._exits))]

    def exit_reason_of(self, id: int) -> ExitReason:
        return self._exits.get(id, _UNKNOWN)

    def _on_request(self, association: Association, request: Request, body: Bytes) -> None:
        payloads, table = self.payloads, self._unsettled[association]
        if (recipient := self.recipients.get(request.actor)) is None:
            inbound = payloads.receive(association, request, body, {})
            reason = self.exit_reason_of(request.actor)
            call = ServerCall(payloads, table, association, request, inbound, "")
            return call.refuse(reason.text, reason.retryability)
        inbound = payloads.receive(association, request, body, recipient.contexts)
        call = ServerCall(payloads, table, association, request, inbound, recipient.name)
        if request.bulk and (buffers := pending_buffers(inbound)):
            call.is_ready = False
            buffers.on_ready = functools.partial(_on_arrival, recipient, call)
        recipient.accept(call)

    def _on_cancel(self, association: Association, cancel: Cancel, body: Bytes) -> None:
        if call := self.find(association, cancel.id):  # or it has crossed the outcome
            call.senders_exit_reason = cancel.exit_reason
            self.recipients[call.request.actor].withdraw(call)

    def _on_acks(self, association: Association, acks: Acks, body: Bytes) -> None:
        for id, count in acks.taken.items():
            if call := self.find(association, id):
                call.window.taken(count)

    def _on_all_ended(self, association: Association, ended: AllEnded, body: Bytes) -> None:
        self.holds.lift(association, ended.id)

    def _on_peer_down(self, association: Association, reason: DownReason) -> None:
        self.holds.lift(association)
        orphans, cut = [], set()
        for call in self._unsettled.pop(association, {}).values():
            request = call.request
            if call.needs_sender:
                cut.add((request.sender, request.actor))
            if request.mode is not CAST or (request.sender, request.actor) in cut:
                orphans.append(call)
        for call in reversed(orphans):  # or withdrawing one would let the next start
            if not call.is_settled:
                self.recipients[call.request.actor].withdraw(call)


def _on_arrival(recipient: Recipient, call: ServerCall) -> None:
    call.is_ready = True
    recipient.arrived(call)
