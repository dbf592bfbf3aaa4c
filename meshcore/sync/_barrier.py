"""The epoch barrier."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs

from meshcore import ActorMesh, Node, ProcMesh, blocking, endpoint
from meshcore._base.blocking import Block, Handle, LoopToken, loop_of
from meshcore._base.config import as_whole, check_number
from meshcore._base.deadline import Deadline
from meshcore._base.errors import InvalidType
from meshcore._lowlevel import loop_for
from meshcore.sync._coordinator import MAX_PARTIES, Coordinator, check_place, meet, open_coordinator
from meshcore.sync._epoch_barrier import Abort, EpochBarrier, call_users


class BarrierCoordinator(Coordinator):
    @endpoint
    async def set_up(self, action: Callable[[int], object] | None, parties: int) -> None:
        self._epoch_barrier = EpochBarrier(
            parties, None if action is None else lambda epoch, _: call_users(action, epoch)
        )

    @endpoint(concurrent=True)
    async def wait(self, rank: int, timeout: float) -> int | Abort:
        epoch_barrier, deadline = self.epoch_barrier, Deadline.after(timeout)
        too_late = await epoch_barrier.outlast_predecessor(rank, deadline)
        return too_late or await epoch_barrier.wait(rank, deadline)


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
        return int(await meet(self._coordinator, rank, timeout))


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
