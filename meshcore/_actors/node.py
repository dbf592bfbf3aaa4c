"""The node: one process's end of the network. It only wires the parts together."""

import contextlib
import functools
import math
import os
import random
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import attrs
import msgspec

from meshcore._actors.context import actor_var, node_var
from meshcore._actors.crew import FixedPool
from meshcore._actors.endpoints import Actor
from meshcore._actors.exchange import Exchange
from meshcore._actors.host import HOST, Host, Names, start_system_actor
from meshcore._actors.inspection import Inspector
from meshcore._actors.lookup import Query, ReconnectingMesh, look_up
from meshcore._actors.meshes import ActorMesh, enclosing_exchange
from meshcore._actors.policies import Policy, check_callback
from meshcore._actors.ports import PortPair, make_port
from meshcore._actors.spawning import Spawner, check_name
from meshcore._actors.supervisor import Supervisor
from meshcore._actors.threads import RealThreads
from meshcore._actors.tracing import tracing
from meshcore._agent.processes import AgentStarter
from meshcore._agent.survey.jobs import Listing, listed
from meshcore._agent.survey.lookout import Lookout
from meshcore._agent.survey.surveyor import Surveyor
from meshcore._base.address import Address, NodeRef, parse_address
from meshcore._base.block import Block
from meshcore._base.config import Config, check_number, config_or
from meshcore._base.errors import InvalidType, Undeliverable
from meshcore._base.loop import logger, name_the_loop
from meshcore._base.shape import Selection, Shape
from meshcore._delivery.post import Post, open_post
from meshcore._delivery.roster import Member, Update, publish
from meshcore._transport.keys import Keyring, shared_key
from meshcore._transport.listening import resolve
from meshcore._transport.seams import Seams
from meshcore._transport.sockets import SocketNetwork, host_identity

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

# Set by whatever stands in for the operating system.
seams_var: ContextVar[Seams | None] = ContextVar("meshcore_seams", default=None)


def current_seams(config: Config) -> Seams:
    return seams_var.get() or Seams(
        network=SocketNetwork(config.host_timeout / 4, config.tls, encrypt=config.encrypt),
        starter=AgentStarter(),
        threads=RealThreads(),
        random=random.Random(),
        host=host_identity(),
        hostname=socket.gethostname(),
        pid=os.getpid(),
    )


@attrs.frozen
class NodeStatistics:
    """What `Node.statistics` gives. `bytes_sent` and `bytes_received` are of this node's links.

    `bytes_by_path` has the large data that it sent and received, under "shm", "cuda_ipc", "ucx"
    and "link".
    """

    actors: int
    links: int
    bytes_sent: int
    bytes_received: int
    casts_dropped: int  # they came back when their sender was stopping or gone
    bytes_by_path: dict[str, int]


