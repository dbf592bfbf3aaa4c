"""What one rank has for another: the batch that is filling, and those that are on their way."""

import itertools
from collections.abc import Sequence
from typing import Any

import anyio
import msgspec

from meshcore._lowlevel import Payload
from meshcore.shuffle._rank_group import ControlMessage, RankGroup
from meshcore.shuffle._records import ALIGNMENT, Record
from meshcore.shuffle._snapshots import Snapshot, Written
from meshcore.shuffle._waits import Waits

WINDOW = 4  # batches that may be sent and not yet stored (G7)
_SMALLEST_BATCH, _LARGEST_BATCH = 64 << 10, 2 << 20
_WORTH_A_BLOCK = 32 << 10
_WORTH_A_PIECE = 4 << 10


class Batch(msgspec.Struct, frozen=True):
    """Some or all of a *lot*: a pile of records for each of some partitions, end to end.

    Only a lot of one long record takes several batches. If its `insert` is cancelled it is never
    completed, and so never seen.
    """

    lot: int
    data: Any  # bytes, or one GPU array
    piles: Sequence[tuple[int, int, int]] = ()  # each one's partition, start and size
    size: int = 0  # of the lot
    payload: int = 0  # how many of the lot's bytes are the user's
    start: int = 0  # of `data` in the lot
    weight: int = 1  # how much of the window it takes


class _Pile:
    __slots__ = ("pieces", "size", "tail")

    def __init__(self) -> None:
        self.tail = bytearray()
        self.pieces: list[bytes | bytearray | memoryview] = [self.tail]
        self.size = 0


class Outbox:
    def __init__(self, rank_group: RankGroup, waits: Waits, rank: int) -> None:
        # All that is filling, leaving and arriving at one rank comes to a fifth of its limit.
        limit = min(rank_group.address.memory_limit, rank_group.addresses[rank].memory_limit)
        share = limit / (5 * rank_group.size * (2 * WINDOW + 1))
        self.in_flight = 0
        self.batches_sent = 0
        self.bytes_sent = 0
        self._batch_size = int(min(max(share, _SMALLEST_BATCH), _LARGEST_BATCH))
        self._rank_group = rank_group
        self._waits = waits
        self._rank = rank
        self._piles: dict[int, _Pile] = {}
        self._size = self._payload = 0
        self._lot: int | None = None  # the number of the one that is filling, if it has one yet
        self._new_lot = itertools.count().__next__
        self._line = anyio.Lock(fast_acquire=True)  # or each batch stored would wake every task

    def send_probe(self) -> None:
        """An empty batch, which makes whatever connection the others will need."""
        data = self._join([bytes(_SMALLEST_BATCH)]) if self._rank_group.inbox.bulk == "ucx" else b""
        self._send(self._pack(Batch(self._new_lot(), data)))

    async def insert(self, partition: int, record: Record, snapshot: Snapshot) -> None:
        payload = record.payload
        if not self._fits(record):
            await self.flush()
        if not self._fits(record) or isinstance(payload, Written):
            await self._send_long(partition, record, snapshot)
        else:
            self._add(partition, record, payload)
        self.bytes_sent += len(record.payload)

    async def insert_from_gpu(self, partition: int, chunk: Any) -> None:
        size, piles = chunk.nbytes, [(partition, 0, chunk.nbytes)]
        weight = min(WINDOW, -(-size // self._batch_size))
        if self._size and self._lot is None:  # what is filling goes first, whenever it is sent
            self._lot = self._new_lot()
        payload = self._pack(
            Batch(self._new_lot(), chunk, piles, size, payload=size, weight=weight)
        )
        await self._rank_group.inbox.stage([payload], "a chunk")
        await self.flush()
        await self._wait_for_room()
        self._send(payload, weight)
        self.bytes_sent += size

    def send_news(self, payload: Payload) -> None:
        """Of tables. It is counted with the batches, so that no rank is done without it."""
        self._rank_group.inbox_senders[self._rank].send(
            self._rank_group.tag(ControlMessage.TABLES), payload, is_only=False
        )
        self.batches_sent += 1

    async def flush(self) -> None:
        if self._size:
            await self._wait_for_room()
        if not self._size:
            return
        pieces, piles, size = list[bytes | bytearray | memoryview](), [], 0
        for partition, pile in self._piles.items():
            piles.append((partition, size, pile.size))
            pieces += *pile.pieces, bytes(-pile.size % ALIGNMENT)
            size += pile.size + len(pieces[-1])
        data = self._join(pieces)
        lot = self._new_lot() if self._lot is None else self._lot
        self._send(self._pack(Batch(lot, data, piles, size, payload=self._payload)))
        self._piles, self._size, self._payload, self._lot = {}, 0, 0, None

    def _fits(self, record: Record) -> bool:
        return self._size + len(record.payload) + len(record.outline) < self._batch_size

    def _add(self, partition: int, record: Record, payload: bytes | memoryview) -> None:
        pile = self._piles.get(partition) or self._piles.setdefault(partition, _Pile())
        head = record.head(pile.size)
        pile.tail += head
        if len(payload) < _WORTH_A_PIECE:
            pile.tail += payload
        else:
            pile.tail = bytearray()
            pile.pieces += payload, pile.tail
        pile.size += len(head) + len(payload)
        self._size += len(head) + len(payload)
        self._payload += len(payload)

    async def _send_long(self, partition: int, record: Record, snapshot: Snapshot) -> None:
        await self.flush()
        lot, head, payload = self._new_lot(), record.head(0), record.payload
        size, step = len(head) + len(payload), self._batch_size
        for at in range(0, max(len(payload), 1), step):
            async with self._line:  # so only one task at a time has read a piece back
                await self._until_room()
                piece = await snapshot.read(payload, at, step)
                self._waits.check()
                data, start = self._join([b"" if at else head, piece]), at and at + len(head)
                piles = [(partition, 0, size)]
                self._send(self._pack(Batch(lot, data, piles, size, len(payload), start)))

    async def _wait_for_room(self) -> None:
        async with self._line:
            await self._until_room()

    async def _until_room(self) -> None:
        await self._waits.until_none("room", lambda: [self._rank] * (self.in_flight >= WINDOW))

    def _join(self, pieces: Sequence[bytes | bytearray | memoryview]) -> object:
        """Straight into the memory that it will travel in, unless it is small."""
        size = sum(map(len, pieces))
        if size < _WORTH_A_BLOCK:
            return b"".join(pieces)
        data, room = self._rank_group.inbox.allocate(size)
        at = 0
        for piece in pieces:
            room[at : (at := at + len(piece))] = piece
        return data

    def _pack(self, batch: Batch) -> Payload:
        return self._rank_group.inbox.pack(batch, "a chunk")

    def _send(self, payload: Payload, weight: int = 1) -> None:
        self._rank_group.inbox_senders[self._rank].send(
            self._rank_group.tag(ControlMessage.BATCH), payload
        )
        self.in_flight += weight
        self.batches_sent += 1
