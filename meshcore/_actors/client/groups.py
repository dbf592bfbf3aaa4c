"""Requests to many ranks, with no step for each rank.

The ranks of a large mesh are mostly alike: open, on other hosts, and sent nothing by themselves. So
a `Group` has one window for all of those, and a `GroupCall` stands for all their subcalls.

- A rank takes up room either in groups or in its own windows, and never in both, so its limit is
  exact (G7). When it is *singled out*, each of its group calls gives it a subcall of its own.
- That happens before anything that concerns it alone: a send, a change of its route, or its death.
  It also happens where two groups of one sender would have messages queued at the same rank.
- It is grouped again by a later request, if its own windows are empty by then.
- So only plain acknowledgements and results are dealt with here. All else is for subcalls.
"""

import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Protocol

from meshcore._actors.client.merging import Handle, Merged
from meshcore._actors.client.routes import Route, Routes, SendQueue, SendWindow
from meshcore._actors.client.sender import Sender
from meshcore._actors.client.subcalls import CallListener, Outstanding, SubCall
from meshcore._actors.model.messages import Acks, Message, Result, decode
from meshcore._actors.wire.association import Association
from meshcore._base.loop import Notifier
from meshcore._base.ranks import RankSet
from meshcore._protocol.window import Window
from meshcore._transport.reactor import Reactor


class Extent:
    """The ranks of a target whose processes are in rising order."""

    def __init__(self, ranks: Sequence[int], procs: Sequence[int]) -> None:
        self.ranks = ranks
        self.procs = RankSet.of(procs)
        self.key = array.array("q", self.procs.bounds).tobytes()  # which keeps its hash
        self._in_order = procs

    def index_of(self, proc: int) -> int:
        return bisect_left(self._in_order, proc)


class GroupListener(CallListener, Protocol):
    MAY_COME_BACK: ClassVar[bool]
    WANTS_ANSWERS: ClassVar[bool]
    changed: Notifier

    @property
    def sender(self) -> Sender: ...

    def answered_alike(self, indexes: Sequence[range], body: bytes) -> bool:
        """Those ranks have given that result. If it says no, each is `answered` instead."""

    def closed_alike(self, procs: RankSet) -> None:
        """As `closed`."""


class Group:
    """One queue's sends to one extent, while any is waiting or under way."""

    def __init__(self, routes: Routes, queue: SendQueue, extent: Extent, here: str) -> None:
        self.routes = routes
        self.queue = queue
        self.extent = extent
        self.window = Window(routes.spec.window, routes.spec.window_bytes)
        self.windows = [self.window]  # with those of the single ranks. It only grows while in use.
        self.calls: dict[GroupCall, None] = {}
        self._listed: set[Route] = set()
        self._waiting = 0
        self._here = here

    @classmethod
    def entered(cls, routes: Routes, queue: SendQueue, extent: Extent, here: str) -> "Group":
        """For a send that is about to wait for its `windows`, and will then `leave`."""
        group = routes.groups.get((queue, extent.key))
        if not isinstance(group, Group):
            group = routes.groups[queue, extent.key] = cls(routes, queue, extent, here)
        if not group._waiting:
            group._regroup()
        group._waiting += 1
        return group

    def leave(self) -> None:
        self._waiting -= 1
        self.end_if_unused()

    def end_if_unused(self) -> None:
        if not (self._waiting or self.calls):
            del self.routes.groups[self.queue, self.extent.key]

    def route_of(self, proc: int) -> Route:
        return self.routes[self.extent.ranks[self.extent.index_of(proc)]]

    def take_singles(self, load: int) -> Iterator[tuple[int, SendWindow]]:
        """For a send that commits: the index and the window of each rank that needs a subcall."""
        self._single_out_overlaps()
        for route in map(self.route_of, self._singles()):
            route.load += load
            yield self.extent.index_of(route.proc), route.window(self.queue)

    def laggards(self) -> Iterator[Route]:
        """Those that have started none of what is in `window`."""
        return map(
            self.route_of, next((call.queued for call in list(self.calls) if call.queued), ())
        )

    def single_out(self, route: Route) -> None:
        if route.proc in self.extent.procs:
            for call in self.calls:
                call.split(route)
            if self._waiting:
                self._list(route)

    def _regroup(self) -> None:
        for route in map(self.route_of, self._singles()):
            route.join_groups(self._here)
        self._listed.clear()
        del self.windows[1:]
        self._single_out_overlaps()
        for route in map(self.route_of, self._singles()):
            self._list(route)

    def _singles(self) -> RankSet:
        return self.extent.procs - self.routes.grouped

    def _list(self, route: Route) -> None:
        if route not in self._listed:
            self._listed.add(route)
            self.windows.append(route.window(self.queue))

    def _single_out_overlaps(self) -> None:
        for other in self.routes.groups.values():
            if isinstance(other, Group) and other is not self and other.queue is self.queue:
                both = other.extent.procs & self.extent.procs
                for call in other.calls if both else ():
                    for proc in call.queued & both:
                        self.route_of(proc).single_out()


