"""Blocks of processes that come and go on one set of hosts: what a pool is made of.

Each host has `MAX_PER_HOST` ranks under the one seed node, and a replica is given some that are
free. So it needs no agent of its own, and its start costs only the forks.
- A replica has a supervisor of its own, and fails, restarts and ends as any block does.
- Its first start is a restart of actors that have yet to be made. So failures then go by its
  policy, and it is held while `on_restart` runs.
- Its ranks go to another only once nothing runs there, and its actors' end has been announced.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from meshcore._actors.client.balancing import Balancer, Roster
from meshcore._actors.endpoints import Actor, endpoint
from meshcore._actors.handles.meshes import view_of
from meshcore._actors.handles.replicas import ReplicaSet
from meshcore._actors.model.messages import MeshSpec
from meshcore._actors.model.states import BLOCK_ENDED
from meshcore._actors.node import Node, node_of
from meshcore._actors.policies import Policy, Restart
from meshcore._actors.running.cell import start_system_actor
from meshcore._actors.running.child_specs import ChildSpec
from meshcore._actors.supervision.children import ChildState
from meshcore._actors.supervision.shutdown import Meet
from meshcore._actors.supervision.supervisor import Supervisor
from meshcore._agent import messages
from meshcore._base.errors import ActorDied, Failure, InvalidValue, UsageError
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.shape import Selection, Shape
from meshcore._delivery.statuses import Phase
from meshcore._procs.blocks import MAX_PER_HOST, Running, open_block
from meshcore._procs.plans import Plan
from meshcore._procs.pool import ProcPool
from meshcore._procs.remote_agent import Health

_NONE = Selection(Shape({"rank": 0}), ())


class Deployment:
    """One class with its arguments, and the roster of the meshes that have been made from them."""

    def __init__(self, running: Running, spec: MeshSpec, ranks: int, child_spec: ChildSpec) -> None:
        runtime = running.node.runtime
        self.child_spec = child_spec
        self._balancer = Balancer(runtime.client, spec, Roster(0))
        self._service = start_system_actor(runtime, spec.id, "the pool", _Rosters(self._balancer))
        self.replicas = ReplicaSet(runtime, spec, ranks, Roster(0))
        self.replicas.bind()

    def publish(
        self, live: Sequence["Replica"], new: Sequence["Replica"], is_growing: bool
    ) -> None:
        meshes, starting = (
            tuple(it.meshes[self] for it in some if self in it.meshes) for some in (live, new)
        )
        version = self._balancer.roster.version + 1
        self._balancer.update(Roster(version, meshes, starting, is_growing))

    def close(self) -> None:
        self._balancer.update(self._balancer.roster.ended())
        self._service.stop(BLOCK_ENDED, drain=False)


class _Rosters(Actor):
    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer

    @endpoint(concurrent=True)
    async def rosters(self) -> AsyncIterator[Roster]:
        while True:
            yield (roster := self._balancer.roster)
            while self._balancer.roster is roster:
                await self._balancer.changed.wait()


class Replica:
    """It has its ranks from when it is made, until its block has ended."""

    _supervisor: Supervisor

    def __init__(self, running: Running, procs: Selection, number: int) -> None:
        self.number = number
        self.meshes: dict[Deployment, MeshSpec] = {}
        self.hosts = {running.agents.layout.host_of(proc) for proc in procs.ranks}
        self._running = running
        self._procs = procs
        self._block: OwnerScope[None] = OwnerScope()
        self._pool = ProcPool(running, procs, number)
        self.hurry = self._block.hurry

    @property
    def is_stranded(self) -> bool:
        """Whether it has lost a host for good."""
        return self._pool.is_stranded(self._procs.ranks)

    @property
    def health(self) -> Health:
        """That of its worst host."""
        return max(self._running.agents.hosts[host].health for host in self.hosts)

    @property
    def is_restarting(self) -> bool:
        children = self._supervisor.children
        return any(it.state is ChildState.RESTARTING for it in children.in_procs(children.procs))

    def open(self, policy: Policy, meet: Meet) -> AbstractAsyncContextManager[None]:
        """Its block. Nothing runs in it until its first `restart`."""
        return self._block.open(functools.partial(self._serve, policy, meet))

    def enrol(self, deployments: Sequence[Deployment]) -> None:
        self.meshes = {it: self._supervisor.enrol(it.child_spec) for it in deployments}

    async def restart(self, policy: Restart, why: Failure) -> None:
        """It returns once that policy's `on_restart` has been told `why`, or it has failed."""
        await self._supervisor.restart(self._procs.ranks, [(policy, why)])

    async def spawn(self, deployment: Deployment) -> None:
        try:
            mesh = await self._supervisor.spawn(deployment.child_spec, self._procs, None, None)
        except UsageError:
            if (failure := self._block.failure) is None:
                raise
            raise ActorDied(f"replica {self.number} has failed: {failure}") from failure
        self.meshes[deployment] = view_of(mesh).spec

    async def unspawn(self, deployment: Deployment) -> None:
        if spec := self.meshes.pop(deployment, None):
            await self._supervisor.retire(spec.id, range(len(spec.procs)), drain=False)
        await self._supervisor.wait_for_cancelled_spawns()

    async def drain(self) -> None:
        """Give out no more slots, and wait for its work, however long that takes."""
        children, restarter = self._supervisor.children, self._supervisor.strategy.restarter
        members = [it for it in children.in_procs(children.procs) if it.is_live]
        before, sent = None, dict[int, object]()
        while (generations := [it.generation for it in members]) != before:
            before = generations  # a successor would have slots again
            await restarter.wait_until_idle()
            known = children.membership.members
            siblings = {known[proc].ref.id for proc in children.procs if proc in known}
            for procs in filter(None, (children.procs[:1], children.procs[1:])):  # the leader first
                await (call := children.order(procs, "quiesce", siblings)).run()
                sent |= zip(procs, call.results, strict=True)
        members = [it for it in members if it.state is ChildState.RUNNING]
        for child in members:
            child.drained = frames if isinstance(frames := sent[child.proc], dict) else None
        children.announce(members, Phase.OPEN)
        await self._running.agents.wait_until_published()  # before any death can be

    async def _serve(self, policy: Policy, meet: Meet) -> None:
        async def ready() -> None:
            pass

        running, pool = self._running, self._pool
        supervisor = self._supervisor = Supervisor(
            running.node.supervisors,
            pool,
            self._block,
            running.config,
            policy,
            running.plan.on_undeliverable,
        )
        supervisor.meet = meet
        pool.on_death = supervisor.strategy.process_died
        try:
            await supervisor.run(ready)
        finally:
            children = supervisor.children
            left = [it for it in children.in_procs(children.procs) if it.is_live]
            for child in left:
                child.state = ChildState.RETIRED
            children.announce(left, Phase.ENDED, "has ended with its replica")
            for group in children.groups.values():
                children.note_end(group)
            await pool.release()


