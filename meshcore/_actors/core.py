"""One node's parts: building them, connecting them, and ending them in order.

No part finds another by itself. Each is made here and given what it uses, so this is where a new
part, observer or kind of message is plugged in.
- They hear of a peer's death in the order in which they are made: the client before the server.
- The node ends from the top: its actors, its large data, its links. Whatever still waits for it
  outside its block is then failed (G6).
"""

import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Final

import msgspec

from meshcore._actors.client.client import Client
from meshcore._actors.diagnostics.deadlock import Detector
from meshcore._actors.diagnostics.inspection import Inspector
from meshcore._actors.diagnostics.tracing import Tracing
from meshcore._actors.handles.arrivals import Arrivals
from meshcore._actors.handles.inboxes import Inboxes
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.context import actor_var, asyncio_blocks, node_var
from meshcore._actors.model.counts import Counts
from meshcore._actors.model.messages import NODE_SERVICE
from meshcore._actors.model.observers import Observer
from meshcore._actors.model.waits import Waits
from meshcore._actors.platform import current_platform
from meshcore._actors.running.cell import start_system_actor
from meshcore._actors.running.node_service import NameRegistry, NodeService
from meshcore._actors.server.server import Server
from meshcore._actors.supervision.children import FixedPool
from meshcore._actors.supervision.supervisor import Supervisor, Supervisors
from meshcore._actors.telemetry.node import Telemetry
from meshcore._actors.telemetry.spans import NodeSpans
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.payloads import Payloads
from meshcore._agent.introspection.collector import ReportCollector
from meshcore._agent.introspection.debug_server import DebugServer
from meshcore._agent.introspection.jobs import Listing, listed
from meshcore._base.address import Address, NodeRef
from meshcore._base.config import Config
from meshcore._base.errors import Undeliverable
from meshcore._base.loop import logger, name_the_loop, native
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.shape import Shape
from meshcore._delivery.membership import Member, Update, publish
from meshcore._delivery.remoting import Remoting, open_remoting
from meshcore._transport.keys import Keyring
from meshcore._transport.listening import resolve
from meshcore._transport.platform import Platform

ONE: Final = Shape({"rank": 1})


class NodePlan(msgspec.Struct, frozen=True):
    ref: NodeRef
    keyring: Keyring
    platform: Platform
    config: Config
    listen: Address | None
    rank: int = 0  # these three are for a worker
    grace_limit: float = math.inf
    owner: NodeRef | None = None
    is_hidden: bool = False  # it only looks on, and is no job
    on_undeliverable: Callable[[Undeliverable], object] | None = None


class NodeCore:
    """What is behind a `Node`."""

    supervisor: Supervisor  # of the node's own actors

    def __init__(self, remoting: Remoting, plan: NodePlan) -> None:
        waits, observers = Waits(), list[Observer]()
        guard, dispatcher = LoopGuard(remoting.reactor), Dispatcher(remoting)
        payloads = Payloads(remoting, guard, dispatcher)
        clock = time.monotonic if plan.platform.is_real else plan.platform.threads.now
        counts = Counts(clock, passes_on=plan.owner is not None)
        spans = NodeSpans(remoting, guard, dispatcher, plan.owner)
        client = Client(remoting, guard, dispatcher, payloads, waits, observers, counts, spans)
        server = Server(remoting, dispatcher, payloads, waits, observers, counts, spans)
        inboxes = Inboxes(remoting, guard, dispatcher, payloads)
        self.runtime = runtime = Runtime(
            remoting, guard, dispatcher, payloads, client, server, inboxes, Arrivals()
        )
        payloads.codec.bind(runtime)

        registry = NameRegistry()
        self.service = NodeService(runtime, registry, plan.rank)
        self.supervisors = Supervisors(runtime, registry)
        Detector(runtime, waits)  # it registers itself
        self.tracing = Tracing(runtime, observers)
        self.telemetry = Telemetry(client, spans, observers)
        self.inspector = Inspector(runtime, registry)
        self.collector = ReportCollector(remoting)

        self.plan = plan
        self.remoting = remoting
        self.bulk_transport = payloads.bulk_transport
        self.address: Address = remoting.ref.unix
        self.public: Any = None  # its `Node`, once that has been asked for

    def listen_for_hosts(self, ip: str) -> None:
        self.remoting.be_reachable_at(ip)
        self.bulk_transport.move_to(self.remoting.tcp_host)

    def close(self) -> None:
        self.runtime.guard.close()
        self.runtime.dispatcher.close()
        self.telemetry.close()