class Node:
    """One process's end of the network. Get one from `open_node`, or from `procs.node`."""

    _supervisor: Supervisor

    def __init__(self, post: Post, plan: "NodePlan") -> None:
        self._exchange = Exchange(post)
        self._names = Names()
        self._host = Host(self._exchange, self._names, plan.rank)
        self._inspector = Inspector(self._exchange, self._names)
        self._surveyor = Surveyor(post)
        self._grace_limit = plan.grace_limit
        self._owner = plan.owner
        self._address: Address = post.ref.unix

    @property
    def address(self) -> str:
        """What another program passes to `lookup`. Without `listen=`, it works on this machine."""
        return str(self._address)

    async def spawn(
        self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> ActorMesh[A]:
        """Make one actor in this process. Its arguments are copied, as for any other."""
        return await self.options().spawn(cls, *args, **kwargs)

    def options(self, *, name: str | None = None, on_failure: Policy = None) -> Spawner:
        """Options for one `spawn`. A `name` lets other programs `lookup` the actor."""
        return Spawner(self._exchange, self._supervisor, Selection.whole(_ONE), name, on_failure)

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
        exchange, query = self._exchange, Query(parse_address(address), name, timeout)
        exchange.check_usable()
        check_name(name)
        if not isinstance(reconnect, bool):
            raise InvalidType(f"reconnect must be True or False, not {reconnect!r}")
        mesh = await look_up(exchange, query)
        return ReconnectingMesh(exchange, mesh._spec, mesh._selection, query) if reconnect else mesh

    def statistics(self) -> NodeStatistics:
        post = self._exchange.post
        return NodeStatistics(
            actors=len(self._host.runners),
            links=sum(len(peer.links) for peer in post.peers.values()),
            bytes_sent=post.pump.bytes_sent,
            bytes_received=post.pump.bytes_received,
            casts_dropped=self._exchange.tally.casts_dropped,
            bytes_by_path=dict(self._exchange.freight.depot.bytes_by_path),
        )

    def _listen_for_hosts(self, ip: str) -> None:
        post = self._exchange.post
        post.be_reachable_at(ip)
        if fabric := self._exchange.freight.depot.fabric:
            fabric.move_to(post.tcp_host)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a node cannot leave its process; send its address, or a mesh")


_ONE = Shape({"rank": 1})


class _OwnProcess(FixedPool):
    """The pool of a node's own actors."""

    shape = _ONE

    def __init__(self, post: Post, host: Host) -> None:
        self.anchor = post.ref
        self._host = host
        publish(post.peer(post.ref), Update([Member(0, 0, post.ref)]))

    async def dismiss(self, *, drain: bool) -> None:
        await self._host.dismiss(drain)

    async def close(self) -> None:
        await self._host.dismiss(False)


class NodePlan(msgspec.Struct, frozen=True):
    ref: NodeRef
    keyring: Keyring
    seams: Seams
    config: Config
    listen: Address | None
    rank: int = 0  # these are for a worker
    grace_limit: float = math.inf
    owner: NodeRef | None = None
    is_bystander: bool = False  # it only looks on, and is no job
    on_undeliverable: Callable[[Undeliverable], object] | None = None


async def _serve(plan: NodePlan, block: Block[Node]) -> None:
    actor_var.set(None)
    name_the_loop()
    with contextlib.ExitStack() as afterwards:
        async with open_post(plan.ref, plan.keyring, plan.seams, plan.config) as post:
            node = Node(post, plan)
            afterwards.callback(node._exchange.freight.close)
            with contextlib.closing(node._exchange):
                await _live(node, plan, block)


async def _live(node: Node, plan: NodePlan, block: Block[Node]) -> None:
    exchange, post = node._exchange, node._exchange.post
    node_var.set(node)
    start_system_actor(exchange, HOST, "the node", node._host)
    if plan.listen is not None:
        node._address = post.listen(await resolve(post.seams.network, plan.listen))
    exchange.freight.enable(plan.config.bulk)
    pool = _OwnProcess(post, node._host)
    on_return = plan.on_undeliverable
    node._supervisor = Supervisor(exchange, node._names, pool, block, plan.config, None, on_return)
    name = "owner" if plan.owner is None else f"worker {plan.rank}"
    with _in_view(node, plan), tracing(exchange, plan.config.trace, name, plan.owner):
        await node._supervisor.run(functools.partial(_ready, node))
    await exchange.freight.take_leave(0 if block.is_aborted else plan.config.grace)
    # A worker's agent speaks for it, and can say how it ended.
    await post.take_leave(announce=plan.ref.warden is None)


@contextlib.contextmanager
def _in_view(node: Node, plan: NodePlan) -> Iterator[None]:
    """Let `meshcore ps` find it and examine it. If that cannot be, it runs all the same."""
    ref = node._exchange.post.ref
    with contextlib.ExitStack() as stack:
        try:
            if plan.seams.is_real and not plan.is_bystander:
                stack.enter_context(node._exchange.board.published(ref.id))
                stack.enter_context(
                    Lookout(plan.seams.threads, node._inspector.inspect).posted(ref)
                )
                if plan.owner is None:
                    links = plan.config.tls, plan.config.encrypt
                    listing = Listing(node.address, ref, plan.keyring, *links)
                    stack.enter_context(listed(listing))
        except (OSError, RuntimeError) as error:  # the second is for want of a thread
            logger.warning("`meshcore ps` will not see this process: %s", error)
        yield


async def _ready(node: Node) -> Node:
    return node


@contextlib.asynccontextmanager
async def enter_node(node: Node) -> AsyncIterator[None]:
    # No token: a framework may leave a block in another context than it entered it in.
    before = node_var.get()
    node_var.set(node)
    try:
        yield
    finally:
        node_var.set(before)


@contextlib.asynccontextmanager
async def run_node(plan: NodePlan) -> AsyncIterator[Node]:
    block: Block[Node] = Block()
    async with block.open(functools.partial(_serve, plan, block)) as node, enter_node(node):
        yield node


def open_node(
    listen: str | None = None,
    config: Config | None = None,
    *,
    on_undeliverable: Callable[[Undeliverable], object] | None = None,
) -> AbstractAsyncContextManager[Node]:
    """Open a node, with no child processes. Its actors end with the block (G1).

    With `listen="host:port"` it accepts programs on other machines too. Any program must hold
    the same `MESHCORE_KEY`, or key file, to connect (G10). `on_undeliverable` is as for
    `open_procs`.
    """
    check_callback("on_undeliverable", on_undeliverable)
    address = None if listen is None else parse_address(listen)
    return _open_node(address, config_or(config, Config()), on_undeliverable)


@contextlib.asynccontextmanager
async def _open_node(
    listen: Address | None,
    config: Config,
    on_undeliverable: Callable[[Undeliverable], object] | None,
) -> AsyncIterator[Node]:
    seams = current_seams(config)
    if listen is not None and seams.keyring is None:
        shared_key()  # a key file that cannot be used is better heard of now
    keyring = seams.keyring or Keyring.generate()
    plan = NodePlan(
        seams.new_ref(), keyring, seams, config, listen, on_undeliverable=on_undeliverable
    )
    async with run_node(plan) as node:
        yield node


def open_bystander(keyring: Keyring, config: Config) -> AbstractAsyncContextManager[Node]:
    """A node with a job's own key, which is no part of that job."""
    seams = current_seams(config)
    warn = functools.partial(logger.warning, "%s")
    plan = NodePlan(
        seams.new_ref(), keyring, seams, config, None, is_bystander=True, on_undeliverable=warn
    )
    return run_node(plan)


def check_node(node: object) -> None:
    if node is not None and not isinstance(node, Node):
        raise InvalidType(f"node must be a meshcore.Node, not {node!r}")


def open_port(capacity: float, node: Node | None = None) -> PortPair[Any]:
    """A send end, which can be put in messages, and a receive end, which stays in this node.

    They have anyio's object-stream interface. Up to `capacity` items wait in the port, and then
    senders do. `async with open_port(8) as (send, receive)` closes both at the end.
    """
    check_node(node)
    check_number("capacity", capacity, 0, whole=capacity != math.inf)
    exchange = node._exchange if node else enclosing_exchange("open_port()")
    if portal := exchange.portal_from_here():
        return portal.run(make_port, exchange, capacity)
    return make_port(exchange, capacity)
