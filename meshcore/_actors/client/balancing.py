"""Giving each of a node's requests to whichever replica of a pool has a slot for it.

`server.slots` is the other end. This one knows only of its own node's requests, so it guesses that
a slot is free until it is refused. Then it reserves one there, and tries the others meanwhile.
- Requests leave in the order in which they came, among those that could go to the same replica.
- No task attends to it. It acts when a request comes or ends, or a route or the roster changes.
- If no replica is left and none is coming, whatever waits here fails (G6).
"""

import hashlib
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import msgspec

from meshcore._actors.client.calls import Call
from meshcore._actors.client.client import Client, Target
from meshcore._actors.client.routes import Route, Routes
from meshcore._actors.client.sending import ClientCall
from meshcore._actors.client.subcalls import SubCall
from meshcore._actors.endpoints import SERIAL
from meshcore._actors.model.messages import RESERVE, MeshSpec
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.loop import Notifier
from meshcore._delivery.membership import Membership

# Replicas take turns. But one that is awake answers sooner, so in a long run of calls that are this
# close together, each has that many in a row.
_QUICK, _STRIDE = 0.001, 64
_NOWHERE = -1  # as the home of a key, while no replica is open


class Roster(msgspec.Struct, frozen=True):
    """The meshes of one class on a pool's replicas, as its owner has announced them."""

    version: int
    meshes: tuple[MeshSpec, ...] = ()  # in the order of their replicas' numbers
    starting: tuple[MeshSpec, ...] = ()  # which are held, but for their own constructors' calls
    is_growing: bool = False
    has_ended: bool = False

    def ended(self) -> "Roster":
        return Roster(self.version + 1, has_ended=True)


class Affinity(msgspec.Struct, frozen=True):
    """Which replicas a request may go to."""

    mesh: int | None  # the id of the only one
    has_priority: bool
    # After a death. It must not be lost to another's, so it goes only to a slot that is held for
    # it, and never beside another last try.
    is_last_try: bool = False


class Queued(Protocol):
    id: int
    method: str
    key: bytes | None
    affinity: Affinity

    def send_to(self, slots: "Slots") -> None: ...

    def strand(self, reason: str | None) -> None:
        """It has nowhere to go. With no reason, its one replica has been removed."""


class Slots:
    """One replica's, for one lane."""

    def __init__(self, lane: "Lane", target: Target) -> None:
        self.lane = lane
        self.target = target
        self.route = target.routes[0]
        self.in_flight: dict[SubCall, bool] = {}  # whether each is a last try
        self.must_reserve = False
        self.reservation: _Reservation | None = None
        self.closed_in: int | None = None  # a generation that gives out no more
        self.rank = 0  # in the order of choice, among those with as much in flight

    def is_open(self, has_priority: bool) -> bool:
        association = (route := self.route).association
        return (
            association is not None
            and association.peer.down_reason is None
            and (has_priority or not route.held)
            and route.generation != self.closed_in
            and not route.is_drained
        )

    def has_room(self, affinity: Affinity) -> bool:
        if affinity.is_last_try and any(self.in_flight.values()):
            return False
        return len(self.in_flight) < self.lane.limit and self.is_open(affinity.has_priority)

    def stop_reserving(self) -> None:
        if self.reservation is not None:
            self.reservation.withdraw()
            self.reservation, self.must_reserve = None, False


class _Reservation(ClientCall):
    MODE, LOAD, needs_slot = RESERVE, 0, True

    def __init__(self, slots: Slots, method: str) -> None:
        super().__init__(slots.target, method, (), {})
        self.send_as_the_node()
        self._slots = slots
        self._generation = slots.route.generation

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        if (slots := self._slots).reservation is self:
            slots.reservation, slots.must_reserve = None, False
            before = len(slots.in_flight)
            slots.lane.dispatch(slots)
            if len(slots.in_flight) == before:
                self.withdraw()

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        if (slots := self._slots).reservation is self:
            slots.reservation, slots.closed_in = None, self._generation
            slots.lane.balancer.review_soon()


