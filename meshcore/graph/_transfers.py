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
from meshcore.graph._channels import LEFT, Channels, PeerAddress
from meshcore.graph._groups import PairGroup
from meshcore.graph._model import ActorProgram


class Transfers:
    """One actor's. They are shielded from cancellation, however busy the other end is (G8)."""

    def __init__(
        self, program: ActorProgram, channels: Channels, arrived: dict[int, InboundPayload]
    ) -> None:
        self._gone: set[int] = set()  # the parties that have left or died
        self._program = program
        self._channels = channels
        self._arrived = arrived
        self._groups: dict[int, PairGroup] = {}  # by party
        self._moves: dict[int, anyio.CancelScope] = {}

    async def send(
        self, tag: int, reader: int, header: Payload, tensors: _torch.TensorPayload | None
    ) -> None:
        route = self._channels.routes[reader]
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):
            route.send(tag, header, is_only=False)
            while not (tag in self._arrived or reader in self._gone):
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
        edges = [edge for edge in self._program.edges if edge.is_torch]
        for other in {end for edge in edges for end in (edge.writer, edge.reader)} - {me}:
            if other in routes:
                routes[other].inbox_sender.send(LEFT, self._channels.inbox.pack(me, "a party"))
        while self._groups:
            self._channels.copier.dispose(self._groups.popitem()[1].close)

    def on_gone(self, party: int) -> None:
        """It has left or died. NCCL would not notice."""
        self._gone.add(party)
        if party in self._moves:
            self._moves[party].cancel()

    async def _move(self, tensors: _torch.TensorPayload, peer: int, *, sends: bool) -> None:
        """A failure leaves the process group in no known state, so it ends the graph."""
        route, copier = self._channels.routes[peer], self._channels.copier
        me, other = self._program.names[self._program.party], self._program.names[peer]
        what = f"torch.distributed failed between {me} and {other}"
        try:
            if peer not in self._groups:
                assert route.address.torch_rank is not None
                ranks = _torch.own_rank(me), route.address.torch_rank
                self._groups[peer] = PairGroup(self._name_with(route.address), *ranks)
            group = self._groups[peer]
            with anyio.CancelScope() as self._moves[peer]:
                if peer not in self._gone:
                    await tensors.job.settle()
                    return await copier.run_blocking(
                        functools.partial(group.move, tensors.tensors, sends=sends)
                    )
        except Exception as error:
            raise TransferError(f"{what}: {summarize(error)}") from error
        finally:
            self._moves.pop(peer, None)
        copier.dispose(self._groups.pop(peer).close)
        raise TransferError(f"{what}: the latter has gone")

    def _name_with(self, address: PeerAddress) -> str:
        """The same at both ends, and new each time that a graph is opened."""
        refs = self._channels.inbox.ref, address.inbox
        return "-".join(sorted(f"{ref.home.id}.{ref.id}" for ref in refs))