class _OwnProcess(FixedPool):
    """The pool of a node's own actors."""

    shape = ONE

    def __init__(self, remoting: Remoting, service: NodeService) -> None:
        self.seed_node = remoting.ref
        self._service = service
        publish(remoting.peer(remoting.ref), Update([Member(0, 0, remoting.ref)]))

    async def terminate_children(self, *, drain: bool) -> None:
        await self._service.terminate_children(drain)

    async def close(self) -> None:
        await self._service.terminate_children(False)


async def _serve(plan: NodePlan, block: OwnerScope[NodeCore]) -> None:
    actor_var.set(None)
    name_the_loop()
    with contextlib.ExitStack() as afterwards:
        async with open_remoting(plan.ref, plan.keyring, plan.platform, plan.config) as remoting:
            node = NodeCore(remoting, plan)
            afterwards.callback(node.bulk_transport.close)
            with contextlib.closing(node):
                await _live(node, block)


async def _live(node: NodeCore, block: OwnerScope[NodeCore]) -> None:
    async def ready() -> NodeCore:
        return node

    plan, remoting, config = node.plan, node.remoting, node.plan.config
    node_var.set(node)
    start_system_actor(node.runtime, NODE_SERVICE, "the node", node.service)
    if plan.listen is not None:
        node.address = remoting.listen(await resolve(plan.platform.network, plan.listen))
    node.bulk_transport.enable(config.bulk)
    pool = _OwnProcess(remoting, node.service)
    node.supervisor = Supervisor(node.supervisors, pool, block, config, None, plan.on_undeliverable)
    name = "owner" if plan.owner is None else f"worker {plan.rank}"
    with _in_view(node), node.tracing.trace(config.trace, name, plan.owner):
        await node.supervisor.run(ready)
    await node.bulk_transport.shutdown(0 if block.is_aborted else config.grace)
    node.telemetry.flush()
    await node.runtime.payloads.relays.shutdown()
    # A worker's agent speaks for it, and can say how it ended.
    await remoting.shutdown(announce=plan.ref.leader is None)


@contextlib.contextmanager
def _in_view(node: NodeCore) -> Iterator[None]:
    """Let `meshcore ps` find it and examine it. If that cannot be, it runs all the same."""
    plan, ref, server = node.plan, node.remoting.ref, node.runtime.server
    with contextlib.ExitStack() as stack:
        try:
            if plan.platform.is_real and not plan.is_hidden:
                stack.enter_context(server.status_table.published(ref.id))
                debug_server = DebugServer(plan.platform.threads, node.inspector.inspect)
                stack.enter_context(debug_server.serving(ref))
                if plan.owner is None:
                    links = plan.config.tls, plan.config.encrypt
                    listing = Listing(str(node.address), ref, plan.keyring, *links)
                    stack.enter_context(listed(listing))
        except (OSError, RuntimeError) as error:  # the second is for want of a thread
            logger.warning("`meshcore ps` will not see this process: %s", error)
        yield


@contextlib.asynccontextmanager
async def enter_node(node: NodeCore) -> AsyncIterator[None]:
    # No token: a framework may leave a block in another context than it entered it in.
    before = node_var.get()
    node_var.set(node)
    with contextlib.ExitStack() as stack:
        stack.callback(node_var.set, before)
        if native().name == "asyncio":
            asyncio_blocks.append(block := (native().current_task(), node))
            stack.callback(asyncio_blocks.remove, block)
        yield


@contextlib.asynccontextmanager
async def run_node(plan: NodePlan) -> AsyncIterator[NodeCore]:
    block: OwnerScope[NodeCore] = OwnerScope()
    async with block.open(functools.partial(_serve, plan, block)) as node, enter_node(node):
        yield node


def open_hidden_node(keyring: Keyring, config: Config) -> AbstractAsyncContextManager[NodeCore]:
    """A node with a job's own key, which is no part of that job."""
    platform, warn = current_platform(config), functools.partial(logger.warning, "%s")
    plan = NodePlan(
        platform.new_ref(), keyring, platform, config, None, is_hidden=True, on_undeliverable=warn
    )
    return run_node(plan)