class Lane:
    """The requests for the endpoints that share one limiter, and each replica's slots for them."""

    def __init__(self, balancer: "Balancer", limit: int) -> None:
        self.balancer = balancer
        self.limit = limit
        self.slots: dict[int, Slots] = {}  # by the id of the mesh
        self.waiting: dict[Affinity, OrderedDict[Queued, None]] = {}
        self._guard, platform = balancer.client.guard, balancer.client.reactor.platform
        self._sent, self._sent_at, self._run = 0, 0.0, 0
        self._clock = platform.clock
        self._is_reserving = False

    def candidates(self, affinity: Affinity) -> Iterable[Slots]:
        if affinity.mesh is not None:
            return [self.slots[affinity.mesh]] if affinity.mesh in self.slots else []
        # `on_restart` may be asking a peer for the very state that a held replica lacks.
        serving = affinity.has_priority and [it for it in self.slots.values() if it.is_open(False)]
        return serving or self.slots.values()

    def submit(self, request: Queued) -> None:
        """It may have been here before, and then has its old place."""
        if request.key is not None:
            self._find_home(request)
        if not self.waiting and (slots := self._choose(request.affinity)):
            return self._send(request, slots)
        self._queue(request)
        self._strand(request.affinity)
        self.dispatch()

    def remove(self, request: Queued) -> None:
        if request in self.waiting.get(request.affinity, ()):
            self._unqueue(request)
            self._reserve()

    def dispatch(self, granted: Slots | None = None) -> None:
        while self.waiting and (found := self._next(granted)):
            self._unqueue(found[0])
            self._send(*found)
            granted = None
        if self.waiting or self._is_reserving:
            self._reserve()

    def suspect_all(self) -> None:
        """One has died. Others may have, too, and a request that was sent there might have run."""
        for slots in self.slots.values():
            slots.must_reserve = True

    def review(self, targets: dict[int, Target]) -> None:
        for id in self.slots.keys() - targets.keys():
            self.slots[id].stop_reserving()
        self.slots = {id: self.slots.get(id) or Slots(self, it) for id, it in targets.items()}
        keyed = [it for queue in self.waiting.values() for it in queue if it.key is not None]
        for request in keyed:
            self._unqueue(request)
        for request in sorted(keyed, key=_by_id):
            self._find_home(request)
            self._queue(request)
        for affinity in list(self.waiting):
            self._strand(affinity)
        self.dispatch()

    def _find_home(self, request: Queued) -> None:
        """By rendezvous hashing, so a replica that comes or goes moves only its own keys."""
        has_priority, key = request.affinity.has_priority, request.key or b""

        def weight(slots: Slots) -> bytes:
            return hashlib.blake2b(b"%d " % (slots.target.spec.replica or 0) + key).digest()

        candidates = self.candidates(Affinity(None, has_priority))
        home = max((it for it in candidates if it.is_open(has_priority)), key=weight, default=None)
        mesh = home.target.spec.id if home else _NOWHERE
        request.affinity = msgspec.structs.replace(request.affinity, mesh=mesh)

    def _next(self, granted: Slots | None) -> tuple[Queued, Slots] | None:
        for request in sorted((next(iter(queue)) for queue in self.waiting.values()), key=_by_id):
            if slots := self._choose(request.affinity, granted):
                return request, slots
        return None

    def _choose(self, affinity: Affinity, granted: Slots | None = None) -> Slots | None:
        best = None
        for slots in self.candidates(affinity):
            if not slots.must_reserve and slots.has_room(affinity):
                if slots is granted:
                    return slots
                if affinity.is_last_try:
                    slots.must_reserve = True
                elif best is None or (len(slots.in_flight), slots.rank) < (
                    len(best.in_flight),
                    best.rank,
                ):
                    best = slots
        return best

    def _send(self, request: Queued, slots: Slots) -> None:
        now = self._clock()
        self._run = self._run + 1 if now - self._sent_at < _QUICK else 0
        self._sent, self._sent_at = self._sent + 1, now
        if self._run < _STRIDE or self._run % _STRIDE == 0:
            slots.rank = self._sent
        request.send_to(slots)

    def _reserve(self) -> None:
        if self._guard.is_closed:
            return
        wanted = {
            slots: next(iter(queue))
            for affinity, queue in self.waiting.items()
            for slots in self.candidates(affinity)
            if slots.must_reserve and slots.has_room(affinity)
        }
        self._is_reserving = bool(wanted)
        for slots in self.slots.values():
            if slots not in wanted:
                slots.stop_reserving()
            elif slots.reservation is None:
                slots.reservation = _Reservation(slots, wanted[slots].method)
                slots.reservation.start()

    def _strand(self, affinity: Affinity) -> None:
        reason = self.balancer.why_empty()
        only = self.slots.get(affinity.mesh or _NOWHERE)
        is_gone = affinity.mesh not in (None, _NOWHERE) and (not only or only.route.down_reason)
        while (reason or is_gone) and (queue := self.waiting.get(affinity)):
            self._unqueue(request := next(iter(queue)))
            request.strand(reason)

    def _queue(self, request: Queued) -> None:
        queue = self.waiting.setdefault(request.affinity, OrderedDict())
        is_newest = not queue or next(reversed(queue)).id < request.id
        queue[request] = None
        if not is_newest:
            older = list(_older(queue, request))
            for each in [request, *reversed(older)]:
                queue.move_to_end(each, last=False)

    def _unqueue(self, request: Queued) -> None:
        del (queue := self.waiting[request.affinity])[request]
        if not queue:
            del self.waiting[request.affinity]


