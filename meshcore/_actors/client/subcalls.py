"""What one rank has of a request that has been sent, until its outcome is known (G2).

A subcall reports to its `CallListener`, which gives the outcomes their meaning.
- It ends in exactly one way, and `close` follows: a reply, `raised`, `finished` or `missed`.
- It takes up room in its window until the handler starts, or until it ends if that is sooner (G7).
- Responses are passed on in the order in which they were sent, so one whose large data is still on
  its way holds back those after it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Protocol

from meshcore._actors.client.routes import SendWindow
from meshcore._actors.endpoints import IN_ACTOR
from meshcore._actors.model.context import Identity
from meshcore._actors.model.messages import Awaits
from meshcore._actors.model.waits import Edge
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.waits import Awaited, Waiting, name_ranks
from meshcore._delivery.bulk.inbound import InboundBuffers
from meshcore._memory.streams import Contexts


class CallListener(Protocol):
    LOAD: ClassVar[int]  # what it counts for in `choose`
    id: int
    actor: int
    version: int
    method: str
    size: int
    is_withdrawn: bool
    contexts: Contexts | None

    @property
    def sender(self) -> Identity: ...

    def answered(self, subcall: "SubCall", inbound: InboundPayload) -> None:
        """A reply, or one item of a stream."""

    def raised(self, subcall: "SubCall", error: Exception) -> None: ...

    def finished(self, subcall: "SubCall") -> None:
        """It ended with nothing to say."""

    def missed(self, subcall: "SubCall", reason: str, *, maybe_ran: bool) -> None:
        """It was refused, or its actor is dead."""

    def closed(self, subcall: "SubCall") -> None:
        """This follows whichever of those was the last."""


class SubCall:
    __slots__ = (
        "arriving",
        "association",
        "call",
        "has_failed",
        "holds_room",
        "index",
        "is_closed",
        "is_pending",
        "route",
        "window",
    )

    def __init__(
        self, call: CallListener, index: int, window: SendWindow, association: Association | None
    ) -> None:
        """With no `association`, its rank was dead, and it was never sent."""
        self.call = call
        self.index = index
        self.window = window
        self.route = window.route
        self.association = association
        self.is_pending = self.holds_room = association is not None  # it is in `Responses`
        self.is_closed = self.has_failed = False
        self.arriving: deque[tuple[Callable[[], object], InboundBuffers | None]] | None = None

    @property
    def who(self) -> str:
        return self.route.describe(self.association.ref if self.association else None)

    def name_result(self, index: int | None) -> str:
        return f"the result of {self.call.method}, from {self.who},"

    def release_room(self) -> None:
        if self.holds_room:
            self.holds_room = False
            self.window.release(self.call.size)

    def in_order(
        self, deliver: Callable[[], object], buffers: InboundBuffers | None = None
    ) -> None:
        """Pass a response on, once its large data and that of the responses before it are here."""
        if self.arriving is None:
            self.arriving = deque()
        self.arriving.append((deliver, buffers))
        if buffers is not None:
            buffers.on_ready = self.deliver_what_is_ready
        self.deliver_what_is_ready()

    def deliver_what_is_ready(self) -> None:
        while self.arriving:
            deliver, buffers = self.arriving[0]
            if buffers is not None and self.call.is_withdrawn:
                buffers.cancel()
            elif buffers is not None and not buffers.is_ready:
                return
            self.arriving.popleft()
            deliver()

    def cut_off(self, reason: str) -> None:
        """Its peer has died. The responses that were all here by then still count (G2)."""

        def miss() -> None:
            if not self.is_closed:
                self.call.missed(self, reason, maybe_ran=True)
                self.close()

        # Whatever came after an item that will never be whole goes too, or there would be a gap.
        queue = self.arriving or deque()
        while any(buffers and buffers.needs_sender for _, buffers in queue):
            if buffers := queue.pop()[1]:
                buffers.cancel()
        self.in_order(miss)

    def close(self) -> None:
        """The outcome has been passed on."""
        self.is_closed = True
        self.route.load -= self.call.LOAD
        self.release_room()
        self.call.closed(self)


def describe_subcalls(subcalls: Sequence[SubCall]) -> Waiting | None:
    """For `meshcore why`. A route's oldest stands for them all."""
    oldest = {each.route: each for each in reversed(subcalls) if each.is_pending}
    if not oldest:
        return None
    route, subcall = next(reversed(oldest.items()))
    spec, ranks = route.spec, [route.rank for route in oldest]
    who = route.label if len(oldest) == 1 else f"{spec.full_name} {name_ranks(ranks)}"
    on = [
        Awaited(spec.id, each.association.ref.id, request=each.call.id)
        for each in reversed(oldest.values())
        if each.association
    ]
    what = "what it was sent" if subcall.call.method == IN_ACTOR else subcall.call.method
    return Waiting(f"waits for {who} to finish {what}", on)


def edges_of(subcalls: Sequence[SubCall], verb: str) -> Iterator[Edge]:
    """For the deadlock detector. A route's newest stands for them all, since it will end last."""
    for route, subcall in {each.route: each for each in subcalls}.items():
        if subcall.association is not None and subcall.is_pending:
            call, node = subcall.call, subcall.association.ref
            sentence = f"waits for {route.label} to {verb} {call.method}"
            yield Edge(node, Awaits.HANDLER, call.actor, call.id, 0, sentence)