class GroupCall(Merged):
    """One request's part at the grouped ranks. It is over only when the others' are too."""

    def __init__(
        self,
        call: GroupListener,
        group: Group,
        subcalls: Iterable[SubCall],
        pending: dict[Association, dict[int, SubCall]],
        under_way: dict[int, "GroupCall"],
        reactor: Reactor,
        handle: Handle,
    ) -> None:
        """It takes its call's place in `group`, and is in `under_way` until it is over."""
        super().__init__(handle, subcalls, wants_answers=call.WANTS_ANSWERS)
        self.call = call
        self.routes = group.routes
        self.together = group.extent.procs & group.routes.grouped  # and yet to finish
        self.queued = self.together.copy()  # and yet to start
        self._group = group
        self._pending = pending
        self._under_way = under_way
        self._reactor = reactor
        self._holds_room = True
        group.calls[self] = None
        under_way[call.id] = self
        group.window.take(call.size)
        group.leave()
        if not self.together:
            reactor.soon(self._let_go)

    @property
    def is_over(self) -> bool:
        return not (self.together or self.subcalls)

    def awaited(self) -> RankSet:
        procs = super().awaited()
        procs |= self.together
        return procs

    def outstanding(self, procs: RankSet) -> Iterator[Outstanding]:
        yield from super().outstanding(procs)
        for route in map(self._group.route_of, procs & self.together):
            yield Outstanding(self.call, route, route.association, route.proc in self.queued)

    def associations(self) -> dict[int, Association]:
        routes = map(self._group.route_of, self.together)
        return {route.proc: route.association for route in routes if route.association}

    def answered(self, ranks: RankSet, head: bytes, body: bytes) -> None:
        message = decode(head)
        if (procs := ranks & self.together) and not self._take_alike(procs, message, body):
            for proc in procs:
                self.split(self._group.route_of(proc))
        self._answer_each(ranks, message, body)

    def remove(self, subcall: SubCall) -> None:
        super().remove(subcall)
        self._note_progress()

    def split(self, route: Route) -> None:
        """Give that rank a subcall. Unless it is singled out, that must start or end at once."""
        if (proc := route.proc) not in self.together:
            return
        assert route.association is not None
        index, window = self._group.extent.index_of(proc), route.window(self._group.queue)
        subcall = SubCall(self.call, index, window, route.association)
        subcall.holds_room = proc in self.queued
        if subcall.holds_room:
            window.take(self.call.size)
        route.load += self.call.LOAD
        self._pending[route.association][self.call.id] = subcall
        self.add(subcall)
        self.together.discard(proc)
        self.queued.discard(proc)
        if not self.together or (self._holds_room and not self.queued):
            self._reactor.soon(self._let_go)

    def _take_alike(self, procs: RankSet, message: Message, body: bytes) -> bool:
        if isinstance(message, Result) and not message.attached:
            index_of = self._group.extent.index_of
            indexes = [range(index_of(start), index_of(stop)) for start, stop in procs.runs()]
            if not self.call.answered_alike(indexes, body):
                return False
        elif not isinstance(message, Acks):
            return False
        self.queued -= procs
        if not (isinstance(message, Acks) and message.started):
            self.together -= procs
            self.call.closed_alike(procs)
            self._note_progress()
        self._let_go()
        return True

    def _note_progress(self) -> None:
        call = self.call
        if self.is_over:
            del self._under_way[call.id]
            call.sender.casts.pop(self, None)
            call.changed.notify()
        if call.MAY_COME_BACK:
            call.sender.changed.notify()

    def _let_go(self) -> None:
        group, is_released = self._group, self._holds_room and not self.queued
        if is_released:
            self._holds_room = False
        if not self.together and self in group.calls:
            del group.calls[self]
            group.end_if_unused()
        if is_released:
            group.window.release(self.call.size)
