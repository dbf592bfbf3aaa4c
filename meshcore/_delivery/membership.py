"""Who is at each rank of a mesh, and who has died.

Every mesh has a *seed node* that keeps this in a `MembershipPublisher`: the leading agent for a
mesh of processes, and the node itself for actors of its own. An agent is never busy, so the news
flows whatever the owner is doing (G8). Anyone who deals with the mesh follows it through a
`Membership`, which is why a handle holds one address and stays valid across restarts.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

import anyio
import msgspec
from anyio.abc import TaskGroup

from meshcore._base.address import NodeRef
from meshcore._base.loop import start_protected
from meshcore._base.ranks import RankSet
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting
from meshcore._delivery.statuses import ActorStatus, ActorStatuses
from meshcore._protocol.castplan import Layout
from meshcore._protocol.frames import MEMBERSHIP, Bytes


class Member(msgspec.Struct, frozen=True, array_like=True):
    """One incarnation of the process at one rank."""

    rank: int
    incarnation: int
    ref: NodeRef
    down_reason: DownReason | None = None
    agent: str = ""  # the id of the one that started it, with whose host it is lost


def worker_id(leader: NodeRef, rank: int, incarnation: int) -> str:
    return f"{leader.id}.{rank}.{incarnation}"


class Update(msgspec.Struct, array_like=True):
    members: Sequence[Member] = ()
    statuses: Sequence[ActorStatus] = ()
    lost_hosts: Sequence[tuple[NodeRef, str]] = ()  # each one's agent, and how that ended
    layout: Layout | None = None  # it comes again when a lost host has been replaced
    forgotten: Sequence[int] = ()  # the bounds of a set of meshes, which have long ended


_SUBSCRIBE, _PUBLISH, _SO_FAR, _NEWS = b"s", b"p", b"f", b"n"
_SUCCEEDED = DownReason("has ended, and others have had its rank since")
_GATHERING = 0.01
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(Update).decode


class MembershipPublisher:
    """Passes each update on to every subscriber, and gives a new one the story so far.

    That must not grow with a job's age, so it has only the last two processes at each rank.

    Where there are more hosts than the fan-out, news of processes is gathered for a moment. Or a
    start or an end would cost each subscriber a message for each rank.
    """

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._gathered: list[Member] = []
        self._members: dict[int, Member] = {}
        self._predecessors: dict[int, Member] = {}
        self._statuses = ActorStatuses()
        self._lost_hosts: dict[str, tuple[NodeRef, str]] = {}
        self._layout: Layout | None = None
        self._subscribers: dict[Peer, None] = {}

    def subscribe(self, peer: Peer) -> None:
        self.flush()
        self._subscribers[peer] = None
        peer.on_death.append(self._subscribers.pop)
        so_far = Update(
            [*self._predecessors.values(), *self._members.values()],
            list(self._statuses),
            list(self._lost_hosts.values()),
            self._layout,
            self._statuses.forgotten.bounds,
        )
        peer.send(MEMBERSHIP, _SO_FAR, _encode(so_far))

    def publish(self, encoded: Bytes) -> None:
        update = _decode(encoded)
        for member in update.members:
            self._keep(member)
        for status in update.statuses:
            self._statuses.add(status)
        self._statuses.forget(RankSet(update.forgotten))
        for agent, how in update.lost_hosts:
            self._lost_hosts.setdefault(agent.id, (agent, how))
        self._layout = layout = update.layout or self._layout
        is_urgent = update.statuses or update.lost_hosts or update.layout or update.forgotten
        if is_urgent or layout is None or len(layout.agents) <= layout.fanout:
            self.flush()
            return self._tell(encoded)
        if not self._gathered:
            start_protected(self._group, self._flush_soon)
        self._gathered += update.members

    def flush(self) -> None:
        if self._gathered:
            self._tell(_encode(Update(self._gathered)))
            self._gathered = []

    def _keep(self, member: Member) -> None:
        known = self._members.get(member.rank, member)
        if known.incarnation < member.incarnation:
            self._predecessors[member.rank] = known
        if known.incarnation <= member.incarnation:
            self._members[member.rank] = member

    async def _flush_soon(self) -> None:
        await anyio.sleep(_GATHERING)
        self.flush()

    def _tell(self, encoded: Bytes) -> None:
        for peer in self._subscribers:
            peer.send(MEMBERSHIP, _NEWS, encoded)


def publish(seed_node: Peer, update: Update) -> None:
    seed_node.send(MEMBERSHIP, _PUBLISH, _encode(update))


def lost_with_host(agent: NodeRef, how: str) -> str:
    """It reads on from the name of one of that agent's workers."""
    return f"was lost with its host, {agent.hostname}, whose agent {how}"


class Follower(Protocol):
    def membership_changed(self, ranks: Sequence[int]) -> None: ...


Followers: TypeAlias = weakref.WeakKeyDictionary[Follower, None]


