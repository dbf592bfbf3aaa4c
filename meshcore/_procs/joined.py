"""A mesh of processes that something else started, each of which runs this.

Every rank is the owner of what it spawns, so each has a supervisor and a seed node of its own.
There is no agent. Each rank keeps a call open at every other, which is answered when that one
reaches a stage of leaving, or fails; and which fails if it dies.
"""

import contextlib
import enum
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Final

import anyio
import attrs
import msgspec

from meshcore._actors.client.calls import Call, ask
from meshcore._actors.client.client import Target
from meshcore._actors.core import NodeCore, NodePlan, run_node
from meshcore._actors.endpoints import Actor, endpoint
from meshcore._actors.handles.wrappers import PackedError
from meshcore._actors.model.messages import Ref
from meshcore._actors.running.cell import start_system_actor
from meshcore._actors.supervision.children import FixedPool, node_services_spec
from meshcore._actors.supervision.supervisor import Supervisor
from meshcore._base.address import NodeRef, TcpAddress
from meshcore._base.config import Config
from meshcore._base.deadline import Deadline
from meshcore._base.errors import (
    ActorDied,
    Failure,
    SupervisionError,
    barrier_timeout,
    lone,
    summarize,
)
from meshcore._base.loop import Notifier, start_protected
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.shape import Selection, Shape
from meshcore._delivery.membership import Member, Memberships, Update, publish
from meshcore._delivery.remoting import Remoting, open_remoting
from meshcore._procs.agents import ENDED
from meshcore._procs.procs import Ownership, ProcMesh
from meshcore._transport.keys import Keyring
from meshcore._transport.platform import Platform

_PROGRESS: Final = 2  # the id of a system actor


class _Stage(enum.IntEnum):
    OPEN = 0
    JOINED = 1  # it has a link to every rank
    LEFT = 2  # its body has ended
    STOPPED = 3  # so have the actors that it owns


class _News(msgspec.Struct, frozen=True):
    """The first failure, as it goes from rank to rank (G6)."""

    rank: int
    reason: str
    error: PackedError | None = None


class _Progress(Actor):
    def __init__(self) -> None:
        self.stage = _Stage.OPEN
        self.news: _News | None = None
        self.changed = Notifier()

    @endpoint(concurrent=True)
    async def wait_for(self, stage: _Stage) -> _News | None:
        while self.stage < stage and self.news is None:
            await self.changed.wait()
        return self.news


