"""`open_procs` and `ProcMesh`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar

import msgspec

from meshcore import blocking
from meshcore._actors.client.calls import ask
from meshcore._actors.client.client import Target
from meshcore._actors.core import NodeCore
from meshcore._actors.endpoints import Actor
from meshcore._actors.grid import HandleGrid
from meshcore._actors.handles.meshes import ActorMesh, view_of
from meshcore._actors.handles.runtime import (
    Runtime,
    arriving_runtime,
    enclosing_runtime,
    loop_of_runtime,
)
from meshcore._actors.model.messages import Ref
from meshcore._actors.node import Node, node_of
from meshcore._actors.policies import Policy, check_scope
from meshcore._actors.supervision.children import Death
from meshcore._actors.supervision.spawning import Spawner
from meshcore._actors.supervision.supervisor import Supervisor
from meshcore._actors.telemetry.statistics import ProcStatistics
from meshcore._base.blocking import Block, Handle, LoopToken, aio_form
from meshcore._base.config import Config
from meshcore._base.errors import (
    Failure,
    InvalidType,
    InvalidValue,
    SupervisionError,
    Undeliverable,
    UsageError,
)
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.shape import Selection, parse_shape
from meshcore._procs.blocks import MAX_PER_HOST, Running, as_block, open_block
from meshcore._procs.placement import Env
from meshcore._procs.plans import Folder, Modules, OnNotice, Plan, Shared
from meshcore._procs.pool import ProcPool
from meshcore.abc import Launcher

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")


class Ownership(msgspec.Struct, frozen=True):
    node: NodeCore
    supervisor: Supervisor
    block: OwnerScope[Any]
    statistics: Callable[[], ProcStatistics]
    rank: int | None = None  # in a joined mesh


class ProcMesh(HandleGrid, Handle["blocking.ProcMesh"]):
    """A handle on some of the processes of an `open_procs` block. It can be pickled.

    Whoever spawns through it, the actors belong to that block.
    """

    __slots__ = ("_ownership", "_runtime", "_seed_node", "_supervisor")

    def __init__(
        self,
        runtime: Runtime | None,
        supervisor: Ref,
        seed_node: str,
        selection: Selection,
        ownership: Ownership | None = None,
    ) -> None:
        self._runtime = runtime
        self._supervisor = supervisor
        self._seed_node = seed_node
        self._selection = selection
        self._ownership = ownership

    @property
    def node(self) -> Node:
        """The owner's node."""
        return node_of(self._owned("node").node)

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
        owner = self._ownership.supervisor if self._ownership else self._supervisor
        return Spawner(self._bound, owner, self._selection, name, on_failure)

    async def restart(self) -> None:
        """Put fresh processes and actors behind the same handles.

        Calls in flight raise `ActorDied`. Once begun, the restart goes on if this is cancelled.
        """
        self._bound.guard.check_usable()
        await ask(self._bound.client.supervisor(self._supervisor), "restart", self._selection.ranks)

    def statistics(self) -> ProcStatistics:
        """Those of the whole block, which can be read after it has ended too."""
        return self._owned("statistics").statistics()

    def __repr__(self) -> str:
        return f"<ProcMesh of shape {self.shape!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._supervisor, self._seed_node, self._selection)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def _loop(self) -> LoopToken:
        return loop_of_runtime(self._runtime)

    def _identity(self) -> object:
        return self._seed_node

    def _select(self, selection: Selection) -> Self:
        return type(self)(
            self._runtime, self._supervisor, self._seed_node, selection, self._ownership
        )

    @property
    def _bound(self) -> Runtime:
        self._runtime = self._runtime or enclosing_runtime("an unpickled handle")
        return self._runtime

    def _owned(self, what: str) -> Ownership:
        if self._ownership is None:
            raise UsageError(f"procs.{what} is known only to the code that opened these processes")
        return self._ownership


def locate(mesh: ActorMesh[Any] | ProcMesh) -> tuple[str, Sequence[int]]:
    """The id of a handle's seed node, and the rank under it of each of the handle's processes."""
    mesh = aio_form(mesh)
    if isinstance(mesh, ProcMesh):
        return mesh._seed_node, mesh._selection.ranks
    if not isinstance(mesh, ActorMesh):
        raise InvalidType(f"expected a mesh of actors or processes, not {mesh!r}")
    spec, ranks = view_of(mesh).spec, view_of(mesh).selection.ranks
    return spec.seed_node.id, [spec.procs[rank] for rank in ranks]


