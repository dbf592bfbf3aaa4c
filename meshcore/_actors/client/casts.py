"""One-way requests, and waiting for them.

- `cast` returns once the kernel has the message, so it arrives even if the sender then blocks its
  loop or exits (G8). It does not wait for the handlers.
- A cast keeps its payload until every rank has handled it, to give it back if one does not (G4).
- Once committed it cannot be withdrawn.
"""

from collections.abc import Iterator

import anyio

from meshcore._actors.client.client import Target
from meshcore._actors.client.sending import ClientCall
from meshcore._actors.client.subcalls import SubCall, describe_subcalls, edges_of
from meshcore._actors.model.messages import Mode
from meshcore._actors.model.waits import Edge, WaitKind
from meshcore._base.errors import SerializationError, TransferError, Undeliverable
from meshcore._base.waits import Waiting


class Cast(ClientCall):
    MODE = Mode.CAST

    __slots__ = ()

    async def run(self) -> None:
        if self.sender.may_skip_checkpoint():
            await self.client.checkpoint_if_cancelled()
        else:
            await self.checkpoint()
        self.start()
        if not self.id:
            await self._wait_for_room()
        for transfer in self.dispatch.transfers:
            await transfer.wait_until_handed_over()
        for peer in self.dispatch.first_hops:
            if not peer.is_written:
                await peer.wait_written()
        if self.began:
            self.tell_observers()

    async def _wait_for_room(self) -> None:
        wait = self.client.waits.watch(self.sender, self)
        try:
            if not self.is_ready:
                await self.stage()
                # The turn that `checkpoint` put off. It may have committed, so it must not raise.
                await anyio.lowlevel.cancel_shielded_checkpoint()
            while not self.id:
                await self.changed.wait()
                if self.interruption and not self.id:
                    raise self.interruption
        finally:
            self.client.waits.unwatch(wait)
            if not self.id:
                self.withdraw()

    def committed(self, subcalls: list[SubCall]) -> None:
        self.subcalls = []
        self.sender.casts_sent += 1
        for subcall in subcalls:
            self.sender.casts[subcall] = None
        self.changed.notify()

    def finished(self, subcall: SubCall) -> None:
        self.sender.casts.pop(subcall, None)
        self.sender.changed.notify()

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        client, route, count = self.client, subcall.route, self.arity + len(self.keywords)
        try:
            values = client.payloads.open_own(
                self.payloads[0], count, self.sender.contexts, self._name
            )
        except (SerializationError, TransferError):
            values = []
        message = Undeliverable(
            sender=f"{self.sender.name} {client.remoting.ref.place}",
            destination=route.spec.name,
            rank=route.rank,
            method=self.method,
            args=tuple(values[: self.arity]),
            kwargs=dict(zip(self.keywords, values[self.arity :], strict=False)),
            reason=f"{subcall.who} {reason}",
            via=self.dispatch.via(route.routes.membership.layout, route.proc),
            maybe_ran=maybe_ran,
        )
        # It is given back first, so that a flush which this ends finds it in its queue.
        self.sender.give_back(message, route)
        self.finished(subcall)


class Flush:
    """A wait for a sender's earlier casts to some ranks."""

    wait_kind = WaitKind.ALL_OF

    def __init__(self, target: Target, *, spare_self: bool = False) -> None:
        self._client = target.client
        self._sender = sender = target.client.current_sender()
        self._interruption: Exception | None = None
        ranks = set(target.ranks)
        self._casts = [
            cast
            for cast in sender.casts
            if cast.route.routes is target.routes
            and cast.route.rank in ranks
            and not (spare_self and sender.is_at(cast.route))
        ]

    async def run(self) -> None:
        await anyio.lowlevel.checkpoint()
        client, sender = self._client, self._sender
        wait = client.waits.watch(sender, self)
        try:
            for cast in self._casts:
                while cast in sender.casts:
                    await sender.changed.wait()
                    if self._interruption:
                        raise self._interruption
        finally:
            client.waits.unwatch(wait)
        if sender is client.program:  # an actor's dead letters wait their turn in its mailbox
            await client.dead_letters.wait_until_handled()

    def edges(self) -> Iterator[Edge]:
        return edges_of(self._casts, "handle")

    def interrupt(self, error: Exception) -> None:
        self._interruption = error
        self._sender.changed.notify()

    def _describe_wait(self) -> Waiting:
        return describe_subcalls(self._casts) or Waiting("waits for on_undeliverable")
