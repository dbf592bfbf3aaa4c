"""Meeting with no message for each rank, when the parties are the ranks of one large mesh.

The coordinator calls the whole mesh, and each rank answers once its party has arrived. The relays
merge those answers. The next such call releases them, and asks about the next epoch.

This serves only while all goes well. Whatever else happens, the coordinator *dissolves* it, and the
parties go on to call it one by one, under `EpochBarrier`'s rules. It begins again when they pass.
- A party goes by itself well before its deadline, so that the coordinator can say who is missing.
- One whose answer has been counted has arrived, and gets that round's outcome by either way.
"""

import math
import weakref
from collections import deque
from collections.abc import Collection, Hashable
from typing import Any

import anyio

from meshcore import ActorMesh, UsageError, current_actor
from meshcore._base.deadline import Deadline
from meshcore._base.loop import Notifier
from meshcore._base.waits import Waiting
from meshcore._lowlevel import (
    Cell,
    MeshInfo,
    RollCall,
    StartedCall,
    current_cell,
    current_exit_reason,
)
from meshcore.sync._epoch_barrier import EpochBarrier, Round

FEWEST_PARTIES = 65
_REMEMBERED = 32
_INVITERS = 8  # ranks that tell the coordinator of their mesh, since any one may be late
_TO_BEGIN = 1.0  # how long a party waits for a roll call that it expects
_LEAST_MARGIN, _MARGIN = 1.0, 0.25  # before its deadline: in seconds, and as a share of the timeout


