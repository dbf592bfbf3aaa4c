"""One process's part in leaving a block: seeing its actors' casts out. `shutdown` leads it."""

from collections.abc import Sequence
from typing import Any

import anyio
import msgspec

from meshcore._actors.exchange import Exchange
from meshcore._actors.legs import Leg
from meshcore._actors.messages import Mode
from meshcore._actors.runner import Runner
from meshcore._actors.sender import Sender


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

    def __init__(self, exchange: Exchange, keeper: int, runners: Sequence[Runner]) -> None:
        self._exchange = exchange
        self._keeper = keeper
        self._round = -1
        self._senders: dict[Sender, None] = {}  # of actors that have stopped, too
        self._legs: list[Leg] = []
        self._names = {runner.spec.id: runner.sender.name for runner in runners}
        self._letters = [
            letter
            for contact in exchange.contacts
            for letter in contact.letters.values()
            if letter.request.mode is Mode.CAST and letter.request.actor in self._names
        ]

    async def wait(self, runners: Sequence[Runner], round: int, patience: float) -> Backlog:
        """For the end of that round, or for `patience` seconds."""
        self._senders |= dict.fromkeys(runner.sender for runner in runners)
        if round != self._round:
            self._round, self._legs = round, self._casts()
        with anyio.move_on_after(patience):
            for leg in self._legs:
                await leg.send.sender.wait_for([leg])
            if _returns(runners) or not all(letter.answered for letter in self._letters):
                await anyio.sleep_forever()
        self._legs = [leg for leg in self._legs if leg in leg.send.sender.casts]
        self._letters = [letter for letter in self._letters if not letter.answered]
        casts, returns = self._casts(), _returns(runners)
        return Backlog(
            sent=sum(sender.casts_sent for sender in self._senders),
            unhandled=len(casts) + len(self._letters) + returns,
            is_round_over=not (self._legs or self._letters or returns),
            example=self._example(casts),
            held=[*self._exchange.arrived_specs, *self._exchange.arrived_homes],
        )

    def _casts(self) -> list[Leg]:
        return [leg for sender in self._senders for leg in sender.casts]

    def _example(self, casts: list[Leg]) -> str | None:
        for leg in casts:
            keeper = leg.channel.route.routes.spec.keeper
            if keeper and keeper.id == self._keeper:  # any other actor outlives the block
                return f"{leg.send.method} from {leg.send.sender.name} to {leg.who}"
        for letter in self._letters:
            request = letter.request
            return f"{request.method} from {request.sender_name} to {self._names[request.actor]}"
        return None


def _returns(runners: Sequence[Runner]) -> int:
    """Those that have come back may be sent again."""
    return sum(runner.handlers.returns for runner in runners)
