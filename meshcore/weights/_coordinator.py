"""The actor that keeps the catalog. No weights pass through it.

A process's membership, a rank's turn to publish and a lease are each a stream that stays open, so
each ends when its holder is cancelled or dies (G6). It keeps the time of a wait, since only it can
say who is missing (G5).
"""

import contextlib
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable

import anyio

from meshcore import Actor, Loan, current_actor, endpoint
from meshcore._base.deadline import LAST_WORD
from meshcore._base.errors import InvalidValue
from meshcore._base.loop import Notifier
from meshcore._base.waits import Awaited, Labelled, Waiting
from meshcore._lowlevel import Caller, current_caller
from meshcore.weights._catalog import Catalog, Version
from meshcore.weights._chains import Pull
from meshcore.weights._errors import WeightsError, WeightsTimeout
from meshcore.weights._layouts import Layout
from meshcore.weights._messages import Address, Lease, Repeat, Retain

CLOSED = "the block of open_weights has ended"


class _Outbox:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.orders: deque[Retain] = deque()
        self.changed = Notifier()


class WeightsCoordinator(Actor):
    def __init__(self, publishers: int, keep: int) -> None:
        self._catalog = Catalog(publishers, keep, self._tell)
        self._members: dict[str, _Outbox] = {}
        self._publishers: dict[int, Caller] = {}  # who last did, by rank
        self._watched: set[Caller] = set()
        self._turns: set[int] = set()  # the ranks that are publishing
        self._uncommitted: dict[int, Version] = {}  # by rank
        self._layouts = weakref.WeakValueDictionary[bytes, Layout]()
        self._leases: dict[Pull, Caller] = {}
        self._is_closing = self._is_closed = False
        self._versions_changed = Notifier()
        self._freed = Notifier()

    @endpoint(concurrent=True)
    async def join(self, address: Address) -> AsyncIterator[Retain | None]:
        caller = current_caller()
        outbox = self._members[address.node] = _Outbox(address)
        try:
            yield None
            while not self._is_closed:
                if outbox.orders:
                    yield outbox.orders.popleft()
                else:
                    await outbox.changed.wait()
        finally:
            del self._members[address.node]
            self._catalog.lose_node(address.node, caller.death or "has ended")
            self._changed()

    @endpoint(concurrent=True)
    async def latest(self) -> int | None:
        return self._catalog.latest

    @endpoint(concurrent=True)
    async def reserve(
        self, node: str, rank: int, number: int, layout: Layout, seconds: float
    ) -> AsyncIterator[Retain | Repeat]:
        """A rank's turn to take a snapshot, which it then commits."""
        catalog, caller, at = self._catalog, current_caller(), anyio.current_time() + seconds

        def for_the_turn() -> Waiting:
            return Waiting(f"waits for the last publish of rank {rank}", (), True)

        def for_room() -> Waiting:
            why = catalog.describe_room(rank, node)
            on = [each.awaited for each in self._leases.values()] or self._absent()
            return Waiting(f"waits for room in rank {rank}'s snapshots: {why}", on, True)

        self._check_rank(rank, caller)
        await self._wait(lambda: rank not in self._turns, self._freed, at, for_the_turn)
        self._turns.add(rank)
        try:
            self._enrol(rank, caller)
            earlier = catalog.prepare(rank, number, caller)
            self._changed()
            if earlier is not None:
                yield Repeat(earlier)
            else:
                await self._wait(lambda: catalog.make_room(rank, node), self._freed, at, for_room)
                address = self._address_of(node)
                draft, retain = catalog.begin(rank, number, address, caller, self._intern(layout))
                self._uncommitted[rank] = draft
                if draft.flaw:
                    raise InvalidValue(draft.flaw)
                yield retain
            await anyio.sleep_forever()
        finally:
            self._turns.remove(rank)
            if rank in self._uncommitted:
                catalog.withdraw(self._uncommitted.pop(rank), rank)
            self._changed()

    @endpoint(concurrent=True)
    async def commit(self, rank: int, id: int, loan: Loan) -> None:
        draft = self._uncommitted.get(rank)
        if draft is not None and draft.flaw:
            raise InvalidValue(draft.flaw)
        if draft is not None and rank in draft.parts and draft.parts[rank].id == id:
            self._catalog.commit(self._uncommitted.pop(rank), rank, loan)
            self._changed()

    @endpoint(concurrent=True)
    async def lease(
        self,
        node: str,
        id: int,
        number: int | None,
        layout: Layout,
        known: set[bytes],
        seconds: float,
    ) -> AsyncIterator[Lease]:
        """It ends once its pull is overdue, so that a stopped puller holds nothing for ever."""
        catalog, caller, at = self._catalog, current_caller(), anyio.current_time() + seconds

        def is_decided() -> bool:
            return bool(catalog.find(number) or (number is not None and catalog.has_passed(number)))

        def for_the_version() -> Waiting:
            which = "a version" if number is None else f"version {number}"
            text = f"waits for {which} of the weights: {catalog.describe_wait(number)}"
            return Waiting(text, self._absent(), True)

        await self._wait(is_decided, self._versions_changed, at, for_the_version)
        if (version := catalog.find(number)) is None:
            kept = ", ".join(str(each.number) for each in catalog.kept) or "none"
            raise WeightsError(f"version {number} has been dropped or skipped; those kept: {kept}")
        pull = Pull(id, self._address_of(node), caller, self._intern(layout))
        sources, layouts, is_relay = catalog.lease(version, pull)
        self._leases[pull] = caller
        try:
            new = {each.digest: each for each in layouts if each.digest not in known}
            yield Lease(version.number, sources, list(new.values()), is_relay)
            await anyio.sleep_until(at + LAST_WORD)
        finally:
            del self._leases[pull]
            catalog.abandon(version, pull)
            self._freed.notify()

    @endpoint(concurrent=True)
    async def confirm(self, node: str, id: int, silent: list[str]) -> bool:
        self._freed.notify()
        return self._catalog.confirm(node, id, silent)

    @endpoint(concurrent=True)
    async def close(self, waits: bool) -> None:
        """Refuse new pulls, and if it `waits`, see those out that have begun."""
        self._is_closing = True
        self._changed()
        while waits and self._leases:
            readers = list(self._leases.values())
            text = f"waits to end the weights, which {readers[0]} is pulling"
            waiting = Waiting(text, [each.awaited for each in readers], True)
            await Labelled(waiting).wait(self._freed.wait())
        self._is_closed = True
        for outbox in self._members.values():
            outbox.changed.notify()

    async def _wait(
        self, is_over: Callable[[], bool], changed: Notifier, at: float, why: Callable[[], Waiting]
    ) -> None:
        with anyio.CancelScope(deadline=at):
            while not self._is_closing:
                if is_over():
                    return
                await Labelled(why).wait(changed.wait())
            raise WeightsError(CLOSED)
        raise WeightsTimeout(f"it {why().text.replace('waits', 'was waiting', 1)}")

    def _changed(self) -> None:
        """For all but the end of a lease, which is no news to the pulls that are waiting."""
        self._versions_changed.notify()
        self._freed.notify()

    def _absent(self) -> list[Awaited]:
        """The publishers that some draft lacks, or all of them if there is none."""
        catalog = self._catalog
        late = {rank for draft in catalog.drafts.values() for rank in catalog.missing(draft)}
        return [it.awaited for rank, it in self._publishers.items() if rank in late or not late]

    def _address_of(self, node: str) -> Address:
        if node not in self._members:
            raise WeightsError("its process has left the weights")
        return self._members[node].address

    def _intern(self, layout: Layout) -> Layout:
        return self._layouts.setdefault(layout.digest, layout)

    def _check_rank(self, rank: int, caller: Caller) -> None:
        """Two actors of one mesh would take turns as this rank, and no version would be whole."""
        other = self._publishers.get(rank, caller)
        is_a_sibling = other.id == caller.id != 0 and other.name != caller.name
        in_a_draft = any(rank in draft.parts for draft in self._catalog.drafts.values())
        if is_a_sibling and (in_a_draft or rank in self._turns) and self._catalog.size > 1:
            raise InvalidValue(
                f"rank {rank} is being published by {other}; give each its own rank="
            )

    def _enrol(self, rank: int, caller: Caller) -> None:
        if (before := self._publishers.get(rank, caller)) != caller:
            self._catalog.lose_author(before, f"was replaced as rank {rank} by {caller}")
        self._publishers[rank] = caller
        if caller not in self._watched:
            self._watched.add(caller)
            current_actor().nursery.start_soon(self._watch, caller)

    async def _watch(self, caller: Caller) -> None:
        how = await caller.wait_until_gone()
        self._watched.remove(caller)
        self._publishers = {rank: it for rank, it in self._publishers.items() if it != caller}
        self._catalog.lose_author(caller, how)
        self._changed()

    def _tell(self, node: str, retain: Retain) -> None:
        with contextlib.suppress(KeyError):
            outbox = self._members[node]
            outbox.orders.append(retain)
            outbox.changed.notify()
