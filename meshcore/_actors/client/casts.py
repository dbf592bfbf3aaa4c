"""One-way requests, and waiting for them.

- `cast` returns once the kernel has the message, so it arrives even if the sender then blocks its
  loop or exits (G8). It does not wait for the handlers.
- A cast keeps its payload until every rank has handled it, to give it back if one does not (G4).
- Once committed it cannot be withdrawn.
"""

from collections.abc import Iterator, Sequence

import anyio

from meshcore._actors.client.client import Target
from meshcore._actors.client.sending import ClientCall
from meshcore._actors.client.subcalls import Part, SubCall, describe_subcalls, edges_of
from meshcore._actors.model.messages import CAST
from meshcore._actors.model.waits import Edge, WaitKind
from meshcore._base.waits import Waiting


class Cast(ClientCall):
    MODE = CAST
    MAY_COME_BACK = MAY_GROUP = IS_REPORTED = True

    __slots__ = ()

    async def run(self) -> None:
        if self.sender.turns.may_skip():
            await self.client.checkpoint_if_cancelled()
        else:
            await self.checkpoint()
        try:
            await self.hand_over()
        finally:
            self.report()

    def committed(self, parts: Sequence[Part]) -> None:
        self.subcalls = []
        self.sender.note_casts(parts)
        self.changed.notify()

    def finished(self, subcall: SubCall) -> None:
        self.sender.casts.pop(subcall, None)
        self.sender.changed.notify()

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        # It is given back first, so that a flush which this ends finds it in its queue.
        self.give_back(subcall.route, f"{subcall.who} {reason}", maybe_ran=maybe_ran)
        self.finished(subcall)


class Flush:
    """A wait for a sender's earlier casts to some ranks."""

    wait_kind = WaitKind.ALL_OF

    def __init__(self, target: Target, *, before_closing: bool = False) -> None:
        """`before_closing`, it waits for deferred calls too, and for nothing from itself."""
        self._client = target.client
        self._sender = sender = target.client.current_sender()
        self._interruption: Exception | None = None
        self._procs = target.procs()
        if before_closing and sender.id == target.spec.id and sender.rank is not None:
            self._procs.discard(target.spec.procs[sender.rank])
        self._casts = [
            cast
            for cast in sender.casts
            if cast.routes is target.routes
            and (before_closing or isinstance(cast.call, Cast))
            and self._is_awaited(cast)
        ]

    async def run(self) -> None:
        await anyio.lowlevel.checkpoint()
        client, sender = self._client, self._sender
        wait = client.waits.watch(sender, self)
        try:
            for cast in self._casts:
                while self._is_awaited(cast):
                    await sender.changed.wait()
                    if self._interruption:
                        raise self._interruption
        finally:
            client.waits.unwatch(wait)
        if sender is client.program:  # an actor's dead letters wait their turn in its mailbox
            await client.dead_letters.wait_until_handled()

    def _is_awaited(self, cast: Part) -> bool:
        return cast in self._sender.casts and bool(cast.awaited() & self._procs)

    def edges(self) -> Iterator[Edge]:
        return edges_of(self._casts, "handle", self._procs)

    def interrupt(self, error: Exception) -> None:
        self._interruption = error
        self._sender.changed.notify()

    def _describe_wait(self) -> Waiting:
        return describe_subcalls(self._casts, self._procs) or Waiting("waits for on_undeliverable")
