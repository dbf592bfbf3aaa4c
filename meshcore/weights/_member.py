"""One process's part in the weights: a system actor that has its snapshots and serves its reads.

It starts when the process first publishes or pulls. It ends, and frees all that it has, when the
coordinator does (G1).
"""

import contextlib
import contextvars
import itertools
import weakref
from collections.abc import AsyncIterator, Hashable, Iterator
from typing import Any, Self

import anyio

from meshcore import Actor, ActorDied, ActorMesh, MeshError, TransferError, current_actor, endpoint
from meshcore._lowlevel import MeshInfo, NodeInfo, no_bytes
from meshcore.weights._boxes import Box
from meshcore.weights._copying import Copying
from meshcore.weights._errors import WeightsError
from meshcore.weights._layouts import Layout
from meshcore.weights._messages import RELAYS_KEPT, Address, Retain
from meshcore.weights._relay import Relay
from meshcore.weights._snapshots import Packing, Snapshot

_members: weakref.WeakValueDictionary[Hashable, "Member"] = weakref.WeakValueDictionary()


def find_member(coordinator: ActorMesh[Any]) -> "Member | None":
    """This process's. Any thread may ask."""
    return _members.get(_key(coordinator))


def _key(coordinator: ActorMesh[Any]) -> Hashable:
    return NodeInfo(coordinator).ref.id, MeshInfo(coordinator).key()


class Member(Actor):
    def __init__(self, coordinator: ActorMesh[Any]) -> None:
        self.coordinator = coordinator
        self.node = NodeInfo(coordinator)
        self.bytes_by_path = no_bytes()
        self.bytes_served = 0
        self.layouts: dict[bytes, Layout] = {}  # of the last pull's sources
        self.snapshots: list[Snapshot] = []
        self.has_ended = anyio.Event()
        self._has_joined = anyio.Event()
        self._death: str | None = None  # the coordinator's
        self._claims: dict[Snapshot, list[Retain]] = {}  # and the orders that wait for each
        self._relays: dict[int, Relay] = {}
        self._next_id = itertools.count(1).__next__
        self._mesh, self._stop = self.node.start_service("the weights", self)
        _members[_key(coordinator)] = self

    async def __aenter__(self) -> Self:
        self._nursery = current_actor().nursery
        self._context = contextvars.copy_context()  # a publisher's may have another node, or none
        self._nursery.start_soon(self._follow)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._has_joined.set()
        self.has_ended.set()

    async def wait_until_joined(self) -> None:
        await self._has_joined.wait()
        if self._death is not None:
            raise ActorDied(self._death)

    def snapshot(self, id: int) -> Snapshot:
        for each in self.snapshots:
            if each.id == id:
                return each
        raise WeightsError("the snapshot has been dropped")

    @contextlib.asynccontextmanager
    async def claim(self, retain: Retain, packing: Packing) -> AsyncIterator[Snapshot]:
        """A snapshot that nobody reads, for the version that is being published."""
        snapshot = self._reuse(retain, packing) or await self._make(retain.rank, packing)
        snapshot.id, snapshot.layout = retain.last, packing.layout
        self._claims[snapshot] = []
        try:
            await snapshot.wait_until_lent()
            await self.wait_until_joined()
            if snapshot.failure:
                self._close([snapshot])
                raise TransferError(f"its snapshot could not be lent: {snapshot.failure}")
            yield snapshot
        finally:
            for order in self._claims.pop(snapshot):
                self._obey(order)

    @contextlib.contextmanager
    def relaying(self, relay: Relay) -> Iterator[int]:
        """For the length of a pull, and after it if that ends well. It gives the pull's id."""
        self._relays[id := self._next_id()] = relay
        try:
            yield id
        except BaseException:
            relay.end(is_whole=False)
            self._relays.pop(id, None)
            raise
        relay.end(is_whole=True)
        done = [at for at, each in self._relays.items() if not each.is_pulling and at != id]
        for age, at in enumerate(reversed(done), 1):
            if age >= RELAYS_KEPT or self._relays[at].layout.digest == relay.layout.digest:
                del self._relays[at]

    @endpoint(concurrent=True)
    async def read_snapshot(self, id: int, pieces: list[tuple[int, Box]]) -> list[Any]:
        snapshot = self.snapshot(id)
        copying, shards = Copying(self.node.copier, {}), snapshot.layout.shards
        return self._served(
            [
                await copying.items_in(snapshot.memory_of(shards[at]), shards[at], box)
                for at, box in pieces
            ]
        )

    @endpoint(concurrent=True)
    async def read_relay(self, id: int, pieces: list[tuple[int, Box]]) -> list[Any] | None:
        if id not in self._relays:
            raise WeightsError("its pull has failed, or been followed by another")
        items = await self._relays[id].read(pieces)
        return None if items is None else self._served(items)

    def _served(self, items: list[Any]) -> list[Any]:
        self.bytes_served += sum(each.nbytes for each in items if each is not None)
        return items

    async def _follow(self) -> None:
        ref = self.node.ref
        address = Address(ref.id, ref.host, ref.place, self._mesh)
        try:
            async with self.coordinator.stream_one("join", address) as orders:
                async for retain in orders:
                    self._has_joined.set()
                    if retain is not None:
                        self._obey(retain)
        except MeshError as error:
            self._death = str(error)
        finally:
            self._death = self._death or "it has been closed"
            self._close(self.snapshots)
            self._relays.clear()
            self.layouts = {}
            self._stop()

    def _obey(self, retain: Retain) -> None:
        unused = self._unused(retain)
        self._close([each for each in unused if each not in self._claims])
        for each in self._claims.keys() & unused:
            self._claims[each].append(retain)

    def _reuse(self, retain: Retain, packing: Packing) -> Snapshot | None:
        """Any others are freed first, so that there are never too many."""
        unused, sizes = self._unused(retain), list(packing.sizes.items())
        found = next((each for each in unused if list(each.sizes.items()) == sizes), None)
        self._close([each for each in unused if each is not found])
        return found

    async def _make(self, rank: int, packing: Packing) -> Snapshot:
        snapshot = Snapshot(rank, packing.sizes)
        arrays = await snapshot.allocate(self.node.copier)
        if self._death is None:
            self.snapshots.append(snapshot)
            self._context.run(self._nursery.start_soon, snapshot.lend, arrays)
            return snapshot
        raise ActorDied(self._death)

    def _unused(self, retain: Retain) -> list[Snapshot]:
        ours = (each for each in self.snapshots if each.rank == retain.rank)
        return [each for each in ours if each.id <= retain.last and each.id not in retain.ids]

    def _close(self, snapshots: list[Snapshot]) -> None:
        self.snapshots = [each for each in self.snapshots if each not in snapshots]
        for snapshot in snapshots:
            snapshot.close()
