"""A mesh of processes that something else started, each of which runs this.

Every rank is the owner of what it spawns, so each has a supervisor and an anchor of its own. There
is no agent. Each rank keeps a call open at every other, which is answered when that one reaches a
stage of leaving, or fails; and which fails if it dies.
"""

import contextlib
import enum
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Final

import anyio
import attrs
import msgspec

from meshcore._actors.calls import Call
from meshcore._actors.crew import FixedPool, hosts_spec
from meshcore._actors.endpoints import Actor, endpoint
from meshcore._actors.host import start_system_actor
from meshcore._actors.meshes import ask, target_of
from meshcore._actors.messages import Ref
from meshcore._actors.node import Node, NodePlan, run_node
from meshcore._actors.sending import Target
from meshcore._actors.supervisor import Supervisor
from meshcore._actors.tracing import tracing
from meshcore._actors.wrappers import PackedError
from meshcore._base.address import NodeRef, TcpAddress
from meshcore._base.block import Block
from meshcore._base.config import Config
from meshcore._base.errors import (
    ActorDied,
    Failure,
    SupervisionError,
    barrier_timeout,
    lone,
    summarize,
)
from meshcore._base.loop import Signal, start_protected
from meshcore._base.shape import Selection, Shape
from meshcore._delivery.post import Post, open_post
from meshcore._delivery.roster import Member, Rosters, Update, publish
from meshcore._procs.agents import ENDED
from meshcore._procs.procs import Ownership, ProcMesh
from meshcore._transport.dial import Deadline
from meshcore._transport.keys import Keyring
from meshcore._transport.seams import Seams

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
        self.changed = Signal()

    @endpoint(concurrent=True)
    async def wait_for(self, stage: _Stage) -> _News | None:
        while self.stage < stage and self.news is None:
            await self.changed.wait()
        return self.news


class Joiner(FixedPool):
    """One rank. It is also its supervisor's pool."""

    anchor: NodeRef

    def __init__(self, node: Node, rank: int, size: int, trace: str | None) -> None:
        self.shape = Shape({"rank": size})
        self._node = node
        self._exchange = node._exchange
        self._rank = rank
        self._trace = trace
        self._progress = _Progress()
        self._stages = dict.fromkeys(range(size), -1)
        self._block: Block[ProcMesh] = Block()
        start_system_actor(self._exchange, _PROGRESS, "the process", self._progress)

    def listen(self, ip: str) -> NodeRef:
        self._node._listen_for_hosts(ip)
        return self._exchange.post.ref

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
                sender = self._exchange.sender
                await sender.wait_for(list(sender.casts))
                await self._meet_at(_Stage.LEFT)
            except BaseException as error:
                failure = self._block.failure
                self._confess(lone(error) if failure is None else failure)
                raise

    async def dismiss(self, *, drain: bool) -> None:
        if not self._short_of(_Stage.JOINED):  # or there are no actors, and perhaps no links
            call = Call(self._hosts, "stop_owned", (self._supervisor.id, drain), {})
            await call.run(patient=True)

    async def close(self) -> None:
        """The others may still be stopping actors of theirs in this process."""
        if (failure := self._block.failure) is not None:
            self._confess(failure)
        if tracer := self._exchange.tracer:
            tracer.flush()  # while rank 0 is sure to be there
        with self._block.gently():
            await self._meet_at(_Stage.STOPPED)

    async def _serve(self, refs: Sequence[NodeRef]) -> None:
        exchange, post, config = self._exchange, self._exchange.post, self._exchange.post.config
        async with _open_anchor(post, refs) as self.anchor, anyio.create_task_group() as group:
            routes = exchange.routes(hosts_spec(self.anchor, self.shape, config))
            self._hosts = Target(exchange, routes, range(len(refs)))
            self._supervisor = Supervisor(exchange, self._node._names, self, self._block, config)
            for rank, ref in enumerate(refs):
                start_protected(group, self._watch, rank, ref)
            self._node._inspector.siblings = list(refs)
            writer = refs[0] if self._rank else None
            with tracing(exchange, self._trace, f"rank {self._rank}", writer):
                await self._supervisor.run(self._make_mesh)
            post.bury(self.anchor.id, ENDED)
            group.cancel_scope.cancel()

    async def _make_mesh(self) -> ProcMesh:
        supervisor = self._supervisor
        ownership = Ownership(self._node, supervisor, self._block, self._rank)
        whole = Selection.whole(self.shape)
        return ProcMesh(self._exchange, supervisor.ref, self.anchor.id, whole, ownership)

    async def _watch(self, rank: int, ref: NodeRef) -> None:
        progress = target_of(self._exchange, Ref(ref, _PROGRESS), "the process")
        for stage in _Stage:
            try:
                news = await ask(progress, "wait_for", stage)
            except ActorDied:
                fate = self._exchange.post.peer(ref).fate
                if self._stages[rank] >= _Stage.LEFT and fate and fate.clean:
                    self._stages[rank] = _Stage.STOPPED
                    return self._progress.changed.notify()
                news = _News(rank, f"rank {rank} {ref.place} {fate.reason if fate else 'is gone'}")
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
                PackedError.pack(self._exchange, error) if isinstance(error, Exception) else None
            )
            self._tell(
                _News(
                    self._rank, f"rank {self._rank} {self._exchange.post.ref.place} {what}", packed
                )
            )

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
async def open_joiner(rank: int, size: int, seams: Seams, config: Config) -> AsyncIterator[Joiner]:
    untraced = attrs.evolve(config, trace=None)  # until it is known where rank 0 is
    plan = NodePlan(seams.new_ref(), Keyring.generate(), seams, untraced, None, rank)
    async with run_node(plan) as node:
        yield Joiner(node, rank, size, config.trace)


@contextlib.asynccontextmanager
async def _open_anchor(beside: Post, refs: Sequence[NodeRef]) -> AsyncIterator[NodeRef]:
    """The node cannot be it, being the anchor of its own actors, for which it is rank 0."""
    ref = msgspec.structs.replace(beside.ref, id=f"{beside.seams.new_id():x}", tcp=None)
    async with open_post(ref, beside.keyring, beside.seams, beside.config) as post:
        assert beside.tcp_host is not None
        post.listen(TcpAddress(beside.tcp_host, 0))
        Rosters(post)
        members = [Member(rank, 0, each) for rank, each in enumerate(refs)]
        publish(post.peer(post.ref), Update(members))
        yield post.ref
