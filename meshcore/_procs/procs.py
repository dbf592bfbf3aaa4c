"""`open_procs` and `ProcMesh`."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec, Self, TypeVar

import anyio
import attrs
import msgspec

from meshcore._actors.context import node_var
from meshcore._actors.endpoints import Actor
from meshcore._actors.exchange import Exchange
from meshcore._actors.grid import HandleGrid
from meshcore._actors.meshes import ActorMesh, arriving_exchange, ask, enclosing_exchange, target_of
from meshcore._actors.messages import Ref
from meshcore._actors.node import Node, check_node, enter_node, open_node
from meshcore._actors.policies import Policy, check_callback, check_policy
from meshcore._actors.spawning import Spawner
from meshcore._actors.supervisor import Supervisor
from meshcore._actors.tracing import tracing
from meshcore._base.block import Block
from meshcore._base.config import Config, check_same_links, config_or
from meshcore._base.errors import (
    Failure,
    InvalidType,
    InvalidValue,
    SupervisionError,
    Undeliverable,
    UsageError,
    lone,
)
from meshcore._base.shape import Selection, Shape, parse_shape
from meshcore._delivery.peer import Fate
from meshcore._procs.agents import Agents
from meshcore._procs.console import open_console
from meshcore._procs.launcher import Local
from meshcore._procs.placement import Env, encode_variables
from meshcore._procs.pool import ProcPool
from meshcore.abc import Hosts, Launcher

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

MAX_PER_HOST = 1024


class Ownership(msgspec.Struct, frozen=True):
    node: Node
    supervisor: Supervisor
    block: Block[Any]
    rank: int | None = None  # in a joined mesh


class ProcMesh(HandleGrid):
    """A handle on some of the processes of an `open_procs` block. It can be pickled.

    Whoever spawns through it, the actors belong to that block.
    """

    __slots__ = ("_anchor", "_exchange", "_keeper", "_ownership")

    def __init__(
        self,
        exchange: Exchange | None,
        keeper: Ref,
        anchor: str,
        selection: Selection,
        ownership: Ownership | None = None,
    ) -> None:
        self._exchange = exchange
        self._keeper = keeper
        self._anchor = anchor
        self._selection = selection
        self._ownership = ownership

    @property
    def node(self) -> Node:
        """The owner's node."""
        return self._owned("node").node

    @property
    def rank(self) -> int:
        """This process's rank in the whole of a mesh that `launch.join` gave."""
        if (rank := self._owned("rank").rank) is None:
            raise UsageError(
                "procs.rank is for launch.join(); in an actor, use current_actor().rank"
            )
        return rank

    @property
    def failure(self) -> Failure | None:
        """What ended the block, if a failure has."""
        error = self._owned("failure").block.failure
        return error.failure if isinstance(error, SupervisionError) else None

    async def spawn(
        self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> ActorMesh[A]:
        """Make one actor in each process, and return once every constructor has.

        If one raises, the rest are stopped and `CallError` is raised. If this is cancelled, all
        are stopped.
        """
        return await self.options().spawn(cls, *args, **kwargs)

    def options(self, *, name: str | None = None, on_failure: Policy = None) -> Spawner:
        """Options for one `spawn`: a name for `lookup`, and a policy in place of the block's."""
        owner = self._ownership.supervisor if self._ownership else self._keeper
        return Spawner(self._bound, owner, self._selection, name, on_failure)

    async def restart(self) -> None:
        """Put fresh processes and actors behind the same handles.

        Calls in flight raise `ActorDied`. Once begun, the restart goes on if this is cancelled.
        """
        self._bound.check_usable()
        await ask(
            target_of(self._bound, self._keeper, "the owner"), "restart", self._selection.ranks
        )

    def __repr__(self) -> str:
        return f"<ProcMesh of shape {self.shape!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._keeper, self._anchor, self._selection)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _identity(self) -> object:
        return self._anchor

    def _select(self, selection: Selection) -> Self:
        return type(self)(self._exchange, self._keeper, self._anchor, selection, self._ownership)

    @property
    def _bound(self) -> Exchange:
        self._exchange = self._exchange or enclosing_exchange("an unpickled handle")
        return self._exchange

    def _owned(self, what: str) -> Ownership:
        if self._ownership is None:
            raise UsageError(f"procs.{what} is known only to the code that opened these processes")
        return self._ownership


def _arrive(keeper: Ref, anchor: str, selection: Selection) -> ProcMesh:
    return ProcMesh(arriving_exchange(), keeper, anchor, selection)


class _Plan(msgspec.Struct, frozen=True):
    shape: Shape
    launcher: Launcher
    env: Env
    on_failure: Policy
    on_undeliverable: Callable[[Undeliverable], object] | None


def open_procs(
    shape: int | Mapping[str, int],
    *,
    launcher: Launcher | None = None,
    env: Env = None,
    on_failure: Policy = None,
    on_undeliverable: Callable[[Undeliverable], object] | None = None,
    config: Config | None = None,
    node: Node | None = None,
) -> AbstractAsyncContextManager[ProcMesh]:
    """Start a mesh of processes, which end with the block, as does all that they start (G1).

    Leaving normally lets the casts in flight finish first. On an error or a cancellation the
    handlers are cancelled, and what is left after `Config.grace` is killed.

    Args:
        shape: How many processes, or the size of each named dimension.
        launcher: Where they run. The default is this machine.
        env: Variables to add to their environment, or a function from a `Placement` to those.
        on_failure: A function to call with each `Failure`, or a `Restart`. By default the block
            is cancelled, and raises `SupervisionError`.
        on_undeliverable: A function to call with each cast, from code outside any actor, that
            comes back. The default is a `SupervisionError`.
        config: Settings. The default is the node's.
        node: The default is that of the enclosing block or actor, or else a new one.
    """
    sizes = parse_shape(shape)
    launcher = Local() if launcher is None else launcher
    if not isinstance(launcher, Launcher):
        raise InvalidType(f"launcher must be one such as meshcore.launch.Local(), not {launcher!r}")
    if not launcher.hosts <= sizes.size <= launcher.hosts * MAX_PER_HOST:
        raise InvalidValue(
            f"cannot put {sizes.size} processes on {launcher.hosts} host(s): "
            f"each takes from 1 to {MAX_PER_HOST}"
        )
    if env is not None and not callable(env):
        encode_variables(env)
    check_policy(on_failure)
    check_callback("on_undeliverable", on_undeliverable)
    check_node(node)
    config_or(config, Config())
    return _open_procs(_Plan(sizes, launcher, env, on_failure, on_undeliverable), config, node)


@contextlib.asynccontextmanager
async def _open_procs(
    plan: _Plan, config: Config | None, node: Node | None
) -> AsyncIterator[ProcMesh]:
    if node is None:
        node = node_var.get()
        # A context can outlive its block, or be carried to another loop or into a fork.
        if node is not None and not node._exchange.is_on_its_loop():
            node = None
    async with open_node(config=config) if node is None else contextlib.nullcontext(node) as node:
        node._exchange.check_usable()
        config = config or node._exchange.post.config
        check_same_links(config, node._exchange.post.config)
        grace, tracer = min(config.grace, node._grace_limit), node._exchange.tracer
        trace = config.trace or (tracer.path if tracer else None)
        config = attrs.evolve(config, grace=grace, trace=trace)
        node._exchange.freight.enable(config.bulk)
        block: Block[ProcMesh] = Block()
        service = functools.partial(_serve, plan, config, node, block)
        async with enter_node(node), block.open(service) as procs:
            yield procs


async def _serve(plan: _Plan, config: Config, node: Node, block: Block[ProcMesh]) -> None:
    open_console(node)
    # Getting the hosts is given up if the block is. Once they are in use, that sees to the end.
    with tracing(node._exchange, config.trace, "owner", None), block.gently():
        async with plan.launcher.open(node, config) as hosts:
            with anyio.CancelScope(shield=True):
                await _run_on(hosts, plan, config, node, block)


async def _run_on(
    hosts: Hosts, plan: _Plan, config: Config, node: Node, block: Block[ProcMesh]
) -> None:
    exchange, count = node._exchange, plan.launcher.hosts
    async with anyio.create_task_group() as group:
        agents = Agents(exchange.post, hosts, count, plan.shape, config, group, block.fail)
        try:
            with block.gently():
                if hosts.address is not None:
                    node._listen_for_hosts(hosts.address)
                await agents.start()
                pool = ProcPool(exchange, agents, plan.shape, plan.env, config)
            if not block.is_aborted:
                with contextlib.closing(exchange.board.add_warden(agents.warden.ref.id)):
                    await _supervise(plan, config, node, block, pool)
        except Exception as error:
            block.fail(lone(error))
        await agents.end()
        with block.gently():
            await agents.wait_printed()
        group.cancel_scope.cancel()


async def _supervise(
    plan: _Plan, config: Config, node: Node, block: Block[ProcMesh], pool: ProcPool
) -> None:
    supervisor = Supervisor(
        node._exchange, node._names, pool, block, config, plan.on_failure, plan.on_undeliverable
    )

    def died_at_birth(rank: int, fate: Fate, host_lost: bool) -> None:
        reason = f"worker{plan.shape.label(rank)} did not start: it {fate.reason}"
        block.fail(SupervisionError(Failure(rank, None, reason)))

    async def start() -> ProcMesh:
        pool.on_death = died_at_birth
        await pool.replace(range(plan.shape.size), as_a_mesh=True)
        pool.on_death = supervisor.judge.process_died
        ownership = Ownership(node, supervisor, block)
        return ProcMesh(
            node._exchange, supervisor.ref, pool.anchor.id, Selection.whole(plan.shape), ownership
        )

    await supervisor.run(start)
