"""Whether a message to a rank should be sent now, wait, or fail.

News of a rank comes from the membership and from refusals, in either order. So `refresh` works
the answer out afresh from all that is known.
- A route is open, dead or waiting. A restart holds an open route for all but priority sends, so
  that `on_restart` can call in.
- A refusal from an earlier incarnation never counts against a later one.
- All of a route's windows are updated before any sender is woken, so none acts on half a change.
- An open route to another host may be *grouped*, as `groups` explains. Whatever is about that one
  rank must first `single_out` its route.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import msgspec

from meshcore._actors.model.counts import Tally
from meshcore._actors.model.messages import MeshSpec
from meshcore._actors.model.states import Retryability
from meshcore._actors.wire.association import Association
from meshcore._base.address import NodeRef
from meshcore._base.ranks import RankSet
from meshcore._delivery.membership import Member, Membership
from meshcore._delivery.statuses import LONG_ENDED, ActorStatus, Phase
from meshcore._protocol.window import Admission, Window


class _Refusal(msgspec.Struct, frozen=True):
    reason: str
    retryability: Retryability
    version: int  # of the refused request


class Route:
    """It is dead if it has a `down_reason`, open if it has an `association`, or else waiting."""

    __slots__ = (
        "_refusal",
        "_status",
        "association",
        "down_reason",
        "generation",
        "held",
        "is_drained",
        "is_grouped",
        "last_chosen",
        "load",
        "proc",
        "rank",
        "routes",
        "windows",
    )

    def __init__(self, routes: Routes, rank: int) -> None:
        self.routes = routes
        self.rank = rank
        self.proc = routes.spec.procs[rank]
        self.association: Association | None = None
        self.down_reason: str | None = None
        self.held = self.is_drained = self.is_grouped = False
        self.generation = 0
        self.load = 0  # this node's messages that are waiting for it, queued or running
        self.last_chosen = 0
        self.windows: weakref.WeakKeyDictionary[SendQueue, SendWindow] | None = None
        self._refusal: _Refusal | None = None
        self._status: ActorStatus | None = None
        self.refresh()

    @property
    def spec(self) -> MeshSpec:
        return self.routes.spec

    @property
    def label(self) -> str:
        return self.spec.label(self.rank)

    @property
    def member(self) -> Member | None:
        """The latest process at this rank, if one has started."""
        membership = self.routes.membership
        return membership.members.get(self.proc)

    def describe(self, association: Association | None = None) -> str:
        known = association or self.member
        return f"{self.label} {known.ref.place}" if known else self.label

    def has_had_every_answer(self, association: Association, here: str) -> bool:
        """Of a drained actor. News of its death can overtake them, and then they are lost."""
        drained = self._status.drained if self._status else None
        return drained is not None and association.peer.session.received >= drained.get(here, 0)

    def burden(self) -> tuple[bool, bool, int, int]:
        """`choose` takes the least."""
        self.single_out()
        if self.association is not None and self.association.peer.down_reason is not None:
            self.refresh()
        return (
            self.down_reason is not None,
            self.association is None or self.held,
            self.load,
            self.last_chosen,
        )

    def window(self, queue: SendQueue) -> SendWindow:
        if self.windows is None:  # most ranks of a large mesh never need one
            self.windows = weakref.WeakKeyDictionary()
        window = self.windows.get(queue)
        if window is None:
            window = self.windows[queue] = SendWindow(self, queue.priority)
        return window

    def join_groups(self, here: str) -> None:
        """If there is nothing to set it apart."""
        association, windows = self.association, self.windows.values() if self.windows else ()
        if association is None or association.peer.down_reason or association.ref.host == here:
            return
        if not (self.held or any(window.count for window in windows)):
            self.is_grouped, self.routes.by_association[association] = True, self
            self.routes.grouped.add(self.proc)

    def single_out(self) -> None:
        if self.is_grouped:
            assert self.association is not None
            self.is_grouped = False
            del self.routes.by_association[self.association]
            self.routes.grouped.discard(self.proc)
            for group in self.routes.groups.values():
                group.single_out(self)

    def refused(self, reason: str, retryability: Retryability, version: int) -> None:
        known = self._refusal
        is_news = known is None or (known.retryability, known.version) < (retryability, version)
        if is_news and retryability is not Retryability.NOW:
            self._refusal = _Refusal(reason, retryability, version)
            self.refresh()

    def start_afresh(self) -> None:
        """Its routes now lead to another mesh."""
        self.proc, self._refusal, self._status = self.routes.spec.procs[self.rank], None, None

    def refresh(self) -> None:
        self.single_out()
        spec, membership = self.routes.spec, self.routes.membership
        status = membership.statuses.get(spec.number, self.proc)
        if status is LONG_ENDED and self._status and self._status.phase is Phase.ENDED:
            status = self._status  # which says how
        self._status = status
        phase = status.phase if status else Phase.OPEN
        self.generation = status.generation if status else 0
        self.is_drained = status is not None and status.drained is not None
        if self._refusal and self._refusal.version < self.generation:
            self._refusal = None  # that was an earlier incarnation
        refusal, death, member = self._refusal, membership.down_reason(self.proc), self.member
        lost = refusal.reason if refusal else death.reason if death else None

        self.association, self.down_reason, self.held = None, None, phase is Phase.HELD
        if self.routes.is_suspended or self.routes.down_reason:
            self.down_reason = self.routes.down_reason
        elif status and phase is Phase.ENDED:
            self.down_reason = status.reason
        elif membership.ending or (refusal and refusal.retryability is Retryability.NEVER):
            self.down_reason = lost
        elif phase is Phase.DOWN:
            pass  # sends wait for its successor
        elif lost:  # its supervisor has yet to say whether it will be restarted
            self.down_reason = None if spec.restarts else lost
        elif member is not None:
            association = self.routes.association_for(member.ref)
            if association.peer.down_reason is None:
                self.association = association
            else:
                self.down_reason = association.peer.down_reason.reason

        windows = list(self.windows.values()) if self.windows else []
        for window in windows:
            window.refresh()
        for window in windows:
            window.wake()
        self.routes.on_change()


class SendQueue(Admission):
    """One sender's ordinary sends, or those that it makes as part of a restart."""

    __slots__ = ("__weakref__", "priority")

    def __init__(self, *, priority: bool) -> None:
        super().__init__()
        self.priority = priority


