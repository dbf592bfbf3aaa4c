"""One rank's life in a shuffle: entering, finishing and leaving.

    ADDRESS, and an empty BATCH  entering: that batch takes the path that the others will
    BATCH ...  <-->  STORED      inserting
    TABLES                       with a new kind of key; and in `finish`, if it inserted any table
    COUNT                        `finish`, to each rank
    DONE                         once it has stored as many as each rank counted

A rank has finished when all are done. By then nothing is in flight, and every spill has succeeded.
"""

import contextlib
from typing import TYPE_CHECKING

import anyio

from meshcore._base.deadline import Deadline
from meshcore._base.errors import barrier_timeout, lone, summarize
from meshcore._base.loop import start_protected
from meshcore._base.owner_scope import OwnerScope
from meshcore._lowlevel import InboundPayload, current_exit_reason
from meshcore.shuffle._faults import Fault, ShuffleBroken
from meshcore.shuffle._files import lack_of_descriptors
from meshcore.shuffle._outbox import Outbox
from meshcore.shuffle._rank_group import ControlMessage, RankGroup
from meshcore.shuffle._receiver import Receiver
from meshcore.shuffle._snapshots import Snapshots
from meshcore.shuffle._store import Store
from meshcore.shuffle._waits import Ranks, Waits

if TYPE_CHECKING:
    from meshcore.shuffle._tables.survey import Survey

_SLOW = 1.0  # after this long, entering may be held up by something on our side
_LATE = 0.5  # past a deadline by this much, it is this rank's own loop that was stuck


