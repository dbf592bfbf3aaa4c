"""The owner's side of `open_hosts`: which host is at each place, and the guests that run there.

Blocks reach it as a system actor, so they may be opened in any process.
- A place whose host is lost gets a spare at once. One whose host has had notice gets a spare when a
  block asks, and blocks that are still on the old host follow when they must.
- A host that has given up its place is a spare in turn, if it is still well enough once it is idle.
  So is its successor, where the launcher makes one unasked.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence

import msgspec
from anyio.abc import TaskGroup

from meshcore._actors.endpoints import Actor, endpoint
from meshcore._agent import messages
from meshcore._agent.resources import Resources
from meshcore._base.address import NodeRef
from meshcore._base.errors import MeshError
from meshcore._base.loop import logger, start_protected
from meshcore._procs.agents import Agents
from meshcore._procs.remote_agent import AgentGone, Health, RemoteAgent


class HostInfo(msgspec.Struct, frozen=True):
    name: str
    agent: str  # its id
    resources: Resources


class Allocation(Actor):
    def __init__(self, agents: Agents, spares: int, group: TaskGroup) -> None:
        self.hosts: list[HostInfo] = []  # by place
        self._agents = agents
        self._group = group
        self._places = list(range(len(agents.hosts) - spares))  # each has a host's number
        self._spares = list(range(len(self._places), len(agents.hosts)))
        self._known: dict[RemoteAgent, HostInfo] = {}
        self._guests: dict[str, RemoteAgent] = {}

    async def survey(self) -> None:
        await self._describe(everyone := list(self._agents.hosts))
        for agent in everyone:
            _check_up(agent)
        self.hosts += (self._known[everyone[host]] for host in self._places)
        self._agents.on_loss = self._on_loss

    def places_of(self, host: int) -> tuple[int, ...]:
        return (self._places.index(host),) if host in self._places else ()

    @endpoint(concurrent=True)
    async def run_guest(self, place: int | None, id: str, boot: bytes) -> AsyncIterator[object]:
        """With no `place`, beside the leader. The guest ends with this stream, if not before.

        The first item is the guest and the id of its host's agent, and the second how it ended.
        """
        if place is not None and self._at(place).health >= Health.ENDING:
            with contextlib.suppress(MeshError):
                await self._move(place, may_wait=not self._at(place).is_up)
        _check_up(agent := self._agents.leading if place is None else self._at(place))
        self._guests[id] = agent
        try:
            yield await agent.ask(messages.StartGuest(id, boot), NodeRef), agent.peer.ref.id
            yield await agent.ask(messages.WaitForGuest(id), str)
        except AgentGone:
            assert agent.peer.down_reason is not None
            yield agent.peer.down_reason.reason
        finally:
            messages.tell(self._guests.pop(id).peer, messages.Dismiss(id))

    @endpoint(concurrent=True)
    async def dismiss_guest(self, id: str) -> None:
        if agent := self._guests.get(id):
            messages.tell(agent.peer, messages.Dismiss(id))

    @endpoint(concurrent=True)
    async def replace(self, place: int, left: str, is_lost: bool) -> None:
        """For a block that has lost the host whose agent is `left`, or wishes to leave it."""
        agent = self._at(place)
        # A block may give up on a host first. If that is the end of it, the block asks again.
        if agent.health < Health.ENDING and (is_lost or agent.peer.ref.id != left):
            return
        await self._move(place, may_wait=is_lost)

    def _at(self, place: int) -> RemoteAgent:
        return self._agents.hosts[self._places[place]]

    def _on_loss(self, host: int) -> None:
        peer = self._agents.hosts[host].peer
        assert peer.down_reason is not None
        logger.warning("%s is lost, as its agent %s", peer.ref.hostname, peer.down_reason.reason)
        for place in self.places_of(host):
            self._take_spare(place)
        if host in self._spares and self._agents.source.have_successors:
            start_protected(self._group, self._renew_spare, host)

    async def _renew_spare(self, host: int) -> None:
        agents, old = self._agents, self._agents.hosts[host]
        if await agents.replace(host):
            await self._describe([agents.hosts[host]])
            logger.warning("%s is back, as a spare", old.peer.ref.hostname)
        elif refusal := agents.refusal_for(old):
            logger.warning("%s is not back as a spare: %s", old.peer.ref.hostname, refusal)

    def _take_spare(self, place: int) -> bool:
        hosts, to_beat = self._agents.hosts, min(self._at(place).health, Health.ENDING)
        known = (host for host in self._spares if hosts[host] in self._known)
        idle = (host for host in known if hosts[host] not in self._guests.values())
        spare = min(idle, key=lambda host: hosts[host].health, default=None)
        if spare is None or hosts[spare].health >= to_beat:
            return False
        old, new = self.hosts[place], self._known[hosts[spare]]
        logger.warning("the spare %s takes the place of %s", new.name, old.name)
        self._spares[self._spares.index(spare)] = self._places[place]
        self._places[place], self.hosts[place] = spare, new
        return True

    async def _move(self, place: int, *, may_wait: bool) -> None:
        """With `may_wait`, the launcher is asked for a new host once the old one has ended."""
        agents, host, old = self._agents, self._places[place], self._at(place)
        if self._take_spare(place):
            return
        if may_wait and agents.source.can_replace:
            await old.wait_until_lost()
            if self._places[place] != host:
                return
            if await agents.replace(host):
                await self._describe([new := agents.hosts[host]])
                _check_up(new)
                self.hosts[place] = self._known[new]
                return
        raise MeshError(" and ".join(filter(None, ["no spare is left", agents.refusal_for(old)])))

    async def _describe(self, agents: Sequence[RemoteAgent]) -> None:
        found = await self._agents.ask(dict.fromkeys(agents, messages.Describe()), Resources)
        for agent, resources in found.items():
            self._known[agent] = HostInfo(agent.peer.ref.hostname, agent.peer.ref.id, resources)


def _check_up(agent: RemoteAgent) -> None:
    if lost := agent.peer.down_reason:
        raise MeshError(f"{agent.peer.ref.hostname} is lost, as its agent {lost.reason}") from None
