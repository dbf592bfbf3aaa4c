"""A block's worker processes, rank by rank."""

import bisect
from collections.abc import Callable, Collection, Sequence

import anyio

from meshcore._actors.client.calls import Call
from meshcore._actors.client.client import Target
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.supervision.children import node_services_spec
from meshcore._agent import messages
from meshcore._base.config import Config
from meshcore._base.loop import Notifier, logger
from meshcore._base.shape import Selection, Shape
from meshcore._delivery.peer import DownReason, Peer
from meshcore._procs.agents import Agents
from meshcore._procs.placement import Env, Placement, encode_variables

_KILL_PATIENCE = 1.0


class ProcPool:
    can_replace = True

    def __init__(
        self,
        runtime: Runtime,
        agents: Agents,
        procs: Selection,
        env: Env,
        config: Config,
        replica: int | None = None,
    ) -> None:
        """A `replica` shares its agents with the others."""
        self.seed_node = agents.leader.ref
        self.shape, self.procs, self.replica = procs.shape, procs.ranks, replica
        size = agents.layout.size
        self.services = self.shape if len(self.procs) == size else Shape({"rank": size})
        for rank, proc in enumerate(self.procs):
            agents.labels[proc] = self.shape.label(rank, replica)
        self.on_death: Callable[[int, DownReason, bool], None] = (
            lambda rank, down_reason, host_lost: None
        )
        self._runtime = runtime
        self._agents = agents
        self._env = env
        self._config = config
        self._membership = runtime.client.memberships.follow(self.seed_node)
        # It follows before any route does, so that a failure precedes its effects (G6).
        self._membership.followers[self] = None
        self._services = runtime.client.routes(
            node_services_spec(self.seed_node, self.services, config)
        )
        earlier = self._membership.members  # at ranks that another replica has had
        self._incarnations = {
            it: earlier[it].incarnation if it in earlier else -1 for it in self.procs
        }
        self._running: set[int] = set()  # asked for, and not yet seen to have died
        self._retired: set[int] = set()  # any death is as planned
        self._is_terminating = False  # a clean exit is as planned
        self._ranks: dict[Peer, int] = {}
        self._verdicts: dict[int, DownReason] = {}
        self._rendezvous = ""
        self._changed = Notifier()

    @property
    def running(self) -> Collection[int]:
        return self._running - self._retired

    def has_lost_a_host(self, procs: Collection[int]) -> bool:
        lost, host_of = self._membership.lost_hosts, self._agents.layout.host_of
        return bool(self._membership.ending) or any(host_of(proc) in lost for proc in procs)

    def retire(self, procs: Collection[int]) -> None:
        self._retired.update(procs)

    async def replace(self, procs: Collection[int], *, as_a_mesh: bool) -> None:
        if not procs:
            return
        self.retire(procs)
        with anyio.move_on_after(self._config.grace):
            await self._terminate(procs, drain=False, to_restart=True)
        await self._kill(procs)
        if as_a_mesh and callable(self._env):
            self._rendezvous = str(await self._agents.find_port(self.procs[0]) or self._rendezvous)
        # Every environment is worked out first, since the user's function may raise.
        for rank, env in [(rank, self._variables(rank)) for rank in procs]:
            self._incarnations[rank] += 1
            self._running.add(rank)
            self._retired.discard(rank)
            neighbours, label = self._agents.neighbours(rank), self._agents.labels[rank]
            start = messages.Start(rank, self._incarnations[rank], env, neighbours, label)
            self._agents.tell_host_of(rank, start)
        self.membership_changed(list(procs))  # its host may be lost already
        await self.wait_until_started(procs)

    async def wait_until_started(self, procs: Collection[int]) -> None:
        for rank in procs:
            while not self._is_terminating and (rank in self._retired or self._is_starting(rank)):
                await self._changed.wait()

    async def terminate_children(self, *, drain: bool) -> None:
        self._is_terminating = True
        self._changed.notify()
        self._agents.widen_output()
        await self._terminate(self.procs, drain=drain, to_restart=False)

    async def close(self) -> None:
        """Kill what is left, and let its last output through."""
        self._is_terminating = True
        self._changed.notify()
        if late := [self._agents.labels[rank] for rank in sorted(self.running)]:
            shown = ", ".join(late[:8]) + (", ..." if len(late) > 8 else "")
            logger.warning(
                "killing the workers that have not exited, since Config.grace (%g s) has passed "
                "or was cut short: %s",
                self._config.grace,
                shown,
            )
        self.retire(self.procs)
        with anyio.move_on_after(_KILL_PATIENCE):
            await self._kill(self.procs)
            await self._agents.flush()
        if self.replica is None:
            self._agents.disown()

    async def release(self) -> None:
        """Once it is closed: let other replicas have its ranks, when nothing runs there."""
        await self._wait_until_gone(self.procs)
        del self._membership.followers[self]
        for proc in self.procs:
            self._agents.release(proc)

    def membership_changed(self, ranks: Sequence[int]) -> None:
        membership, deaths = self._membership, []
        for rank in filter(self._incarnations.__contains__, ranks):
            host_lost = self.has_lost_a_host([rank])
            down_reason = (
                membership.down_reason(rank) if host_lost or self._has_reported(rank) else None
            )
            if down_reason is not None and rank in self._running:
                self._running.remove(rank)
                deaths.append((rank, self._verdicts.pop(rank, down_reason), host_lost))
            elif down_reason is None and self._has_reported(rank):
                peer = self._runtime.remoting.peer(membership.members[rank].ref)
                if peer not in self._ranks:
                    peer.on_death.append(self._on_peer_down)
                    self._ranks[peer] = rank
        # Only now, since a supervisor's response changes the membership, and so comes back here.
        for rank, down_reason, host_lost in deaths:
            expected = rank in self._retired or (self._is_terminating and down_reason.clean)
            if not expected and not self._runtime.guard.is_closed:
                self.on_death(rank, down_reason, host_lost)
        self._changed.notify()

    def _on_peer_down(self, peer: Peer) -> None:
        """A live worker that this node has given up on is of no use, so make its death a fact."""
        rank = self._ranks.pop(peer)
        is_current = rank in self._running and self._membership.members[rank].ref.id == peer.ref.id
        if (
            peer.down_reason
            and is_current
            and self._has_reported(rank)
            and not self._runtime.guard.is_closed
        ):
            self._verdicts[rank] = peer.down_reason
            self._agents.tell_host_of(rank, messages.Kill(rank))

    def _has_reported(self, rank: int) -> bool:
        member = self._membership.members.get(rank)
        return member is not None and member.incarnation == self._incarnations[rank]

    def _is_starting(self, rank: int) -> bool:
        return rank in self._running and not self._has_reported(rank)

    async def _terminate(self, procs: Collection[int], *, drain: bool, to_restart: bool) -> None:
        running = [rank for rank in procs if rank in self._running]
        unborn = [rank for rank in running if self._is_starting(rank)]
        self.retire(unborn)
        for rank in unborn:
            self._agents.tell_host_of(rank, messages.Kill(rank))
        if started := tuple(rank for rank in running if not self._is_starting(rank)):
            call = Call(
                Target(self._runtime.client, self._services, started),
                "terminate_children",
                (drain, to_restart),
                {},
            )
            call.start(patient=True)
        await self._wait_until_gone(running)

    async def _kill(self, procs: Collection[int]) -> None:
        for rank in procs:
            if rank in self._running:
                self._agents.tell_host_of(rank, messages.Kill(rank))
        await self._wait_until_gone(procs)

    async def _wait_until_gone(self, procs: Collection[int]) -> None:
        for rank in procs:
            while rank in self._running:
                await self._changed.wait()

    def _variables(self, proc: int) -> dict[bytes, bytes]:
        if not callable(self._env):
            return encode_variables(self._env or {})
        layout, rank = self._agents.layout, self.procs.index(proc)
        host = layout.host_of(proc)
        slots = layout.ranks_of(host)
        first, end = (bisect.bisect_left(self.procs, at) for at in (slots.start, slots.stop))
        placement = Placement(
            rank=rank,
            coords=self.shape.coords(rank),
            size=self.shape.size,
            host=layout.agents[host].hostname,
            local_rank=rank - first,
            local_size=end - first,
            rendezvous=self._rendezvous,
            replica=self.replica,
            slot=None if self.replica is None else slots.index(proc),
        )
        return encode_variables(self._env(placement))