def target_of(mesh: ActorMesh[Any] | ProcMesh) -> Target | None:
    """The actors, or the processes' node services. Only their owner can reach the latter."""
    if isinstance(mesh, ActorMesh):
        return view_of(mesh).target
    if mesh._ownership is None:
        return None
    children = mesh._ownership.supervisor.children
    return Target(mesh._bound.client, children.services, mesh._selection.ranks)


def _arrive(supervisor: Ref, seed_node: str, selection: Selection) -> ProcMesh:
    return ProcMesh(arriving_runtime(), supervisor, seed_node, selection)


def open_procs(
    shape: int | Mapping[str, int],
    *,
    launcher: "Launcher | blocking.HostMesh | None" = None,
    env: Env = None,
    gpus: float | None = None,
    preload: Modules = (),
    setup: Callable[[], object] | None = None,
    name: str | None = None,
    log_dir: Folder = None,
    on_failure: Policy = None,
    on_notice: OnNotice = None,
    on_undeliverable: Callable[[Undeliverable], object] | None = None,
    config: Config | None = None,
    node: "Node | blocking.Node | None" = None,
) -> Block[ProcMesh, "blocking.ProcMesh"]:
    """Start a mesh of processes, which end with the block, as does all that they start (G1).

    Leaving normally lets the casts in flight finish first. On an error or a cancellation the
    handlers are cancelled, and what is left after `Config.grace` is killed.

    Args:
        shape: How many processes, or the size of each named dimension.
        launcher: Where they run, which may be a `HostMesh`. The default is this machine.
        env: Variables to add to their environment, or a function from a `Placement` to those.
        gpus: How many each gets for its own, or a fraction of one. Too few is a `UsageError`.
        preload: Modules to import once on each host, before the processes are forked.
        setup: A function that each process runs first, after a restart too.
        name: It goes before each line of their output, and before their names in errors.
        log_dir: A folder on this machine, where each rank's output is also added to a file.
        on_failure: A function to call with each `Failure`, or a `Restart`. By default the block
            is cancelled, and raises `SupervisionError`.
        on_notice: A function to call with each `Notice`.
        on_undeliverable: A function to call with each cast, from code outside any actor, that
            comes back. The default is a `SupervisionError`.
        config: Settings. The default is the node's.
        node: The default is that of the enclosing block or actor, or else a new one.
    """
    sizes = parse_shape(shape)
    plan = Plan.check(
        launcher,
        env=env,
        gpus=gpus,
        preload=preload,
        setup=setup,
        name=name,
        log_dir=log_dir,
        on_failure=on_failure,
        on_notice=on_notice,
        on_undeliverable=on_undeliverable,
        config=config,
        node=node,
    )
    check_scope(on_failure, sizes)
    if not (hosts := plan.launcher.hosts) <= sizes.size <= hosts * MAX_PER_HOST:
        hint = f"; use hosts[:{sizes.size}]" * (
            sizes.size < hosts and isinstance(plan.launcher, Shared)
        )
        raise InvalidValue(
            f"cannot put {sizes.size} processes on {hosts} host(s): "
            f"each takes from 1 to {MAX_PER_HOST}" + hint
        )
    supervise = functools.partial(_supervise, Selection.whole(sizes))
    return as_block(plan, open_block(plan, sizes.size, supervise))


async def _supervise(whole: Selection, running: Running) -> None:
    plan, node, block, agents = running.plan, running.node, running.block, running.agents
    pool = ProcPool(running, whole)
    supervisor = Supervisor(
        node.supervisors, pool, block, running.config, plan.on_failure, plan.on_undeliverable
    )
    statistics = node.telemetry.statistics_of(pool.seed_node.id)
    running.notices.ranks_on = lambda host: tuple(agents.layout.ranks_of(host))

    def died_at_birth(rank: int, death: Death) -> None:
        who = plan.worker(whole.shape.label(rank))
        reason = f"{who} did not start: it {death.reason}"
        block.fail(SupervisionError(Failure(rank, None, reason, death.error)))

    async def start() -> ProcMesh:
        pool.on_death = died_at_birth
        await pool.replace(whole.ranks, "")
        pool.on_death = supervisor.strategy.process_died
        ownership = Ownership(node, supervisor, block, statistics)
        return ProcMesh(node.runtime, supervisor.ref, pool.seed_node.id, whole, ownership)

    await supervisor.run(start)
