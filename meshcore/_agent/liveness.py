"""Whether a host is still there, judged from agent to agent, so that user code has no say (G8).

Each agent and the owner's agent, the *leader*, send each other heartbeats. After `host_timeout` of
silence the leader declares that host lost, and the agent, for its part, ends with its workers.
Silence is counted in this agent's own heartbeats, so time for which it was stopped does not count.
"""

from collections.abc import Callable
from typing import NoReturn

import anyio

from meshcore._agent.messages import Heartbeat, Register, tell
from meshcore._base.loop import start_protected
from meshcore._delivery.membership import Memberships, Update, publish
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting

_HEARTBEATS_PER_TIMEOUT = 20
# A redial after a shorter outage must have time to succeed.
_MISSED_HEARTBEATS = _HEARTBEATS_PER_TIMEOUT + 3


class Liveness:
    def __init__(
        self, remoting: Remoting, memberships: Memberships, on_cut_off: Callable[[Peer], None]
    ) -> None:
        self._remoting = remoting
        self._memberships = memberships
        self._on_cut_off = on_cut_off
        self._silence: dict[Peer, int] = {}
        self._is_beating = False

    def follow(self, registered: Register) -> None:
        """Listen for the leader, or as the leader for each agent that is new."""
        remoting = self._remoting
        if registered.leader.id != remoting.ref.id:
            self._listen_for(remoting.peer(registered.leader), self._on_cut_off)
        else:
            # This marks down the agents that the owner reports lost.
            self._memberships.follow(remoting.ref)
            for agent in registered.layout.agents:
                if agent.id != remoting.ref.id:
                    self._listen_for(remoting.peer(agent), self._report)
        if self._silence and not self._is_beating:
            self._is_beating = True
            start_protected(remoting.group, self._heartbeat)

    def heard_from(self, peer: Peer) -> None:
        if peer in self._silence:
            self._silence[peer] = 0

    def _report(self, peer: Peer) -> None:
        assert peer.down_reason is not None
        me = self._remoting.peer(self._remoting.ref)
        publish(me, Update(lost_hosts=[(peer.ref, peer.down_reason.reason)]))

    def _listen_for(self, peer: Peer, on_death: Callable[[Peer], None]) -> None:
        if peer not in self._silence and peer.down_reason is None:
            self._silence[peer] = 0
            peer.watched = True
            peer.on_death += [self._silence.pop, on_death]

    async def _heartbeat(self) -> NoReturn:
        timeout = self._remoting.config.host_timeout
        while True:
            await anyio.sleep(timeout / _HEARTBEATS_PER_TIMEOUT)
            for peer in list(self._silence):
                self._silence[peer] += 1
                if self._silence[peer] < _MISSED_HEARTBEATS:
                    tell(peer, Heartbeat())
                else:
                    peer.mark_down(DownReason(f"was silent for {timeout:g} s"))
