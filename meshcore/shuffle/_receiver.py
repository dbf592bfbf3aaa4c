"""Putting the batches that arrive into the store. It never waits for the user's code."""

import functools
from collections import Counter, deque
from typing import TYPE_CHECKING

import msgspec

from meshcore._base.errors import summarize
from meshcore._base.loop import Notifier
from meshcore._lowlevel import InboundPayload
from meshcore._memory.flat import is_on_gpu
from meshcore.shuffle._faults import Disagreement
from meshcore.shuffle._files import name_folder
from meshcore.shuffle._outbox import Batch
from meshcore.shuffle._rank_group import ControlMessage, RankGroup
from meshcore.shuffle._records import encode_from_gpu
from meshcore.shuffle._store import ON_DISK, Place, Store

if TYPE_CHECKING:
    from meshcore.shuffle._tables.agreement import Agreement

_Writes = list[tuple[int, memoryview]]


class _Lot(msgspec.Struct):
    place: Place
    missing: int


class Receiver:
    def __init__(self, rank_group: RankGroup, store: Store, step: int) -> None:
        self.agreement: Agreement | None = None  # once any rank has inserted a table
        self.bytes_received = 0
        self.stored = Counter[int]()  # batches, by sender
        self.counts: dict[int, int] = {}  # how many each will have sent
        self._doing = ""
        self._rank_group = rank_group
        self._store = store
        self._step = step
        self._arrived: deque[tuple[int, ControlMessage, InboundPayload]] = deque()
        self._lots: dict[tuple[int, int], _Lot] = {}  # that are not yet whole
        self._changed = Notifier()

    def take(self, rank: int, kind: ControlMessage, inbound: InboundPayload) -> None:
        self._arrived.append((rank, kind, inbound))
        self._changed.notify()

    def count(self, rank: int, batches: int) -> None:
        self.counts[rank] = batches
        self._changed.notify()

    async def run(self) -> None:
        """Until this rank has all its data, or cannot get it."""
        rank_group = self._rank_group
        try:
            while len(self.counts) < rank_group.size or self.counts != self.stored:
                await (self._store_what_has_come() if self._arrived else self._changed.wait())
            if self.agreement is not None:
                self.agreement.settle()
        except Disagreement as error:
            return rank_group.blame(error.rank, error.what)
        except (OSError, MemoryError) as error:
            why = getattr(error, "strerror", None) or summarize(error)
            return rank_group.blame(rank_group.rank, f"could not {self._doing}: {why}", error)
        except Exception as error:
            return rank_group.blame(
                rank_group.rank, f"could not store a batch: {summarize(error)}", error
            )
        rank_group.done.add(rank_group.rank)
        for rank in range(rank_group.size):
            rank_group.tell(rank, ControlMessage.DONE)

    async def _store_what_has_come(self) -> None:
        writes: _Writes = []
        taken = []
        self._doing = "get memory for its chunks"
        while self._arrived:
            rank, kind, inbound = self._arrived.popleft()
            if kind is ControlMessage.TABLES:
                self._take_news(rank, inbound)
                continue
            batch = self._rank_group.inbox.open(inbound, f"a batch from rank {rank}")
            taken.append((rank, batch.weight))
            if batch.piles:
                await self._put(rank, batch, writes)
            del batch, inbound
        if writes:
            self._doing = f"spill to {name_folder(self._store.folder)}"
            await self._rank_group.inbox.copier.run_to_the_end(
                functools.partial(self._store.spill, writes)
            )
            writes.clear()
        for rank, weight in taken:
            self.stored[rank] += 1
            self._rank_group.tell(rank, ControlMessage.STORED, weight)
        self._rank_group.changed.notify()

    def _take_news(self, rank: int, inbound: InboundPayload) -> None:
        from meshcore.shuffle._tables.agreement import Agreement

        self.agreement = self.agreement or Agreement(self._step)
        self.agreement.take(
            rank, self._rank_group.inbox.open(inbound, f"the schemas of rank {rank}")
        )
        self.stored[rank] += 1

    async def _put(self, rank: int, batch: Batch, writes: _Writes) -> None:
        store, order, pieces = self._store, rank << 40 | batch.lot, [batch.data]
        if is_on_gpu(batch.data):
            partition = batch.piles[0][0]
            if place := store.keep_on_gpu(batch.data):
                self.bytes_received += batch.payload
                return store.add_pile(partition, order, place)
            pieces = [*await encode_from_gpu(batch.data, self._rank_group.inbox)]
            size = sum(map(len, pieces))
            batch = msgspec.structs.replace(batch, size=size, piles=[(partition, 0, size)])

        lot = self._lots.pop((rank, batch.lot), None) or _Lot(store.reserve(batch.size), batch.size)
        (where, start, _), at = lot.place, batch.start
        for piece in pieces:
            if where == ON_DISK:
                writes.append((start + at, memoryview(piece)))
            else:
                store.view(lot.place)[at : at + len(piece)] = piece
            at += len(piece)
        lot.missing -= at - batch.start
        if lot.missing:
            self._lots[rank, batch.lot] = lot
            return
        self.bytes_received += batch.payload
        for partition, offset, size in batch.piles:
            store.add_pile(partition, order, Place(where, start + offset, size))