class Member:
    def __init__(
        self, rank_group: RankGroup, folder: str | None, block: "OwnerScope[Member]"
    ) -> None:
        self.rank_group = rank_group
        limit = rank_group.address.memory_limit
        self.step = int(min(max(limit / 32, 1 << 20), 8 << 20))  # bytes to work on at a time
        self.store = Store(limit, folder)
        self.receiver = Receiver(rank_group, self.store, self.step)
        self.snapshots = Snapshots(max(limit / 2, 2 * self.step), folder, rank_group.inbox.copier)
        self.survey: Survey | None = None  # of the tables that it has yet to report
        self.waits = Waits(rank_group)
        self.outboxes: dict[int, Outbox] = {}
        self.is_finishing = False
        self._block = block
        self._counted: set[int] = set()
        self._has_entered = self._has_left = False
        rank_group.on_message, rank_group.on_fault = self._on_message, self._on_fault

    async def serve(self, deadline: Deadline) -> None:
        rank_group = self.rank_group
        with contextlib.closing(rank_group.inbox), contextlib.closing(self.store):
            async with anyio.create_task_group() as group:
                with rank_group.attending(group):
                    start_protected(group, self.receiver.run)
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
        rank_group = self.rank_group
        if self._has_left:
            return
        self._has_left = True
        self.waits.refusal = f"the block of shuffle {rank_group.name!r} has ended"
        rank_group.changed.notify()
        if rank_group.rank in rank_group.done:
            return
        if error is not None:
            rank_group.blame(rank_group.rank, f"raised {summarize(lone(error))}", lone(error))
        elif was_cancelled and (exit_reason := current_exit_reason()):
            rank_group.mourn(rank_group.rank, exit_reason)
        else:
            rank_group.blame(
                rank_group.rank, "was cancelled" if was_cancelled else "left before finish()"
            )

    async def finish(self) -> None:
        rank_group, waits = self.rank_group, self.waits
        self.is_finishing = True
        await waits.until_none("its own inserts", lambda: [rank_group.rank] * bool(waits.inserts))
        await self._report_tables()
        for rank, outbox in self.outboxes.items():
            await outbox.flush()
            if rank not in self._counted:
                self._counted.add(rank)
                rank_group.tell(rank, ControlMessage.COUNT, outbox.batches_sent)
        await waits.until_none("finish()", self._unfinished)

    async def _report_tables(self) -> None:
        if self.survey is None:
            return
        payload = self.rank_group.inbox.pack(self.survey.report(), what := "a table's schema")
        if payload.parts:
            await self.rank_group.inbox.stage([payload], what)
            self.waits.check()
        if self.survey is not None:  # or another task was quicker
            self.survey = None
            for outbox in self.outboxes.values():
                outbox.send_news(payload)

    async def _enter(self, deadline: Deadline) -> None:
        rank_group, everyone = self.rank_group, range(self.rank_group.size)
        with anyio.CancelScope(deadline=deadline.at):
            await self._wait_to_connect("open_shuffle()", self._absent, deadline)
            self._check_settings()
            # Not all ranks begin with the same one. Its own is last, so that once it is done the
            # others have had its counts.
            for rank in [*everyone[rank_group.rank + 1 :], *everyone[: rank_group.rank + 1]]:
                self.outboxes[rank] = Outbox(rank_group, self.waits, rank)
                self.outboxes[rank].send_probe()
            return await self._wait_to_connect("a connection", self._unconnected, deadline)
        self._check_descriptors()
        rank_group.fail(self._timed_out(deadline))
        self.waits.check()

    async def _wait_to_connect(self, what: str, ranks: Ranks, deadline: Deadline) -> None:
        """A rank with no descriptors may reach nobody, so it has to say so before they time out."""
        while self.rank_group.inbox.platform.is_real:
            with anyio.move_on_after(min(_SLOW, max(deadline.timeout / 2, 0.01))):
                return await self.waits.until_none(what, ranks)
            self._check_descriptors()
        await self.waits.until_none(what, ranks)

    def _check_descriptors(self) -> None:
        if error := lack_of_descriptors():
            why = f"cannot connect to the other ranks: {error.strerror}"
            self.rank_group.blame(self.rank_group.rank, why, error)

    def _absent(self) -> list[int]:
        rank_group = self.rank_group
        if len(rank_group.addresses) == rank_group.size:
            return []
        return [rank for rank in range(rank_group.size) if rank not in rank_group.addresses]

    def _unconnected(self) -> list[int]:
        """A rank that is stuck keeps others from sending their first batch, not from storing."""
        deaf = [rank for rank, outbox in self.outboxes.items() if outbox.in_flight]
        return sorted(deaf or (rank for rank in self.outboxes if not self.receiver.stored[rank]))

    def _unfinished(self) -> list[int]:
        rank_group = self.rank_group
        if len(rank_group.done) == rank_group.size:
            return []
        awaited = (
            self.receiver.counts if len(self.receiver.counts) < rank_group.size else rank_group.done
        )
        return [rank for rank in range(rank_group.size) if rank not in awaited]

    def _timed_out(self, deadline: Deadline) -> Fault:
        rank_group, was_stuck = self.rank_group, anyio.current_time() > deadline.at + _LATE
        absent = [] if was_stuck else self._absent()
        missing = absent or ([] if was_stuck else self._unconnected()) or [rank_group.rank]
        what = f"shuffle {rank_group.name!r}"
        text = str(barrier_timeout(what, rank_group.size, missing, deadline.timeout))
        text += "" if absent else " (came, but did not get connected; is its process busy?)"
        return Fault(missing[0], text, missing=missing)

    def _check_settings(self) -> None:
        rank_group, first = self.rank_group, self.rank_group.addresses[0].partitions
        for rank, address in sorted(rank_group.addresses.items()):
            if address.partitions != first:
                rank_group.blame(
                    rank, f"has partitions={address.partitions}, and rank 0 has {first}"
                )
        try:
            if self.store.folder is not None:
                self.store.open_file()
        except OSError as error:
            why = f"cannot spill to {self.store.folder!r}: {error.strerror}"
            rank_group.blame(rank_group.rank, why, error)
        self.waits.check()

    def _on_message(self, rank: int, kind: ControlMessage, inbound: InboundPayload) -> None:
        if kind in (ControlMessage.BATCH, ControlMessage.TABLES):
            self.receiver.take(rank, kind, inbound)
        elif kind is ControlMessage.COUNT:
            self.receiver.count(rank, self.rank_group.inbox.open(inbound, "a count"))
        else:
            self.outboxes[rank].in_flight -= self.rank_group.inbox.open(inbound, "a weight")
            self.rank_group.changed.notify()

    def _on_fault(self, fault: Fault) -> None:
        if self._has_entered:
            self.waits.see_that_it_is_told()
        elif not self._has_left:
            self._block.fail(fault.to_error())
