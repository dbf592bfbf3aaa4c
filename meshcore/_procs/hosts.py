"""`open_hosts` and `HostMesh`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Self

import anyio
import msgspec

from meshcore import blocking
from meshcore._actors.grid import HandleGrid
from meshcore._actors.handles.runtime import Runtime, arriving_runtime, loop_of_runtime
from meshcore._actors.model.messages import Ref
from meshcore._actors.model.states import BLOCK_ENDED
from meshcore._actors.node import Node, core_of, node_of
from meshcore._actors.running.cell import start_system_actor
from meshcore._base.blocking import Block, Handle, LoopToken
from meshcore._base.config import Config, as_whole
from meshcore._base.errors import InvalidValue
from meshcore._base.shape import Selection, Shape
from meshcore._procs.allocation import Allocation, HostInfo
from meshcore._procs.blocks import Running, as_block, open_block
from meshcore._procs.guests import SharedHosts
from meshcore._procs.plans import Modules, OnNotice, Plan, Shared
from meshcore.abc import Hosts, Launcher


class _Spec(msgspec.Struct, frozen=True):
    allocation: Ref
    config: Config
    address: str | None  # these three are those of `Hosts`
    is_alone: bool
    can_replace: bool
    hosts: Sequence[HostInfo]  # in the owner's own handles, this follows the spares


class HostMesh(HandleGrid, Shared, Handle["blocking.HostMesh"]):
    """A handle on some of the hosts of an `open_hosts` block. It can be pickled.

    It is a launcher, so blocks can be opened on it, side by side and from any process. `name`,
    `cpus`, `memory` and `gpus` are for one host, such as `hosts[0]`.
    """

    def __init__(
        self, runtime: Runtime | None, spec: _Spec, selection: Selection, node: Node | None = None
    ) -> None:
        self.hosts = len(selection.ranks)
        self._runtime = runtime
        self._spec = spec
        self._selection = selection
        self._node = node

    @property
    def name(self) -> str:
        """As in `Placement.host` and `Notice.host`. It changes when a spare takes this place."""
        return self._only("name").name

    @property
    def cpus(self) -> int:
        """How many cores its agent may use."""
        return self._only("cpus").resources.cpus

    @property
    def memory(self) -> int:
        """In bytes: the machine's, or the limit of its agent's control group."""
        return self._only("memory").resources.memory

    @property
    def gpus(self) -> tuple[str, ...]:
        """All that it has, held or not, as CUDA_VISIBLE_DEVICES would name them."""
        return self._only("gpus").resources.gpus

    def open(self, node: Any, config: Config) -> contextlib.AbstractAsyncContextManager[Hosts]:
        spec, places = self._spec, self._selection.ranks
        allocation = core_of(node).runtime.client.target(spec.allocation, "the hosts")
        hosts = SharedHosts(allocation, places, [spec.hosts[place].name for place in places])
        hosts.address, hosts.is_alone = spec.address, spec.is_alone
        hosts.can_replace = spec.can_replace
        return contextlib.nullcontext(hosts)

    def __repr__(self) -> str:
        names = [self._spec.hosts[place].name for place in self._selection.ranks]
        return f"<HostMesh of {', '.join(names[:8])}{', ...' * (len(names) > 8)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._spec, self._selection)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def _loop(self) -> LoopToken:
        return loop_of_runtime(self._runtime)

    def _defaults(self) -> tuple[Config, Node | None]:
        return self._spec.config, self._node

    def _identity(self) -> object:
        return self._spec.allocation.id

    def _select(self, selection: Selection) -> Self:
        return type(self)(self._runtime, self._spec, selection, self._node)

    def _only(self, what: str) -> HostInfo:
        if len(self) != 1:
            raise InvalidValue(f"this has {len(self)} hosts; for one's {what}, use hosts[0].{what}")
        return self._spec.hosts[self._selection.ranks[0]]


def agents_of(hosts: HostMesh) -> list[str]:
    """Their ids, as far as this handle knows."""
    return [hosts._spec.hosts[place].agent for place in hosts._selection.ranks]


def _arrive(spec: _Spec, selection: Selection) -> HostMesh:
    return HostMesh(arriving_runtime(), spec, selection)


def open_hosts(
    launcher: Launcher | None = None,
    *,
    spares: int = 0,
    preload: Modules = (),
    on_notice: OnNotice = None,
    config: Config | None = None,
    node: "Node | blocking.Node | None" = None,
) -> Block[HostMesh, "blocking.HostMesh"]:
    """Get a launcher's hosts once, for many blocks. All that is on them ends with this one (G1).

    Losing a host does not fail this block. Each block that had processes there goes by its own
    `on_failure`.

    Args:
        launcher: The default is this machine.
        spares: How many of its hosts to keep back, to take the places of those that are lost.
        preload: Modules to import once on each host, spares included, for every block.
        on_notice: A function to call with each `Notice`.
        config: Settings, which are also the default for the blocks on these hosts.
        node: As for `open_procs`.
    """
    plan = Plan.check(launcher, preload=preload, on_notice=on_notice, config=config, node=node)
    if isinstance(plan.launcher, Shared):
        raise InvalidValue("these hosts are open already; slice them, and open blocks on that")
    count = plan.launcher.hosts
    if (spares := as_whole("spares", spares, 0)) >= count:
        raise InvalidValue(f"spares={spares} leaves none of the launcher's {count} host(s) to use")
    return as_block(plan, open_block(plan, count, functools.partial(_supervise, spares)))


async def _supervise(spares: int, running: Running) -> None:
    async with anyio.create_task_group() as group:
        try:
            await _serve(Allocation(running.agents, spares, group), spares, running)
        finally:
            running.agents.on_loss = lambda host: None
        group.cancel_scope.cancel()


async def _serve(allocation: Allocation, spares: int, running: Running) -> None:
    runtime, source = running.node.runtime, running.agents.source
    id = runtime.remoting.platform.new_id()
    running.notices.ranks_on = allocation.places_of
    running.notices.is_logged = False  # the blocks on it answer for that
    service = start_system_actor(runtime, id, "the hosts", allocation)
    try:
        with running.block.gently():
            await allocation.survey()
            like = source.address, source.is_alone, source.can_replace or spares > 0
            spec = _Spec(Ref(runtime.remoting.ref, id), running.config, *like, allocation.hosts)
            whole = Selection.whole(Shape({"rank": len(allocation.hosts)}))
            await running.block.serve(HostMesh(runtime, spec, whole, node_of(running.node)))
    finally:
        service.stop(BLOCK_ENDED, drain=False)
