"""`Node`, `open_node` and `open_port`: a node as users see it. `core` has its parts.

- One `NodeCore` has one `Node`, so `procs.node is current_actor().node` where that should be so.
- Arguments are checked at the call, and not when the block is entered.
"""

import contextlib
import math
from collections.abc import AsyncIterator, Callable
from typing import Any, ParamSpec, TypeVar

import attrs

from meshcore import blocking
from meshcore._actors.core import ONE, NodeCore, NodePlan, run_node
from meshcore._actors.endpoints import Actor
from meshcore._actors.handles.lookup import Query, look_up, reconnecting
from meshcore._actors.handles.meshes import ActorMesh
from meshcore._actors.handles.ports import PortPair, make_port
from meshcore._actors.model.context import enclosing_node, node_var
from meshcore._actors.platform import current_platform, new_keyring
from meshcore._actors.policies import Policy, check_callback
from meshcore._actors.portals.loops import enclosing_portal
from meshcore._actors.portals.tokens import ENCLOSING
from meshcore._actors.supervision.spawning import Spawner, check_name
from meshcore._base.address import Address, parse_address
from meshcore._base.blocking import Block, Handle, LoopToken, aio_form
from meshcore._base.config import Config, check_number, config_or
from meshcore._base.errors import InvalidType, Undeliverable
from meshcore._base.shape import Selection
from meshcore._base.stored import Stored

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")


@attrs.frozen(getstate_setstate=False)
class NodeStatistics(Stored):
    """What `Node.statistics` gives. The bytes and the messages are all those on this node's links.

    `bytes_by_path` has the large data that it sent and received, under "shm", "cuda_ipc", "ucx"
    and "link".
    """

    actors: int
    links: int
    bytes_sent: int
    bytes_received: int
    casts_dropped: int  # they came back when their sender was stopping or gone
    bytes_by_path: dict[str, int]
    messages_sent: int = 0
    messages_received: int = 0


class Node(Handle["blocking.Node"]):
    """One process's end of the network. Get one from `open_node`, or from `procs.node`."""

    def __init__(self, core: NodeCore) -> None:
        self._core = core

    @property
    def address(self) -> str:
        """What another program passes to `lookup`. Without `listen=`, it works on this machine."""
        return str(self._core.address)

    async def spawn(
        self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> ActorMesh[A]:
        """Make one actor in this process. Its arguments are copied, as for any other."""
        return await self.options().spawn(cls, *args, **kwargs)

    def options(self, *, name: str | None = None, on_failure: Policy = None) -> Spawner:
        """Options for one `spawn`. A `name` lets other programs `lookup` the actor."""
        core = self._core
        return Spawner(core.runtime, core.supervisor, Selection.whole(ONE), name, on_failure)

    async def lookup(
        self, address: str, name: str, timeout: float | None = 60, *, reconnect: bool = False
    ) -> ActorMesh[Any]:
        """The mesh called `name` in the program whose node is at `address`.

        That program may start later, and spawn the mesh later still. `timeout` covers it all, and
        ends in `ConnectTimeout` (G5). A wrong key raises `AuthenticationError` at once, and
        another version of meshcore `ProtocolError`.

        With `reconnect`, a send that finds the mesh gone looks it up again, and waits for up to
        `timeout`. A message that was in flight is never sent again.
        """
        runtime, query = self._core.runtime, Query(parse_address(address), name, timeout)
        runtime.guard.check_usable()
        check_name(name)
        if not isinstance(reconnect, bool):
            raise InvalidType(f"reconnect must be True or False, not {reconnect!r}")
        mesh = await look_up(runtime.client, query)
        return reconnecting(mesh, query) if reconnect else mesh

    def statistics(self) -> NodeStatistics:
        core = self._core
        remoting, client = core.remoting, core.runtime.client
        frames_sent, frames_received = remoting.count_frames()
        return NodeStatistics(
            actors=len(core.service.cells),
            links=sum(len(peer.links) for peer in list(remoting.peers.values())),
            bytes_sent=remoting.reactor.bytes_sent,
            bytes_received=remoting.reactor.bytes_received,
            casts_dropped=client.counters.casts_dropped,
            bytes_by_path=dict(core.bulk_transport.resources.bytes_by_path),
            messages_sent=frames_sent,
            messages_received=frames_received,
        )

    @property
    def _loop(self) -> LoopToken:
        return self._core.runtime.guard.loop

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a node cannot leave its process; send its address, or a mesh")


def node_of(core: NodeCore) -> Node:
    if core.public is None:
        core.public = Node(core)
    node: Node = core.public
    return node


def core_of(node: Node) -> NodeCore:
    return node._core


def check_node(node: object) -> Node | None:
    """A `node=` argument, in its async form."""
    node = aio_form(node)
    if node is not None and not isinstance(node, Node):
        raise InvalidType(f"node must be a meshcore.Node, not {node!r}")
    return node


def resolve_node(node: Node | None, what: str) -> Node:
    """What a `node=` argument means. `what` is the function that was given it."""
    return node or node_of(enclosing_node(what))


def open_node(
    listen: str | None = None,
    config: Config | None = None,
    *,
    on_undeliverable: Callable[[Undeliverable], object] | None = None,
) -> Block[Node, "blocking.Node"]:
    """Open a node, with no child processes. Its actors end with the block (G1).

    With `listen="host:port"` it accepts programs on other machines too. Any program must hold
    the same `MESHCORE_KEY`, or key file, to connect (G10). `on_undeliverable` is as for
    `open_procs`.
    """
    check_callback("on_undeliverable", on_undeliverable)
    address = None if listen is None else parse_address(listen)
    return Block(_open_node(address, config_or(config, Config()), on_undeliverable), ENCLOSING)


@contextlib.asynccontextmanager
async def _open_node(
    listen: Address | None,
    config: Config,
    on_undeliverable: Callable[[Undeliverable], object] | None,
) -> AsyncIterator[Node]:
    platform = current_platform(config)
    keyring = new_keyring(platform, is_shared=listen is not None)
    plan = NodePlan(
        platform.new_ref(), keyring, platform, config, listen, on_undeliverable=on_undeliverable
    )
    async with run_node(plan) as core:
        yield node_of(core)


def open_port(capacity: float, node: "Node | blocking.Node | None" = None) -> PortPair[Any]:
    """A send end, which can be put in messages, and a receive end, which stays in this node.

    They have anyio's object-stream interface. Up to `capacity` items wait in the port, and then
    senders do. `async with open_port(8) as (send, receive)` closes both at the end.
    """
    check_number("capacity", capacity, 0, whole=capacity != math.inf)
    node = check_node(node)
    if node is None and node_var.get() is None and (portal := enclosing_portal()):
        return portal.run(lambda: open_port(capacity))  # there, it is inside this thread's blocks
    runtime = core_of(resolve_node(node, "open_port()")).runtime
    return runtime.guard.call_here_or_there(lambda: make_port(runtime, capacity))
