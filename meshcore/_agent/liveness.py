"""Whether a host is still there, judged from agent to agent, so that user code has no say (G8).

The owner's agent, the *leader*, sends heartbeats down the tree of relays, and the answers are
merged on the way up. After `host_timeout` of silence the leader declares a host lost, and the
agent, for its part, ends with its workers.
- No host is lost for the sake of one above it. The leader sends directly to any that has missed a
  few, to the higher ones first, since those may bring back all that are below them.
- A relayed heartbeat counts only for an agent that has a link to the leader. Others can reach one
  that has not, but its owner cannot.
- Silence is counted in this agent's own periods, so time for which it was stopped does not count.
"""

from collections.abc import Callable
from typing import NoReturn

import anyio

from meshcore._agent.messages import Alive, Heartbeat, Register, tell
from meshcore._base.loop import start_protected
from meshcore._base.ranks import RankSet
from meshcore._delivery.membership import Memberships, Update, publish
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.castplan import Layout, Position

_HEARTBEATS_PER_TIMEOUT = 20
# A redial after a shorter outage must have time to succeed.
_MISSED_HEARTBEATS = _HEARTBEATS_PER_TIMEOUT + 3
_MOST_PATIENCE = 6  # in heartbeats, with the relays
_GATHERING = 1 / 16  # of a period


class Liveness:
    def __init__(
        self, remoting: Remoting, memberships: Memberships, on_cut_off: Callable[[Peer], None]
    ) -> None:
        self._remoting = remoting
        self._memberships = memberships
        self._on_cut_off = on_cut_off
        self._period = remoting.config.host_timeout / _HEARTBEATS_PER_TIMEOUT
        self._silence: dict[Peer, int] = {}
        self._is_counting = False
        self._layout: Layout | None = None  # these two are the leader's
        self._agents: list[Peer] = []
        self._position: Position | None = None  # and the rest are any other's
        self._leader: Peer | None = None
        self._above: Peer | None = None  # which the latest heartbeat came from
        self._alive = RankSet()  # the hosts that it has yet to be told of

    def follow(self, registered: Register) -> None:
        """Listen for the leader, or as the leader for each agent that is new."""
        remoting, self._position, self._layout = (
            self._remoting,
            registered.position,
            registered.layout,
        )
        if self._layout is None:
            self._leader = remoting.peer(registered.leader)
            self._listen_for(self._leader, self._on_cut_off)
            self._leader.connect()
        else:
            # This marks down the agents that the owner reports lost.
            self._memberships.follow(remoting.ref)
            self._agents = list(map(remoting.peer, self._layout.agents))
            for agent in self._agents:
                if agent.ref.id != remoting.ref.id:
                    self._listen_for(agent, self._report)
        if self._silence and not self._is_counting:
            self._is_counting = True
            start_protected(remoting.group, self._count)

    def on_heartbeat(self, sender: Peer) -> None:
        if self._leader is None or self._position is None:  # it has yet to be registered
            return
        self._above = sender
        for child in self._position.children:
            tell(self._remoting.peer(child.agent), Heartbeat())
        if self._leader.links and self._leader in self._silence:
            self._silence[self._leader] = 0
            self.on_alive(RankSet.of([self._position.host]))

    def on_alive(self, hosts: RankSet) -> None:
        if self._layout is None:
            if not self._alive:
                start_protected(self._remoting.group, self._answer)
            self._alive |= hosts
            return
        for agent in map(self._agents.__getitem__, hosts):
            if agent in self._silence:
                self._silence[agent] = 0

    async def _answer(self) -> None:
        if self._position and self._position.children:
            await anyio.sleep(self._period * _GATHERING)
        alive, self._alive = self._alive, RankSet()
        if self._above is not None:
            tell(self._above, Alive(alive.bounds))

    def _report(self, peer: Peer) -> None:
        assert peer.down_reason is not None
        me = self._remoting.peer(self._remoting.ref)
        publish(me, Update(lost_hosts=[(peer.ref, peer.down_reason.reason)]))

    def _listen_for(self, peer: Peer, on_death: Callable[[Peer], None]) -> None:
        if peer not in self._silence and peer.down_reason is None:
            self._silence[peer] = 0
            peer.watched = True
            peer.on_death += [self._silence.pop, on_death]

    async def _count(self) -> NoReturn:
        timeout = self._remoting.config.host_timeout
        while True:
            await anyio.sleep(self._period)
            for peer in list(self._silence):
                self._silence[peer] += 1
                if self._silence[peer] >= _MISSED_HEARTBEATS:
                    peer.mark_down(DownReason(f"was silent for {timeout:g} s"))
            if self._layout is not None:
                self._beat(self._layout)

    def _beat(self, layout: Layout) -> None:
        """One that is lost is in `_silence` no more, and those just below it take its place."""
        branches = [(branch, 0) for branch in layout.branches()]
        while branches:
            branch, patience = branches.pop()
            silence = self._silence.get(agent := self._agents[branch.start])
            if silence is not None and silence > patience:
                tell(agent, Heartbeat())
            below = 0 if silence is None else min(max(2, patience + 1), _MOST_PATIENCE)
            branches += [(each, below) for each in layout.branches(branch[1:])]
