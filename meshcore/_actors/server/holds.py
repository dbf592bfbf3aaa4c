"""Keeping a rank that has dropped out of one call from meeting the others in the next.

Collectives pair up by their order alone. If one rank raises before an all-reduce, or never starts,
its next all-reduce would complete the one that the others are still in, and give a wrong sum.

So on a mesh that has torch's environment, a serial call to several ranks is *collective*. A rank
whose part is cut short is *held*: it starts no serial handler until the caller says that every part
has ended. If that takes more than the grace, the others are taken to be waiting for it, and its
messages fail instead of waiting too (G6).
"""

import anyio
import msgspec

from meshcore._actors.server.calls import ServerCall
from meshcore._actors.wire.association import Association
from meshcore._base.errors import DeadlockError
from meshcore._base.loop import Notifier, sleep_awake

_LEAST_PATIENCE = 1.0


class _Hold(msgspec.Struct):
    method: str
    how: str  # reads on from the actor's name
    is_overdue: bool = False


class Holds:
    """Those of one node's actors."""

    def __init__(self) -> None:
        self.by_actor: dict[int, dict[tuple[Association, int], _Hold]] = {}
        self._lifted = Notifier()

    def add(self, call: ServerCall, how: str) -> None:
        if call.request.is_collective and call.association.peer.down_reason is None:
            holds = self.by_actor.setdefault(call.request.actor, {})
            holds[call.association, call.request.id] = _Hold(call.request.method, how)

    def lift(self, association: Association, id: int | None = None) -> None:
        """With no `id`, all of a caller that has died."""
        for actor, holds in list(self.by_actor.items()):
            for key in [it for it in holds if it[0] is association and id in (None, it[1])]:
                del holds[key]
            if not holds:
                del self.by_actor[actor]
        self._lifted.notify()

    async def wait(self, actor: int, who: str, grace: float) -> DeadlockError | None:
        """Until it is not held. If it stays so, this gives the error for the waiting message."""

        async def lose_patience(hold: _Hold) -> None:
            await sleep_awake(patience, steps=5)
            hold.is_overdue = True
            self._lifted.notify()

        patience = max(grace, _LEAST_PATIENCE)
        while holds := self.by_actor.get(actor):
            key, hold = next(iter(holds.items()))
            if hold.is_overdue:
                return DeadlockError(
                    [
                        f"{who} {hold.how} an earlier call to {hold.method}, which other ranks "
                        f"had not finished {patience:g} s later (Config.grace)",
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
