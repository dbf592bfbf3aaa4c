"""Who is at each rank of a mesh, and who has died.

Every mesh has an *anchor* that keeps this in a `Registry`: the owner's agent for a mesh of
processes, and the node itself for actors of its own. An agent is never busy, so the news flows
whatever the owner is doing (G8). Anyone who deals with the mesh follows it through a `Roster`,
which is why a handle holds one address and stays valid across restarts.
"""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from meshcore._base.address import NodeRef
from meshcore._delivery.peer import Fate, Peer
from meshcore._delivery.post import Post
from meshcore._protocol.castplan import Layout
from meshcore._protocol.frames import ROSTER, Bytes


class Member(msgspec.Struct, frozen=True, array_like=True):
    """One incarnation of the process at one rank."""

    rank: int
    incarnation: int
    ref: NodeRef
    fate: Fate | None = None


class Phase(enum.IntEnum):
    OPEN = 0
    DOWN = 1  # being restarted
    HELD = 2  # up again, but open only to the restart's own messages
    ENDED = 3


class Standing(msgspec.Struct, frozen=True, array_like=True):
    """The state of one actor, where that has changed since it was spawned."""

    actor: int
    rank: int  # of its process
    serial: int  # counts up through all the standings of one anchor
    born: int  # the serial at which this incarnation's restart began
    phase: Phase
    reason: str = ""


class Update(msgspec.Struct, array_like=True):
    members: Sequence[Member] = ()
    standings: Sequence[Standing] = ()
    lost_hosts: Sequence[tuple[int, str]] = ()
    layout: Layout | None = None


_SUBSCRIBE, _PUBLISH, _NEWS = b"s", b"p", b"n"
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(Update).decode


class Registry:
    """Passes each update on to every subscriber, and gives a new one the story so far."""

    def __init__(self) -> None:
        self._members: dict[str, Member] = {}
        self._standings: dict[tuple[int, int], Standing] = {}
        self._lost_hosts: dict[int, str] = {}
        self._layout: Layout | None = None
        self._subscribers: dict[Peer, None] = {}

    def subscribe(self, peer: Peer) -> None:
        self._subscribers[peer] = None
        peer.on_death.append(self._subscribers.pop)
        so_far = Update(
            list(self._members.values()),
            list(self._standings.values()),
            list(self._lost_hosts.items()),
            self._layout,
        )
        peer.send(ROSTER, _NEWS, _encode(so_far))

    def publish(self, encoded: Bytes) -> None:
        update = _decode(encoded)
        self._members.update((member.ref.id, member) for member in update.members)
        self._standings.update(((each.actor, each.rank), each) for each in update.standings)
        for host, reason in update.lost_hosts:
            self._lost_hosts.setdefault(host, reason)
        self._layout = update.layout or self._layout
        for peer in self._subscribers:
            peer.send(ROSTER, _NEWS, encoded)


def publish(anchor: Peer, update: Update) -> None:
    anchor.send(ROSTER, _PUBLISH, _encode(update))


class Follower(Protocol):
    def roster_changed(self, ranks: Sequence[int]) -> None: ...


class Roster:
    def __init__(self, post: Post, anchor: Peer) -> None:
        self.anchor = anchor
        self.members: dict[int, Member] = {}  # the latest at each rank
        self.standings: dict[tuple[int, int], Standing] = {}
        self.lost_hosts: dict[int, str] = {}
        self.layout: Layout | None = None
        self.version = 0  # the highest serial so far
        self.followers: weakref.WeakKeyDictionary[Follower, None] = weakref.WeakKeyDictionary()
        self.on_host_lost: Callable[[], None] = lambda: None
        self._post = post

    @classmethod
    def of_one(cls, post: Post, peer: Peer) -> "Roster":
        """For something that lives in one node and is never restarted. It follows nobody."""
        roster = cls(post, peer)
        roster.members[0] = Member(0, 0, peer.ref)
        return roster

    def fate(self, rank: int) -> Fate | None:
        member = self.members.get(rank)
        if member is not None and member.fate is not None:
            return (member.fate.clean and self.ending) or member.fate
        if self.layout is not None and (lost := self.lost_hosts.get(self.layout.host_of(rank))):
            return Fate(lost)
        return self.ending

    @property
    def ending(self) -> Fate | None:
        """Set once the anchor has gone, which takes the whole mesh with it."""
        fate = self.anchor.fate
        if fate is None or fate.clean or self.layout is None:
            return fate
        return Fate(f"has ended with its mesh, whose agent {fate.reason}")

    def apply(self, update: Update) -> None:
        self.layout = update.layout or self.layout
        changed = []
        dead = [(member.ref, member.fate) for member in update.members if member.fate]
        for ref, _ in dead:
            if peer := self._post.peers.get(ref.id):
                peer.catch_up()
        for member in update.members:
            known = self.members.get(member.rank)
            if known is None or known.incarnation <= member.incarnation:
                self.members[member.rank] = member
                changed.append(member.rank)
        for standing in update.standings:
            before = self.standings.get((standing.actor, standing.rank))
            if before is None or before.serial < standing.serial:
                self.standings[standing.actor, standing.rank] = standing
                self.version = max(self.version, standing.serial)
                changed.append(standing.rank)
        for host, reason in update.lost_hosts:
            if self.layout is not None and host not in self.lost_hosts:
                self.lost_hosts[host] = reason
                ranks = self.layout.ranks_of(host)
                changed += ranks
                dead.append((self.layout.agents[host], Fate(reason)))
                dead += [(self.members[at].ref, Fate(reason)) for at in ranks if at in self.members]

        # Followers come first: a supervisor must hear of a death before the calls that it fails.
        self._tell(changed)
        for ref, fate in dead:
            self._post.bury(ref.id, fate)
        if update.lost_hosts:
            self.on_host_lost()

    def end(self) -> None:
        assert self.ending is not None
        self._tell(range(1 if self.layout is None else self.layout.size))
        for peer in list(self._post.peers.values()):
            if peer.watched and peer.ref.warden and peer.ref.warden.id == self.anchor.ref.id:
                peer.bury(self.ending)

    def _tell(self, ranks: Sequence[int]) -> None:
        if ranks:
            for follower in list(self.followers):
                follower.roster_changed(ranks)


class Rosters:
    """One node's end of all this: its own registry, and the rosters that it follows."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._registry = Registry()
        self._following: dict[str, Roster] = {}
        post.handlers[ROSTER] = self._on_message

    def follow(self, anchor: NodeRef) -> Roster:
        if roster := self._following.get(anchor.id):
            return roster
        peer = self._post.peer(anchor)
        roster = Roster(self._post, peer)
        if peer.fate is None:
            self._following[anchor.id] = roster
            peer.on_death.append(lambda _: self._following.pop(anchor.id).end())
            peer.send(ROSTER, _SUBSCRIBE)
        return roster

    def watch(self, peer: Peer) -> bool:
        """See to it that `peer` is buried when its warden says so, if it has one in reach."""
        warden = peer.ref.warden
        if warden is None or warden.address_from(self._post.ref.host) is None:
            return False
        if ending := self.follow(warden).ending:
            peer.bury(ending)
        return True

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        if head == _SUBSCRIBE:
            self._registry.subscribe(peer)
        elif head == _PUBLISH:
            self._registry.publish(body)
        elif roster := self._following.get(peer.ref.id):
            roster.apply(_decode(body))
