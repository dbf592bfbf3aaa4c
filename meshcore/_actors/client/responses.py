"""The table of this node's pending subcalls, and what comes back about them.

- A subcall is in the table from its commit until its outcome is passed on, or its peer dies.
  Cancelling does not take it out: the peer still owes an outcome, which gives the room back.
- A grouped rank has none there until something comes that is about it alone.
- A response's ports and large data are taken as it arrives, though it may have to wait its turn.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable

from meshcore._actors.client.groups import Group, GroupCall, GroupListener
from meshcore._actors.client.routes import Routes
from meshcore._actors.client.subcalls import SubCall
from meshcore._actors.model.messages import Acks, Item, Raised, Refused, Result
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.payloads import Bundle, InboundPayload, Payloads, pending_buffers
from meshcore._delivery.peer import DownReason
from meshcore._protocol.frames import Bytes
from meshcore._transport.reactor import Reactor


class Responses:
    def __init__(self, dispatcher: Dispatcher, payloads: Payloads, reactor: Reactor) -> None:
        self.pending: defaultdict[Association, dict[int, SubCall]] = defaultdict(dict)  # by id
        self.group_calls: dict[int, GroupCall] = {}  # by id
        self.grouping = weakref.WeakKeyDictionary[Routes, None]()  # those that have had groups
        self.handle = dispatcher.handle
        self._payloads = payloads
        self._reactor = reactor
        dispatcher.on(Result, self._on_result)
        dispatcher.on(Item, self._on_item)
        dispatcher.on(Raised, self._on_raised)
        dispatcher.on(Refused, self._on_refused)
        dispatcher.on(Acks, self._on_acks)
        dispatcher.on_peer_down(self._on_peer_down)

    def expect_from(self, group: Group, call: GroupListener, subcalls: list[SubCall]) -> GroupCall:
        """For a send that has entered `group` and commits. `subcalls` are its single ranks'."""
        tables = self.pending, self.group_calls
        return GroupCall(call, group, subcalls, *tables, self._reactor, self.handle)

    def subcalls_at(self, association: Association) -> Iterable[SubCall]:
        for routes in list(self.grouping) if self.grouping else ():
            if route := routes.by_association.get(association):
                route.single_out()
        return self.pending.get(association, {}).values()

    def _find(self, association: Association, id: int) -> SubCall:
        if id not in (pending := self.pending[association]):
            call = self.group_calls[id]
            call.split(call.routes.by_association[association])
        return pending[id]

    def _on_result(self, association: Association, result: Result, body: Bytes) -> None:
        subcall = self.pending[association].get(result.id) or self._find(association, result.id)
        inbound = self._receive(subcall, result, body) if result.bulk or result.attached else body
        if result.bulk and (buffers := pending_buffers(inbound)):
            answer = functools.partial(subcall.call.answered, subcall, inbound)
            return subcall.in_order(functools.partial(self._end, subcall, answer), buffers)
        # Nothing can be ahead of a call's only response, so this one needs no queue.
        del self.pending[association][result.id]
        subcall.is_pending = False
        subcall.call.answered(subcall, inbound)
        subcall.close()

    def _on_item(self, association: Association, item: Item, body: Bytes) -> None:
        subcall = self.pending[association][item.id]
        if not (item.bulk or item.attached or subcall.arriving):
            return subcall.call.answered(subcall, body)
        inbound = self._receive(subcall, item, body)
        answer = functools.partial(subcall.call.answered, subcall, inbound)
        subcall.in_order(answer, inbound.buffers if isinstance(inbound, Bundle) else None)

    def _receive(self, subcall: SubCall, head: Item | Result, body: Bytes) -> InboundPayload:
        assert subcall.association is not None
        if head.bulk:
            subcall.release_room()
        contexts = subcall.call.contexts or subcall.call.sender.contexts
        return self._payloads.receive(subcall.association, head, body, contexts)

    def _on_raised(self, association: Association, raised: Raised, body: Bytes) -> None:
        def report() -> None:
            subcall.call.raised(subcall, self._payloads.open_error(inbound))

        subcall = self._find(association, raised.id)
        subcall.has_failed = True
        inbound = self._payloads.receive(association, raised, body, {})
        subcall.in_order(functools.partial(self._end, subcall, report))

    def _on_refused(self, association: Association, refused: Refused, body: Bytes) -> None:
        subcall = self._find(association, refused.id)
        subcall.has_failed = True
        call, route = subcall.call, subcall.route
        if call.actor == route.spec.id:  # or the route leads to another mesh of that name by now
            route.refused(refused.reason, refused.retryability, call.version)
        miss = functools.partial(call.missed, subcall, refused.reason, maybe_ran=refused.maybe_ran)
        subcall.in_order(functools.partial(self._end, subcall, miss))

    def _on_acks(self, association: Association, acks: Acks, body: Bytes) -> None:
        pending = self.pending[association]
        for id in acks.started:
            self._find(association, id).release_room()
        for id in acks.done:
            subcall = pending.get(id) or self._find(association, id)
            if subcall.arriving:
                finish = functools.partial(subcall.call.finished, subcall)
                subcall.in_order(functools.partial(self._end, subcall, finish))
            else:  # every cast comes this way, so it is spared the partials
                del pending[id]
                subcall.is_pending = False
                subcall.call.finished(subcall)
                subcall.close()

    def _end(self, subcall: SubCall, report: Callable[[], object]) -> None:
        if subcall.is_pending:  # or its peer has died since, and the whole table has gone
            assert subcall.association is not None
            del self.pending[subcall.association][subcall.call.id]
            subcall.is_pending = False
        report()
        subcall.close()

    def _on_peer_down(self, association: Association, reason: DownReason) -> None:
        subcalls = self.subcalls_at(association)
        self.pending.pop(association, None)
        for subcall in subcalls:
            subcall.is_pending = False
        # Routes come first, or the room that these give back would let sends commit to the dead.
        for route in dict.fromkeys(subcall.route for subcall in subcalls):
            route.refresh()
        for subcall in subcalls:
            subcall.cut_off(reason.reason)
