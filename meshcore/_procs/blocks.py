"""The life of a block that has hosts: its node, its launcher and its agents (G1)."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeAlias, TypeVar

import anyio
import attrs
import msgspec

from meshcore._actors.core import NodeCore, enter_node
from meshcore._actors.model.context import node_var
from meshcore._actors.node import Node, core_of, node_of, open_node
from meshcore._actors.portals.tokens import EnclosingLoop
from meshcore._base.blocking import Block, loop_of
from meshcore._base.config import Config, check_same_links
from meshcore._base.errors import InvalidValue, lone
from meshcore._base.owner_scope import OwnerScope
from meshcore._procs.agents import Agents
from meshcore._procs.console import open_console
from meshcore._procs.notices import CatchingBlock, Notices
from meshcore._procs.plans import Plan

T = TypeVar("T")

MAX_PER_HOST = 1024


class Running(msgspec.Struct, frozen=True):
    """A block whose agents are up."""

    plan: Plan
    node: NodeCore
    config: Config
    agents: Agents
    notices: Notices
    block: OwnerScope[Any]


# It serves the block, and returns when no worker is left.
Supervise: TypeAlias = Callable[[Running], Awaitable[None]]


def as_block(plan: Plan, manager: AbstractAsyncContextManager[T]) -> Block[T, Any]:
    loop = loop_of(plan.node) if plan.node else EnclosingLoop(lambda: _default_node(plan.config))
    return (CatchingBlock if plan.on_notice else Block)(manager, loop)


@contextlib.asynccontextmanager
async def open_block(plan: Plan, size: int, supervise: Supervise) -> AsyncIterator[Any]:
    """`size` is how many ranks the hosts have among them."""

    async def keep(running: Running) -> None:
        notices.append(running.notices)
        await supervise(running)

    given, notices = plan.node, list[Notices]()
    _make_log_dir(plan)
    async with contextlib.nullcontext(given) if given else _default_node(plan.config) as node:
        core = core_of(node)
        core.runtime.guard.check_usable()
        config = plan.config or core.plan.config
        check_same_links(config, core.plan.config)
        grace, tracer = min(config.grace, core.plan.grace_limit), core.tracing.tracer
        trace = config.trace or (tracer.path if tracer else None)
        config = attrs.evolve(config, grace=grace, trace=trace)
        core.bulk_transport.enable(config.bulk)
        block: OwnerScope[Any] = OwnerScope()
        service = functools.partial(_serve, plan, size, config, core, block, keep)
        async with enter_node(core), block.open(service) as value:
            with notices[0].given(core.plan.platform):
                yield value
                await notices[0].wait_until_handled()


def _make_log_dir(plan: Plan) -> None:
    try:
        if plan.log_dir is not None:
            plan.log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidValue(f"cannot make the folder {plan.log_dir}: {error.strerror}") from error


@contextlib.asynccontextmanager
async def _default_node(config: Config | None) -> AsyncIterator[Node]:
    enclosing: NodeCore | None = node_var.get()
    # A context can outlive its block, or be carried to another loop or into a fork.
    if enclosing is not None and enclosing.runtime.guard.is_on_its_loop():
        yield node_of(enclosing)
    else:
        async with open_node(config=config) as node:
            yield node


async def _serve(
    plan: Plan,
    size: int,
    config: Config,
    node: NodeCore,
    block: OwnerScope[Any],
    supervise: Supervise,
) -> None:
    open_console(node)
    # Getting the hosts is given up if the block is. Once they are in use, that sees to the end.
    with node.tracing.trace(config.trace, "owner", None), block.gently():
        async with plan.launcher.open(node_of(node), config) as hosts:
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as group:
                    agents = Agents(node.remoting, hosts, plan, size, config, group, block.fail)
                    agents.on_counts = node.runtime.client.counts.merge
                    notices = Notices(agents, plan.on_notice, config, block, group)
                    await _run(Running(plan, node, config, agents, notices, block), supervise)
                    group.cancel_scope.cancel()


async def _run(running: Running, supervise: Supervise) -> None:
    node, agents, block = running.node, running.agents, running.block
    try:
        with block.gently():
            if agents.source.address is not None:
                node.listen_for_hosts(agents.source.address)
            await agents.start(node.runtime.client.memberships)
        with contextlib.ExitStack() as stack:
            if not block.is_aborted:
                if not agents.source.are_shared:  # or `ps` finds its workers by way of the hosts
                    status_table = node.runtime.server.status_table
                    stack.callback(status_table.add_leader(agents.leader.ref.id).close)
                await supervise(running)
    except Exception as error:
        block.fail(lone(error))
    await agents.end()
    with block.gently():
        await agents.output.feed.wait_written()
