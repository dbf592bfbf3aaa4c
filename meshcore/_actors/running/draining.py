"""One process's part in leaving a block: seeing its actors' casts out. `shutdown` leads it.

It only counts and waits. The supervisor compares the counts of all processes, and decides.
- `sent` never falls, even when an actor stops, so two equal totals mean that nothing was sent.
- A cast is unhandled until its sender knows the outcome, and has dealt with it if it came back.
"""

from collections.abc import Sequence
from typing import Any

import anyio
import msgspec

from meshcore._actors.client.sender import Sender
from meshcore._actors.client.subcalls import Part, first_at_each_rank
from meshcore._actors.handles.arrivals import Arrivals
from meshcore._actors.running.cell import ActorCell


class Backlog(msgspec.Struct, frozen=True):
    """Of one block's actors in one process."""

    sent: int = 0  # casts, ever
    unhandled: int = 0
    is_round_over: bool = True
    example: str | None = None  # an unhandled cast that would be lost if the block ended now
    held: Sequence[Any] = ()  # the ids of the meshes, and of ports' and loans' nodes, that it has


class Drain:
    """A *round* is the casts that were unhandled when it began.

    Besides those that the actors send, the first has those in their mailboxes, since the senders of
    those may have gone. Later ones from outside the block go back to their senders (G4).
    """

    def __init__(self, arrivals: Arrivals, supervisor: int, cells: Sequence[ActorCell]) -> None:
        self._arrivals = arrivals
        self._supervisor = supervisor
        self._round = -1
        self._senders: dict[Sender, None] = {}  # of actors that have stopped, too
        self._sent: dict[Part, Sender] = {}
        self._names = {cell.spec.id: cell.identity.name for cell in cells}
        self._received = [call for cell in cells for call in cell.handlers.casts]

    async def wait(self, cells: Sequence[ActorCell], round: int, patience: float) -> Backlog:
        """For the end of that round, or for `patience` seconds."""
        self._senders |= dict.fromkeys(cell.identity for cell in cells)
        if round != self._round:
            self._round, self._sent = round, self._casts()
        with anyio.move_on_after(patience):
            for cast, sender in self._sent.items():
                await sender.wait_for([cast])
            if _dead_letters(cells) or not all(call.is_settled for call in self._received):
                await anyio.sleep_forever()
        self._sent = {cast: sender for cast, sender in self._sent.items() if cast in sender.casts}
        self._received = [call for call in self._received if not call.is_settled]
        casts, dead_letters = self._casts(), _dead_letters(cells)
        return Backlog(
            sent=sum(sender.casts_sent for sender in self._senders),
            unhandled=len(casts) + len(self._received) + dead_letters,
            is_round_over=not (self._sent or self._received or dead_letters),
            example=self._example(casts),
            held=[*self._arrivals.meshes, *self._arrivals.homes],
        )

    def _casts(self) -> dict[Part, Sender]:
        return {cast: sender for sender in self._senders for cast in sender.casts}

    def _example(self, casts: dict[Part, Sender]) -> str | None:
        for cast, sender in casts.items():
            supervisor = cast.routes.spec.supervisor
            if supervisor and supervisor.id == self._supervisor:  # any other outlives the block
                for each in first_at_each_rank([cast]):
                    who = each.route.describe(each.association)
                    return f"{cast.call.method} from {sender.name} to {who}"
        for call in self._received:
            request = call.request
            return f"{request.method} from {request.sender_name} to {self._names[request.actor]}"
        return None


def _dead_letters(cells: Sequence[ActorCell]) -> int:
    """Those that have come back may be sent again."""
    return sum(cell.handlers.dead_letters for cell in cells)
