"""The two ends of a torch edge, and how they agree on each transfer.

The header goes first. The reader answers it with `NOTHING`, or else commits both ends: it blocks in
torch, and the writer must join it even if it is leaving the graph. That takes a thread of its own
and no permit, so that no handler which is waiting for the other actor can stand in its way (G6).
"""

import functools

import anyio

from meshcore import TransferError
from meshcore._base.errors import summarize
from meshcore._lowlevel import InboundPayload, Payload
from meshcore.graph import _torch
from meshcore.graph._channels import LEFT, Channels
from meshcore.graph._model import ActorProgram


class Transfers:
    """One actor's. They are shielded from cancellation, however busy the other end is (G8)."""

    def __init__(
        self, program: ActorProgram, channels: Channels, arrived: dict[int, InboundPayload]
    ) -> None:
        self.left: set[int] = set()  # the readers that will answer no more
        self._program = program
        self._channels = channels
        self._arrived = arrived

    async def send(
        self, tag: int, reader: int, header: Payload, tensors: _torch.TensorPayload | None
    ) -> None:
        route = self._channels.routes[reader]
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):
            route.send(tag, header, is_only=False)
            while not (tag in self._arrived or reader in self.left or route.inbox_sender.is_dead):
                await self._channels.wait()
            if self._arrived.pop(tag, None) and tensors is not None:
                await self._move(tensors, reader, sends=True)
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def receive(self, tag: int, writer: int, room: _torch.TensorPayload) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):
            self._channels.routes[writer].send(tag, self._channels.inbox.pack(True, "an answer"))
            await self._move(room, writer, sends=False)
        await anyio.lowlevel.checkpoint_if_cancelled()

    def leave(self) -> None:
        me, routes = self._program.party, self._channels.routes
        for writer in {edge.writer for edge in self._program.edges if edge.is_torch} - {me}:
            if writer in routes:
                routes[writer].inbox_sender.send(LEFT, self._channels.inbox.pack(me, "a party"))

    async def _move(self, tensors: _torch.TensorPayload, peer: int, *, sends: bool) -> None:
        """A failure leaves the process group in no known state, so it ends the graph."""
        rank = self._channels.routes[peer].address.torch_rank
        assert rank is not None
        try:
            move = functools.partial(_torch.move, tensors, rank, sends=sends)
            await self._channels.copier.run_blocking(move)
        except Exception as error:
            me, other = self._program.names[self._program.party], self._program.names[peer]
            why = f"torch.distributed failed between {me} and {other}: {summarize(error)}"
            raise TransferError(why) from error