class Membership:
    def __init__(self, remoting: Remoting, seed_node: Peer) -> None:
        self.seed_node = seed_node
        self.members: dict[int, Member] = {}  # the latest at each rank
        self.statuses = ActorStatuses()
        self.lost_hosts: dict[str, DownReason] = {}  # by agent: what became of its workers
        self.layout: Layout | None = None
        self.version = 0  # the highest serial so far
        # These two are for the owner, whose blocks may share this.
        self.next_serial = itertools.count(1).__next__
        self.next_mesh_number = itertools.count(1).__next__
        self.followers = Followers()  # they hear of processes
        self.on_hosts_changed: Callable[[], None] = lambda: None
        self._by_mesh = weakref.WeakValueDictionary[int, Followers]()
        self._remoting = remoting

    @classmethod
    def of_one(cls, remoting: Remoting, peer: Peer) -> "Membership":
        """For something that lives in one node and is never restarted. It follows nobody."""
        membership = cls(remoting, peer)
        membership.members[0] = Member(0, 0, peer.ref)
        return membership

    def followers_of(self, mesh: int) -> Followers:
        """Those of `followers` that hear of that mesh's actors too. Each must hold this."""
        return self._by_mesh.setdefault(mesh, Followers())

    def down_reason(self, rank: int) -> DownReason | None:
        member = self.members.get(rank)
        if member is not None and member.down_reason is not None:
            return (member.down_reason.clean and self.ending) or member.down_reason
        if member is not None:
            return self.lost_hosts.get(member.agent) or self.ending
        agent = self.layout.agents[self.layout.host_of(rank)].id if self.layout else ""
        return self.lost_hosts.get(agent) or self.ending

    @property
    def ending(self) -> DownReason | None:
        """Set once the seed node has gone, which takes the whole mesh with it."""
        down_reason = self.seed_node.down_reason
        if down_reason is None or down_reason.clean or self.layout is None:
            return down_reason
        return DownReason(f"has ended with its mesh, whose agent {down_reason.reason}")

    def apply(self, update: Update) -> None:
        self.layout = update.layout or self.layout
        changed = []
        dead = [(member.ref, member.down_reason) for member in update.members if member.down_reason]
        for ref, _ in dead:
            if peer := self._remoting.peers.get(ref.id):
                peer.catch_up()
        for member in update.members:
            known = self.members.get(member.rank)
            if known is None or known.incarnation <= member.incarnation:
                self.members[member.rank] = member
                changed.append(member.rank)
        by_mesh: dict[int, list[int]] = {}
        for status in update.statuses:
            if self.statuses.add(status):
                self.version = max(self.version, status.serial)
                changed.append(status.rank)
                by_mesh.setdefault(status.mesh, []).append(status.rank)
        self.statuses.forget(RankSet(update.forgotten))
        members = list(update.members)
        for agent, how in update.lost_hosts:
            if agent.id not in self.lost_hosts:
                self.lost_hosts[agent.id] = DownReason(lost_with_host(agent, how))
                changed += (ranks := self.layout.ranks_under(agent) if self.layout else ())
                dead.append((agent, DownReason(how)))
                # One that has been replaced already has no ranks, though it may have members.
                members += filter(None, map(self.members.get, ranks or self.members))
        dead += [
            (it.ref, self.lost_hosts[it.agent]) for it in members if it.agent in self.lost_hosts
        ]

        if update.lost_hosts or update.layout:
            self.on_hosts_changed()
        # Followers come first: a supervisor must hear of a death before the calls that it fails.
        if update.members or update.lost_hosts:
            _tell(self.followers, list(dict.fromkeys(changed)))
        else:  # a process may have thousands of other meshes
            for mesh, its_ranks in by_mesh.items():
                _tell(self._by_mesh.get(mesh, ()), its_ranks)
        for ref, down_reason in dead:
            self._remoting.mark_down(ref.id, down_reason)

    def end(self) -> None:
        assert self.ending is not None
        _tell(self.followers, range(1 if self.layout is None else self.layout.size))
        self.judge_workers()

    def judge_workers(self) -> None:
        for peer in list(self._remoting.peers.values()):
            if peer.watched and peer.ref.leader and peer.ref.leader.id == self.seed_node.ref.id:
                self.judge(peer)

    def judge(self, worker: Peer) -> None:
        """Mark it down if it is. It may have died before this node heard, or longer ago than that
        remembers, and then no more news of it will come (G6).
        """
        if down_reason := self.ending or self._death_of(worker.ref):
            worker.mark_down(down_reason)

    def _death_of(self, worker: NodeRef) -> DownReason | None:
        rank, incarnation = map(int, worker.id.rsplit(".", 2)[1:])  # as `worker_id` wrote them
        member = self.members.get(rank)
        if member is None or member.incarnation < incarnation:
            return None
        return self.down_reason(rank) if member.incarnation == incarnation else _SUCCEEDED


def _tell(followers: Iterable[Follower], ranks: Sequence[int]) -> None:
    if ranks:
        for follower in list(followers):
            follower.membership_changed(ranks)


class Memberships:
    """One node's end of all this: its own publisher, and the memberships that it follows."""

    def __init__(self, remoting: Remoting) -> None:
        self._remoting = remoting
        self.publisher = MembershipPublisher(remoting.group)
        self._following: dict[str, Membership] = {}
        remoting.handlers[MEMBERSHIP] = self._on_message

    def follow(self, seed_node: NodeRef) -> Membership:
        if membership := self._following.get(seed_node.id):
            return membership
        peer = self._remoting.peer(seed_node)
        membership = Membership(self._remoting, peer)
        if peer.down_reason is None:
            self._following[seed_node.id] = membership
            peer.on_death.append(lambda _: self._following.pop(seed_node.id).end())
            peer.send(MEMBERSHIP, _SUBSCRIBE)
        return membership

    def watch(self, peer: Peer) -> bool:
        """See to it that `peer` is marked down when its leader says so, if it has one in reach."""
        leader = peer.ref.leader
        if leader is None or leader.address_from(self._remoting.ref.host) is None:
            return False
        self.follow(leader).judge(peer)
        return True

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        if head == _SUBSCRIBE:
            self.publisher.subscribe(peer)
        elif head == _PUBLISH:
            self.publisher.publish(body)
        elif membership := self._following.get(peer.ref.id):
            membership.apply(_decode(body))
            if head == _SO_FAR:
                membership.judge_workers()
