"""The epoch barrier."""

import contextlib
from collections.abc import AsyncIterator, Callable, Hashable
from typing import Any

import anyio
import attrs
import msgspec

from meshcore import ActorMesh, Node, ProcMesh, blocking, current_actor, endpoint
from meshcore._base.blocking import Block, Handle, LoopToken, loop_of
from meshcore._base.config import as_whole, check_number
from meshcore._base.deadline import Deadline
from meshcore._base.errors import InvalidType
from meshcore._lowlevel import MeshInfo, current_caller, loop_for
from meshcore.sync._coordinator import MAX_PARTIES, Coordinator, check_place, meet, open_coordinator
from meshcore.sync._epoch_barrier import Abort, EpochBarrier, call_users
from meshcore.sync._roll_call import Party, Roll


class Late(msgspec.Struct, frozen=True):
    """From a party that has waited for a roll call first."""

    mesh: Hashable
    waited: float
    counted_in: int | None


class BarrierCoordinator(Coordinator):
    @endpoint
    async def set_up(self, action: Callable[[int], object] | None, parties: int) -> None:
        self._epoch_barrier = EpochBarrier(
            parties, None if action is None else lambda epoch, _: call_users(action, epoch)
        )
        self._roll = Roll(self._epoch_barrier)
        self._mixed_epoch = -1  # the latest whose parties were not all the ranks of one mesh

    @endpoint(concurrent=True)
    async def wait(self, rank: int, timeout: float, late: Late | None) -> tuple[int, bool] | Abort:
        """With the epoch, it says whether the next will be by roll call."""
        epoch_barrier, roll = self.epoch_barrier, self._roll
        deadline = Deadline(timeout, anyio.current_time() + timeout - (late.waited if late else 0))
        counted_in = late.counted_in if late else None
        if not roll.round_of(rank, counted_in):
            roll.dissolve()
        if round := roll.round_of(rank, counted_in):
            outcome = await epoch_barrier.wait_for(round, rank, deadline)
        else:
            if too_late := await epoch_barrier.outlast_predecessor(rank, deadline):
                return too_late
            if not (late and roll.mesh and late.mesh == MeshInfo(roll.mesh).key()):
                self._mixed_epoch = epoch_barrier.epoch
            outcome = await epoch_barrier.wait(rank, deadline)
        if isinstance(outcome, Abort):
            return outcome
        return outcome, outcome != self._mixed_epoch and roll.begin()

    @endpoint(concurrent=True)
    async def invite(self, mesh: ActorMesh[Any]) -> None:
        if self._epoch_barrier is not None and self._roll.mesh is None:
            self._roll.mesh = mesh
            if not self._epoch_barrier.epoch:
                self._roll.begin()

    @endpoint(concurrent=True)
    async def give_up(self, rank: int, counted_in: int | None) -> None:
        """A party's wait for the roll call has been cancelled."""
        epoch_barrier, round = self.epoch_barrier, self._roll.round_of(rank, counted_in)
        if round is None or round.outcome is None:
            self._roll.dissolve()
            round = self._roll.round_of(rank, counted_in)
        if round is None or round.outcome is None:
            epoch_barrier.give_up(rank, current_caller())


@attrs.frozen
class Barrier(Handle["blocking.Barrier"]):
    """A handle on a barrier for `parties` ranks. It can be pickled."""

    parties: int
    _coordinator: ActorMesh[Any] = attrs.field(repr=False)

    @property
    def _loop(self) -> LoopToken:
        return loop_of(self._coordinator)

    async def wait(self, rank: int, timeout: float | None = 60) -> int:
        """Wait for every rank, and then for the action. Gives the epoch, counted from 0.

        Cancelling it breaks the epoch for the others. Each rank hears of a broken epoch once, at
        its next wait if it had not arrived, and the wait after that is for a fresh one.

        Raises:
            BarrierTimeout: Some rank's deadline has passed. `missing` has the absent ranks (G5).
            BarrierBroken: The action raised, or a party died, stopped or was cancelled (G6).
            UsageError: There is no such rank, or it is waiting already.
        """
        rank = as_whole("rank", rank, 0, self.parties - 1)
        coordinator, deadline, late = self._coordinator, Deadline.after(timeout), None
        if party := Party.of(coordinator, self.parties, rank, deadline.timeout):
            began = anyio.current_time()
            if (passed := await party.wait(coordinator, rank, deadline)) is not None:
                return passed
            mesh = MeshInfo(current_actor().mesh).key()
            late = Late(mesh, anyio.current_time() - began, party.counted_in)
        epoch, is_next_by_roll_call = await meet(coordinator, rank, deadline, late)
        if party:
            party.expects_roll_call = is_next_by_roll_call
        return int(epoch)


def open_barrier(
    parties: int,
    action: Callable[[int], object] | None = None,
    *,
    proc: "ProcMesh | blocking.ProcMesh | None" = None,
    node: "Node | blocking.Node | None" = None,
) -> Block[Barrier, "blocking.Barrier"]:
    """A barrier that can be used again and again, for the length of a block.

    Args:
        parties: How many ranks meet at it.
        action: Called with the epoch once all have arrived, before any is released. A plain
            function runs on a thread.
        proc: A process for its coordinator, which otherwise runs in this one.
        node: The default is that of the enclosing block or actor.
    """
    check_number("parties", parties, 1, MAX_PARTIES, whole=True)
    if action is not None and not callable(action):
        raise InvalidType(f"action must be a function of the epoch, not {action!r}")
    place = check_place(proc, node)

    @contextlib.asynccontextmanager
    async def opened() -> AsyncIterator[Barrier]:
        async with open_coordinator(
            BarrierCoordinator, "open_barrier()", place, action, parties
        ) as coordinator:
            yield Barrier(parties, coordinator)

    return Block(opened(), loop_for(place))
