"""What all of one node's outgoing requests share, and where a request is to go.

- Request ids count up through the whole node, so one names a request at any peer.
- All handles on one mesh share its `Routes`, so order and room span handles (G3, G7). Routes go
  when the last handle and the last request do.
"""

import itertools
import operator
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from meshcore._actors.client.dead_letters import DeadLetters
from meshcore._actors.client.groups import Extent
from meshcore._actors.client.responses import Responses
from meshcore._actors.client.routes import Routes, SendQueue, SendWindow
from meshcore._actors.client.sender import Counters, OnReturn, Sender
from meshcore._actors.model.context import PROGRAM, actor_var
from meshcore._actors.model.counts import Counts
from meshcore._actors.model.messages import NODE_SERVICE, MeshSpec, Ref, spec_of_one
from meshcore._actors.model.observers import Observer
from meshcore._actors.model.spans import Spans
from meshcore._actors.model.waits import Waits
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.payloads import Payloads
from meshcore._base.address import NodeRef
from meshcore._base.loop import native
from meshcore._base.ranks import RankSet
from meshcore._delivery.membership import Membership, Memberships
from meshcore._delivery.remoting import Remoting


class Client:
    def __init__(
        self,
        remoting: Remoting,
        guard: LoopGuard,
        dispatcher: Dispatcher,
        payloads: Payloads,
        waits: Waits,
        observers: Sequence[Observer],
        counts: Counts,
        spans: Spans,
    ) -> None:
        self.remoting = remoting
        self.host = remoting.ref.host
        self.reactor = remoting.reactor
        self.guard = guard
        self.loop = guard.loop
        self.payloads = payloads
        self.waits = waits
        self.observers = observers
        self.counts = counts
        self.spans = spans
        self.memberships = Memberships(remoting)
        self.dead_letters = DeadLetters()
        self.counters = Counters()
        self.program = self.new_sender(PROGRAM, "the program", self.dead_letters.take)
        self.responses = Responses(dispatcher, payloads, remoting.reactor)
        self.pending = self.responses.pending
        self.all_routes: MutableMapping[tuple[Hashable, int], Routes] = WeakValueDictionary()
        self.balancers = WeakValueDictionary[int, Any]()  # by their pools' ids
        self.association = dispatcher.association
        self.next_id = itertools.count(1).__next__
        self.checkpoint_if_cancelled = native().checkpoint_if_cancelled
        self._check_usable = guard.check_usable
        remoting.watch = self.memberships.watch

    def new_sender(self, id: int, name: str, on_return: OnReturn) -> Sender:
        return Sender(self.remoting, self.counters, id, name, on_return)

    def current_sender(self) -> Sender:
        """An actor that opens a node of its own is that node's program."""
        self._check_usable()
        current = actor_var.get()
        if current is not None and current.identity.node == self.program.node:
            return current.identity  # type: ignore[return-value]
        return self.program

    def routes(self, spec: MeshSpec) -> Routes:
        key = spec.seed_node.id, spec.id
        if (routes := self.all_routes.get(key)) is None:
            if spec.sizes or spec.supervisor:
                membership = self.memberships.follow(spec.seed_node)
            else:
                membership = Membership.of_one(self.remoting, self.remoting.peer(spec.seed_node))
            routes = self.all_routes[key] = Routes(spec, membership, self.association)
        return routes

    def target(self, ref: Ref, name: str) -> "Target":
        """A system actor or a port."""
        return Target(self, self.routes(spec_of_one(ref, name, {}, self.remoting.config)), (0,))

    def node_service(self, node: NodeRef) -> "Target":
        return self.target(Ref(node, NODE_SERVICE), "the node")

    def supervisor(self, ref: Ref) -> "Target":
        return self.target(ref, "the owner")


class Target:
    """Some ranks of a mesh, as one node reaches them."""

    __slots__ = (
        "_extent",
        "_is_surveyed",
        "_queue",
        "_windows",
        "client",
        "is_many",
        "ranks",
        "routes",
    )

    def __init__(self, client: Client, routes: Routes, ranks: Sequence[int]) -> None:
        self.client = client
        self.routes = routes
        self.ranks = ranks
        self.is_many = len(ranks) > 1
        self._queue: SendQueue | None = None  # a handle nearly always has one sender
        self._windows: list[SendWindow] = []
        self._is_surveyed = False
        self._extent: Extent | None = None

    @property
    def spec(self) -> MeshSpec:
        return self.routes.spec

    @property
    def is_relayed(self) -> bool:
        """Whether any of its mesh is on another host, and has agents."""
        if (layout := self.routes.membership.layout) is None:
            return False
        return len(layout.agents) > 1 or layout.agents[0].host != self.client.host

    def procs(self) -> RankSet:
        return self._extent.procs.copy() if self._extent else RankSet.of(self._list_procs())

    def extent(self) -> Extent | None:
        """If it is worth a group. There would be too many of smaller ones to look through."""
        if not self._is_surveyed and (layout := self.routes.membership.layout):
            self._is_surveyed = True
            if len(self.ranks) <= layout.fanout**2 or not self.is_relayed:
                return None
            procs = self._list_procs()
            if procs == range(procs[0], procs[-1] + 1) or all(map(operator.lt, procs, procs[1:])):
                self._extent = Extent(self.ranks, procs)
        return self._extent

    def _list_procs(self) -> Sequence[int]:
        procs, ranks = self.spec.procs, self.ranks
        return procs if ranks == range(len(procs)) else [procs[rank] for rank in ranks]

    def windows(self, queue: SendQueue) -> list[SendWindow]:
        if queue is not self._queue:
            self._windows = [self.routes[rank].window(queue) for rank in self.ranks]
            self._queue = queue
        return self._windows
