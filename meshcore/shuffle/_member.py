"""One rank's life in a shuffle: entering, sending, finishing and leaving.

    SEAT, and an empty BATCH     entering: that batch takes the path that the others will
    BATCH ...  <-->  STORED      inserting
    COUNT                        `finish`, to each rank
    DONE                         once it has stored as many as each rank counted

A rank has finished when all are done. By then nothing is in flight, and every spill has succeeded.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import anyio

from meshcore import UsageError
from meshcore._lowlevel import (
    Block,
    Deadline,
    Sealed,
    barrier_timeout,
    lone,
    start_protected,
    summarize,
)
from meshcore.shuffle._circle import Circle, Word
from meshcore.shuffle._faults import Fault, ShuffleBroken
from meshcore.shuffle._intake import Intake
from meshcore.shuffle._outbox import WINDOW, Batch, Outbox
from meshcore.shuffle._records import Record
from meshcore.shuffle._store import Store

_BURST = 0.001  # how long a run of inserts may keep the loop, which has to take in batches too
_PROBE = 64 << 10

_Wait = tuple[str, Callable[[], Iterable[int]]]  # what for, and from which ranks


class _Inserting:
    """Goes round each insert. It is written out, since `contextmanager` would double their cost."""

    def __init__(self, member: "Member") -> None:
        self.count = 0
        self._member = member

    def __enter__(self) -> None:
        self._member.check_usable()
        if self._member.is_finishing:
            raise UsageError("nothing can be inserted after finish()")
        self.count += 1

    def __exit__(self, *exc_info: object) -> None:
        self.count -= 1
        self._member.see_that_it_is_told()
        if self._member.is_finishing:
            self._member.circle.changed.notify()


class Member:
    def __init__(self, circle: Circle, folder: str | None, block: "Block[Member]") -> None:
        self.circle = circle
        self.store = Store(circle.seat.memory_limit, folder)
        self.intake = Intake(circle, self.store)
        self.inserting = _Inserting(self)
        self.body = anyio.CancelScope()
        self.is_finishing = False
        self.is_torn = False  # part of a table was inserted
        self.bytes_sent = 0
        self._block = block
        self._outboxes: dict[int, Outbox] = {}
        self._counted: set[int] = set()
        self._has_entered = self._has_left = self._is_told = False
        self._burst_ends = 0.0
        self._waits: list[_Wait] = []
        self._waited = self._waiting_since = 0.0
        circle.on_word, circle.on_fault = self._on_word, self._on_fault

    @property
    def seconds_waiting(self) -> float:
        return self._waited + (anyio.current_time() - self._waiting_since if self._waits else 0)

    async def serve(self, deadline: Deadline) -> None:
        circle = self.circle
        with contextlib.closing(circle.tray), contextlib.closing(self.store):
            async with anyio.create_task_group() as group:
                with circle.attending(group):
                    start_protected(group, self.intake.run)
                    with self._block.gently(), contextlib.suppress(ShuffleBroken):
                        await self._enter(deadline)
                        self._has_entered = True
                        await self._block.serve(self)
                    self.leave(anyio.get_cancelled_exc_class())
                group.cancel_scope.cancel()

    def leave(self, error: BaseException | type[BaseException] | None) -> None:
        """Tell the others, unless the shuffle is finished or they have been told."""
        if not self._has_left:
            self._has_left, circle = True, self.circle
            if isinstance(error, Exception):
                circle.blame(circle.rank, f"raised {summarize(lone(error))}", lone(error))
            else:
                circle.blame(circle.rank, "was cancelled" if error else "left before finish()")
            circle.changed.notify()

    def see_that_it_is_told(self) -> None:
        """Cancel the body of a broken shuffle, unless one of its methods will raise or has (G6)."""
        if self.circle.fault and not (self._is_told or self._waits or self.inserting.count):
            self.body.cancel()

    def is_own_error(self, error: BaseException) -> bool:
        fault = self.circle.fault
        return isinstance(error, ShuffleBroken) and fault is not None and str(error) == fault.text

    def check_usable(self) -> None:
        self.circle.tray.exchange.check_usable()
        if self._has_left:
            raise UsageError(f"the block of shuffle {self.circle.name!r} has ended")
        if self.circle.fault is not None:
            self._is_told = True
            raise self.circle.fault.to_error()
        if self.is_torn:
            raise UsageError("an insert_table() was cut short, so this shuffle lacks some rows")

    async def take_a_breath(self, *, can_cancel: bool = True) -> None:
        """A checkpoint for each small chunk would take longer than the chunk."""
        if can_cancel:
            await anyio.lowlevel.checkpoint_if_cancelled()
        if anyio.current_time() > self._burst_ends:
            await anyio.lowlevel.cancel_shielded_checkpoint()
            self._burst_ends = anyio.current_time() + _BURST
            self.check_usable()

    async def send(self, partition: int, record: Record) -> None:
        outbox = self._outboxes[partition % self.circle.size]
        if not outbox.fits(record):
            await self._flush(outbox)
        if outbox.fits(record):
            outbox.add(partition, record)
        else:
            await self._send_long(outbox, partition, record)
        self.bytes_sent += len(record.payload)

    async def send_from_gpu(self, partition: int, chunk: Any) -> None:
        outbox, size = self._outboxes[partition % self.circle.size], chunk.nbytes
        weight = min(WINDOW, -(-size // outbox.batch_size))
        await self._flush(outbox)
        parcel = outbox.pack(
            Batch(outbox.new_lot(), size, [(partition, 0, 0)], size, 0, chunk, weight)
        )
        await self.circle.tray.stage(parcel, "a chunk")
        await self._wait_for_room(outbox)
        outbox.send(parcel, weight)
        self.bytes_sent += size

    async def finish(self) -> None:
        circle = self.circle
        self.check_usable()
        await anyio.lowlevel.checkpoint()
        self.is_finishing = True
        await self._wait("its own inserts", lambda: [circle.rank] * self.inserting.count)
        for rank, outbox in self._outboxes.items():
            await self._flush(outbox)
            if rank not in self._counted:
                self._counted.add(rank)
                circle.tell(rank, Word.COUNT, outbox.batches_sent)
        await self._wait("finish()", self._unfinished)

    async def wait_until_finished(self) -> None:
        self.check_usable()
        if len(self.circle.done) < self.circle.size:
            if len(self._counted) < self.circle.size:
                raise UsageError("extract() comes after finish()")
            await self._wait("finish()", self._unfinished)
        await self.take_a_breath()

    def describe_wait(self) -> str | None:
        for what, ranks in self._waits:
            shown = ", ".join(map(str, list(ranks())[:8]))
            return f"waits in shuffle {self.circle.name!r} for {what} at rank {shown}"
        return None

    async def _enter(self, deadline: Deadline) -> None:
        circle, everyone = self.circle, range(self.circle.size)

        def absent() -> list[int]:
            return (
                []
                if len(circle.seats) == circle.size
                else [r for r in everyone if r not in circle.seats]
            )

        def unconnected() -> list[int]:
            return [r for r in everyone if self._outboxes[r].in_flight or not self.intake.stored[r]]

        with anyio.CancelScope(deadline=deadline.at):
            await self._wait("open_shuffle()", absent)
            self._check_settings()
            for rank in [*everyone[circle.rank :], *everyone[: circle.rank]]:
                outbox = self._outboxes[rank] = Outbox(circle, rank)
                probe = outbox.join([bytes(_PROBE)]) if circle.tray.bulk == "ucx" else b""
                outbox.send(outbox.pack(Batch(0, 0, (), 0, 0, probe)))
            return await self._wait("a connection", unconnected)
        missing = absent() or self._slow(unconnected())
        text = str(
            barrier_timeout(f"shuffle {circle.name!r}", circle.size, missing, deadline.timeout)
        )
        text += "" if absent() else " (came, but did not get connected; is its process busy?)"
        circle.fail(Fault(missing[0], text, missing=missing))
        self.check_usable()

    def _slow(self, unconnected: list[int]) -> list[int]:
        """A rank that is stuck keeps others from sending their first batch, not from storing."""
        deaf = [rank for rank in unconnected if self._outboxes[rank].in_flight]
        return deaf or unconnected or [self.circle.rank]

    def _check_settings(self) -> None:
        circle, first = self.circle, self.circle.seats[0].partitions
        for rank, seat in sorted(circle.seats.items()):
            if seat.partitions != first:
                circle.blame(rank, f"has partitions={seat.partitions}, and rank 0 has {first}")
        try:
            if self.store.folder is not None:
                self.store.open_file()
        except OSError as error:
            circle.blame(
                circle.rank, f"cannot spill to {self.store.folder!r}: {error.strerror}", error
            )
        self.check_usable()

    async def _send_long(self, outbox: Outbox, partition: int, record: Record) -> None:
        lot, head, payload = outbox.new_lot(), record.head(0), memoryview(record.payload)
        size, step = len(head) + len(payload), outbox.batch_size
        for at in range(0, max(len(payload), 1), step):
            await self._wait_for_room(outbox)
            data = outbox.join([b"" if at else head, payload[at : at + step]])
            start = at and at + len(head)
            outbox.send(
                outbox.pack(Batch(lot, size, [(partition, 0, size)], len(payload), start, data))
            )

    async def _flush(self, outbox: Outbox) -> None:
        if outbox.size:
            await self._wait_for_room(outbox)
        if outbox.size:
            outbox.flush()

    async def _wait_for_room(self, outbox: Outbox) -> None:
        await self._wait("room", lambda: () if outbox.has_room() else (outbox.rank,))

    def _unfinished(self) -> list[int]:
        circle = self.circle
        if len(circle.done) == circle.size:
            return []
        awaited = self.intake.counts if len(self.intake.counts) < circle.size else circle.done
        return [rank for rank in range(circle.size) if rank not in awaited]

    async def _wait(self, what: str, ranks: Callable[[], Iterable[int]]) -> None:
        """Until there are no such `ranks`."""
        self.check_usable()
        if not ranks():
            return
        if not self._waits:
            self._waiting_since = anyio.current_time()
        self._waits.append(wait := (what, ranks))
        try:
            while ranks():
                await self.circle.changed.wait()
                self.check_usable()
        finally:
            self._waits.remove(wait)
            if not self._waits:
                self._waited += anyio.current_time() - self._waiting_since
            self.see_that_it_is_told()

    def _on_word(self, rank: int, word: Word, sealed: Sealed) -> None:
        if word is Word.BATCH:
            self.intake.take(rank, sealed)
        elif word is Word.COUNT:
            self.intake.count(rank, self.circle.tray.open(sealed, "a count"))
        else:
            self._outboxes[rank].in_flight -= self.circle.tray.open(sealed, "a weight")
            self.circle.changed.notify()

    def _on_fault(self, fault: Fault) -> None:
        if self._has_entered:
            self.see_that_it_is_told()
        elif not self._has_left:
            self._block.fail(fault.to_error())
