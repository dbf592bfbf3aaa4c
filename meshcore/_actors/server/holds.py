"""Keeping a rank that has dropped out of one call from meeting the others in the next.

Collectives pair up by their order alone. If one rank raises before an all-reduce, or never starts,
its next all-reduce would complete the one that the others are still in, and give a wrong sum.

So on a mesh that has torch's environment, a call to several ranks is *collective*. Where one's part
is cut short, that process is *held*, since its actors share their process groups. Until the caller
says that every part has ended, they start no serial handler and no collective call. If that takes
more than the grace, the others are taken to be waiting, and messages fail instead (G6).
"""

import anyio
import msgspec

from meshcore._actors.model.messages import CAST
from meshcore._actors.model.states import Retryability
from meshcore._actors.server.calls import ServerCall
from meshcore._actors.wire.association import Association
from meshcore._base.errors import DeadlockError
from meshcore._base.loop import Notifier, sleep_awake

_LEAST_PATIENCE = 1.0


class _Hold(msgspec.Struct):
    cause: str
    is_overdue: bool = False


class Holds:
    """Those of one node."""

    def __init__(self) -> None:
        self.current: dict[tuple[Association, int], _Hold] = {}  # by request
        self._lifted = Notifier()

    def add(self, call: ServerCall, who: str, how: str) -> None:
        """Before its outcome is sent, since that is what makes its caller lift the hold."""
        is_cut_short = call.request.is_collective and not (call.is_settled or call.has_returned)
        if is_cut_short and call.association.peer.down_reason is None:
            cause = f"{who} {how} an earlier call to {call.request.method}"
            self.current[call.association, call.request.id] = _Hold(cause)

    def lift(self, association: Association, id: int | None = None) -> None:
        """With no `id`, all of a caller that has died."""
        for key in [it for it in self.current if it[0] is association and id in (None, it[1])]:
            del self.current[key]
        self._lifted.notify()

    async def admit(self, call: ServerCall, who: str, grace: float) -> bool:
        """Whether it may start. If not, it has been settled."""
        if (error := await self._wait(grace)) is None:
            return True
        self.add(call, who, "never started")
        if call.request.mode is CAST:
            call.refuse(f"is held back, since {error}", Retryability.NOW)
        else:
            call.raise_(error, who)
        return False

    async def _wait(self, grace: float) -> DeadlockError | None:
        """Until there is none. If one stays, this gives the error for the waiting message."""

        async def lose_patience(hold: _Hold) -> None:
            await sleep_awake(patience, steps=5)
            hold.is_overdue = True
            self._lifted.notify()

        patience = max(grace, _LEAST_PATIENCE)
        while holds := self.current:
            key, hold = next(iter(holds.items()))
            if hold.is_overdue:
                return DeadlockError(
                    [
                        f"{hold.cause}, which other ranks had not finished {patience:g} s later "
                        "(Config.grace)",
                        "they may be waiting for it in a collective, which its next would "
                        "complete with a wrong result, so restart the processes, or use "
                        "Restart(on_error=True)",
                    ]
                )
            async with anyio.create_task_group() as group:
                group.start_soon(lose_patience, hold)
                while key in holds and not hold.is_overdue:
                    await self._lifted.wait()
                group.cancel_scope.cancel()
        return None
