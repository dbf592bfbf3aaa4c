"""One rank's life in a shuffle: entering, finishing and leaving.

    SEAT, and an empty BATCH     entering: that batch takes the path that the others will
    BATCH ...  <-->  STORED      inserting
    COUNT                        `finish`, to each rank
    DONE                         once it has stored as many as each rank counted

A rank has finished when all are done. By then nothing is in flight, and every spill has succeeded.
"""

import contextlib

import anyio

from meshcore._lowlevel import (
    Block,
    Deadline,
    barrier_timeout,
    current_actors_fate,
    lone,
    start_protected,
    summarize,
)
from meshcore._lowlevel.dataflow import Sealed
from meshcore.shuffle._circle import Circle, Word
from meshcore.shuffle._faults import Fault, ShuffleBroken
from meshcore.shuffle._intake import Intake
from meshcore.shuffle._outbox import Outbox
from meshcore.shuffle._store import Store
from meshcore.shuffle._waits import Waits

_LATE = 0.5  # past a deadline by this much, it is this rank's own loop that was stuck


class Member:
    def __init__(self, circle: Circle, folder: str | None, block: "Block[Member]") -> None:
        self.circle = circle
        self.store = Store(circle.seat.memory_limit, folder)
        self.intake = Intake(circle, self.store)
        self.waits = Waits(circle)
        self.outboxes: dict[int, Outbox] = {}
        self.is_finishing = False
        self._block = block
        self._counted: set[int] = set()
        self._has_entered = self._has_left = False
        circle.on_word, circle.on_fault = self._on_word, self._on_fault

    async def serve(self, deadline: Deadline) -> None:
        circle = self.circle
        with contextlib.closing(circle.tray), contextlib.closing(self.store):
            async with anyio.create_task_group() as group:
                with circle.attending(group):
                    start_protected(group, self.intake.run)
                    try:
                        with self._block.gently(), contextlib.suppress(ShuffleBroken):
                            await self._enter(deadline)
                            self._has_entered = True
                            await self._block.serve(self)
                    except Exception as error:
                        self.leave(error)
                        raise
                    self.leave(None, was_cancelled=True)
                group.cancel_scope.cancel()

    def leave(self, error: Exception | None, *, was_cancelled: bool = False) -> None:
        """Tell the others, unless they have been told or need no more of this rank."""
        circle = self.circle
        if self._has_left:
            return
        self._has_left = True
        self.waits.refusal = f"the block of shuffle {circle.name!r} has ended"
        circle.changed.notify()
        if circle.rank in circle.done:
            return
        if error is not None:
            circle.blame(circle.rank, f"raised {summarize(lone(error))}", lone(error))
        elif was_cancelled and (fate := current_actors_fate()):
            circle.mourn(circle.rank, fate)
        else:
            circle.blame(circle.rank, "was cancelled" if was_cancelled else "left before finish()")

    async def finish(self) -> None:
        circle, waits = self.circle, self.waits
        self.is_finishing = True
        await waits.until_none("its own inserts", lambda: [circle.rank] * bool(waits.inserts))
        for rank, outbox in self.outboxes.items():
            await outbox.flush()
            if rank not in self._counted:
                self._counted.add(rank)
                circle.tell(rank, Word.COUNT, outbox.batches_sent)
        await waits.until_none("finish()", self._unfinished)

    async def _enter(self, deadline: Deadline) -> None:
        circle, everyone = self.circle, range(self.circle.size)
        with anyio.CancelScope(deadline=deadline.at):
            await self.waits.until_none("open_shuffle()", self._absent)
            self._check_settings()
            # Not all ranks begin with the same one. Its own is last, so that once it is done the
            # others have had its counts.
            for rank in [*everyone[circle.rank + 1 :], *everyone[: circle.rank + 1]]:
                self.outboxes[rank] = Outbox(circle, self.waits, rank)
                self.outboxes[rank].send_probe()
            return await self.waits.until_none("a connection", self._unconnected)
        circle.fail(self._timed_out(deadline))
        self.waits.check()

    def _absent(self) -> list[int]:
        circle = self.circle
        if len(circle.seats) == circle.size:
            return []
        return [rank for rank in range(circle.size) if rank not in circle.seats]

    def _unconnected(self) -> list[int]:
        """A rank that is stuck keeps others from sending their first batch, not from storing."""
        deaf = [rank for rank, outbox in self.outboxes.items() if outbox.in_flight]
        return sorted(deaf or (rank for rank in self.outboxes if not self.intake.stored[rank]))

    def _unfinished(self) -> list[int]:
        circle = self.circle
        if len(circle.done) == circle.size:
            return []
        awaited = self.intake.counts if len(self.intake.counts) < circle.size else circle.done
        return [rank for rank in range(circle.size) if rank not in awaited]

    def _timed_out(self, deadline: Deadline) -> Fault:
        circle, was_stuck = self.circle, anyio.current_time() > deadline.at + _LATE
        absent = [] if was_stuck else self._absent()
        missing = absent or ([] if was_stuck else self._unconnected()) or [circle.rank]
        what = f"shuffle {circle.name!r}"
        text = str(barrier_timeout(what, circle.size, missing, deadline.timeout))
        text += "" if absent else " (came, but did not get connected; is its process busy?)"
        return Fault(missing[0], text, missing=missing)

    def _check_settings(self) -> None:
        circle, first = self.circle, self.circle.seats[0].partitions
        for rank, seat in sorted(circle.seats.items()):
            if seat.partitions != first:
                circle.blame(rank, f"has partitions={seat.partitions}, and rank 0 has {first}")
        try:
            if self.store.folder is not None:
                self.store.open_file()
        except OSError as error:
            why = f"cannot spill to {self.store.folder!r}: {error.strerror}"
            circle.blame(circle.rank, why, error)
        self.waits.check()

    def _on_word(self, rank: int, word: Word, sealed: Sealed) -> None:
        if word is Word.BATCH:
            self.intake.take(rank, sealed)
        elif word is Word.COUNT:
            self.intake.count(rank, self.circle.tray.open(sealed, "a count"))
        else:
            self.outboxes[rank].in_flight -= self.circle.tray.open(sealed, "a weight")
            self.circle.changed.notify()

    def _on_fault(self, fault: Fault) -> None:
        if self._has_entered:
            self.waits.see_that_it_is_told()
        elif not self._has_left:
            self._block.fail(fault.to_error())
