"""Both ends, in a node that runs actors. This chooses between the relays and a direct send."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import anyio
import msgspec

from meshcore._base.ranks import RankSet
from meshcore._delivery.bulk.transfers import OutboundTransfer
from meshcore._delivery.membership import Membership
from meshcore._delivery.peer import Peer
from meshcore._delivery.relays import messages
from meshcore._delivery.relays.answers import Answers
from meshcore._delivery.relays.multicaster import Multicaster, Question, Sent
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.frames import ANSWERS, RELAY, Bytes

_LINGER = 1.0
_SHORT = 16 << 10


class Dispatch(msgspec.Struct):
    """How a message left."""

    first_hops: list[Peer]
    transfers: Sequence[OutboundTransfer] = ()  # of its large data
    relayed: tuple[Multicaster, Sent] | None = None

    def via(self, rank: int) -> tuple[str, ...]:
        if self.relayed is None:
            return ()
        layout, entries = self.relayed[0].layout, self.relayed[1].entries
        entry = next((host for host, ranks in entries.items() if rank in ranks), None)
        path = [] if entry is None else layout.path_to(layout.host_of(rank))
        hosts = (branch.start for branch in path if entry is not None and branch.start >= entry)
        return tuple(f"the agent {layout.agents[host].place}" for host in hosts)

    @property
    def longest_chain(self) -> int:
        """At most how many relays a large frame passes."""
        if self.relayed is None:
            return 0
        layout, entries = self.relayed[0].layout, self.relayed[1].entries
        depths = (len(layout.path_to(layout.host_of(it.bounds[-1] - 1))) for it in entries.values())
        return len(entries) + (max(depths, default=1) - 1) * layout.fanout

    def is_on_its_way_to(self, peer: Peer) -> bool:
        """Whether only relays have it yet."""
        if self.relayed is None:
            return False
        multicaster, sent = self.relayed
        return bool(sent.missing) and multicaster.ranks.get(peer, -1) in sent.missing

    async def wait_until_relayed_to(self, peer: Peer) -> None:
        while self.relayed and self.is_on_its_way_to(peer):
            await self.relayed[0].changed.wait()

    def close_question(self) -> None:
        if self.relayed is not None:
            self.relayed[0].close(self.relayed[1].envelope.number)


# Sends one frame to several peers.
Multicast: TypeAlias = Callable[[list[Peer], int, bytes, Bytes], Dispatch]


def each_directly(peers: list[Peer], protocol_id: int, head: bytes, body: Bytes) -> Dispatch:
    for peer in peers:
        peer.send(protocol_id, head, body)
    return Dispatch(peers)


def _is_worth_relaying(membership: Membership, far: int, has_others: bool, body: Bytes) -> bool:
    """To no more ranks than the fan-out, a short message goes sooner by itself."""
    if membership.layout is None or membership.ending:  # a joined mesh has no agents
        return False
    return has_others or far > (membership.layout.fanout if len(body) <= _SHORT else 1)


class Relays:
    def __init__(self, remoting: Remoting) -> None:
        self.owner = ""  # these two are a worker's
        self.agent: Peer | None = None
        self.answers: dict[Peer, Answers] = {}  # by origin
        self._remoting = remoting
        self._multicasters: dict[str, Multicaster] = {}  # by leader
        remoting.handlers[RELAY] = self._on_envelope
        remoting.handlers[ANSWERS] = self._on_report

    def send(
        self,
        membership: Membership | None,
        peers: Mapping[int, Peer],
        protocol_id: int,
        head: bytes,
        body: Bytes,
        *,
        others: RankSet | None = None,
        question: Question | None = None,
    ) -> Dispatch:
        """Send to the live `peers`, given by rank, and to `others`, which are on other hosts."""
        here = self._remoting.ref.host
        far = {rank: peer for rank, peer in peers.items() if peer.ref.host != here}
        if not (membership and _is_worth_relaying(membership, len(far), bool(others), body)):
            return each_directly(list(peers.values()), protocol_id, head, body)
        multicaster = self._multicaster(membership)
        ranks = multicaster.current(far)
        ranks |= others or RankSet()
        sent = multicaster.send(ranks, protocol_id, head, body, question)
        near = [peer for rank, peer in peers.items() if rank not in far]
        each_directly(near, protocol_id, head, body)
        return Dispatch([*sent.first_hops, *near], (), (multicaster, sent))

    def multicast(self, membership: Membership, ranks: Mapping[Peer, int]) -> Multicast:
        """For the chunks that follow a message, to whichever of its peers still want them."""
        return lambda peers, *frame: self.send(membership, {ranks[it]: it for it in peers}, *frame)

    def by_mesh(self, peers: Iterable[Peer]) -> dict[Membership | None, dict[int, Peer]]:
        """Those that have been multicast to, by their ranks. The rest are numbered anyhow."""
        found = defaultdict[Membership | None, dict[int, Peer]](dict)
        for peer in peers:
            if multicaster := self._multicaster_to(peer):
                found[multicaster.membership][multicaster.ranks[peer]] = peer
            else:
                found[None][len(found[None])] = peer
        return found

    async def shutdown(self) -> None:
        """Leave nothing to the relays that this node would have to send again."""
        for origin in list(self.answers):
            origin.prepare_to_send()
        with anyio.move_on_after(_LINGER):
            for multicaster in list(self._multicasters.values()):
                await multicaster.wait_until_confirmed()

    def _multicaster(self, membership: Membership) -> Multicaster:
        leader = membership.seed_node
        if leader.ref.id not in self._multicasters:
            self._multicasters[leader.ref.id] = Multicaster(self._remoting, membership)
            leader.on_death.append(lambda _: self._multicasters.pop(leader.ref.id))
        return self._multicasters[leader.ref.id]

    def _multicaster_to(self, peer: Peer) -> Multicaster | None:
        multicaster = self._multicasters.get(peer.ref.leader.id) if peer.ref.leader else None
        return multicaster if multicaster and peer in multicaster.ranks else None

    def _on_envelope(self, sender: Peer, head: bytes, body: Bytes) -> None:
        assert self.agent is not None
        envelope = messages.decode_envelope(head)
        if (origin := self._remoting.peer(envelope.origin)).down_reason is not None:
            return
        if origin not in self.answers:
            is_multicast_to = functools.partial(self._multicaster_to, origin)
            self.answers[origin] = Answers(self._remoting, origin, self.agent, is_multicast_to)
            origin.on_death.append(self.answers.pop)
            origin.is_heard_by_relay = True
            if not origin.watched and origin.ref.id != self.owner:
                origin.connect()  # only a link will tell of its death (G6)
        self.answers[origin].take(envelope, body)

    def _on_report(self, sender: Peer, head: bytes, body: Bytes) -> None:
        news = messages.decode_report(body)
        if sender.ref.leader is not None:  # a worker, which goes back to the relays once it hears
            sender.acknowledge_soon()
        if multicaster := self._multicasters.get(news.mesh):
            multicaster.on_report(news)
