"""Whether a host is still there, judged from agent to agent, so that user code has no say (G8).

Each agent and the owner's agent, the *warden*, send each other beats. After `host_timeout` of
silence the warden declares that host lost, and the agent, for its part, ends with its workers.
Silence is counted in this agent's own beats, so time for which it was stopped does not count.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import anyio

from meshcore._agent.messages import Beat, Enlist, tell
from meshcore._base.address import NodeRef
from meshcore._base.loop import start_protected
from meshcore._delivery.peer import Fate, Peer
from meshcore._delivery.post import Post
from meshcore._delivery.roster import Rosters, Update, publish
from meshcore._protocol.frames import BYE

_BEATS_PER_TIMEOUT = 20
_SILENT_BEATS = _BEATS_PER_TIMEOUT + 3  # a redial after a shorter outage must have time to land


def host_lost(host: int, hostname: str, how: str) -> Update:
    return Update(lost_hosts=[(host, f"was lost with its host, {hostname}, whose agent {how}")])


class Liveness:
    def __init__(self, post: Post, rosters: Rosters, on_cut_off: Callable[[], None]) -> None:
        self._post = post
        self._rosters = rosters
        self._on_cut_off = on_cut_off
        self._silence: dict[Peer, int] = {}

    def start(self, enlisted: Enlist) -> None:
        post = self._post
        if enlisted.warden.id != post.ref.id:
            self._listen_for(post.peer(enlisted.warden), lambda _: self._on_cut_off())
        else:
            self._rosters.follow(post.ref)  # which buries the agents that the owner reports lost
            self._watch_hosts(enlisted.layout.agents)
        if self._silence:
            start_protected(post.group, self._beat)

    def heard_from(self, peer: Peer) -> None:
        if peer in self._silence:
            self._silence[peer] = 0

    def say_goodbye(self) -> None:
        for peer in self._silence:
            peer.signal(BYE, b"has lost its owner")

    def _watch_hosts(self, agents: Sequence[NodeRef]) -> None:
        me = self._post.peer(self._post.ref)
        hosts = {self._post.peer(agent): host for host, agent in enumerate(agents)}

        def report(peer: Peer) -> None:
            assert peer.fate is not None
            publish(me, host_lost(hosts[peer], peer.ref.hostname, peer.fate.reason))

        for peer in hosts:
            if peer is not me:
                self._listen_for(peer, report)

    def _listen_for(self, peer: Peer, on_death: Callable[[Peer], None]) -> None:
        self._silence[peer] = 0
        peer.watched = True
        peer.on_death += [self._silence.pop, on_death]

    async def _beat(self) -> NoReturn:
        timeout = self._post.config.host_timeout
        while True:
            await anyio.sleep(timeout / _BEATS_PER_TIMEOUT)
            for peer in list(self._silence):
                self._silence[peer] += 1
                if self._silence[peer] < _SILENT_BEATS:
                    tell(peer, Beat())
                else:
                    peer.bury(Fate(f"was silent for {timeout:g} s"))