class ReplicaHosts:
    """What `open_replica_hosts` gives."""

    def __init__(self, running: Running, supervisor: Supervisor) -> None:
        self.node: Node = node_of(running.node)
        runtime = running.node.runtime
        self.check_usable = runtime.guard.check_usable
        self.see_started_calls_out = supervisor.see_casts_out
        self.notices = running.notices
        self.statistics = running.node.telemetry.statistics_of(running.agents.leader.ref.id)
        self._running = running
        self._output = running.agents.output
        self._room: list[float] = []  # on each host, for how many more processes
        self._supervisor = supervisor

    @property
    def failure(self) -> BaseException | None:
        return self._running.block.failure

    def leave_output_unlabelled(self) -> None:
        self._output.is_labelled = False

    async def new_deployment(
        self, ranks: int, cls: Any, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Deployment:
        """Every replica's actors are made from the class and the arguments as they are now."""
        runtime, config = self._running.node.runtime, self._running.config
        child_spec = ChildSpec.write(runtime.payloads, cls, args, kwargs, as_owner=True)
        contexts = runtime.client.current_sender().contexts_now
        await child_spec.stage(runtime.payloads, contexts, config.bulk)
        spec = msgspec.structs.replace(
            self._supervisor.spec_for(child_spec, _NONE, None, None),
            seed_node=runtime.remoting.ref,
            sizes={},
            procs=(0,),
        )
        return Deployment(self._running, spec, ranks, child_spec)

    def health_of(self, host: int) -> Health:
        return self._running.agents.hosts[host].health

    async def leave(self, host: int) -> bool:
        """For a spare, or else for a new host once this one has ended. It says whether it has."""
        agents = self._running.agents
        if (old := agents.hosts[host]).health is Health.WELL:
            return True  # a restart has seen to it
        if not await agents.replace(host):
            await old.wait_until_lost()
        return agents.hosts[host] is not old or await agents.replace(host)

    async def count_room(self) -> None:
        """Before some calls of `new_replica`, since other blocks may hold GPUs."""
        agents, gpus = self._running.agents, self._running.plan.gpus
        questions: dict[Any, Any] = dict.fromkeys(agents.hosts, messages.CountRoom(gpus or 0))
        room = await agents.ask(questions, int) if gpus else {}
        self._room = [room.get(agent, math.inf) for agent in agents.hosts]

    def new_replica(self, number: int, shape: Shape, span: int) -> Replica:
        """On the `span` hosts with the fewest drawbacks. Its block must then be opened."""
        agents = self._running.agents
        layout, in_use = agents.layout, agents.labels
        loads = Counter(map(layout.host_of, in_use))

        def drawbacks(host: int) -> tuple[bool, Health, int]:
            return (
                self._room[host] < math.ceil(shape.size / span),
                self.health_of(host),
                loads[host],
            )

        everyone = range(len(agents.hosts))
        usable = [host for host in everyone if not agents.is_stranded(agents.hosts[host])]
        chosen = sorted(usable or everyone, key=drawbacks)[:span]
        procs: list[int] = []
        for at, host in enumerate(chosen):
            self._room[host] -= (share := len(range(at, shape.size, len(chosen))))
            procs += itertools.islice(
                (it for it in layout.ranks_of(host) if it not in in_use), share
            )
        if len(procs) < shape.size:
            raise InvalidValue(f"replica {number} would take a host past {MAX_PER_HOST} processes")
        return Replica(self._running, Selection(shape, tuple(sorted(procs))), number)


class _NoProcs(ProcPool):
    """Closing it disowns the agents, so it first waits for the replicas' blocks to end."""

    async def close(self) -> None:
        await self._agents.wait_until_unused()
        await super().close()


def open_replica_hosts(plan: Plan) -> AbstractAsyncContextManager[ReplicaHosts]:
    """A block with no process of its own. Its replicas' blocks must be inside it."""
    return open_block(plan, plan.launcher.hosts * MAX_PER_HOST, _supervise)


async def _supervise(running: Running) -> None:
    async def ready() -> ReplicaHosts:
        return ReplicaHosts(running, supervisor)

    pool, on_undeliverable = _NoProcs(running, _NONE), running.plan.on_undeliverable
    supervisor = Supervisor(
        running.node.supervisors, pool, running.block, running.config, None, on_undeliverable
    )
    await supervisor.run(ready)
