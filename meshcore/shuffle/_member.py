"""One rank's life in a shuffle: entering, finishing and leaving.

    SEAT, and an empty BATCH     entering: that batch takes the path that the others will
    BATCH ...  <-->  STORED      inserting
    TABLES                       with a new kind of key; and in `finish`, if it inserted any table
    COUNT                        `finish`, to each rank
    DONE                         once it has stored as many as each rank counted

A rank has finished when all are done. By then nothing is in flight, and every spill has succeeded.
"""

import contextlib
from typing import TYPE_CHECKING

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
from meshcore.shuffle._files import lack_of_descriptors
from meshcore.shuffle._intake import Intake
from meshcore.shuffle._outbox import Outbox
from meshcore.shuffle._snapshots import Snapshots
from meshcore.shuffle._store import Store
from meshcore.shuffle._waits import Ranks, Waits

if TYPE_CHECKING:
    from meshcore.shuffle._tables.survey import Survey

_SLOW = 1.0  # after this long, entering may be held up by something on our side
_LATE = 0.5  # past a deadline by this much, it is this rank's own loop that was stuck


class Member:
    def __init__(self, circle: Circle, folder: str | None, block: "Block[Member]") -> None:
        self.circle = circle
        limit = circle.seat.memory_limit
        self.step = int(min(max(limit / 32, 1 << 20), 8 << 20))  # bytes to work on at a time
        self.store = Store(limit, folder)
        self.intake = Intake(circle, self.store, self.step)
        self.snapshots = Snapshots(max(limit / 2, 2 * self.step), folder, circle.tray.mover)
        self.survey: Survey | None = None  # of the tables that it has yet to report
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
        await self._report_tables()
        for rank, outbox in self.outboxes.items():
            await outbox.flush()
            if rank not in self._counted:
                self._counted.add(rank)
                circle.tell(rank, Word.COUNT, outbox.batches_sent)
        await waits.until_none("finish()", self._unfinished)

    async def _report_tables(self) -> None:
        if self.survey is None:
            return
        parcel = self.circle.tray.pack(self.survey.report(), what := "a table's schema")
        if parcel.parts:
            await self.circle.tray.stage(parcel, what)
            self.waits.check()
        if self.survey is not None:  # or another task was quicker
            self.survey = None
            for outbox in self.outboxes.values():
                outbox.send_news(parcel)

    async def _enter(self, deadline: Deadline) -> None:
        circle, everyone = self.circle, range(self.circle.size)
        with anyio.CancelScope(deadline=deadline.at):
            await self._wait_to_connect("open_shuffle()", self._absent, deadline)
            self._check_settings()
            # Not all ranks begin with the same one. Its own is last, so that once it is done the
            # others have had its counts.
            for rank in [*everyone[circle.rank + 1 :], *everyone[: circle.rank + 1]]:
                self.outboxes[rank] = Outbox(circle, self.waits, rank)
                self.outboxes[rank].send_probe()
            return await self._wait_to_connect("a connection", self._unconnected, deadline)
        self._check_descriptors()
        circle.fail(self._timed_out(deadline))
        self.waits.check()

    async def _wait_to_connect(self, what: str, ranks: Ranks, deadline: Deadline) -> None:
        """A rank with no descriptors may reach nobody, so it has to say so before they time out."""
        while self.circle.tray.exchange.post.seams.is_real:
            with anyio.move_on_after(min(_SLOW, max(deadline.timeout / 2, 0.01))):
                return await self.waits.until_none(what, ranks)
            self._check_descriptors()
        await self.waits.until_none(what, ranks)

    def _check_descriptors(self) -> None:
        if error := lack_of_descriptors():
            why = f"cannot connect to the other ranks: {error.strerror}"
            self.circle.blame(self.circle.rank, why, error)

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
        if word in (Word.BATCH, Word.TABLES):
            self.intake.take(rank, word, sealed)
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
