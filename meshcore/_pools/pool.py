"""`open_pool` and `Pool`."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from meshcore import Actor, Block, Config, Node, ProcStatistics, Restart, Undeliverable, blocking
from meshcore._base.blocking import Handle, loop_of
from meshcore._base.config import as_whole
from meshcore._base.errors import Failure, InvalidValue
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.shape import parse_shape
from meshcore._lowlevel import (
    MAX_PER_HOST,
    Env,
    Folder,
    Modules,
    OnNotice,
    Plan,
    Routing,
    as_block,
    open_replica_hosts,
)
from meshcore._pools.actors import ActorPool
from meshcore._pools.controller import Controller
from meshcore.abc import Launcher

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

_RESTART = Restart()


class Pool(Handle["blocking.Pool"]):
    """The replicas of an `open_pool` block. Its length is how many there are.

    `spawn`, `resize` and `restart` take turns, in the order in which they were called.
    """

    def __init__(self, controller: Controller, most: int) -> None:
        self._controller = controller
        self._most = most
        self._token = loop_of(self.node)

    @property
    def node(self) -> Node:
        """The owner's node."""
        return self._controller.hosts.node

    @property
    def failure(self) -> Failure | None:
        """What ended the block, if a failure has."""
        return self._controller.failure

    async def spawn(
        self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> ActorPool[A]:
        """Make one actor in each process of every replica, now and later.

        If a constructor raises now, the rest are stopped and `CallError` is raised. If this is
        cancelled, all are stopped.
        """
        return ActorPool(await self._controller.spawn(cls, args, kwargs), Routing())

    async def resize(self, replicas: int) -> None:
        """Return when there are that many. Once called, it goes on if this is cancelled.

        The last are removed, and finish their work first. If a new one cannot be started, this
        raises, and the others serve on. That is a `SupervisionError`, unless `on_restart` has
        raised or no host is left.
        """
        await self._controller.resize(_check_size(replicas, self._most))

    async def restart(self) -> None:
        """Put fresh processes and actors in each replica in turn, once it has finished its work.

        No request fails for that. Once called, it goes on if this is cancelled.
        """
        await self._controller.restart()

    def statistics(self) -> ProcStatistics:
        """Those of all its replicas, past and present."""
        return self._controller.hosts.statistics()

    def __len__(self) -> int:
        return len(self._controller.listed)

    def __repr__(self) -> str:
        return f"<Pool of {len(self)} replicas, each of shape {self._controller.shape!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a pool cannot leave its process; send what pool.spawn() gives")


def _check_size(replicas: int, most: int) -> int:
    if (count := as_whole("the number of replicas", replicas, 0)) > most:
        raise InvalidValue(
            f"these hosts have room for {most} such replicas, not {count}: "
            f"each takes up to {MAX_PER_HOST} processes"
        )
    return count


def open_pool(
    replicas: int,
    *,
    shape: int | Mapping[str, int] = 1,
    launcher: "Launcher | blocking.HostMesh | None" = None,
    env: Env = None,
    gpus: float | None = None,
    preload: Modules = (),
    setup: Callable[[], object] | None = None,
    name: str | None = None,
    log_dir: Folder = None,
    on_failure: Restart | Callable[[Failure], Any] | None = _RESTART,
    on_notice: OnNotice = None,
    on_undeliverable: Callable[[Undeliverable], object] | None = None,
    config: Config | None = None,
    node: "Node | blocking.Node | None" = None,
) -> Block[Pool, "blocking.Pool"]:
    """Start replicas that share work. Each is a mesh of processes, and ends with the block (G1).

    The arguments that are not listed are those of `open_procs`.

    Args:
        replicas: How many to start with, which may be 0.
        shape: That of each replica.
        on_failure: A `Restart` restarts all of the replica, whatever its `scope`. A function is
            called with each `Failure`, and that replica is dropped. With `None`, the block raises.
        on_notice: Once it has returned, the replicas on that host are drained, and move to a spare.
    """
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
    sizes, hosts = parse_shape(shape), plan.launcher.hosts
    if "replica" in sizes:
        raise InvalidValue('shape is that of one replica, so it has no dimension "replica"')
    count = as_whole("the number of replicas", replicas, 0)
    span = min(sizes.size, max(1, hosts // (count or hosts)))  # so that no host is left idle
    most = hosts * MAX_PER_HOST // sizes.size if sizes.size <= span * MAX_PER_HOST else 0
    _check_size(max(count, 1), most)

    @contextlib.asynccontextmanager
    async def opened() -> AsyncIterator[Pool]:
        block: OwnerScope[None] = OwnerScope()
        async with open_replica_hosts(plan) as replica_hosts:
            controller = Controller(replica_hosts, block, sizes, span, on_failure)
            async with block.open(functools.partial(controller.run, count)):
                yield Pool(controller, most)
                await replica_hosts.notices.wait_until_handled()

    return as_block(plan, opened())


def leave_output_unlabelled(pool: Pool) -> None:
    pool._controller.hosts.leave_output_unlabelled()
