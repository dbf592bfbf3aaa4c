"""Sending one message to ranks on several hosts, down a tree of agents.

The frames are numbered and kept in each destination's own session, just as if they had gone
directly. So a relay holds nothing that matters: when one dies or stalls, the sender writes the
same frames to the destinations itself, and their sessions sort out order and duplicates (G2, G3).
"""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import msgspec

from meshcore._base.address import NodeRef
from meshcore._base.loop import Signal, sleep_awake, start_protected
from meshcore._delivery.bulk.shipment import Shipment
from meshcore._delivery.peer import Peer
from meshcore._delivery.post import Post
from meshcore._delivery.roster import Roster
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
    lane: int
    head: bytes
    runs: list[Run]


class Dispatch(msgspec.Struct):
    """How a message left."""

    first_hops: list[Peer]
    relayed: Sequence[int] = ()  # ranks
    shipments: Sequence[Shipment] = ()  # of its large data

    def via(self, layout: Layout | None, rank: int) -> tuple[str, ...]:
        if layout is None or rank not in self.relayed:
            return ()
        path = castplan.path_to(layout, self.relayed, rank)
        return tuple(f"the agent {layout.agents[host].place}" for host in path)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode


class Relays:
    """The sending and the receiving end, in a node that runs actors."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._unconfirmed: dict[Peer, None] = {}
        self._sent = Signal()
        post.handlers[RELAY] = self._on_envelope
        start_protected(post.group, self._bypass_stalled_relays)

    def send(
        self, roster: Roster, peers: dict[int, Peer], lane: int, head: bytes, body: Bytes
    ) -> Dispatch:
        """Send to the live `peers`, given by rank: directly if they are on this host."""
        here = self._post.ref.host
        far = {rank: peer for rank, peer in peers.items() if peer.ref.host != here}
        if len(far) < 2 or roster.layout is None:  # a joined mesh has no agents
            far = {}
        near = [peer for rank, peer in peers.items() if rank not in far]
        agents = self._relay(roster, far, lane, head, body) if far else []
        for peer in near:
            peer.send(lane, head, body)
        return Dispatch(agents + near, list(far))

    def multicast(self, roster: Roster, ranks: dict[Peer, int]) -> Multicast:
        """For the chunks that follow a message, to whichever of its peers still want them."""

        def send(peers: list[Peer], lane: int, head: bytes, body: Bytes) -> list[Peer]:
            # One that has been replaced is about to be buried, and its successor must get nothing.
            live = {
                ranks[peer]: peer
                for peer in peers
                if roster.members[ranks[peer]].ref.id == peer.ref.id
            }
            return self.send(roster, live, lane, head, body).first_hops

        return send

    def _relay(
        self, roster: Roster, peers: dict[int, Peer], lane: int, head: bytes, body: Bytes
    ) -> list[Peer]:
        layout = roster.layout
        assert layout is not None
        first_hops: dict[Peer, None] = {}
        for part_lane, part_head, part_body in split(lane, head, body):
            stops = []
            for rank, peer in peers.items():
                frame = peer.session.number(part_lane, part_head, part_body)
                frame.relayed = True
                stops.append(Stop(rank, roster.members[rank].incarnation, frame.number))
            for host, runs in castplan.branch(layout, stops):
                agent = self._post.peer(layout.agents[host])
                envelope = Envelope(self._post.ref, part_lane, part_head, runs)
                agent.send(RELAY, _encode(envelope), part_body)
                first_hops[agent] = None
        for peer in peers.values():
            self._unconfirmed[peer] = None
            if self._post.ref.tcp is None:  # it will want to answer, and cannot dial us
                peer.connect()
        roster.on_host_lost = self._bypass_all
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
            await sleep_awake(self._post.config.host_timeout / 10, steps=4)
            for peer, acked in before.items():
                if peer.session.acked == acked and peer in self._unconfirmed:
                    del self._unconfirmed[peer]
                    peer.bypass_relays()

    def _on_envelope(self, agent: Peer, head: bytes, body: Bytes) -> None:
        envelope = _decode(head)
        frame = Frame(envelope.lane, envelope.runs[0].number, envelope.head, body)
        self._post.peer(envelope.origin).receive_relayed(frame)


def forward(
    post: Post,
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
        (post.peer(layout.agents[at]), runs) for at, runs in castplan.branch(layout, onward)
    ]
    for peer, envelope.runs in hops:
        if peer is not None and peer.session.backlog < MAX_RELAY_BACKLOG:
            peer.send(RELAY, _encode(envelope), body)
