"""Putting the batches that arrive into the store. It never waits for the user's code."""

import functools
from collections import Counter, deque
from typing import TYPE_CHECKING

import msgspec

from meshcore._lowlevel import Signal, summarize
from meshcore._lowlevel.dataflow import Sealed, is_on_gpu
from meshcore.shuffle._circle import Circle, Word
from meshcore.shuffle._faults import Disagreement
from meshcore.shuffle._files import name_folder
from meshcore.shuffle._outbox import Batch
from meshcore.shuffle._records import encode_from_gpu
from meshcore.shuffle._store import ON_DISK, Place, Store

if TYPE_CHECKING:
    from meshcore.shuffle._tables.agreement import Agreement

_Writes = list[tuple[int, memoryview]]


class _Lot(msgspec.Struct):
    place: Place
    missing: int


class Intake:
    def __init__(self, circle: Circle, store: Store, step: int) -> None:
        self.agreement: Agreement | None = None  # once any rank has inserted a table
        self.bytes_received = 0
        self.stored = Counter[int]()  # batches, by sender
        self.counts: dict[int, int] = {}  # how many each will have sent
        self._doing = ""
        self._circle = circle
        self._store = store
        self._step = step
        self._arrived: deque[tuple[int, Word, Sealed]] = deque()
        self._lots: dict[tuple[int, int], _Lot] = {}  # that are not yet whole
        self._changed = Signal()

    def take(self, rank: int, word: Word, sealed: Sealed) -> None:
        self._arrived.append((rank, word, sealed))
        self._changed.notify()

    def count(self, rank: int, batches: int) -> None:
        self.counts[rank] = batches
        self._changed.notify()

    async def run(self) -> None:
        """Until this rank has all its data, or cannot get it."""
        circle = self._circle
        try:
            while len(self.counts) < circle.size or self.counts != self.stored:
                await (self._store_what_has_come() if self._arrived else self._changed.wait())
            if self.agreement is not None:
                self.agreement.settle()
        except Disagreement as error:
            return circle.blame(error.rank, error.what)
        except (OSError, MemoryError) as error:
            why = getattr(error, "strerror", None) or summarize(error)
            return circle.blame(circle.rank, f"could not {self._doing}: {why}", error)
        except Exception as error:
            return circle.blame(circle.rank, f"could not store a batch: {summarize(error)}", error)
        circle.done.add(circle.rank)
        for rank in range(circle.size):
            circle.tell(rank, Word.DONE)

    async def _store_what_has_come(self) -> None:
        writes: _Writes = []
        taken = []
        self._doing = "get memory for its chunks"
        while self._arrived:
            rank, word, sealed = self._arrived.popleft()
            if word is Word.TABLES:
                self._take_news(rank, sealed)
                continue
            batch = self._circle.tray.open(sealed, f"a batch from rank {rank}")
            taken.append((rank, batch.weight))
            if batch.piles:
                await self._put(rank, batch, writes)
            del batch, sealed
        if writes:
            self._doing = f"spill to {name_folder(self._store.folder)}"
            await self._circle.tray.mover.run_to_the_end(
                functools.partial(self._store.spill, writes)
            )
            writes.clear()
        for rank, weight in taken:
            self.stored[rank] += 1
            self._circle.tell(rank, Word.STORED, weight)
        self._circle.changed.notify()

    def _take_news(self, rank: int, sealed: Sealed) -> None:
        from meshcore.shuffle._tables.agreement import Agreement

        self.agreement = self.agreement or Agreement(self._step)
        self.agreement.take(rank, self._circle.tray.open(sealed, f"the schemas of rank {rank}"))
        self.stored[rank] += 1

    async def _put(self, rank: int, batch: Batch, writes: _Writes) -> None:
        store, order, pieces = self._store, rank << 40 | batch.lot, [batch.data]
        if is_on_gpu(batch.data):
            partition = batch.piles[0][0]
            if place := store.keep_on_gpu(batch.data):
                self.bytes_received += batch.payload
                return store.add_pile(partition, order, place)
            pieces = [*await encode_from_gpu(batch.data, self._circle.tray)]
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