class Party:
    """One actor's end, for one barrier."""

    def __init__(self) -> None:
        self.expects_roll_call = True
        self.counted_in: int | None = None  # the epoch, during a wait
        self._is_new = True
        self._calls = 0  # how many roll calls are under way
        self._is_waiting = self._has_passed = False
        self._changed = Notifier()

    @classmethod
    def of(
        cls, coordinator: ActorMesh[Any], parties: int, rank: int, timeout: float
    ) -> "Party | None":
        """If the caller is that rank of a mesh of that size, and is not waiting already."""
        if parties < FEWEST_PARTIES or timeout <= _LEAST_MARGIN:
            return None
        try:
            actor = current_actor()
        except UsageError:
            return None
        if (actor.rank, len(actor.mesh)) != (rank, parties):
            return None
        party = _party_for(MeshInfo(coordinator).key())
        return None if party._is_waiting else party

    @property
    def is_idle(self) -> bool:
        return not (self._calls or self._is_waiting)

    async def wait(self, coordinator: ActorMesh[Any], rank: int, deadline: Deadline) -> int | None:
        """The epoch, or `None` if it has to ask the coordinator."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        mesh, self._awaited = current_actor().mesh, MeshInfo(coordinator).awaited([0])
        if self._is_new and not self._calls and rank % -(-len(mesh) // _INVITERS) == 0:
            StartedCall(coordinator, "invite", mesh)
        self._is_new, self._is_waiting, self._has_passed, self.counted_in = False, True, False, None
        self._changed.notify()
        margin = max(_LEAST_MARGIN, deadline.timeout * _MARGIN)
        try:
            with anyio.move_on_after(deadline.timeout - margin if margin < math.inf else None):
                with anyio.move_on_after(_TO_BEGIN):
                    while self.expects_roll_call and not self._calls:
                        await self._changed.wait()
                while self._calls and not self._has_passed:
                    await self._changed.wait()
        except anyio.get_cancelled_exc_class():
            if not (self._has_passed or current_exit_reason()):  # of which the roll call tells
                StartedCall(coordinator, "give_up", rank, self.counted_in)
            raise
        finally:
            self._is_waiting = False
            self.expects_roll_call &= self._has_passed
        return self.counted_in if self._has_passed else None

    async def attend(self) -> None:
        self._calls += 1
        self._changed.notify()
        try:
            await anyio.sleep_forever()
        finally:
            self._calls -= 1
            self.expects_roll_call = False
            self._changed.notify()

    async def answer(self, epoch: int) -> None:
        """It has passed the epoch before, if it was counted in that."""
        if self._is_waiting and self.counted_in == epoch - 1:
            self._has_passed = True
            self._changed.notify()
        while not self._is_waiting or self.counted_in is not None:
            await self._changed.wait()
        self.counted_in = epoch

    def _describe_wait(self) -> Waiting:
        return Waiting("waits at a barrier for the other ranks", self._awaited)


_parties = weakref.WeakKeyDictionary[Cell, dict[Hashable, Party]]()


def _party_for(barrier: Hashable) -> Party:
    """Nothing says when a barrier has ended, so the idle ones of long ago are forgotten."""
    parties = _parties.setdefault(current_cell(), {})
    party = parties[barrier] = parties.pop(barrier, Party())
    for old in list(parties)[:-_REMEMBERED]:
        if parties[old].is_idle:
            del parties[old]
    return party


async def _attend(barrier: Hashable) -> None:
    await _party_for(barrier).attend()


async def _answer(barrier: Hashable, epoch: int) -> bool:
    await _party_for(barrier).answer(epoch)
    return True


class Roll:
    """The coordinator's end."""

    def __init__(self, epoch_barrier: EpochBarrier) -> None:
        self.mesh: ActorMesh[Any] | None = None
        self._barrier = epoch_barrier
        self._key = MeshInfo(current_actor().mesh).key()
        self._nursery = current_actor().nursery
        self._attendance: RollCall | None = None  # it lasts, so it tells of any party's end (G6)
        self._scope = anyio.CancelScope()
        self._answers: RollCall | None = None  # about this epoch
        self._rounds = deque[tuple[int, Round, Collection[int]]](maxlen=2)  # and who was counted

    def begin(self) -> bool:
        """If it can. It says whether one is under way."""
        if self._attendance is None and self.mesh is not None and self._barrier.is_clear:
            self._attendance = RollCall(self.mesh, _attend, self._key)
            self._scope = anyio.CancelScope()
            self._nursery.start_soon(self._run, self.mesh, self._attendance, self._scope)
        return self._attendance is not None

    def round_of(self, rank: int, epoch: int | None) -> Round | None:
        """That of the epoch, if the rank's answer was counted in it."""
        return next((it for at, it, ranks in self._rounds if at == epoch and rank in ranks), None)

    def dissolve(self) -> None:
        if (attendance := self._attendance) is not None:
            self._attendance = None
            self._scope.cancel()
            gone = {rank: str(error) for rank, error in attendance.errors.items()}
            self._barrier.adopt(attendance.callers(), gone)
            answers, self._answers = self._answers, None
            if answers is not None and self._barrier.is_clear:
                self._let_in({rank for rank, it in enumerate(answers.results) if it is True})

    def _let_in(self, ranks: Collection[int]) -> Round:
        epoch = self._barrier.epoch
        self._rounds.append((epoch, round := self._barrier.let_in(ranks), ranks))
        return round

    async def _run(
        self, mesh: ActorMesh[Any], attendance: RollCall, scope: anyio.CancelScope
    ) -> None:
        def dissolve() -> None:
            if self._attendance is attendance:
                self.dissolve()

        async def watch() -> None:
            await attendance.wait_until_over()
            dissolve()

        try:
            with scope:
                async with anyio.create_task_group() as group:
                    group.start_soon(watch)
                    while await self._call(mesh, attendance):
                        pass
                    dissolve()
        finally:
            attendance.abandon()

    async def _call(self, mesh: ActorMesh[Any], attendance: RollCall) -> bool:
        """Whether an epoch has passed."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        epoch = self._barrier.epoch
        call = self._answers = RollCall(mesh, _answer, self._key, epoch)
        try:
            await call.wait_until_over()
        finally:
            call.abandon()
        await anyio.lowlevel.checkpoint_if_cancelled()
        if call.errors or attendance.errors or not self._barrier.is_clear:
            return False
        self._answers, round = None, self._let_in(range(len(mesh)))
        await round.decided.wait()
        return round.outcome == epoch