_by_id: Callable[[Queued], int] = operator.attrgetter("id")


def _older(queue: Iterable[Queued], request: Queued) -> Iterator[Queued]:
    for each in queue:
        if each.id >= request.id:
            return
        yield each


class Balancer:
    """One node's, for all of its handles on one class in one pool."""

    def __init__(self, client: Client, spec: MeshSpec, roster: Roster) -> None:
        """`spec` stands for the whole pool. `roster` may be stale until the first `update`."""
        self.client = client
        self.roster = roster
        self.is_current = False
        self.changed = Notifier()
        self.lanes: dict[str | None, Lane] = {}
        # A route that is always open. Its window bounds what each sender has waiting here (G7).
        here = Membership.of_one(client.remoting, client.remoting.peer(client.remoting.ref))
        self.queue = Target(client, Routes(spec, here, client.association), (0,))
        self._targets: dict[int, Target] = {}
        self._excused: dict[int, int] = {}
        self._is_due = False
        client.balancers[spec.id] = self
        self._review()

    def lane(self, method: str) -> Lane:
        limit = self.queue.spec.endpoints[method].limit
        name = None if limit == SERIAL else method
        if (lane := self.lanes.get(name)) is None:
            lane = self.lanes[name] = Lane(self, limit or 1)
            lane.review(self._targets)
        return lane

    def update(self, roster: Roster, *, is_current: bool = True) -> None:
        self.is_current |= is_current
        if roster.version > self.roster.version and not self.roster.has_ended:
            self.roster = roster
        self._review()

    def review_soon(self) -> None:
        """For news that comes while other things are half changed."""
        if not self._is_due:
            self._is_due = True
            self.client.reactor.soon(self._review)

    def why_empty(self) -> str | None:
        """If there is no replica, and none is coming."""
        pool, last = f"the pool of {self.queue.spec.name}", ""
        if self.roster.has_ended:
            return f"{pool} has ended with its block"
        if self.roster.is_growing or not self.is_current:
            return None
        for target in self._targets.values():
            if (route := target.routes[0]).down_reason is None:
                return None
            last = f" ({route.describe()} {route.down_reason})"
        return f"{pool} has no replica, and none is coming{last}; resize it"

    def queues(self) -> list[tuple[str, int]]:
        """How many requests wait for any replica, and for each one alone. Any thread may ask."""
        labels = {spec.id: spec.label(0) for spec in self.roster.meshes}
        counts: Counter[str] = Counter()
        for lane in list(self.lanes.values()):
            for affinity, queue in list(lane.waiting.items()):
                anyone = f"any replica of {self.queue.spec.name}"
                counts[labels.get(affinity.mesh or _NOWHERE, anyone)] += len(queue)
        return list(counts.items())

    def note_death(self, route: Route, generation: int) -> None:
        """Of a replica, in the middle of a request."""
        if self._excused.get(route.spec.id) != generation:
            self._excused[route.spec.id] = generation
            excuse(self.client, route.spec, generation)
            for lane in self.lanes.values():
                lane.suspect_all()

    def _review(self) -> None:
        self._is_due, known = False, self._targets
        specs = self.roster.meshes + self.roster.starting
        self._targets = {it.id: known.get(it.id) or self._target(it) for it in specs}
        self._excused = {id: it for id, it in self._excused.items() if id in self._targets}
        for lane in list(self.lanes.values()):
            lane.review(self._targets)
        self.changed.notify()

    def _target(self, spec: MeshSpec) -> Target:
        routes = self.client.routes(spec)
        routes.on_change = self.review_soon
        return Target(self.client, routes, (0,))


def excuse(client: Client, spec: MeshSpec, generation: int) -> None:
    """Have the failure of that generation not count towards its replica's limit."""
    assert spec.supervisor is not None
    if not client.guard.is_closed:
        Call(client.supervisor(spec.supervisor), "excuse", (generation,), {}).start()
