"""A block's worker processes, rank by rank."""

from collections.abc import Callable, Collection, Sequence

import anyio

from meshcore._actors.client.calls import Call, ask
from meshcore._actors.client.client import Target
from meshcore._actors.policies import Restart
from meshcore._actors.running.settings import Settings
from meshcore._actors.supervision.children import Death, node_services_spec
from meshcore._agent import messages
from meshcore._base.errors import summarize
from meshcore._base.loop import Notifier, logger, start_protected
from meshcore._base.shape import Selection, Shape
from meshcore._delivery.membership import lost_with_host
from meshcore._delivery.peer import Peer
from meshcore._procs.blocks import Running
from meshcore._procs.environments import Environments
from meshcore._procs.remote_agent import Health, RemoteAgent

_KILL_PATIENCE = 1.0


class _Farewell(Call):
    """Its answer is the process's exit, which would otherwise wait to repeat what it had said."""

    WANTS_ANSWERS = False


class ProcPool:
    can_replace = True

    def __init__(self, running: Running, procs: Selection, replica: int | None = None) -> None:
        """A `replica` shares its agents with the others."""
        runtime, agents, config = running.node.runtime, running.agents, running.config
        self.seed_node, self.name = agents.leader.ref, running.plan.name
        self.shape, self.procs, self.replica = procs.shape, procs.ranks, replica
        size = agents.layout.size
        self.services = self.shape if len(self.procs) == size else Shape({"rank": size})
        for rank, proc in enumerate(self.procs):
            agents.labels[proc] = self.shape.label(rank, replica)
            agents.output.add_rank(proc, rank, replica)
        self.on_death: Callable[[int, Death], None] = lambda rank, death: None
        self._runtime = runtime
        self._is_real = runtime.remoting.platform.is_real
        self._agents = agents
        self._plan = running.plan
        self._config = config
        self._environments = Environments(agents, running.plan, procs, replica)
        self._membership = runtime.client.memberships.follow(self.seed_node)
        # It follows before any route does, so that a failure precedes its effects (G6).
        self._membership.followers[self] = None
        self._services = runtime.client.routes(
            node_services_spec(self.seed_node, self.services, config)
        )
        self._incarnations = agents.incarnations
        self._running: set[int] = set()  # asked for, and not yet seen to have died
        self._retired: set[int] = set()  # any death is as planned
        self._is_terminating = False  # a clean exit is as planned
        self._ranks: dict[Peer, int] = {}
        self._started_by: dict[int, RemoteAgent] = {}
        self._not_set_up: set[int] = set()
        self._verdicts: dict[int, Death] = {}  # on those that this node has had killed
        self._starting = anyio.Lock(fast_acquire=True)
        self._changed = Notifier()

    @property
    def running(self) -> Collection[int]:
        return self._running - self._retired

    @property
    def has_collectives(self) -> bool:
        return self._agents.has_collectives

    def is_stranded(self, procs: Collection[int]) -> bool:
        """Whether any has lost its host for good."""
        agents = self._agents
        return not agents.leading.is_up or any(agents.is_stranded(agents.at(it)) for it in procs)

    def retire(self, procs: Collection[int]) -> None:
        self._retired.update(procs)

    async def find_hosts(self, procs: Collection[int]) -> dict[int, str]:
        agents = self._agents
        await self._replace_hosts({it for it in map(agents.at, procs) if not it.is_up})
        return {
            proc: lost_with_host(agent.peer.ref, down.reason) + agents.why_stranded(agent)
            for proc in procs
            if (down := (agent := agents.at(proc)).peer.down_reason)
        }

    async def replace(self, procs: Collection[int], why: str) -> None:
        if not procs:
            return
        self.retire(procs)
        with anyio.move_on_after(self._config.grace):
            await self._terminate(procs, drain=False, to_restart=why)
        await self._kill(procs)
        await self._replace_hosts(set(filter(self._is_to_be_left, {*map(self._agents.at, procs)})))
        async with self._starting:
            await self._start(procs)
        self.membership_changed(list(procs))  # its host may be lost already
        await self._wait_for(procs, self._is_starting)
        if self._plan.setup is not None and not self._is_terminating:
            settings = Settings.here() if self._is_real else None
            async with anyio.create_task_group() as group:
                for rank in filter(self._running.__contains__, procs):
                    start_protected(group, self._set_up, rank, settings)

    async def wait_until_started(self, procs: Collection[int]) -> None:
        await self._wait_for(procs, lambda it: it in self._running and self._is_unready(it))

    async def terminate_children(self, *, drain: bool) -> None:
        self._is_terminating = True
        self._changed.notify()
        self._agents.widen_output()
        await self._terminate(self.procs, drain=drain)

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
        deaths = []
        for rank in filter(self._running.__contains__, ranks):
            if death := self._death_of(rank):
                self._running.remove(rank)
                deaths.append((rank, self._verdicts.pop(rank, death)))
            elif self._has_reported(rank):
                peer = self._runtime.remoting.peer(self._membership.members[rank].ref)
                if peer not in self._ranks:
                    peer.on_death.append(self._on_peer_down)
                    self._ranks[peer] = rank
        # Only now, since a supervisor's response changes the membership, and so comes back here.
        for rank, death in deaths:
            expected = rank in self._retired or (self._is_terminating and death.is_clean)
            if not expected and not self._runtime.guard.is_closed:
                self.on_death(rank, death)
        self._changed.notify()

    def _death_of(self, rank: int) -> Death | None:
        membership, agents, agent = self._membership, self._agents, self._started_by[rank]
        lost = membership.lost_hosts.get(agent.peer.ref.id) or membership.ending
        down_reason = (self._has_reported(rank) and membership.down_reason(rank)) or lost
        if not down_reason:
            return None
        reason, is_final = down_reason.reason, bool(lost) and not agents.may_replace(agent)
        return Death(reason + agents.why_stranded(agent), down_reason.clean, is_final)

    def _is_to_be_left(self, agent: RemoteAgent) -> bool:
        """One that is about to stop is left as soon as this block has nothing running there."""
        if agent.health is Health.ENDING and self.replica is None:
            return all(self._started_by[rank] is not agent for rank in self._running)
        return not agent.is_up

    async def _replace_hosts(self, leaving: Collection[RemoteAgent]) -> None:
        if leaving:
            async with anyio.create_task_group() as group:
                for host, agent in enumerate(self._agents.hosts):
                    if agent in leaving:
                        start_protected(group, self._agents.replace, host)

    async def _start(self, procs: Collection[int]) -> None:
        agents, policy = self._agents, self._plan.on_failure
        hung_after = policy.hung_after if isinstance(policy, Restart) else None
        chosen = {rank: agents.at(rank) for rank in procs}  # as those that the GPUs are asked of
        environments = await self._environments.work_out(procs, is_whole=not self._running)
        await anyio.lowlevel.checkpoint_if_cancelled()  # or nothing may be left to stop them
        orders: dict[RemoteAgent, list[messages.NewWorker]] = {}
        for rank, env in environments.items():
            self._incarnations[rank] = self._incarnations.get(rank, -1) + 1
            self._running.add(rank)
            self._retired.discard(rank)
            self._started_by[rank] = chosen[rank]
            if self._plan.setup is not None:
                self._not_set_up.add(rank)
            who = agents.neighbours(rank), self._plan.worker(agents.labels[rank])
            worker = messages.NewWorker(rank, self._incarnations[rank], env, *who, hung_after)
            orders.setdefault(chosen[rank], []).append(worker)
        for agent, workers in orders.items():
            messages.tell(agent.peer, messages.Start(workers))

    async def _set_up(self, rank: int, settings: Settings | None) -> None:
        service = Target(self._runtime.client, self._services, (rank,))
        try:
            await ask(service, "take_settings", settings)  # which say where to import it from
            await ask(service, "set_up", self._plan.setup)
        except Exception as error:
            self._condemn(rank, Death(f"raised, in its setup, {summarize(error)}", error=error))
            await self._wait_until_gone([rank])
        self._not_set_up.discard(rank)
        self._changed.notify()

    def _condemn(self, rank: int, death: Death) -> None:
        if rank in self._running:
            self._verdicts.setdefault(rank, death)
            self._agents.tell_host_of(rank, messages.Kill(rank))

    async def _wait_for(self, procs: Collection[int], is_pending: Callable[[int], bool]) -> None:
        for rank in procs:
            while not self._is_terminating and (rank in self._retired or is_pending(rank)):
                await self._changed.wait()

    def _is_unready(self, rank: int) -> bool:
        return rank in self._not_set_up or not self._has_reported(rank)

    def _on_peer_down(self, peer: Peer) -> None:
        """A live worker that this node has given up on is of no use, so make its death a fact."""
        rank = self._ranks.pop(peer)
        is_current = (
            self._has_reported(rank) and self._membership.members[rank].ref.id == peer.ref.id
        )
        if peer.down_reason and is_current and not self._runtime.guard.is_closed:
            self._condemn(rank, Death(peer.down_reason.reason, is_clean=peer.down_reason.clean))

    def _has_reported(self, rank: int) -> bool:
        member = self._membership.members.get(rank)
        return member is not None and member.incarnation == self._incarnations[rank]

    def _is_starting(self, rank: int) -> bool:
        return rank in self._running and not self._has_reported(rank)

    async def _terminate(
        self, procs: Collection[int], *, drain: bool, to_restart: str = ""
    ) -> None:
        running = [rank for rank in procs if rank in self._running]
        unborn = [rank for rank in running if self._is_starting(rank)]
        self.retire(unborn)
        for rank in unborn:
            self._agents.tell_host_of(rank, messages.Kill(rank))
        if started := tuple(rank for rank in running if not self._is_starting(rank)):
            call = _Farewell(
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
