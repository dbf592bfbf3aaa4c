"""`map`: items from a source, sent to a pool in batches, and their outcomes sorted.

- An item is in one place at a time: the source, a batch, those to be sent again, or the sorter.
  So no result is lost or doubled.
- It is sent again for nothing only if it is known not to have begun. Otherwise that is a retry.
- What is between the source and the reader is bounded, in items and in bytes (G7). An item to be
  sent again is within that already, and the reader may be waiting for it.
"""

import contextlib
import copy
import heapq
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import msgspec

from meshcore import ActorDied, SerializationError, TransferError
from meshcore._base.blocking import aio_form
from meshcore._base.errors import InvalidType
from meshcore._base.loop import Notifier, logger, start_protected
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.waits import Waiting
from meshcore._lowlevel import ReplicaSet, Routing, WatchedCall
from meshcore._pools import batches
from meshcore._pools.journals import Journal, new_room, records_in
from meshcore._pools.results import Results, Sorter
from meshcore._pools.sources import Item, Source

_MOST_IN_A_BATCH = 256
_MOST_SLOTS = 64  # of one replica's, that one map uses
# For each slot, how far it may run ahead of the reader. While a slow replica is on one item, the
# others must not have to wait.
_ITEMS_AHEAD, _BATCHES_AHEAD = 32, 4
_MOST_BYTES = 64 << 20  # of results that are yet to be read, past which no new item is sent
_PARTING = 1.0  # for which leaving normally waits for a thread that is inside the source


def open_map(
    replicas: ReplicaSet, routing: Routing, method: str, items: object, ordered: bool
) -> AbstractAsyncContextManager[Results[Any]]:
    if isinstance(aio_form(items), AsyncIterable):  # such as the results of another map
        items = aio_form(items)
    if not (isinstance(items, Iterable | AsyncIterable) or hasattr(items, "__getitem__")):
        raise InvalidType(f"map takes an iterable of items, plain or async, not {items!r:.200}")

    @contextlib.asynccontextmanager
    async def opened() -> AsyncIterator[Results[Any]]:
        block: OwnerScope[Results[Any]] = OwnerScope()
        mapping = _Map(replicas, routing, method, items, ordered)
        async with block.open(lambda: mapping.serve(block)) as results:
            yield results

    return opened()


class _Batch(msgspec.Struct, frozen=True):
    items: list[Item]
    journal: Journal | None


