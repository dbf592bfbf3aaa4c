"""A request for a pool: a call, a deferred call or a stream that has yet to learn where it goes.

It commits to its balancer's queue, and is then sent to rank 0 of one replica after another, until
one takes it. So it keeps its payload, and no receiver may write to that.
- It is at one replica at a time, and its caller hears of one outcome (G2).
- It is sent again for nothing if it is known not to have begun. If its replica died, that uses up
  one of its retries.
"""

import copy
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import msgspec

from meshcore._actors.client.balancing import Affinity, Balancer, Slots
from meshcore._actors.client.calls import Call
from meshcore._actors.client.replies import DeferredCall
from meshcore._actors.client.routes import Route
from meshcore._actors.client.sending import ClientCall
from meshcore._actors.client.streams import StreamCall
from meshcore._actors.client.subcalls import SubCall, describe_subcalls, edges_of
from meshcore._actors.model.messages import Awaits
from meshcore._actors.model.waits import Edge, WaitKind
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.errors import ActorDied
from meshcore._base.loop import Notifier
from meshcore._base.waits import Awaited, Waiting
from meshcore._codec.values import Payload
from meshcore._delivery.relays.node import Dispatch

Driver = Callable[..., Awaitable[object]]

_UNSENT = Dispatch([])


class Routing(msgspec.Struct, frozen=True):
    retries: int = 0
    key: bytes | None = None


