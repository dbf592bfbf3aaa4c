"""Reading a rank's partitions back out of its store.

These are classes and not generators, so that a cancelled step loses nothing.
"""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

import anyio

from meshcore import TransferError
from meshcore._base.blocking import Handle, LoopToken, loop_of
from meshcore._lowlevel import Inbox
from meshcore.shuffle._receiver import Receiver
from meshcore.shuffle._records import Rows, decode
from meshcore.shuffle._store import ON_DISK, ON_GPU, Store

Step = Callable[[], Awaitable[None]]  # it raises unless the shuffle can be read


class Chunks(Handle[Iterator[Any]]):
    """Those of one partition."""

    def __init__(self, partitions: "Partitions", partition: int) -> None:
        self._owner = partitions
        self._places = deque(partitions.store.take_piles(partition))
        self._piles: deque[memoryview] = deque()
        self._at = 0  # in the first of those
        self._tables: Iterator[Any] = iter(())  # what is left of the latest record
        agreement = partitions.receiver.agreement
        self._unseen = list(agreement.families.values()) if agreement else []
        self._lock = anyio.Lock(fast_acquire=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        store, piles = self._owner.store, self._piles
        async with self._lock:
            await self._owner.step()
            if (table := next(self._tables, None)) is not None:
                return table
            if not piles:
                if not self._places and self._unseen:
                    return self._unseen.pop(0).empty()
                if not self._places:
                    raise StopAsyncIteration
                if self._places[0].where == ON_GPU:
                    return store.take_from_gpu(self._places.popleft())
                if self._places[0].where == ON_DISK:
                    await self._read()
                else:
                    piles.append(store.view(self._places.popleft()))
            chunk, self._at = await decode(piles[0], self._at, self._owner.inbox)
            if self._at == len(piles[0]):
                piles.popleft()
                self._at = 0
            return self._conform(chunk) if type(chunk) is Rows else chunk

    @property
    def _loop(self) -> LoopToken:
        return loop_of(self._owner)

    def _conform(self, rows: Rows) -> Any:
        assert self._owner.receiver.agreement is not None
        family = self._owner.receiver.agreement.family_of(rows.table)
        if family in self._unseen:
            self._unseen.remove(family)
        self._tables = iter(family.conform(rows.table, rows.digests))
        return next(self._tables)

    async def _read(self) -> None:
        """Several piles at once, since a trip to a thread costs more than a small read."""
        store, places, size = self._owner.store, [], 0
        for place in itertools.takewhile(lambda place: place.where == ON_DISK, self._places):
            places.append(place)
            if (size := size + place.size) >= self._owner.read_size:
                break
        piles: list[memoryview] = []
        try:  # to the end, since the file may be closed as soon as this is cancelled
            await self._owner.inbox.copier.run_to_the_end(lambda: piles.extend(store.read(places)))
        except OSError as error:
            raise TransferError(f"what was spilled cannot be read back: {error}") from error
        self._piles += piles
        piles.clear()  # the thread may be slow to let go of the list
        for _ in places:
            self._places.popleft()


class Partitions(Handle[Iterator[tuple[int, Iterator[Any]]]]):
    def __init__(
        self,
        numbers: range,
        store: Store,
        receiver: Receiver,
        inbox: Inbox,
        step: Step,
        read_size: int,
        loop: LoopToken,
    ) -> None:
        self.receiver = receiver
        self.store = store
        self.inbox = inbox
        self.step = step
        self.read_size = read_size
        self._numbers = iter(numbers)
        self._token = loop

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Chunks]:
        await self.step()
        for partition in self._numbers:
            return partition, Chunks(self, partition)
        raise StopAsyncIteration