class _Map:
    def __init__(
        self, replicas: ReplicaSet, routing: Routing, method: str, items: object, ordered: bool
    ) -> None:
        self._replicas = replicas
        self._routing = routing
        self._method = method
        self._slots = min(replicas.slots(method), _MOST_SLOTS)
        self._changed = Notifier()
        self._source = Source(items, replicas.new_sealer(), self._changed.notify)
        self._sorter = Sorter(sealer := replicas.new_sealer(), ordered=ordered)
        self._pipes = sealer.platform.pipes
        self._taken = 0  # from the source
        self._again: list[tuple[int, Item]] = []  # a heap
        self._in_flight: dict[WatchedCall, _Batch] = {}
        self._outcomes: list[object] = []  # that are yet to be reported
        self._ended: list[WatchedCall] = []
        self._batch_size = 1
        self._journals: list[Journal] = []  # those that are empty
        self._room = new_room()

    async def serve(self, block: OwnerScope[Results[Any]]) -> None:
        results = Results[Any](
            self._sorter, self._replicas.loop, self._changed.notify, self._describe
        )
        try:
            with block.gently():
                async with anyio.create_task_group() as group:
                    start_protected(group, self._source.run)
                    start_protected(group, self._run)
                    start_protected(group, self._follow_the_pool)
                    await block.serve(results)
                    self._source.patience = _PARTING
                    group.cancel_scope.cancel()
        finally:
            self._sorter.close()
            for call, batch in self._in_flight.items():
                call.abandon()
                self._journals += filter(None, [batch.journal])
            for journal in self._journals:
                journal.close()
            if self._source.is_abandoned:
                logger.warning(
                    "a map has ended, and left a thread that is waiting for its next item"
                )

    async def _run(self) -> None:
        source, sorter = self._source, self._sorter
        while not (source.is_over and sorter.added == source.drawn):
            if self._ended:
                self._settle(self._ended.pop(0))
            elif items := self._next_batch():
                await self._send(items)
            else:
                sorter.changed.notify()
                source.want(2 * self._batch_size * self._count_replicas())
                await self._changed.wait()
        if source.error is not None:
            note = f"The map's input raised this in place of item {source.drawn}."
            source.error.add_note(note)
        sorter.ending = source.error or StopAsyncIteration()
        sorter.changed.notify()

    async def _follow_the_pool(self) -> None:
        while True:
            await self._replicas.wait_for_change()
            self._changed.notify()

    def _count_replicas(self) -> int:
        return 1 if self._routing.key is not None else len(self._replicas.roster.meshes) or 1

    def _next_batch(self) -> list[Item]:
        """Empty if none is to be sent now."""
        replicas = self._count_replicas()
        slots, size = replicas * self._slots, self._batch_size
        if len(self._in_flight) >= slots + replicas:  # those beyond the slots are ready to go
            return []
        if self._again:
            return self._take_again()
        source, sorter = self._source, self._sorter
        ahead = slots * max(_ITEMS_AHEAD, _BATCHES_AHEAD * size)
        sorter.wake_at = self._taken + size - ahead
        if sorter.size > _MOST_BYTES:
            sorter.wake_at = max(sorter.wake_at, sorter.given + 1)
        if sorter.given < sorter.wake_at:
            return []
        if len(self._in_flight) >= slots and len(source.items) < size and not source.is_over:
            return []  # it would only wait, and may yet fill
        if source.is_over:  # so that all finish together
            size = min(size, 1 + len(source.items) // (2 * slots))
        items: list[Item] = []
        room = batches.MOST_BYTES
        while source.items and len(items) < size and room > 0:
            items.append(item := source.take())
            sorter.expect(item.index)
            room -= item.size
        self._taken += len(items)
        return items

    def _take_again(self) -> list[Item]:
        """One that may have killed a replica goes alone."""
        items = [heapq.heappop(self._again)[1]]
        while self._again and len(items) < self._batch_size:
            if items[0].deaths or self._again[0][1].deaths:
                break
            items.append(heapq.heappop(self._again)[1])
        return items

    async def _send(self, items: list[Item]) -> None:
        for item in items:
            if item.error is not None:
                self._sorter.add(item.index, item.error)
        if not (items := [item for item in items if item.error is None]):
            return
        journal = None
        if len(items) > 1:
            journal = self._journals.pop() if self._journals else Journal.create(self._pipes)
        batch, args = (
            _Batch(items, journal),
            ([it.sealed for it in items], journal and journal.name),
        )
        try:
            key, driver = self._routing.key, batches.run_batch
            call = self._replicas.watch(key, driver, self._method, args, self._on_end)
            await call.stage_before_start()
        except BaseException as error:
            self._journals += filter(None, [journal])
            if not isinstance(error, SerializationError | TransferError):
                raise
            return self._refused(items, error)
        if 0 < items[0].deaths == self._routing.retries:
            call.make_last_try()
        self._in_flight[call] = batch
        call.start()

    def _on_end(self, call: WatchedCall) -> None:
        self._ended.append(call)
        self._changed.notify()

    def _settle(self, call: WatchedCall) -> None:
        self._take_outcomes(call)
        call.report_items(self._outcomes, call.errors.get(0))
        self._outcomes.clear()

    def _take_outcomes(self, call: WatchedCall) -> None:
        batch = self._in_flight.pop(call)
        items, journal = batch.items, batch.journal
        written = journal.take(self._room) if journal else self._room[:0]
        if not call.errors:
            self._journals += filter(None, [journal])
            outcome: batches.Outcome = call.only_result()
            error = [outcome.error.unpack()] if outcome.error else []
            self._put_back(self._finish(items, outcome.results + error))
            return self._adapt(len(items), len(outcome.results) + len(error), outcome.seconds)
        if journal is not None:
            journal.close()  # what was writing to it may not have stopped
        results = records_in(written)
        items = self._finish(items, results or [])
        suspects = items if results is None else items[:1]
        self._put_back(items[len(suspects) :])
        if call.deaths:
            self._died(suspects, call.errors[0])
        else:
            self._failed(suspects, call.errors[0])

    def _finish(self, items: list[Item], outcomes: list[Any]) -> list[Item]:
        """It gives those that have none."""
        for item, outcome in zip(items, outcomes, strict=False):
            self._sorter.add(item.index, outcome)
        self._outcomes += outcomes[: len(items)]
        return items[len(outcomes) :]

    def _put_back(self, items: list[Item]) -> None:
        for item in items:
            heapq.heappush(self._again, (item.index, item))

    def _refused(self, items: list[Item], error: Exception) -> None:
        """They could not be sent together. One that cannot be sent at all is never a call."""
        self._batch_size = max(1, len(items) // 2)
        if len(items) == 1:
            self._sorter.add(items[0].index, error)
        else:
            self._put_back(items)

    def _failed(self, items: list[Item], error: Exception) -> None:
        self._finish(items, [error, *(copy.copy(error) for _ in items[1:])])

    def _died(self, suspects: list[Item], error: Exception) -> None:
        for item in suspects:
            item.deaths += 1
            if item.deaths <= self._routing.retries:
                self._put_back([item])
                continue
            text = f"{error} (it was tried {item.deaths} times)" if item.deaths > 1 else str(error)
            if len(suspects) > 1:
                text += (
                    f" (items {suspects[0].index} to {suspects[-1].index} were there together; "
                    "with options(retries=1), only one that is the cause fails)"
                )
            self._finish([item], [ActorDied(text)])

    def _adapt(self, sent: int, ran: int, seconds: float) -> None:
        if self._replicas.ranks == 1:  # or else each item is a request to all the ranks
            fitting = ran * batches.SECONDS / max(seconds, 1e-9)
            grown = 2 * (ran if ran < sent else self._batch_size)
            self._batch_size = int(max(1, min(fitting, grown, _MOST_IN_A_BATCH)))

    def _describe(self) -> Waiting | None:
        """For whoever waits for the next result."""
        if not self._in_flight:
            return Waiting(f"waits for item {self._source.drawn} of its map's input")
        call = min(list(self._in_flight.items()), key=lambda each: each[1].items[0].index)[0]
        return call.describe_wait()