class Pooled(ClientCall):
    """It goes before one of the other subclasses, among the bases of a class."""

    needs_slot = True

    def __init__(
        self,
        balancer: Balancer,
        routing: Routing,
        driver: Driver | None,
        method: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        if driver is not None:
            self.has_driver, args = True, (driver, *args)
        super().__init__(balancer.queue, method, args, kwargs)
        self.key = routing.key
        self.affinity = Affinity(None, self.queue.priority)
        self.deaths = 0
        self.is_skipped = False  # the one replica that it was for has been removed
        self.retries = routing.retries
        self._lane = balancer.lane(method)
        self._slots: Slots | None = None  # where it is
        self._is_to_resend = False
        self._ticket: SubCall | None = None  # these two are kept from its commit until its end
        self._payload: Payload | None = None

    async def stage_before_start(self) -> None:
        contexts, bulk = self.sender.contexts_now, self.target.spec.bulk
        if not self.is_ready:
            await self.client.payloads.stage(self.payloads, contexts, self._name, bulk)
            self.is_ready = True

    def make_last_try(self) -> None:
        """While it is in no queue."""
        self.affinity = msgspec.structs.replace(self.affinity, is_last_try=True)

    def commit(self) -> None:
        self.id, self.dispatch = self.client.next_id(), _UNSENT
        # This stands for it while it is at no replica. It holds room until it is first sent.
        self._ticket = ticket = SubCall(self, 0, self.own_windows[0], None)
        ticket.window.take(self.size)
        ticket.holds_room = True
        self.subcalls.append(ticket)
        self._payload = self.payloads[0]
        self.committed([ticket])
        self._lane.submit(self)

    def send_to(self, slots: Slots) -> None:
        route, client = slots.route, self.client
        association, (window,) = route.association, slots.target.windows(self.queue)
        assert association is not None and self._ticket and self._payload
        self.actor, self.version = route.spec.id, route.routes.membership.version
        self._slots, self._generation = slots, route.generation
        route.single_out()
        route.load += self.LOAD
        window.take(self.size)
        subcall = client.pending[association][self.id] = SubCall(self, 0, window, association)
        self.subcalls = [self._ticket, subcall]
        slots.in_flight[subcall] = self.affinity.is_last_try
        request = self._request()
        request.is_last_try = self.affinity.is_last_try
        client.payloads.send(association, request, self._payload, route.spec.bulk, False)
        self._close_ticket()

    def strand(self, reason: str | None) -> None:
        self.is_skipped = reason is None
        ticket = self._ticket
        assert ticket is not None
        self._release()
        why = reason or "its replica has been removed"
        outcome = "got no answer" if self.deaths else "did not run"
        self.raised(ticket, ActorDied(f"the call to {self.method} {outcome}: {why}"))

    def withdraw(self) -> None:
        super().withdraw()
        if self.id:
            self._lane.remove(self)
            self._release()

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        assert self._slots is not None and subcall.association is not None
        # A drained replica has answered all that it began, and then exits with no more said.
        is_sure = subcall.route.has_had_every_answer(
            subcall.association, self.client.remoting.ref.id
        )
        if not maybe_ran or (is_sure and subcall.holds_room):
            self._slots.must_reserve = self._is_to_resend = True
            return
        self._lane.balancer.note_death(subcall.route, self._generation)
        self._slots.closed_in = self._generation  # its rank 0 may be alive for a moment yet
        self.deaths += 1
        self._is_to_resend = self.deaths <= self.retries
        if self._is_to_resend and self.span is not None:
            why = f"{subcall.who} {reason}"
            self.span.add_event("retry", {"meshcore.attempt": self.deaths, "meshcore.reason": why})
        if self.deaths == self.retries:
            self.make_last_try()
        if not self._is_to_resend:
            tries = f" (it was tried {self.deaths} times)" if self.deaths > 1 else ""
            super().missed(subcall, (_lost_rank(subcall.route) or reason) + tries, maybe_ran=True)

    def closed(self, subcall: SubCall) -> None:
        if subcall.association is None:
            return
        assert self._slots is not None
        del self._slots.in_flight[subcall]
        self._slots, is_to_resend, self._is_to_resend = None, self._is_to_resend, False
        if is_to_resend and not self.is_withdrawn:
            self._lane.submit(self)
        else:
            self.subcalls = []
            self._release()
        self._lane.dispatch()

    def _release(self) -> None:
        """The ticket refers to this, and a cycle would keep the result."""
        self._close_ticket()
        self._ticket = self._payload = None

    def _close_ticket(self) -> None:
        if self._ticket is not None and not self._ticket.is_closed:
            if self.queue.lines:  # its room may let another in, which must not enter the lane now
                self._ticket.is_closed = True
                self.client.reactor.soon(self._ticket.close)
            else:
                self._ticket.close()

    # What it waits for

    @property
    def wait_kind(self) -> WaitKind:
        return WaitKind.ALL_OF if self._slots else WaitKind.ANY_OF

    def edges(self) -> Iterator[Edge]:
        if self._slots is not None:
            yield from super().edges()
        elif all(edges := [self._edge_to(it) for it in self._lane.candidates(self.affinity)]):
            yield from filter(None, edges)

    def _edge_to(self, slots: Slots) -> Edge | None:
        route, spec = slots.route, slots.route.spec
        sentence = f"waits for a free slot at {route.label}, to send it {self.method}"
        if route.held and spec.supervisor and not self.affinity.has_priority:
            return Edge(spec.supervisor.home, Awaits.RESTART, spec.id, 0, route.proc, sentence)
        ahead = slots.reservation.subcalls if slots.reservation else list(slots.in_flight)
        edge = next(edges_of(ahead, "finish"), None)
        return edge and msgspec.structs.replace(edge, sentence=sentence)

    def _describe_wait(self) -> Waiting | None:
        if self._slots is not None:
            return describe_subcalls(self.subcalls)
        routes = [slots.route for slots in self._lane.candidates(self.affinity)]
        on = [Awaited(it.spec.id, it.member.ref.id) for it in routes if it.member]
        who = routes[0].label if len(routes) == 1 else f"any replica of {self.target.spec.name}"
        what = "on_restart to release" if any(it.held for it in routes) else "the start of"
        if any(it.association and not it.held for it in routes):
            what = "a free slot at"
        return Waiting(f"waits for {what} {who}, to send it {self.method}", on)


def _lost_rank(leader: Route) -> str | None:
    """If another rank's death is why rank 0 was stopped (G6)."""
    routes = leader.routes
    for route in map(routes.__getitem__, range(1, len(leader.spec.procs))):
        if (death := routes.membership.down_reason(route.proc)) and not death.clean:
            return f"has lost {route.describe()}, which {death.reason}"
    return None


class PooledCall(Pooled, Call):
    def copy_for(self, mesh: int) -> Self:
        """Of one that is ready, and is never started itself. They share its payload."""
        call = copy.copy(self)
        call.subcalls, call.changed = [], Notifier()
        call.key, call.affinity = None, Affinity(mesh, self.affinity.has_priority)
        return call


class PooledDeferredCall(Pooled, DeferredCall):
    def strand(self, reason: str | None) -> None:
        self._maybe_ran = bool(self.deaths)
        super().strand(reason)


class PooledStreamCall(Pooled, StreamCall):
    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        self.retries = 0  # another replica would give its first items again
        super().answered(subcall, inbound)


class WatchedCall(PooledCall):
    """One that no task waits for. `on_end` is called with it, and must only take a note."""

    on_end: Callable[[Any], object]

    def describe_wait(self) -> Waiting | None:
        return self._describe_wait()

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        super().answered(subcall, inbound)
        if not (self.is_withdrawn or self.errors):
            self.on_end(self)

    def raised(self, subcall: SubCall, error: Exception) -> None:
        super().raised(subcall, error)
        if not self.is_withdrawn:
            self.on_end(self)

    def abandon(self) -> None:
        super().abandon()
        self.report_items(())