class SendWindow(Window):
    """One queue's window on one route."""

    __slots__ = ("_priority", "route")

    def __init__(self, route: Route, priority: bool) -> None:
        super().__init__(route.routes.spec.window, route.routes.spec.window_bytes)
        self.route = route
        self._priority = priority
        self.refresh()

    def refresh(self) -> None:
        route = self.route
        self.shut = route.down_reason is None and (
            route.association is None or (route.held and not self._priority)
        )


class RouteGroup(Protocol):
    def single_out(self, route: Route) -> None:
        """It must wake no sender."""


class Routes:
    """Shared by all of a node's handles on one mesh."""

    def __init__(
        self,
        spec: MeshSpec,
        membership: Membership,
        association_for: Callable[[NodeRef], Association],
    ) -> None:
        self.spec = spec
        self.membership = membership
        self.association_for = association_for
        self.is_suspended = False
        self.down_reason: str | None = None  # that of every route, whatever the membership says
        self.on_change: Callable[[], object] = lambda: None
        self.groups: dict[Hashable, RouteGroup] = {}  # those that are in use
        self.grouped = RankSet()  # these two have the routes that are; this one by process
        self.by_association: dict[Association, Route] = {}
        self.tallies: dict[str, Tally | None] = {}  # by method, and only for users'
        self._by_proc: dict[int, Route] = {}
        self._follow()

    def __getitem__(self, rank: int) -> Route:
        proc = self.spec.procs[rank]
        if proc not in self._by_proc:
            self._by_proc[proc] = Route(self, rank)
        return self._by_proc[proc]

    def suspend(self) -> None:
        """Have sends wait until `resume`."""
        self.is_suspended, self.down_reason = True, None
        self.membership_changed(list(self._by_proc))

    def resume(self, spec: MeshSpec, membership: Membership, down_reason: str | None) -> None:
        """`spec` may be of another mesh, in the same shape."""
        self.is_suspended, self.down_reason = False, down_reason
        if spec.id != self.spec.id:
            del self.membership.followers[self], self._followers[self]
            self.spec, self.membership = spec, membership
            self._follow()
            for route in self._by_proc.values():
                route.start_afresh()
            self._by_proc = {route.proc: route for route in self._by_proc.values()}
        self.membership_changed(list(self._by_proc))

    def membership_changed(self, ranks: Sequence[int]) -> None:
        routes = list(filter(None, map(self._by_proc.get, ranks)))
        for route in routes:  # first, since refreshing one may let a send commit to the others
            route.single_out()
        for route in routes:
            route.refresh()

    def _follow(self) -> None:
        self._followers = self.membership.followers_of(self.spec.number)
        self._followers[self] = self.membership.followers[self] = None
