"""Sending one message to ranks on several hosts, down a tree of agents.

The frames are numbered and kept in each destination's own session, just as if they had gone
directly. So a relay holds nothing that matters: when one dies or stalls, the sender writes the
same frames to the destinations itself, and their sessions sort out order and duplicates (G2, G3).
"""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import msgspec

from meshcore._base.address import NodeRef
from meshcore._base.loop import Notifier, sleep_awake, start_protected
from meshcore._delivery.bulk.transfers import OutboundTransfer
from meshcore._delivery.membership import Membership
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._protocol import castplan
from meshcore._protocol.castplan import Layout, Run, Stop
from meshcore._protocol.frames import RELAY, Bytes, Frame
from meshcore._protocol.session import split

# Sends one frame to several peers, and says whom it was handed to.
Multicast: TypeAlias = Callable[[list[Peer], int, bytes, Bytes], list[Peer]]

MAX_RELAY_BACKLOG = 256 << 20


class Envelope(msgspec.Struct, array_like=True):
    """One frame of `origin`'s, for the ranks in `runs`. The frame's body is the envelope's."""

    origin: NodeRef
    protocol_id: int
    head: bytes
    runs: list[Run]


class Dispatch(msgspec.Struct):
    """How a message left."""

    first_hops: list[Peer]
    relayed: Sequence[int] = ()  # ranks
    transfers: Sequence[OutboundTransfer] = ()  # of its large data

    def via(self, layout: Layout | None, rank: int) -> tuple[str, ...]:
        if layout is None or rank not in self.relayed:
            return ()
        path = castplan.path_to(layout, self.relayed, rank)
        return tuple(f"the agent {layout.agents[host].place}" for host in path)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode


class Relays:
    """The sending and the receiving end, in a node that runs actors."""

    def __init__(self, remoting: Remoting) -> None:
        self._remoting = remoting
        self._unconfirmed: dict[Peer, None] = {}
        self._sent = Notifier()
        remoting.handlers[RELAY] = self._on_envelope
        start_protected(remoting.group, self._bypass_stalled_relays)

    def send(
        self,
        membership: Membership,
        peers: dict[int, Peer],
        protocol_id: int,
        head: bytes,
        body: Bytes,
    ) -> Dispatch:
        """Send to the live `peers`, given by rank: directly if they are on this host."""
        here = self._remoting.ref.host
        far = {rank: peer for rank, peer in peers.items() if peer.ref.host != here}
        if len(far) < 2 or membership.layout is None:  # a joined mesh has no agents
            far = {}
        near = [peer for rank, peer in peers.items() if rank not in far]
        agents = self._relay(membership, far, protocol_id, head, body) if far else []
        for peer in near:
            peer.send(protocol_id, head, body)
        return Dispatch(agents + near, list(far))

    def multicast(self, membership: Membership, ranks: dict[Peer, int]) -> Multicast:
        """For the chunks that follow a message, to whichever of its peers still want them."""

        def send(peers: list[Peer], protocol_id: int, head: bytes, body: Bytes) -> list[Peer]:
            # One that has been replaced is as good as down, and its successor must get nothing.
            live = {
                ranks[peer]: peer
                for peer in peers
                if membership.members[ranks[peer]].ref.id == peer.ref.id
            }
            return self.send(membership, live, protocol_id, head, body).first_hops

        return send

    def _relay(
        self,
        membership: Membership,
        peers: dict[int, Peer],
        protocol_id: int,
        head: bytes,
        body: Bytes,
    ) -> list[Peer]:
        layout = membership.layout
        assert layout is not None
        first_hops: dict[Peer, None] = {}
        for part_protocol_id, part_head, part_body in split(protocol_id, head, body):
            stops = []
            for rank, peer in peers.items():
                frame = peer.session.number(part_protocol_id, part_head, part_body)
                frame.relayed = True
                stops.append(Stop(rank, membership.members[rank].incarnation, frame.number))
            for host, runs in castplan.branch(layout, stops):
                agent = self._remoting.peer(layout.agents[host])
                envelope = Envelope(self._remoting.ref, part_protocol_id, part_head, runs)
                agent.send(RELAY, _encode(envelope), part_body)
                first_hops[agent] = None
        for peer in peers.values():
            self._unconfirmed[peer] = None
            if self._remoting.ref.tcp is None:  # it will want to answer, and cannot dial us
                peer.connect()
        membership.on_host_lost = self._bypass_all
        self._sent.notify()
        return list(first_hops)

    def _bypass_all(self) -> None:
        for peer in self._unconfirmed:
            peer.bypass_relays()
        self._unconfirmed.clear()

    async def _bypass_stalled_relays(self) -> NoReturn:
        while True:
            while not self._unconfirmed:
                await self._sent.wait()
            before = {
                peer: peer.session.acked for peer in self._unconfirmed if peer.session.unacked
            }
            self._unconfirmed = dict.fromkeys(before)
            await sleep_awake(self._remoting.config.host_timeout / 10, steps=4)
            for peer, acked in before.items():
                if peer.session.acked == acked and peer in self._unconfirmed:
                    del self._unconfirmed[peer]
                    peer.bypass_relays()

    def _on_envelope(self, agent: Peer, head: bytes, body: Bytes) -> None:
        envelope = _decode(head)
        frame = Frame(envelope.protocol_id, envelope.runs[0].number, envelope.head, body)
        self._remoting.peer(envelope.origin).receive_relayed(frame)


def forward(
    remoting: Remoting,
    layout: Layout,
    host: int,
    worker_at: Callable[[int, int], Peer | None],
    head: bytes,
    body: Bytes,
) -> None:
    """An agent's part: hand the frame to its own workers, and on to the next agents."""
    envelope = _decode(head)
    hops: list[tuple[Peer | None, list[Run]]] = []
    onward = []
    for stop in castplan.unpack(envelope.runs):
        if layout.host_of(stop.rank) == host:
            hops.append((worker_at(stop.rank, stop.incarnation), castplan.pack([stop])))
        else:
            onward.append(stop)
    hops[:0] = [
        (remoting.peer(layout.agents[at]), runs) for at, runs in castplan.branch(layout, onward)
    ]
    for peer, envelope.runs in hops:
        if peer is not None and peer.session.backlog < MAX_RELAY_BACKLOG:
            peer.send(RELAY, _encode(envelope), body)