class Joiner(FixedPool):
    """One rank. It is also its supervisor's pool."""

    seed_node: NodeRef

    def __init__(self, node: NodeCore, rank: int, size: int, trace: str | None) -> None:
        self.shape = Shape({"rank": size})
        self._node = node
        self._runtime = node.runtime
        self._rank = rank
        self._trace = trace
        self._progress = _Progress()
        self._stages = dict.fromkeys(range(size), -1)
        self._block: OwnerScope[ProcMesh] = OwnerScope()
        start_system_actor(self._runtime, _PROGRESS, "the process", self._progress)

    def listen(self, ip: str) -> NodeRef:
        self._node.listen_for_hosts(ip)
        return self._node.remoting.ref

    @contextlib.asynccontextmanager
    async def join(self, refs: Sequence[NodeRef], deadline: Deadline) -> AsyncIterator[ProcMesh]:
        async with self._block.open(functools.partial(self._serve, refs)) as procs:
            try:
                with anyio.CancelScope(deadline=deadline.at) as scope:
                    await self._wait_for(_Stage.OPEN)
                    await self._meet_at(_Stage.JOINED)
                if scope.cancelled_caught:
                    missing = self._short_of(_Stage.OPEN) or self._short_of(_Stage.JOINED)
                    what = "connecting the ranks of join()"
                    raise barrier_timeout(what, len(refs), missing, deadline.timeout)
                yield procs
                sender = self._runtime.client.program
                await sender.wait_for(list(sender.casts))
                sender.let_go()  # while the other ranks can still be told that this one has failed
                await self._meet_at(_Stage.LEFT)
            except BaseException as error:
                failure = self._block.failure
                self._confess(lone(error) if failure is None else failure)
                raise

    async def terminate_children(self, *, drain: bool) -> None:
        if not self._short_of(_Stage.JOINED):  # or there are no actors, and perhaps no links
            call = Call(self._services, "stop_owned", (self._supervisor.id, drain), {})
            await call.run(patient=True)

    async def close(self) -> None:
        """The others may still be stopping actors of theirs in this process."""
        if (failure := self._block.failure) is not None:
            self._confess(failure)
        if tracer := self._node.tracing.tracer:
            tracer.flush()  # while rank 0 is sure to be there
        with self._block.gently():
            await self._meet_at(_Stage.STOPPED)

    async def _serve(self, refs: Sequence[NodeRef]) -> None:
        node, client = self._node, self._runtime.client
        remoting, config = node.remoting, node.plan.config
        async with (
            _open_seed_node(remoting, refs) as self.seed_node,
            anyio.create_task_group() as group,
        ):
            routes = client.routes(node_services_spec(self.seed_node, self.shape, config))
            self._services = Target(client, routes, range(len(refs)))
            self._supervisor = Supervisor(node.supervisors, self, self._block, config)
            for rank, ref in enumerate(refs):
                start_protected(group, self._watch, rank, ref)
            node.inspector.siblings = list(refs)
            writer = refs[0] if self._rank else None
            with node.tracing.trace(self._trace, f"rank {self._rank}", writer):
                await self._supervisor.run(self._make_mesh)
            remoting.mark_down(self.seed_node.id, ENDED)
            group.cancel_scope.cancel()

    async def _make_mesh(self) -> ProcMesh:
        supervisor = self._supervisor
        statistics = self._node.telemetry.statistics_of(supervisor.children.pool.seed_node.id)
        ownership = Ownership(self._node, supervisor, self._block, statistics, self._rank)
        whole = Selection.whole(self.shape)
        return ProcMesh(self._runtime, supervisor.ref, self.seed_node.id, whole, ownership)

    async def _watch(self, rank: int, ref: NodeRef) -> None:
        progress = self._runtime.client.target(Ref(ref, _PROGRESS), "the process")
        for stage in _Stage:
            try:
                news = await ask(progress, "wait_for", stage)
            except ActorDied:
                down_reason = self._node.remoting.peer(ref).down_reason
                if self._stages[rank] >= _Stage.LEFT and down_reason and down_reason.clean:
                    self._stages[rank] = _Stage.STOPPED
                    return self._progress.changed.notify()
                news = _News(
                    rank,
                    f"rank {rank} {ref.place} {down_reason.reason if down_reason else 'is gone'}",
                )
            if news is not None:
                return self._hear(news)
            self._stages[rank] = stage
            self._progress.changed.notify()

    def _hear(self, news: _News) -> None:
        if self._progress.news is None:
            self._tell(news)
            error = news.error.unpack() if news.error else None
            self._block.fail(SupervisionError(Failure(news.rank, None, news.reason, error)))

    def _confess(self, error: BaseException) -> None:
        if self._progress.news is None:
            is_cancelled = isinstance(error, anyio.get_cancelled_exc_class())
            what = "was cancelled" if is_cancelled else f"raised {summarize(error)}"
            packed = (
                PackedError.pack(self._runtime, error) if isinstance(error, Exception) else None
            )
            here = self._node.remoting.ref
            self._tell(_News(self._rank, f"rank {self._rank} {here.place} {what}", packed))

    def _tell(self, news: _News) -> None:
        self._progress.news = news
        self._progress.changed.notify()

    def _short_of(self, stage: _Stage) -> list[int]:
        return [rank for rank, reached in self._stages.items() if reached < stage]

    async def _meet_at(self, stage: _Stage) -> None:
        self._progress.stage = stage
        self._progress.changed.notify()
        await self._wait_for(stage)

    async def _wait_for(self, stage: _Stage) -> None:
        for rank in self._stages:
            while self._stages[rank] < stage:
                await self._progress.changed.wait()


@contextlib.asynccontextmanager
async def open_joiner(
    rank: int, size: int, platform: Platform, config: Config
) -> AsyncIterator[Joiner]:
    untraced = attrs.evolve(config, trace=None)  # until it is known where rank 0 is
    plan = NodePlan(platform.new_ref(), Keyring.generate(), platform, untraced, None, rank)
    async with run_node(plan) as node:
        yield Joiner(node, rank, size, config.trace)


@contextlib.asynccontextmanager
async def _open_seed_node(beside: Remoting, refs: Sequence[NodeRef]) -> AsyncIterator[NodeRef]:
    """The node cannot be it, being the seed node of its own actors, for which it is rank 0."""
    id = f"{beside.platform.new_id():x}"
    ref = msgspec.structs.replace(beside.ref, id=id, tcp=None, leader=None)
    async with open_remoting(ref, beside.keyring, beside.platform, beside.config) as remoting:
        assert beside.tcp_host is not None
        remoting.listen(TcpAddress(beside.tcp_host, 0))
        Memberships(remoting)
        members = [Member(rank, 0, each) for rank, each in enumerate(refs)]
        publish(remoting.peer(remoting.ref), Update(members))
        yield remoting.ref
