"""The way from this node to each rank of a mesh of actors, kept up with its roster."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import msgspec

from meshcore._actors.contact import Contact
from meshcore._actors.messages import Loss, MeshSpec
from meshcore._base.address import NodeRef
from meshcore._base.shape import Shape
from meshcore._delivery.roster import Phase, Roster
from meshcore._protocol.window import Admission, Window


class _Refusal(msgspec.Struct, frozen=True):
    reason: str
    loss: Loss
    version: int  # of the refused request


class Route:
    """At any moment a route is dead (`fate`), open (`contact`), or neither, and sends wait."""

    __slots__ = (
        "_refusal",
        "channels",
        "contact",
        "fate",
        "held",
        "last_chosen",
        "load",
        "proc",
        "rank",
        "routes",
    )

    def __init__(self, routes: Routes, rank: int) -> None:
        self.routes = routes
        self.rank = rank
        self.proc = routes.spec.procs[rank]
        self.contact: Contact | None = None
        self.fate: str | None = None
        self.held = False
        self.load = 0  # this node's messages that are waiting for it, queued or running
        self.last_chosen = 0
        self.channels: weakref.WeakKeyDictionary[Lane, Channel] = weakref.WeakKeyDictionary()
        self._refusal: _Refusal | None = None
        self.refresh()

    @property
    def label(self) -> str:
        return self.routes.label(self.rank)

    def describe(self, ref: NodeRef | None = None) -> str:
        member = self.routes.roster.members.get(self.proc)
        ref = ref or (member.ref if member else None)
        return f"{self.label} {ref.place}" if ref else self.label

    def burden(self) -> tuple[bool, bool, int, int]:
        """`choose` takes the least."""
        if self.contact is not None and self.contact.peer.fate is not None:
            self.refresh()
        return self.fate is not None, self.contact is None or self.held, self.load, self.last_chosen

    def channel(self, lane: Lane) -> Channel:
        channel = self.channels.get(lane)
        if channel is None:
            channel = self.channels[lane] = Channel(self, lane.express)
        return channel

    def refused(self, reason: str, loss: Loss, version: int) -> None:
        known = self._refusal
        if loss and (known is None or (known.loss, known.version) < (loss, version)):
            self._refusal = _Refusal(reason, loss, version)
            self.refresh()

    def start_afresh(self) -> None:
        """Its routes now lead to another mesh."""
        self.proc, self._refusal = self.routes.spec.procs[self.rank], None

    def refresh(self) -> None:
        spec, roster = self.routes.spec, self.routes.roster
        standing = roster.standings.get((spec.id, self.proc))
        phase = standing.phase if standing else Phase.OPEN
        if standing and self._refusal and self._refusal.version < standing.born:
            self._refusal = None  # that was an earlier incarnation
        refusal, death, member = (
            self._refusal,
            roster.fate(self.proc),
            roster.members.get(self.proc),
        )
        lost = refusal.reason if refusal else death.reason if death else None

        self.contact, self.fate, self.held = None, None, phase is Phase.HELD
        if self.routes.is_suspended or self.routes.loss:
            self.fate = self.routes.loss
        elif standing and phase is Phase.ENDED:
            self.fate = standing.reason
        elif roster.ending or (refusal and refusal.loss is Loss.FOR_GOOD):
            self.fate = lost
        elif phase is Phase.DOWN:
            pass
        elif lost:
            self.fate = None if spec.restarts else lost
        elif member is not None:
            contact = self.routes.contact_for(member.ref)
            if contact.peer.fate is None:
                self.contact = contact
            else:
                self.fate = contact.peer.fate.reason

        channels = list(self.channels.values())
        for channel in channels:
            channel.refresh()
        for channel in channels:
            channel.wake()


class Lane(Admission):
    """One sender's ordinary sends, or those that it makes as part of a restart."""

    __slots__ = ("__weakref__", "express")

    def __init__(self, *, express: bool) -> None:
        super().__init__()
        self.express = express


class Channel(Window):
    """One lane's window on one route."""

    __slots__ = ("_express", "route")

    def __init__(self, route: Route, express: bool) -> None:
        super().__init__(route.routes.spec.window, route.routes.spec.window_bytes)
        self.route = route
        self._express = express
        self.refresh()

    def refresh(self) -> None:
        route = self.route
        self.shut = route.fate is None and (
            route.contact is None or (route.held and not self._express)
        )


class Routes:
    """Shared by all of a node's handles on one mesh."""

    def __init__(
        self, spec: MeshSpec, roster: Roster, contact_for: Callable[[NodeRef], Contact]
    ) -> None:
        self.spec = spec
        self.shape = Shape(spec.sizes)
        self.roster = roster
        self.contact_for = contact_for
        self.is_suspended = False
        self.loss: str | None = None  # the fate of every route, whatever the roster says
        self._by_proc: dict[int, Route] = {}
        roster.followers[self] = None

    def __getitem__(self, rank: int) -> Route:
        proc = self.spec.procs[rank]
        if proc not in self._by_proc:
            self._by_proc[proc] = Route(self, rank)
        return self._by_proc[proc]

    def label(self, rank: int) -> str:
        return self.spec.name + (self.shape.label(rank) if self.shape else "")

    def suspend(self) -> None:
        """Have sends wait until `resume`."""
        self.is_suspended, self.loss = True, None
        self.roster_changed(list(self._by_proc))

    def resume(self, spec: MeshSpec, roster: Roster, loss: str | None) -> None:
        """`spec` may be of another mesh, in the same shape."""
        self.is_suspended, self.loss = False, loss
        if spec.id != self.spec.id:
            del self.roster.followers[self]
            self.spec, self.roster, roster.followers[self] = spec, roster, None
            for route in self._by_proc.values():
                route.start_afresh()
            self._by_proc = {route.proc: route for route in self._by_proc.values()}
        self.roster_changed(list(self._by_proc))

    def roster_changed(self, ranks: Sequence[int]) -> None:
        for proc in ranks:
            if route := self._by_proc.get(proc):
                route.refresh()
