"""What one rank has of a request that has been sent, until its outcome is known (G2).

A subcall reports to its `CallListener`, which gives the outcomes their meaning.
- It ends in exactly one way, and `close` follows: a reply, `raised`, `finished` or `missed`.
- It takes up room in its window until the handler starts, or until it ends if that is sooner (G7).
- Responses are passed on in the order in which they were sent, so one whose large data is still on
  its way holds back those after it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Protocol

from meshcore._actors.client.routes import Route, Routes, SendWindow
from meshcore._actors.endpoints import IN_ACTOR
from meshcore._actors.model.context import Identity
from meshcore._actors.model.messages import Awaits, Mode
from meshcore._actors.model.waits import Edge
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.ranks import RankSet
from meshcore._base.waits import Awaited, Waiting, name_ranks
from meshcore._delivery.bulk.inbound import InboundBuffers
from meshcore._memory.streams import Contexts


class CallListener(Protocol):
    MODE: ClassVar[Mode]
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


class Outstanding(NamedTuple):
    """One rank that has yet to finish with a request."""

    call: CallListener
    route: Route
    association: Association | None
    is_queued: bool


class Part(Protocol):
    """A subcall, or what stands for those of a group."""

    @property
    def call(self) -> CallListener: ...

    @property
    def routes(self) -> Routes: ...

    def awaited(self) -> RankSet:
        """By process."""

    def outstanding(self, procs: RankSet) -> Iterator[Outstanding]:
        """Those of `awaited` that are asked for. Any thread may ask."""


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
        return self.route.describe(self.association)

    @property
    def routes(self) -> Routes:
        return self.route.routes

    def awaited(self) -> RankSet:
        return RankSet(() if self.is_closed else (self.route.proc, self.route.proc + 1))

    def outstanding(self, procs: RankSet) -> Iterator[Outstanding]:
        if self.route.proc in procs:
            association = self.association if self.is_pending else None
            yield Outstanding(self.call, self.route, association, self.holds_room)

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


def first_at_each_rank(
    parts: Iterable[Part], among: RankSet | None = None
) -> Iterator[Outstanding]:
    seen = defaultdict[Routes, RankSet](RankSet)
    for part in parts:
        procs = part.awaited() if among is None else part.awaited() & among
        procs -= seen[part.routes] & procs
        seen[part.routes] |= procs
        yield from part.outstanding(procs)


def describe_subcalls(parts: Sequence[Part], among: RankSet | None = None) -> Waiting | None:
    """For `meshcore why`. A rank's oldest stands for them all."""
    if not (oldest := [each for each in first_at_each_rank(parts, among) if each.association]):
        return None
    route, method = oldest[0].route, oldest[0].call.method
    spec, ranks = route.spec, [each.route.rank for each in oldest]
    who = route.label if len(oldest) == 1 else f"{spec.full_name} {name_ranks(ranks)}"
    on = [
        Awaited(spec.id, each.association.ref.id, request=each.call.id)
        for each in oldest
        if each.association
    ]
    what = "what it was sent" if method == IN_ACTOR else method
    return Waiting(f"waits for {who} to finish {what}", on)


def edges_of(parts: Sequence[Part], verb: str, among: RankSet | None = None) -> Iterator[Edge]:
    """For the deadlock detector. A rank's newest stands for them all, since it will end last."""
    for call, route, association, _ in first_at_each_rank(reversed(parts), among):
        if association is not None:
            sentence = f"waits for {route.label} to {verb} {call.method}"
            yield Edge(association.ref, Awaits.HANDLER, call.actor, call.id, 0, sentence)
