"""The two ends of a torch edge, and how they agree on each transfer.

The header goes first. The reader answers it with `NOTHING`, or else commits both ends: it blocks in
torch, and the writer must join it even if it is leaving the graph. That takes a thread of its own
and no turn, so that no handler which is waiting for the other actor can stand in its way (G6).
"""

import functools

import anyio

from meshcore import TransferError
from meshcore._lowlevel import summarize
from meshcore._lowlevel.dataflow import Parcel, Sealed
from meshcore.graph import _torch
from meshcore.graph._mail import LEFT, Mail
from meshcore.graph._model import Script


class Transfers:
    """One actor's. They are shielded from cancellation, however busy the other end is (G8)."""

    def __init__(self, script: Script, mail: Mail, arrived: dict[int, Sealed]) -> None:
        self.left: set[int] = set()  # the readers that will answer no more
        self._script = script
        self._mail = mail
        self._arrived = arrived

    async def send(self, tag: int, reader: int, header: Parcel, cargo: _torch.Cargo | None) -> None:
        route = self._mail.routes[reader]
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):
            route.send(tag, header, is_only=False)
            while not (tag in self._arrived or reader in self.left or route.courier.is_dead):
                await self._mail.wait()
            if self._arrived.pop(tag, None) and cargo is not None:
                await self._move(cargo, reader, sends=True)
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def receive(self, tag: int, writer: int, room: _torch.Cargo) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):
            self._mail.routes[writer].send(tag, self._mail.tray.pack(True, "an answer"))
            await self._move(room, writer, sends=False)
        await anyio.lowlevel.checkpoint_if_cancelled()

    def leave(self) -> None:
        me, routes = self._script.party, self._mail.routes
        for writer in {edge.writer for edge in self._script.edges if edge.is_torch} - {me}:
            if writer in routes:
                routes[writer].courier.send(LEFT, self._mail.tray.pack(me, "a party"))

    async def _move(self, cargo: _torch.Cargo, peer: int, *, sends: bool) -> None:
        """A failure leaves the process group in no known state, so it ends the graph."""
        rank = self._mail.routes[peer].seat.torch_rank
        assert rank is not None
        try:
            move = functools.partial(_torch.move, cargo, rank, sends=sends)
            await self._mail.tray.mover.run_blocking(move)
        except Exception as error:
            me, other = self._script.names[self._script.party], self._script.names[peer]
            why = f"torch.distributed failed between {me} and {other}: {summarize(error)}"
            raise TransferError(why) from error
