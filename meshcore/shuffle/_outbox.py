"""What one rank has for another: the batch that is filling, and those that are on their way."""

from collections.abc import Sequence
from typing import Any

import msgspec

from meshcore._lowlevel import Parcel
from meshcore.shuffle._circle import Circle, Word
from meshcore.shuffle._records import ALIGNMENT, Record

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
    size: int  # of the lot
    piles: Sequence[tuple[int, int, int]]  # each one's partition, start and size
    payload: int  # how many of the lot's bytes are the user's
    start: int
    data: Any  # bytes, or one GPU array
    weight: int = 1  # how much of the window it takes


class _Pile:
    __slots__ = ("pieces", "size", "tail")

    def __init__(self) -> None:
        self.tail = bytearray()
        self.pieces: list[bytes | bytearray | memoryview] = [self.tail]
        self.size = 0


class Outbox:
    """Whoever sends must first have seen that it `has_room`."""

    def __init__(self, circle: Circle, rank: int) -> None:
        # All that is filling, leaving and arriving at one rank comes to a fifth of its limit.
        limit = min(circle.seat.memory_limit, circle.seats[rank].memory_limit)
        share = limit / (5 * circle.size * (2 * WINDOW + 1))
        self.batch_size = int(min(max(share, _SMALLEST_BATCH), _LARGEST_BATCH))
        self.rank = rank
        self.in_flight = 0
        self.batches_sent = 0
        self.size = 0
        self._circle = circle
        self._piles: dict[int, _Pile] = {}
        self._payload = 0
        self._lots = 0

    def has_room(self) -> bool:
        return self.in_flight < WINDOW

    def fits(self, record: Record) -> bool:
        return self.size + len(record.payload) + len(record.outline) < self.batch_size

    def add(self, partition: int, record: Record) -> None:
        pile = self._piles.get(partition) or self._piles.setdefault(partition, _Pile())
        head, payload = record.head(pile.size), record.payload
        pile.tail += head
        if len(payload) < _WORTH_A_PIECE:
            pile.tail += payload
        else:
            pile.tail = bytearray()
            pile.pieces += bytes(payload) if record.is_borrowed else payload, pile.tail
        pile.size += len(head) + len(payload)
        self.size += len(head) + len(payload)
        self._payload += len(payload)

    def flush(self) -> None:
        pieces, piles, size = list[bytes | bytearray | memoryview](), [], 0
        for partition, pile in self._piles.items():
            piles.append((partition, size, pile.size))
            pieces += *pile.pieces, bytes(-pile.size % ALIGNMENT)
            size += pile.size + len(pieces[-1])
        self.send(
            self.pack(Batch(self.new_lot(), size, piles, self._payload, 0, self.join(pieces)))
        )
        self._piles, self.size, self._payload = {}, 0, 0

    def new_lot(self) -> int:
        self._lots += 1
        return self._lots

    def join(self, pieces: Sequence[bytes | bytearray | memoryview]) -> object:
        """Straight into the memory that it will travel in, unless it is small."""
        size = sum(map(len, pieces))
        if size < _WORTH_A_BLOCK:
            return b"".join(pieces)
        data, room = self._circle.tray.allocate(size)
        at = 0
        for piece in pieces:
            room[at : (at := at + len(piece))] = piece
        return data

    def pack(self, batch: Batch) -> Parcel:
        return self._circle.tray.pack(batch, "a chunk")

    def send(self, parcel: Parcel, weight: int = 1) -> None:
        self._circle.couriers[self.rank].send(self._circle.tag(Word.BATCH), parcel)
        self.in_flight += weight
        self.batches_sent += 1
